"""Opening a file or folder of any format, recognised by content."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
import polars as pl
from google.protobuf.message import DecodeError

from stepstats.errors import StepstatsError
from stepstats.formats import chrome, folders, runs, snapshot, tensorboard, timeline
from stepstats.formats.codecs import json_events
from stepstats.formats.kineto import read as kineto
from stepstats.formats.onnx import read as onnx
from stepstats.formats.onnx.graph import graph_of, parse_model
from stepstats.formats.onnx.matching import Model
from stepstats.formats.raw import read as raw
from stepstats.formats.runmetadata import read as runmetadata
from stepstats.formats.source import (
    NotATraceError,
    NothingRecordedError,
    Source,
    UnknownProducerError,
    UnreadableError,
)
from stepstats.formats.xspace import read as xspace
from stepstats.trace.joining import concat
from stepstats.trace.model import Trace, changed

T = TypeVar("T")


class Reader(Protocol):
    FORMAT: str

    def recognises(self, source: Source) -> bool:
        """Whether the file is in this format, going by `source.head`. It may still be damaged."""

    def read(self, source: Source) -> Trace: ...


# Our own files come first: the names in them can look like the signs of other formats.
READERS: list[Reader] = [
    raw,
    chrome,
    tensorboard,
    xspace,
    snapshot,
    runmetadata,
    kineto,
    onnx,
    timeline,
]


def load(
    path: str | os.PathLike[str],
    *,
    step: int | None = None,
    rank: int | None = None,
    model: str | os.PathLike[str] | None = None,
) -> Trace:
    """Read a trace file, or every trace in a folder. Raises StepstatsError on bad input.

    `model` is the ONNX file that goes with an ONNX Runtime profile.
    """
    warnings: list[str] = []
    graph = model_at(model)
    traces = read_each(Path(path), lambda source: (source.path, read(source, graph)), warnings)
    recordings = {file.parent for file, _ in traces if file.match("step-*-rank-*.pb")}
    if len(recordings) > 1:
        warnings.append(f"{path} holds {len(recordings)} recordings, which are read as one run")
    trace = concat(list(folders.arranged(dict(traces), warnings).values()))
    return changed(trace, warnings=(*trace.warnings, *warnings)).select(step=step, rank=rank)


def load_files(paths: list[Path]) -> Trace:
    return concat([read(open_source(path)) for path in paths])


def model_at(path: str | os.PathLike[str] | None) -> Model | None:
    if path is None:
        return None
    if not Path(path).exists():
        raise StepstatsError(f"{path}: no such model file")
    source = open_source(Path(path))
    try:
        return Model(source.path, graph_of(parse_model(source.read()).graph))
    except ValueError as error:
        raise StepstatsError(f"{path}: not a model for --model: {error}") from error


def read(source: Source, model: Model | None = None) -> Trace:
    reader = reader_of(source, model)
    with reading(source):
        trace = onnx.read(source, model) if model else reader.read(source)
    if trace.ops.is_empty() and trace.buffers.rows.is_empty() and trace.failures.is_empty():
        raise source.nothing_recorded("record a step with its timeline on")
    return trace


def read_each(path: Path, read_one: Callable[[Source], T], warnings: list[str]) -> list[T]:
    """`read_one` of a file, or of each trace in a folder, where one bad file is only a warning."""
    if not path.exists():
        raise StepstatsError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [read_one(open_source(path))]
    results = []
    errors: list[StepstatsError] = []
    passed_over: list[StepstatsError] = []
    for file in files_in(path, warnings):
        try:
            results.append(read_one(open_source(file)))
        except (NothingRecordedError, UnknownProducerError) as error:
            passed_over.append(error)
        except NotATraceError:
            continue
        except UnreadableError as error:
            errors.append(error)
    if not results:
        raise [*errors, *passed_over, StepstatsError(f"{path}: the folder holds no trace")][0]
    warnings.extend(f"left out {error}" for error in errors)
    return results


def files_in(folder: Path, warnings: list[str]) -> list[Path]:
    """The files to read under `folder`, with step-9 before step-10."""

    def natural(path: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))

    files = (path for path in folder.rglob("*") if path.is_file())
    visible = (f for f in files if not any(p[0] == "." for p in f.relative_to(folder).parts))
    return runs.one_run_per_folder(sorted(visible, key=natural), warnings)


def open_source(path: Path) -> Source:
    if not path.is_file():
        raise UnreadableError(f"{path}: not a regular file; save the trace to one first")
    try:
        return Source(path)
    except OSError as error:
        raise UnreadableError(f"{path}: {error.strerror}") from error


def reader_of(source: Source, model: Model | None = None) -> Reader:
    for reader in READERS:
        if reader.recognises(source):
            if model and reader is not onnx:
                raise StepstatsError(
                    f"{source.path}: --model goes only with an ONNX Runtime profile, and this "
                    f"file is {reader.FORMAT}"
                )
            return reader
    if source.cut_short:
        raise source.damaged("its gzip data ends early")
    if not source.head.strip():
        raise source.error("the file is empty")
    if source.head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise NotATraceError(f"{source.path}: the file is UTF-16 text; save it as UTF-8")
    if json_events.is_chrome_trace(source.head):
        if json_events.has_no_events(source.head):
            raise source.nothing_recorded()
        raise UnknownProducerError(
            f"{source.path}: a Chrome trace from a producer that stepstats does not know; from "
            "TensorFlow 2 or JAX, open the .xplane.pb file beside it"
        )
    hint = "; `stepstats record` profiles a model" if source.path.suffix == ".onnx" else ""
    raise NotATraceError(f"{source.path}: not a trace in any format that stepstats reads{hint}")


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Turn what decoders and table checks raise on malformed content into our own error."""
    try:
        yield
    except UnreadableError:
        raise
    except StepstatsError as error:
        raise source.error(str(error)) from error
    except MemoryError as error:
        raise source.error("there is not enough memory to read it") from error
    except DecodeError as error:
        raise source.damaged("it is cut short or corrupt, and does not parse") from error
    except (ValueError, OverflowError, msgspec.DecodeError, pl.exceptions.PolarsError) as error:
        raise source.damaged(error) from error
