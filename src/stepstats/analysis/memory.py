"""What held the memory at its peak."""

from typing import Any, TypedDict, cast

import polars as pl

from stepstats.trace import lifetimes
from stepstats.trace.model import Trace
from stepstats.trace.schema import ALLOCATOR_KEY

CHART_POINTS = 64
NOT_RECORDED = (
    "the trace has no memory records; `stepstats record` keeps them, as do PyTorch's profiler "
    "with profile_memory=True and TensorFlow with FULL_TRACE"
)


class Place(TypedDict):
    """An op, and where in the model it is."""

    node: str | None
    op: str | None
    module: str | None
    line: str | None
    phase: str | None


class Holder(Place):
    bytes: int
    category: str | None
    label: str | None
    dtype: str | None
    shape: list[int] | None
    alloc_ns: int | None
    free_ns: int | None


class Group(TypedDict):
    name: str | None
    bytes: int
    count: int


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
    counter: str | None
    counter_peak_bytes: int | None
    reserved_bytes: int | None
    largest_free_bytes: int | None
    holders: list[Holder]
    by_category: list[Group]
    by_module: list[Group]
    by_line: list[Group]
    duration_ns: int | None
    chart_bytes: list[int]


class Memory(TypedDict):
    allocators: list[Allocator]
    warnings: list[str]


def memory(trace: Trace) -> Memory:
    """Each allocator at its highest, in whichever step that was, largest first.

    Times count from the start of that step.
    """
    levels = lifetimes.levels(trace.allocations)
    highest = peaks(trace, levels).unique(
        ["rank", "allocator", "device"], keep="first", maintain_order=True
    )
    return {
        "allocators": [_allocator(trace, levels, peak) for peak in highest.iter_rows(named=True)],
        "warnings": [*trace.warnings, *([] if len(highest) else [NOT_RECORDED])],
    }


def peaks(trace: Trace, levels: pl.DataFrame) -> pl.DataFrame:
    """`allocators` with `baseline_bytes`, `peak_bytes` and the event that set it, highest first.

    That event's `order`, `time_ns` and `op_id` are null where the step never rose.
    """
    size = pl.col("bytes").filter(lifetimes.held_before).sum()
    baselines = trace.allocations.group_by(ALLOCATOR_KEY).agg(baseline_bytes=size)
    tops = (
        levels.filter(pl.col("held_bytes") > pl.col("baseline_bytes"))
        .group_by(ALLOCATOR_KEY)
        .agg(pl.col("held_bytes", "order", "time_ns", "op_id").get(pl.col("held_bytes").arg_max()))
    )
    return (
        trace.allocators.join(baselines, on=ALLOCATOR_KEY)
        .join(tops, on=ALLOCATOR_KEY, how="left")
        .with_columns(peak_bytes=pl.coalesce("held_bytes", "baseline_bytes"))
        .sort(-pl.col("peak_bytes"), *ALLOCATOR_KEY)
    )


def in_allocator(key: dict[str, Any]) -> pl.Expr:
    return pl.all_horizontal(pl.col(name) == key[name] for name in ALLOCATOR_KEY)


def live_after(order: int | None) -> pl.Expr:
    """The buffers that are held just after an event, or for None as the step begins."""
    if order is None:
        return lifetimes.held_before
    return (pl.col("alloc_order") <= order).fill_null(True) & (
        pl.col("free_order") > order
    ).fill_null(True)


def holders(trace: Trace, buffers: pl.DataFrame, start_ns: int) -> pl.DataFrame:
    """Rows of `allocations` as Holders, largest first."""
    shapes = trace.tensors.filter(pl.col("allocation").is_in(buffers["id"].implode()))
    shapes = shapes.unique("allocation", keep="first").select("dtype", "shape", id="allocation")
    makers = trace.ops.select(pl.col("node", "op", "phase").gather(buffers["op_id"]))
    return (
        buffers.hstack(makers)
        .join(shapes, on="id", how="left")
        .sort(-pl.col("bytes"), "label", "id")
        .with_columns(pl.col("alloc_ns", "free_ns") - start_ns)
        .select("bytes", *(name for name in Holder.__annotations__ if name != "bytes"))
    )


def place(trace: Trace, op_id: int | None) -> Place | None:
    if op_id is None:
        return None
    return cast(Place, trace.ops.select(list(Place.__annotations__)).row(op_id, named=True))


def groups(held: pl.DataFrame, column: str) -> list[Group]:
    sums = held.group_by(name=column).agg(pl.col("bytes").sum(), count=pl.len())
    return cast(list[Group], sums.sort(-pl.col("bytes"), "name").to_dicts())


def _allocator(trace: Trace, levels: pl.DataFrame, peak: dict[str, Any]) -> Allocator:
    bounds = trace.steps.filter(rank=peak["rank"], step=peak["step"])
    start_ns, end_ns = bounds.select("start_ns", "end_ns").row(0)
    buffers = trace.allocations.filter(in_allocator(peak), live_after(peak["order"]))
    held = holders(trace, buffers, start_ns or 0)
    inferred = ["holders"] if peak["inferred"] else []
    if peak["baseline_inferred"] or peak["inferred"]:
        inferred += ["peak_bytes", *(["baseline_bytes"] if peak["baseline_known"] else [])]
    own_levels = levels.filter(in_allocator(peak))
    return {
        "name": peak["allocator"],
        "device": peak["device"],
        "rank": peak["rank"],
        "step": peak["step"],
        "peak_bytes": peak["peak_bytes"],
        # Frees of older buffers show part of a baseline even where the whole is not known.
        "baseline_bytes": peak["baseline_bytes"] if peak["baseline_known"] else None,
        "peak_ns": None if peak["time_ns"] is None else peak["time_ns"] - start_ns,
        "peak_op": place(trace, peak["op_id"]),
        "inferred": inferred,
        "counter": peak["counter"],
        "counter_peak_bytes": peak["counter_peak_bytes"],
        "reserved_bytes": peak["reserved_bytes"],
        "largest_free_bytes": peak["largest_free_bytes"],
        "holders": cast(list[Holder], held.to_dicts()),
        "by_category": groups(held, "category"),
        "by_module": groups(held, "module"),
        "by_line": groups(held, "line"),
        "duration_ns": None if start_ns is None else end_ns - start_ns,
        "chart_bytes": _chart(own_levels, start_ns, end_ns) if len(own_levels) else [],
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
