"""The readers, and reading one file with the one that recognises it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import msgspec
import polars as pl
from google.protobuf.message import DecodeError

from stepstats.errors import StepstatsError
from stepstats.formats.codecs import json_events, plain_pickle
from stepstats.formats.source import (
    BlankError,
    Claim,
    NotATraceError,
    Source,
    UnknownProducerError,
    UnreadableError,
)
from stepstats.trace.model import Trace

if TYPE_CHECKING:
    from stepstats.formats.onnx.matching import Model


class Reader(Protocol):
    """A module that reads one format. It may also have these two:

    FILE_NAMES, globs for what its files are usually called. A blank file with such a name is
    worth a warning.

    claim(source) -> Claim | None, the rank and steps of a file that states them where they are
    quick to find. With it, --rank and --step can skip the file.
    """

    FORMAT: str

    def recognises(self, source: Source) -> bool:
        """Whether the file is in this format, going by `source.head`. It may still be damaged."""

    def read(self, source: Source) -> Trace: ...


# Each module, and what the start of a file must pass for it to be imported and asked, if anything.
# Our own files come first: the names in them can look like the signs of other formats.
READERS: dict[str, Callable[[bytes], bool] | None] = {
    "stepstats.formats.raw.read": json_events.is_json,
    "stepstats.formats.chrome": json_events.is_json,
    "stepstats.formats.nsight.read": lambda head: head.startswith(b"SQLite"),
    "stepstats.formats.tensorboard": None,
    "stepstats.formats.xspace.read": None,
    "stepstats.formats.snapshot": plain_pickle.is_pickle,
    "stepstats.formats.runmetadata.read": None,
    # Before Kineto, whose old files have the category Kernel too.
    "stepstats.formats.onnx.read": json_events.is_json,
    "stepstats.formats.kineto.read": json_events.is_json,
    "stepstats.formats.timeline": json_events.is_json,
}

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# What decoders and table checks raise on malformed content.
MALFORMED = (ValueError, OverflowError, msgspec.DecodeError, pl.exceptions.PolarsError)


def read(source: Source, model: "Model | None" = None) -> Trace:
    reader = reader_of(source)
    if model:
        from stepstats.formats.onnx import read as onnx

        if reader is not onnx:
            raise StepstatsError(
                f"{source.path}: --model goes only with an ONNX Runtime profile, and this file is "
                f"{reader.FORMAT}"
            )
    with reading(source):
        trace = onnx.read(source, model) if model else reader.read(source)
    if is_empty(trace):
        raise source.nothing_recorded("record a step with its timeline on")
    return trace


def is_empty(trace: Trace) -> bool:
    return trace.ops.is_empty() and trace._buffers.rows.is_empty() and trace.failures.is_empty()


def claim_of(path: Path) -> Claim | None:
    """None if only reading the whole file can tell. That will also say what is wrong with it."""
    try:
        source = open_source(path)
        claim = getattr(reader_of(source), "claim", None)
        with reading(source):
            return claim(source) if claim else None
    except (UnreadableError, OSError):
        return None


def is_named_as_trace(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    globs = (glob for one in READERS for glob in getattr(import_module(one), "FILE_NAMES", ()))
    return any(fnmatch(name, glob) for glob in globs)


def open_source(path: Path) -> Source:
    try:
        if path.is_symlink() and not path.exists():
            raise BlankError(f"{path}: the link leads to no file")
        if not path.is_file():
            raise BlankError(f"{path}: not a regular file; save the trace to one first")
        return Source(path)
    except OSError as error:
        raise UnreadableError(f"{path}: {error.strerror}") from error


def reader_of(source: Source) -> Reader:
    for module, may_be in READERS.items():
        if may_be is None or may_be(source.head):
            reader: Reader = import_module(module)
            if reader.recognises(source):
                return reader
    raise _why_unknown(source)


def _why_unknown(source: Source) -> UnreadableError:
    from stepstats.formats import foreign

    head, path = source.head, source.path
    if source.cut_short:
        return source.damaged("its gzip data ends early")
    if not head.strip():
        return BlankError(f"{path}: the file is empty")
    if head.startswith(_LFS_POINTER):
        return BlankError(f"{path}: a Git LFS pointer, not a trace; fetch it with `git lfs pull`")
    if not head[:64].strip(b"\0"):
        return BlankError(f"{path}: not a trace: it has NUL bytes in place of its content")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return NotATraceError(f"{path}: the file is UTF-16 text; save it as UTF-8")
    if refusal := foreign.refusal(source):
        return refusal
    if json_events.is_chrome_trace(head):
        if json_events.has_no_events(head):
            return source.nothing_recorded()
        return UnknownProducerError(
            f"{path}: a Chrome trace from a producer that stepstats does not know; from "
            "TensorFlow 2 or JAX, open the .xplane.pb file beside it"
        )
    hint = "; `stepstats record` profiles a model" if path.suffix == ".onnx" else ""
    if path.suffix in (".bz2", ".xz", ".zst", ".7z", ".rar"):
        hint = "; unpack it first, as only gzip, tar and zip are read"
    return NotATraceError(f"{path}: not a trace in any format that stepstats reads{hint}")


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Turn what is raised on malformed content into our own error, which names the file."""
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
    except MALFORMED as error:
        raise source.damaged(error) from error
