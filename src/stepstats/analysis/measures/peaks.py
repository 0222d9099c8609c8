"""The most that each allocator held in each step, and which allocator is the scarcest.

Where lifetimes are only inferred, a counter of the runtime's outranks them. The peak is then the
counter's, and differs from the sum of the buffers by an unexplained part.
"""

from dataclasses import dataclass, fields

import polars as pl

from stepstats.analysis.measures.holders import AllocatorKey
from stepstats.dialects.allocators import holds_host_memory
from stepstats.dialects.counters import is_whole_peak
from stepstats.trace.model import Trace
from stepstats.trace.schema import ALLOCATOR_KEY

# An allocator, whatever the step.
ACROSS_STEPS = ["rank", "allocator", "device"]
_OF_COUNTERS = ["counter_peak_bytes", "counted_bytes", "counted_op", "counter_doubt"]


@dataclass(frozen=True)
class Peak:
    """One allocator at its highest in one step."""

    rank: int
    step: int
    allocator: str
    device: str
    peak_bytes: int
    # Whether a counter gave `peak_bytes` in full, though lifetimes are inferred.
    counted: bool
    # `peak_bytes`, less the buffers that are live at `order`. It is negative if they take more.
    unexplained_bytes: int
    # The peak of the buffers alone.
    buffers_peak_bytes: int
    baseline_bytes: int
    # The event that reached the peak. These are None if the step never rose above its baseline.
    order: int | None
    time_ns: int | None
    op_id: int | None
    # As in the table `allocators`.
    baseline_known: bool
    baseline_inferred: bool
    inferred: bool
    counter: str | None
    counter_peak_bytes: int | None
    reserved_bytes: int | None
    largest_free_bytes: int | None
    counter_doubt: str | None
    planned_bytes: int | None
    planned_held_bytes: int | None
    unplanned_bytes: int | None
    replayed_reserved_bytes: int | None
    private_bytes: int | None
    expandable: bool | None

    @property
    def is_estimate(self) -> bool:
        return (self.inferred or self.baseline_inferred) and not self.counted

    @property
    def is_lower_bound(self) -> bool:
        return not (self.baseline_known or self.counted)

    @property
    def key(self) -> AllocatorKey:
        return AllocatorKey(self.rank, self.step, self.allocator, self.device)


def by_step(trace: Trace, with_counters: bool = True) -> pl.DataFrame:
    """A row with the fields of Peak for each allocator and step that has buffers, highest first."""
    held = pl.col("held_bytes")
    tops = (
        trace._buffers.levels.filter(held > pl.col("baseline_bytes"))
        .group_by(ALLOCATOR_KEY)
        .agg(pl.col("held_bytes", "order", "time_ns", "op_id").get(held.arg_max()))
    )
    rows = (
        trace.allocators.join(trace._buffers.baselines, on=ALLOCATOR_KEY)
        .join(tops, on=ALLOCATOR_KEY, how="left")
        .with_columns(buffers_peak_bytes=pl.coalesce(held, "baseline_bytes"))
    )
    if not with_counters:
        rows = rows.with_columns(pl.when(False).then(pl.col(_OF_COUNTERS)))
    peak, counted = pl.col("peak_bytes"), pl.col("counted")
    # A counter that speaks of only some steps was not passed in the others.
    ceiling = pl.when(counted).then(peak).max().over(ACROSS_STEPS)
    return (
        _at_counted_op(trace, _with_counters(rows))
        .with_columns(unexplained_bytes=peak - pl.coalesce(held, "baseline_bytes"))
        .sort(-pl.min_horizontal(peak, ceiling), ~counted, *ALLOCATOR_KEY)
        .select(field.name for field in fields(Peak))
    )


def _with_counters(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `peak_bytes` and `counted`. A counter that may miss some of a peak can only raise it."""
    stated, own = pl.col("counted_bytes"), pl.col("buffers_peak_bytes")
    counter = pl.when("inferred").then(pl.coalesce(stated, "counter_peak_bytes"))
    is_whole = (
        pl.when(stated.is_null())
        .then(is_whole_peak(pl.col("counter")))
        .otherwise(pl.col("counter_doubt").ne_missing("hidden"))
    )
    counted = counter.is_not_null() & is_whole
    return rows.with_columns(
        counted=counted,
        peak_bytes=pl.when(counted).then(counter).otherwise(pl.max_horizontal(counter, own)),
    )


def _at_counted_op(trace: Trace, rows: pl.DataFrame) -> pl.DataFrame:
    """Move a peak to the op at which the counter reached it, where that is known."""
    if not rows["counted_op"].count():
        return rows
    moved = rows.drop_nulls("counted_op").drop("held_bytes", "order")
    moved = moved.with_columns(
        op_id="counted_op", time_ns=trace.ops["start_ns"].gather(moved["counted_op"])
    )
    levels = trace._buffers.levels.select(*ALLOCATOR_KEY, "time_ns", "held_bytes", "order")
    moved = moved.sort("time_ns").join_asof(
        levels.sort("time_ns", "order"), on="time_ns", by=ALLOCATOR_KEY, check_sortedness=False
    )
    return pl.concat([rows.filter(pl.col("counted_op").is_null()), moved.select(rows.columns)])


def listed(rows: pl.DataFrame) -> list[Peak]:
    """Rows of `by_step`, one by one."""
    return [Peak(**row) for row in rows.iter_rows(named=True)]


def highest(rows: pl.DataFrame) -> list[Peak]:
    """Of the rows of `by_step`, each allocator's highest. Of equal steps, it is the earliest."""
    return listed(rows.unique(ACROSS_STEPS, keep="first", maintain_order=True))


def scarcest_first(rows: pl.DataFrame) -> pl.DataFrame:
    """Rows of `by_step`, with accelerators before the host and otherwise in the same order.

    It is an accelerator's memory that runs out, even where the host holds more.
    """
    return rows.sort(holds_host_memory(pl.col("allocator"), pl.col("device")), maintain_order=True)


def scarcest(rows: pl.DataFrame) -> Peak | None:
    """The first of `scarcest_first`, or None if there are no rows."""
    return next(iter(listed(scarcest_first(rows).head(1))), None)
