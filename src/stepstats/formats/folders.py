"""How the traces in a folder relate: one after another, side by side, or the same work twice."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from stepstats.formats import step_finding
from stepstats.formats.source import NSIGHT_FORMAT, Claim
from stepstats.trace.intervals import reached_ns
from stepstats.trace.joining import with_key
from stepstats.trace.model import Trace

# Any time since 2001, on a clock that hosts share.
_EPOCH_NS = 10**18
# Both producers name a file after its worker. PyTorch adds the time, for each window.
_WORKER = re.compile(r"(.+)\.(?:\d+\.pt\.trace\.json|xplane\.pb)(?:\.gz)?")


class _Step(NamedTuple):
    start_ns: int
    end_ns: int
    rank: int
    number: int
    path: Path


class Outline(NamedTuple):
    """What it takes to place a file among others, which is little enough to keep for thousands."""

    format: str
    steps: pl.DataFrame
    runs: frozenset[str | None]
    has_ops: bool
    allocations: int
    # Of its ops and of its buffers, to know a copy by.
    hashes: tuple[int, ...]
    # What has been added to the ranks that it states.
    rank_shift: int = 0


_Outlines = dict[Path, Outline]


def outline(trace: Trace) -> Outline:
    ops = trace.ops.select("start_ns", "duration_ns", "lane")
    sizes = trace._buffers.rows.select("alloc_ns", "bytes")
    return Outline(
        trace.format,
        trace.steps,
        frozenset(trace.runs["run"]),
        has_ops=len(ops) > 0,
        allocations=len(trace._buffers),
        hashes=tuple(int(rows.hash_rows().sum()) for rows in (ops, sizes)),
    )


def arranged(
    traces: dict[Path, Trace], warnings: list[str], skipped: Iterable[Claim] = ()
) -> dict[Path, Trace]:
    """The traces as `placed` has them."""
    if len(traces) < 2:
        return traces
    files = placed({path: outline(trace) for path, trace in traces.items()}, warnings, skipped)
    return {
        path: with_key(traces[path], rank=pl.col("rank") + file.rank_shift)
        if file.rank_shift
        else traces[path]
        for path, file in files.items()
    }


def placed(files: _Outlines, warnings: list[str], skipped: Iterable[Claim] = ()) -> _Outlines:
    """Without the files that repeat others, and with a rank for each worker that had none."""
    files = _without_copies(files, warnings)
    files = _without_other_formats(files, warnings)
    files = _with_machines(files, warnings)
    return _with_ranks(files, warnings, {claim.rank for claim in skipped})


def is_one_job(trace: Trace) -> bool:
    """Of the distinct steps of several files: whether `arranged` would leave those as they are."""
    steps = trace.steps.drop_nulls(["start_ns", "end_ns"]).sort("start_ns", "end_ns")
    overlaps = steps.select((pl.col("start_ns") < reached_ns).over("rank").any()).item()
    return not overlaps or (_is_recorded(steps) and trace.runs["rank"].is_unique().all())


def _shifted(file: Outline, ranks: int) -> Outline:
    steps = file.steps.with_columns(pl.col("rank") + ranks)
    return file._replace(steps=steps, rank_shift=file.rank_shift + ranks)


def _has_own_clock(file: Outline) -> bool:
    """Whether its times tell it from another. A RunMetadata that a tool made may start anywhere."""
    return file.format != "RunMetadata" or (file.steps["start_ns"] > _EPOCH_NS).any()


def _without_copies(files: _Outlines, warnings: list[str]) -> _Outlines:
    firsts: dict[Hashable, Path] = {}
    for path, file in files.items():
        content = (file.format, *file.steps.rows(), *file.hashes) if _has_own_clock(file) else path
        if firsts.setdefault(content, path) != path:
            warnings.append(f"left out {path}: it is a copy of {firsts[content].name}")
    return {path: files[path] for path in firsts.values()}


def _without_other_formats(files: _Outlines, warnings: list[str]) -> _Outlines:
    """A step is often saved twice, as a RunMetadata and as its timeline. Keep the fuller one."""
    twins: dict[Path, list[tuple[int, Path]]] = defaultdict(list)
    for one, other in _simultaneous(files):
        if files[one.path].format != files[other.path].format and one.start_ns > _EPOCH_NS:
            twins[one.path].append((one.number, other.path))
            twins[other.path].append((other.number, one.path))

    def fullness(path: Path) -> tuple[bool, int, int]:
        file = files[path]
        return "timeline" not in file.format.lower(), len(file.steps), file.allocations

    kept = dict(files)
    for path in sorted(twins, key=fullness):
        repeated = {step: other for step, other in twins[path] if other in kept}
        if len(repeated) == len(files[path].steps):
            del kept[path]
            warnings.append(f"left out {path}: {min(repeated.values()).name} covers the same time")
    for path in twins:
        for twin in sorted({twin for _, twin in twins[path] if path in kept and twin in kept}):
            if path < twin:
                warnings.append(f"{path} and {twin} overlap in time, so some work counts twice")
    return kept


def _with_machines(files: _Outlines, warnings: list[str]) -> _Outlines:
    """Nsight Systems writes a file for each machine, whose processes we number from 0."""
    machines = {
        path: file
        for path, file in files.items()
        if file.format == NSIGHT_FORMAT and file.steps["rank"].n_unique() > 1
    }
    together = {step.path for pair in _simultaneous(machines) for step in pair}
    moved, first_rank = {}, 0
    for path in filter(together.__contains__, machines):
        moved[path] = _shifted(files[path], first_rank)
        first_rank += files[path].steps["rank"].n_unique()
    if moved:
        warnings.append("files that overlap in time are read as machines, in order of their names")
    return files | moved


def _with_ranks(files: _Outlines, warnings: list[str], skipped_ranks: set[int]) -> _Outlines:
    """Workers that claim one rank and ran at the same time are not steps of each other."""
    ranks = {path: file.steps["rank"].unique().to_list() for path, file in files.items()}
    workers = {path: (_worker(path), own[0]) for path, own in ranks.items() if len(own) == 1}
    pairs = [
        (one.path, other.path)
        for one, other in _simultaneous(files)
        if files[one.path].format == files[other.path].format
        # Messages that start at the very same instant were given that time by a tool.
        and (files[one.path].format != "RunMetadata" or one.start_ns != other.start_ns)
        # A server's steps overlap.
        and not (one.number != other.number and _of_one_run(files[one.path], files[other.path]))
    ]
    # The hosts of one profile share its folder, whatever their clocks say.
    hosts = [p for p in workers if p.parent.parent.name == "profile" and _WORKER.fullmatch(p.name)]
    pairs += [(one, other) for one in hosts for other in hosts if one.parent == other.parent]
    beside = defaultdict(set)
    for one, other in pairs:
        if one in workers and other in workers and workers[one] != workers[other]:
            beside[workers[one]].add(workers[other])
            beside[workers[other]].add(workers[one])

    claimed = skipped_ranks.union(*ranks.values())
    given: dict[tuple[str, int], int] = {}
    for worker in dict.fromkeys(workers.values()):
        taken = {given.get(other) for other in beside[worker]}
        rank = worker[1]
        while rank in taken or (rank != worker[1] and rank in claimed):
            rank += 1
        given[worker] = rank
    moved = {path: given[worker] for path, worker in workers.items() if given[worker] != worker[1]}
    if moved:
        path, rank = next(iter(moved.items()))
        warnings.append(
            "files that overlap in time and have no rank of their own are read as ranks, in the "
            f"order of their names: {path.name} is rank {rank}"
        )
    return files | {path: _shifted(files[path], n - ranks[path][0]) for path, n in moved.items()}


def _of_one_run(one: Outline, other: Outline) -> bool:
    return _is_recorded(one.steps) and _is_recorded(other.steps) and one.runs == other.runs


def _is_recorded(steps: pl.DataFrame) -> bool:
    """Converted steps name no run, but how they were told apart shows if we recorded them."""
    return not steps["boundary"].is_in(step_finding.BOUNDARIES).fill_null(True).any()


def _worker(path: Path) -> str:
    named = _WORKER.fullmatch(path.name)
    if named and (path.parent.parent.name == "profile" or ".pt." in path.name):
        return named[1]
    return str(path)


def _simultaneous(files: _Outlines) -> Iterator[tuple[_Step, _Step]]:
    """Pairs of steps of one rank, from different files, that overlap in time."""
    steps = sorted(
        _Step._make((*row, path))
        for path, file in files.items()
        if file.has_ops and _has_own_clock(file)
        for row in file.steps.select("start_ns", "end_ns", "rank", "step").drop_nulls().rows()
    )
    running: dict[int, list[_Step]] = defaultdict(list)
    for step in steps:
        others = [other for other in running[step.rank] if other.end_ns > step.start_ns]
        yield from ((other, step) for other in others if other.path != step.path)
        running[step.rank] = [*others, step]
