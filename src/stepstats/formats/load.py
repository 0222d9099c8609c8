"""A file, folder, archive or message of any format, as one Trace."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from google.protobuf.message import DecodeError, Message

from stepstats.capture import log_format
from stepstats.errors import StepstatsError
from stepstats.formats import folders, history, output, readers, runs, skipping, step_files
from stepstats.formats.listing import ARCHIVE_NAME, Listing, listed
from stepstats.formats.runmetadata import encodings
from stepstats.formats.runmetadata import read as runmetadata
from stepstats.formats.source import (
    BlankError,
    Claim,
    NotATraceError,
    NothingRecordedError,
    Source,
    UnknownProducerError,
    UnreadableError,
)
from stepstats.trace.joining import concat
from stepstats.trace.making import make_trace
from stepstats.trace.model import Trace, changed
from stepstats.trace.run_log import ONLY_A_LOG

if TYPE_CHECKING:
    from stepstats.formats.onnx.matching import Model

T = TypeVar("T")
# What every public function takes for a trace. The message is a RunMetadata or a StepStats.
Loadable = Trace | str | os.PathLike[str] | Message

LOG_FORMAT = "run log"


class OnlyALogError(StepstatsError):
    """The job has saved no step yet, or was killed before it could."""


def load(
    path: Loadable,
    *,
    step: int | None = None,
    rank: int | None = None,
    kind: str | None = None,
    model: str | os.PathLike[str] | None = None,
) -> Trace:
    """Read a trace file, every trace in a folder or archive, or a RunMetadata or StepStats object.

    `model` is the ONNX file that goes with an ONNX Runtime profile. Raises StepstatsError on bad
    input.
    """
    if isinstance(path, str | os.PathLike):
        trace = _at_path(Path(path), step, rank, model_at(model))
    elif model is not None:
        raise StepstatsError("a model goes with a path: pass it to load with the profile's path")
    else:
        trace = path if isinstance(path, Trace) else _in_message(path)
    return trace.select(step=step, rank=rank, kind=kind)


def load_files(paths: list[Path]) -> Trace:
    """Step files of one recording, with the logs that lie beside them."""
    sources = list(map(readers.open_source, paths))
    trace = step_files.together(sources) or concat(list(map(readers.read, sources)))
    beside = map(history.log_at, paths[0].parent.glob(log_format.FILE_PATTERN))
    logs = runs.logs_of(next(iter(runs.runs_of(paths)), []), list(filter(None, beside)))
    return changed(trace, _logs=Listing(paths[0].parent, logs=logs).log_readers())


def model_at(path: str | os.PathLike[str] | None) -> "Model | None":
    if path is None:
        return None
    from stepstats.formats.onnx.graph import graph_of, parse_model
    from stepstats.formats.onnx.matching import Model

    if not Path(path).exists():
        raise StepstatsError(f"{path}: no such model file")
    source = readers.open_source(Path(path))
    try:
        return Model(source.path, graph_of(parse_model(source.read()).graph))
    except ValueError as error:
        raise StepstatsError(f"{path}: not a model for --model: {error}") from error


def ranks_of(trace: Trace) -> set[int]:
    return set(trace.steps["rank"])


def _in_message(message: object) -> Trace:
    payload = encodings.payload_of(message)
    try:
        trace = runmetadata.from_payload(payload)
    except (DecodeError, *readers.MALFORMED) as error:
        raise StepstatsError(f"the message is damaged: {error}".partition("\n")[0]) from error
    if readers.is_empty(trace):
        raise StepstatsError(
            "the message has nothing recorded in it; run the step with "
            "RunOptions(trace_level=RunOptions.FULL_TRACE)"
        )
    return trace


def _at_path(path: Path, step: int | None, rank: int | None, model: "Model | None") -> Trace:
    with listed(path) as listing:
        logs = listing.log_readers() if step is None else {}
        try:
            traces, skipped = _traces(listing, step, rank, model)
        except StepstatsError as error:
            # The log is worth reading even if this rank has no step, or none that is sound.
            if not logs or model or (rank not in (None, *logs) and listing.files):
                raise
            cause = ONLY_A_LOG if isinstance(error, OnlyALogError) else listing.shown(str(error))
            return changed(make_trace(LOG_FORMAT, [cause]), _logs=logs)
    warnings = listing.warnings
    recordings = {file.parent for file in (*traces, *skipped) if file.match("step-*-rank-*.pb")}
    if len(recordings) > 1:
        warnings.append(f"{path} holds {len(recordings)} recordings, which are read as one run")
    trace = concat(list(folders.arranged(traces, warnings, skipped.values()).values()))
    shown = tuple(map(listing.shown, (*trace.warnings, *warnings)))
    return changed(trace, warnings=shown, _logs=logs)


def _traces(
    listing: Listing, step: int | None, rank: int | None, model: "Model | None"
) -> tuple[dict[Path, Trace], dict[Path, Claim]]:
    """As `read_needed`. The step files of one recording come as one trace, under the first."""
    named = [file for file in listing.files if output.rank_of_step_file(file) is not None]
    if len(named) > 1 and len({file.parent for file in named}) == 1 and not model:
        trial = replace(listing, warnings=[])
        with suppress(StepstatsError):
            sources, skipped = read_needed(trial, _recognised, lambda _: set(), step, rank)
            if trace := step_files.together(list(sources.values())):
                listing.warnings += trial.warnings
                return {next(iter(sources)): trace}, skipped
    return read_needed(listing, lambda source: readers.read(source, model), ranks_of, step, rank)


def _recognised(source: Source) -> Source:
    readers.reader_of(source)
    # It is handed on without the start of its content, which for many files would add up.
    return Source(source.path)


def read_needed(
    listing: Listing,
    read_one: Callable[[Source], T],
    ranks_in: Callable[[T], set[int]],
    step: int | None,
    rank: int | None,
) -> tuple[dict[Path, T], dict[Path, Claim]]:
    """`read_one` of each trace that `step` and `rank` need, and the claims of those skipped."""
    outcomes: dict[Path, T | UnreadableError] = {}

    def read(files: Iterable[Path]) -> list[T]:
        results = []
        for file in files:
            try:
                results.append(read_one(readers.open_source(file)))
                outcomes[file] = results[-1]
            except UnreadableError as error:
                outcomes[file] = error
        return results

    claims = {}
    if (step is not None or rank is not None) and len(listing.files) > 1:
        claims = {file: claim for file in listing.files if (claim := readers.claim_of(file))}
    others = read(file for file in listing.files if file not in claims)
    if claims:
        needed = skipping.needed(claims, list(map(ranks_in, others)), step, rank)
        # If the files that were needed are damaged, the rest say what the trace does have.
        if needed and not read(needed):
            read(file for file in claims if file not in outcomes)
    skipped = {file: claim for file, claim in claims.items() if file not in outcomes}
    return sound(listing, outcomes), skipped


def sound(listing: Listing, outcomes: Mapping[Path, T | StepstatsError]) -> dict[Path, T]:
    """The results of the files that could be read, in order. One bad file is only a warning."""
    ordered = {file: outcomes[file] for file in listing.files if file in outcomes}
    results = {file: one for file, one in ordered.items() if not isinstance(one, StepstatsError)}
    shapes = set(map(_shape, results))
    errors: list[StepstatsError] = []
    passed_over: list[StepstatsError] = []
    for file, error in ordered.items():
        if not isinstance(error, StepstatsError):
            continue
        if listing.is_one_file or not isinstance(error, UnreadableError):
            raise error
        if isinstance(error, NothingRecordedError | UnknownProducerError):
            passed_over.append(error)
        elif not isinstance(error, NotATraceError) or _was_a_trace(file, error, shapes):
            errors.append(error)
    if not results:
        kind = "folder" if listing.path.is_dir() else "archive"
        cause = "".join(f"; {warning}" for warning in listing.warnings[:1])
        empty = StepstatsError(f"{listing.path}: the {kind} holds no trace{cause}")
        if listing.logs:
            empty = OnlyALogError(f"{listing.path}: {ONLY_A_LOG}")
        raise [*errors, *passed_over, empty][0]
    listing.warnings.extend(f"left out {error}" for error in errors)
    return results


def _was_a_trace(file: Path, error: NotATraceError, shapes_of_traces: set[str]) -> bool:
    """Whether a file that no reader knows has lost its content, and is not just a stray one."""
    if output.rank_of_step_file(file) is not None:
        return True
    return isinstance(error, BlankError) and (
        readers.is_named_as_trace(file)
        or _shape(file) in shapes_of_traces
        or bool(ARCHIVE_NAME.fullmatch(file.name))
    )


def _shape(file: Path) -> str:
    """The same for rank-1.out and rank-12.out."""
    return re.sub(r"\d+", "0", file.name)
