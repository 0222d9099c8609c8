"""Opening a file or folder of any format, recognised by content."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

import polars as pl
from google.protobuf.message import DecodeError

from stepstats.errors import StepstatsError
from stepstats.formats.kineto import read as kineto
from stepstats.formats.runmetadata import read as runmetadata
from stepstats.formats.source import NotATraceError, Source, UnreadableError
from stepstats.trace.model import Trace, concat

T = TypeVar("T")


class Reader(Protocol):
    def recognises(self, source: Source) -> bool:
        """Whether the file is in this format, going by `source.head`. It may still be damaged."""

    def read(self, source: Source) -> Trace: ...


READERS: list[Reader] = [runmetadata, kineto]


def load(
    path: str | os.PathLike[str], *, step: int | None = None, rank: int | None = None
) -> Trace:
    """Read a trace file, or every trace in a folder. Raises StepstatsError on bad input."""
    warnings: list[str] = []
    trace = concat(read_each(Path(path), read, warnings))
    return replace(trace, warnings=(*trace.warnings, *warnings)).select(step=step, rank=rank)


def load_files(paths: list[Path]) -> Trace:
    return concat([read(open_source(path)) for path in paths])


def read(source: Source) -> Trace:
    reader = reader_of(source)
    with reading(source):
        trace = reader.read(source)
    if trace.ops.is_empty() and trace.allocations.is_empty() and trace.failures.is_empty():
        raise source.error(
            "the trace has nothing recorded in it; record a step with its timeline on"
        )
    return trace


def read_each(path: Path, read_one: Callable[[Source], T], warnings: list[str]) -> list[T]:
    """`read_one` of a file, or of each trace in a folder, where one bad file is only a warning."""
    if not path.exists():
        raise StepstatsError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [read_one(open_source(path))]
    results, errors = [], []
    for file in files_in(path):
        try:
            results.append(read_one(open_source(file)))
        except NotATraceError:
            continue
        except UnreadableError as error:
            errors.append(error)
    if not results:
        raise errors[0] if errors else StepstatsError(f"{path}: the folder holds no trace")
    warnings.extend(f"left out {error}" for error in errors)
    return results


def files_in(folder: Path) -> list[Path]:
    """The visible files under `folder`, with step-9 before step-10."""

    def natural(path: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))

    files = (path for path in folder.rglob("*") if path.is_file())
    visible = (f for f in files if not any(p[0] == "." for p in f.relative_to(folder).parts))
    return sorted(visible, key=natural)


def open_source(path: Path) -> Source:
    if not path.is_file():
        raise UnreadableError(f"{path}: not a regular file; save the trace to one first")
    try:
        return Source(path)
    except OSError as error:
        raise UnreadableError(f"{path}: {error.strerror}") from error


def reader_of(source: Source) -> Reader:
    for reader in READERS:
        if reader.recognises(source):
            return reader
    if source.cut_short:
        raise source.damaged("its gzip data ends early")
    if not source.head.strip():
        raise source.error("the file is empty")
    if source.head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise NotATraceError(f"{source.path}: the file is UTF-16 text; save it as UTF-8")
    raise NotATraceError(f"{source.path}: not a trace in any format that stepstats reads")


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Turn what decoders and table checks raise on malformed content into our own error."""
    try:
        yield
    except UnreadableError:
        raise
    except StepstatsError as error:
        raise source.error(str(error)) from error
    except DecodeError as error:
        raise source.damaged("it is cut short or corrupt, and does not parse") from error
    except (ValueError, OverflowError, pl.exceptions.PolarsError) as error:
        raise source.damaged(error) from error
