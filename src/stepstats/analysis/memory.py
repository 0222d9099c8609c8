"""What held the memory at its peak."""

from typing import TypedDict, cast

import polars as pl

from stepstats.analysis.failure import Failure, failures
from stepstats.analysis.measures import peaks, unrecorded
from stepstats.analysis.measures.holders import (
    LARGEST_FIRST,
    Group,
    Holder,
    Place,
    buffers_of,
    groups,
    holders,
    levels_of,
    live_after,
    place,
    with_unexplained,
)
from stepstats.analysis.measures.resident import Resident, resident
from stepstats.trace.model import Trace

CHART_POINTS = 64
NOT_RECORDED = (
    "the trace has no memory records; `stepstats record` keeps them, as do PyTorch's profiler "
    "with profile_memory=True and TensorFlow with FULL_TRACE"
)


class Allocator(TypedDict):
    name: str
    device: str
    rank: int
    step: int
    peak_bytes: int
    baseline_bytes: int | None
    peak_ns: int | None
    peak_op: Place | None
    inferred: list[str]
    unexplained_bytes: int
    counter_doubt: str | None
    counter: str | None
    counter_peak_bytes: int | None
    reserved_bytes: int | None
    largest_free_bytes: int | None
    replayed_reserved_bytes: int | None
    private_bytes: int | None
    expandable: bool | None
    holders: list[Holder]
    by_category: list[Group]
    by_module: list[Group]
    by_line: list[Group]
    duration_ns: int | None
    chart_bytes: list[int]


class Memory(TypedDict):
    allocators: list[Allocator]
    resident: Resident
    out_of_memory: list[Failure]
    warnings: list[str]


def memory(trace: Trace) -> Memory:
    """Each allocator at its highest, in whichever step that was, largest first.

    Times count from the start of that step.
    """
    step_peaks = peaks.by_step(trace)
    highest = peaks.highest(step_peaks)
    caveats = unrecorded.warnings(trace, step_peaks) if highest else [NOT_RECORDED]
    return {
        "allocators": [at_peak(trace, peak) for peak in highest],
        "resident": resident(trace, step_peaks),
        "out_of_memory": failures(trace),
        "warnings": [*trace.warnings, *caveats],
    }


def at_peak(trace: Trace, peak: peaks.Peak, limit: int | None = None) -> Allocator:
    """What held the memory at a peak, and how the level moved in that step.

    `limit` is the most `holders` to list.
    """
    bounds = trace.steps.filter(rank=peak.rank, step=peak.step)
    start_ns, end_ns = bounds.select("start_ns", "end_ns").row(0)
    buffers = buffers_of(trace, peak.key).filter(live_after(peak.order))
    largest = buffers if limit is None else buffers.bottom_k(limit, by=LARGEST_FIRST)
    listed, held = (
        with_unexplained(rows, peak.unexplained_bytes)
        for rows in (holders(trace, largest, start_ns or 0), buffers)
    )
    inferred = ["holders"] if peak.inferred else []
    inferred += ["peak_bytes"] if peak.is_estimate else []
    if peak.baseline_known and (peak.baseline_inferred or peak.inferred):
        inferred += ["baseline_bytes"]
    levels = levels_of(trace, peak.key)
    return {
        "name": peak.allocator,
        "device": peak.device,
        "rank": peak.rank,
        "step": peak.step,
        "peak_bytes": peak.peak_bytes,
        # Frees of older buffers show part of a baseline even where the whole is not known.
        "baseline_bytes": peak.baseline_bytes if peak.baseline_known else None,
        "peak_ns": None if peak.time_ns is None else peak.time_ns - start_ns,
        "peak_op": place(trace, peak.op_id),
        "inferred": inferred,
        "unexplained_bytes": peak.unexplained_bytes,
        "counter_doubt": peak.counter_doubt,
        "counter": peak.counter,
        "counter_peak_bytes": peak.counter_peak_bytes,
        "reserved_bytes": peak.reserved_bytes,
        "largest_free_bytes": peak.largest_free_bytes,
        "replayed_reserved_bytes": peak.replayed_reserved_bytes,
        "private_bytes": peak.private_bytes,
        "expandable": peak.expandable,
        "holders": cast(list[Holder], listed[:limit].to_dicts()),
        "by_category": groups(held, "category"),
        "by_module": groups(held, "module"),
        "by_line": groups(held, "line"),
        "duration_ns": None if start_ns is None else end_ns - start_ns,
        "chart_bytes": _chart(levels, start_ns, end_ns) if len(levels) else [],
    }


def _chart(levels: pl.DataFrame, start_ns: int, end_ns: int) -> list[int]:
    """The most that was held in each of CHART_POINTS equal parts of the step."""
    held = pl.col("held_bytes")
    point = (pl.col("time_ns") - start_ns) / max(end_ns - start_ns, 1) * CHART_POINTS
    parts = levels.group_by(point=point.clip(0, CHART_POINTS - 1).cast(pl.Int64)).agg(
        most=held.max(), last=held.last()
    )
    carried = pl.col("last").forward_fill().shift().fill_null(levels["baseline_bytes"][0])
    return (
        pl.DataFrame({"point": range(CHART_POINTS)})
        .join(parts, on="point", how="left", maintain_order="left")
        .select(pl.max_horizontal("most", carried))
        .to_series()
        .to_list()
    )
