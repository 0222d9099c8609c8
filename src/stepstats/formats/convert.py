"""Writing a trace in another format."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from stepstats.errors import StepstatsError
from stepstats.formats import chrome, folders, load, output, parquet, pprof, tensorboard
from stepstats.formats.onnx.matching import Model
from stepstats.formats.raw import read as raw
from stepstats.formats.runmetadata import details, encodings, write
from stepstats.formats.runmetadata import read as runmetadata
from stepstats.formats.source import NothingRecordedError, Source
from stepstats.messages import ExecutorOpts, RunMetadata
from stepstats.messages._schema.frame_pb2 import RunMetadataFrame
from stepstats.trace import numbering
from stepstats.trace.model import Trace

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


def convert(
    trace: Trace | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    to: str,
    step: int | None = None,
    rank: int | None = None,
    overwrite: bool = False,
    model: str | os.PathLike[str] | None = None,
) -> Converted:
    """Write `trace` to `out`. Given a path to RunMetadata, every TensorFlow field is kept.

    Several messages make `out` a folder with a file for each, except as a delimited stream.
    `chrome` and `pprof` are one file, and `tensorboard` and `parquet` a folder.
    """
    if to not in _TARGETS:
        raise StepstatsError(f"cannot convert to {to!r}: choose from {', '.join(_TARGETS)}")
    out = Path(out)
    output.refuse_to_overwrite(out, overwrite)
    if isinstance(trace, Trace) and model is not None:
        raise StepstatsError("a model goes with a path: pass it to load instead")
    warnings: list[str] = []
    if to in _ENCODERS:
        messages = _selected(_messages(trace, model, warnings), step, rank)
        files, earlier = _as_messages(messages, out, to, warnings)
    else:
        loaded = trace if isinstance(trace, Trace) else load.load(trace, model=model)
        warnings += loaded.warnings
        files, earlier = _as_export(loaded.select(step=step, rank=rank), out, to)
    stale = set(earlier) - set(files)
    if stale and not isinstance(trace, Trace) and _overlap(Path(trace), stale):
        raise StepstatsError(f"{out}: writing here would delete part of the input")
    for path, content in files.items():
        output.write_atomically(path, content)
    # An earlier result goes only once the new one is whole.
    for path in stale:
        path.unlink()
    return {"files": [str(path) for path in files], "warnings": list(dict.fromkeys(warnings))}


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


def _messages(
    trace: Trace | str | os.PathLike[str],
    model: str | os.PathLike[str] | None,
    warnings: list[str],
) -> list[_Message]:
    if isinstance(trace, Trace):
        return _from_trace(trace)
    messages = _read(Path(trace), load.model_at(model), warnings)
    shifts = numbering.shifts([(one.rank, step) for step in one.steps] for one in messages)
    return [
        message._replace(steps=[step + shift for step in message.steps])
        for message, shift in zip(messages, shifts, strict=True)
    ]


def _read(path: Path, model: Model | None, warnings: list[str]) -> list[_Message]:
    """The messages that the files hold, whole, and new ones for the files that hold none."""
    whole: dict[Path, list[_Message]] = {}
    traces: dict[Path, Trace] = {}

    def read(source: Source) -> Path:
        reader = load.reader_of(source, model)
        if reader is runmetadata:
            with load.reading(source):
                messages = [_described(one) for one in encodings.payloads(source, warnings)]
            # Only a folder's files need comparing. A message with no ops is still worth passing on.
            if path.is_dir():
                with suppress(NothingRecordedError):
                    traces[source.path] = load.read(source)
            whole[source.path] = messages
            return source.path
        traces[source.path] = load.read(source, model)
        warnings.extend(traces[source.path].warnings)
        if reader is tensorboard:
            with load.reading(source):
                tagged = tensorboard.payloads(source, [])
                whole[source.path] = [_described(_numbered(*one)) for one in tagged]
        elif reader is raw:
            whole[source.path] = [_described(one) for one in raw.payloads(source)]
        return source.path

    files = load.read_each(path, read, warnings)
    arranged = folders.arranged(traces, warnings)
    messages = []
    for file in files:
        if file in whole and arranged.get(file) is traces.get(file):
            messages += whole[file]
        elif file in arranged:
            messages += _from_trace(arranged[file])
    return messages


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
    chosen = []
    for message in messages:
        if rank in (None, message.rank) and (step is None or step in message.steps):
            if step is None or len(message.steps) == 1:
                chosen.append(message)
            else:
                whole = runmetadata.from_payload(message.payload)
                stored_step = whole.steps["step"][message.steps.index(step)]
                chosen += _from_trace(whole.select(step=stored_step))
    if not chosen:
        wanted = (f"{name} {n}" for name, n in (("step", step), ("rank", rank)) if n is not None)
        raise StepstatsError(f"the trace has no {' of '.join(wanted)}")
    return chosen
