"""Writing a trace in another format."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

from stepstats.errors import StepstatsError
from stepstats.formats import (
    chrome,
    folders,
    load,
    output,
    parquet,
    pprof,
    readers,
    skipping,
    tensorboard,
)
from stepstats.formats.codecs.atomic import write_atomically
from stepstats.formats.listing import Listing, listed
from stepstats.formats.onnx.matching import Model
from stepstats.formats.raw import read as raw
from stepstats.formats.runmetadata import details, encodings, write
from stepstats.formats.runmetadata import read as runmetadata
from stepstats.formats.source import NothingRecordedError, Source
from stepstats.messages import ExecutorOpts, RunMetadata
from stepstats.messages._schema.frame_pb2 import RunMetadataFrame
from stepstats.trace import numbering
from stepstats.trace.model import Trace, changed

_ENCODERS: dict[str, Callable[[bytes], bytes]] = {
    "pb": bytes,
    "pbtxt": lambda payload: encodings.as_text(RunMetadata.FromString(payload)),
    "json": lambda payload: encodings.as_json(RunMetadata.FromString(payload)),
    "delimited": encodings.as_delimited,
}
_FILE_EXPORTS = {"chrome": chrome.to_json, "pprof": pprof.to_profile}
_FOLDER_EXPORTS = {"tensorboard": tensorboard.to_files, "parquet": parquet.to_files}
_TARGETS = (*_ENCODERS, *_FILE_EXPORTS, *_FOLDER_EXPORTS)


class Converted(TypedDict):
    files: list[str]
    warnings: list[str]


class _Message(NamedTuple):
    payload: bytes
    rank: int
    steps: list[int]
    has_details: bool


class _File(NamedTuple):
    # The messages that it holds, which are passed on whole. None in another format.
    messages: list[_Message] | None
    # None for messages that have no ops, or no other file to be compared with.
    trace: Trace | None
    warnings: list[str]

    def ranks(self) -> set[int]:
        held = {message.rank for message in self.messages or ()}
        return held | load.ranks_of(self.trace) if self.trace else held


def convert(
    trace: load.Loadable,
    out: str | os.PathLike[str],
    *,
    to: str,
    step: int | None = None,
    rank: int | None = None,
    overwrite: bool = False,
    model: str | os.PathLike[str] | None = None,
) -> Converted:
    """Write `trace` to `out`. From RunMetadata files or objects, every TensorFlow field is kept.

    Several messages make `out` a folder with a file for each, except as a delimited stream.
    `chrome` and `pprof` are one file, and `tensorboard` and `parquet` a folder.
    """
    if to not in _TARGETS:
        raise StepstatsError(f"cannot convert to {to!r}: choose from {', '.join(_TARGETS)}")
    out = Path(out)
    output.refuse_to_overwrite(out, overwrite)
    path = Path(trace) if isinstance(trace, str | os.PathLike) else None
    if path is None and model is not None:
        raise StepstatsError("a model goes with a path: pass it to load instead")
    warnings: list[str] = []
    if to in _ENCODERS:
        if path is not None:
            messages = _at_path(path, load.model_at(model), step, rank, warnings)
        elif isinstance(trace, Trace):
            messages = _from_trace(trace.select(rank=rank))
        else:
            messages = [_described(encodings.payload_of(trace))]
        messages = _selected(messages, step, rank)
        files, earlier = _as_messages(messages, out, to, warnings)
    else:
        loaded = load.load(trace, step=step, rank=rank, model=model)
        warnings += loaded.warnings
        files, earlier = _as_export(loaded, out, to)
    stale = set(earlier) - set(files)
    if stale and path is not None and _overlap(path, stale):
        raise StepstatsError(f"{out}: writing here would delete part of the input")
    for file, content in files.items():
        write_atomically(file, content)
    # An earlier result goes only once the new one is whole.
    for file in stale:
        file.unlink()
    return {"files": [str(file) for file in files], "warnings": list(dict.fromkeys(warnings))}


def _as_export(trace: Trace, out: Path, to: str) -> tuple[dict[Path, bytes], list[Path]]:
    """The files to write, and those that an earlier result left."""
    if to in _FILE_EXPORTS:
        _refuse_folder(out)
        return {out: _FILE_EXPORTS[to](trace)}, []
    if out.exists() and not out.is_dir():
        raise StepstatsError(f"{out}: is a file, and the result is a folder; name a folder")
    earlier = out.glob(tensorboard.EVENT_FILE.format("[0-9]*")) if to == "tensorboard" else []
    files = _FOLDER_EXPORTS[to](trace)
    return {out / name: content for name, content in files.items()}, list(earlier)


def _as_messages(
    messages: list[_Message], out: Path, to: str, warnings: list[str]
) -> tuple[dict[Path, bytes], list[Path]]:
    """The files to write, and those that an earlier result left."""
    if to in ("pbtxt", "json") and any(message.has_details for message in messages):
        warnings.append(
            f"{to} holds TensorFlow's fields only: source lines, categories, FLOPs, ranks and "
            "step numbers are left out (pb and delimited keep them)"
        )
    contents = [_ENCODERS[to](message.payload) for message in messages]
    if to == "delimited" or len(messages) == 1:
        _refuse_folder(out)
        return {out: b"".join(contents)}, []
    if out.exists() and not out.is_dir():
        raise StepstatsError(
            f"{out}: is a file, and the result is a folder of {len(messages)}; name a "
            "folder, or choose one with --step and --rank"
        )
    names = (output.step_file_name(m.steps[0], m.rank, to) for m in messages)
    files = {out / name: content for name, content in zip(names, contents, strict=True)}
    return files, output.step_files(out, suffix=to)


def _refuse_folder(out: Path) -> None:
    if out.is_dir():
        raise StepstatsError(f"{out}: is a folder, and the result is one file; name a file")


def _overlap(source: Path, files: set[Path]) -> bool:
    """Whether `source` includes any of `files`, or lies beside one."""
    source = source.resolve()
    homes = {file.parent.resolve() for file in files}
    return any(home.is_relative_to(source) or source.parent == home for home in homes)


def _at_path(
    path: Path, model: Model | None, step: int | None, rank: int | None, warnings: list[str]
) -> list[_Message]:
    """The messages that the files hold, whole, and new ones for the files that hold none."""
    with listed(path) as listing:
        read_one = partial(_read, listing, model)
        files, skipped = load.read_needed(listing, read_one, _File.ranks, step, rank)
    traces = {path: file.trace for path, file in files.items() if file.trace}
    arranged = folders.arranged(traces, listing.warnings, skipped.values())
    messages = []
    for name, file in files.items():
        warnings += map(listing.shown, file.warnings)
        if file.messages is not None and arranged.get(name) is file.trace:
            messages += file.messages
        elif name in arranged:
            messages += _from_trace(arranged[name])
    warnings += map(listing.shown, listing.warnings)
    shifts = numbering.shifts([(one.rank, step) for step in one.steps] for one in messages)
    return [
        message._replace(steps=[step + shift for step in message.steps])
        for message, shift in zip(messages, shifts, strict=True)
    ]


def _read(listing: Listing, model: Model | None, source: Source) -> _File:
    reader = readers.reader_of(source)
    warnings: list[str] = []
    messages = trace = None
    if reader is runmetadata and not model:
        with readers.reading(source):
            messages = [_described(one) for one in encodings.payloads(source, warnings)]
        # Only a folder's files need comparing. A message with no ops is still worth passing on.
        if not listing.is_one_file:
            with suppress(NothingRecordedError):
                trace = readers.read(source)
        return _File(messages, trace, warnings)
    trace = readers.read(source, model)
    # The warnings are written into the new messages, and can name a file.
    trace = changed(trace, warnings=tuple(map(listing.shown, trace.warnings)))
    if reader is tensorboard:
        with readers.reading(source):
            messages = [_described(_numbered(*one)) for one in tensorboard.payloads(source, [])]
    elif reader is raw:
        messages = [_described(one) for one in raw.payloads(source)]
    return _File(messages, trace, list(trace.warnings))


def _numbered(step: int, payload: bytes) -> bytes:
    if RunMetadataFrame.FromString(payload).HasField("details"):
        return payload
    return payload + details.encode_header(step, 0)


def _described(payload: bytes) -> _Message:
    RunMetadata.FromString(payload)  # A damaged file is refused, not copied.
    field = RunMetadataFrame.FromString(payload).details
    stored = details.Stored(field)
    return _Message(payload, stored.rank, stored.steps, bool(field))


def _from_trace(trace: Trace) -> list[_Message]:
    messages = []
    for rank in trace.steps["rank"].unique().sort():
        part = trace.select(rank=rank)
        has_graph = len(part.steps) == 1 and not part.edges.is_empty()
        opts = ExecutorOpts(
            record_timeline=True, record_costs=has_graph, record_partition_graphs=has_graph
        )
        messages.append(
            _Message(write.to_payload(part, opts), rank, list(part.steps["step"]), True)
        )
    return messages


def _selected(messages: list[_Message], step: int | None, rank: int | None) -> list[_Message]:
    skipping.must_have([(one.rank, n) for one in messages for n in one.steps], step, rank)
    chosen = []
    for message in messages:
        if rank in (None, message.rank) and (step is None or step in message.steps):
            if step is None or len(message.steps) == 1:
                chosen.append(message)
            else:
                whole = runmetadata.from_payload(message.payload)
                stored_step = whole.steps["step"][message.steps.index(step)]
                chosen += _from_trace(whole.select(step=stored_step))
    return chosen
