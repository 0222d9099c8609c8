"""The most that each allocator held in each step, and which allocator is the scarcest."""

from dataclasses import dataclass, fields

import polars as pl

from stepstats.analysis.measures.holders import AllocatorKey
from stepstats.dialects.allocators import holds_host_memory
from stepstats.trace.model import Trace
from stepstats.trace.schema import ALLOCATOR_KEY

# An allocator, whatever the step.
ACROSS_STEPS = ["rank", "allocator", "device"]


@dataclass(frozen=True)
class Peak:
    """One allocator at its highest in one step."""

    rank: int
    step: int
    allocator: str
    device: str
    peak_bytes: int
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

    @property
    def key(self) -> AllocatorKey:
        return AllocatorKey(self.rank, self.step, self.allocator, self.device)


def by_step(trace: Trace) -> pl.DataFrame:
    """A row with the fields of Peak for each allocator and step that has buffers, highest first."""
    held = pl.col("held_bytes")
    tops = (
        trace.buffers.levels.filter(held > pl.col("baseline_bytes"))
        .group_by(ALLOCATOR_KEY)
        .agg(pl.col("held_bytes", "order", "time_ns", "op_id").get(held.arg_max()))
    )
    return (
        trace.allocators.join(trace.buffers.baselines, on=ALLOCATOR_KEY)
        .join(tops, on=ALLOCATOR_KEY, how="left")
        .with_columns(peak_bytes=pl.coalesce(held, "baseline_bytes"))
        .sort(-pl.col("peak_bytes"), *ALLOCATOR_KEY)
        .select(field.name for field in fields(Peak))
    )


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
