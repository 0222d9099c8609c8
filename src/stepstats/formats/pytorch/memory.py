"""PyTorch's memory events, which name an address, as buffers with lifetimes."""

import numpy as np
import polars as pl

from stepstats.dialects.pytorch.devices import allocator_name
from stepstats.formats import clock
from stepstats.trace import distinct, intervals, lifetimes

_NEVER_NS = 2**63 - 1
_PLACE = ["device", "address"]
HELD_COLUMNS = {
    "device": pl.String(),
    "address": pl.Int64(),
    "bytes": pl.Int64(),
    "category": pl.String(),
    "free_ns": pl.Int64(),
}


def to_buffers(
    events: pl.DataFrame, held: pl.DataFrame | None
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Allocations, each with its `address`, and allocators.

    `events` has `op_id`, `time_ns`, `device`, `address`, `delta_bytes`, `counter_bytes` and
    `reserved_bytes`, and ties in time in their true order. `held` (HELD_COLUMNS) is what existed
    before them, if that is known. An accelerator's counter gives its baseline in either case.
    """
    events = events.filter(pl.col("delta_bytes") != 0).sort("time_ns", maintain_order=True)
    counters = counters_of(events)
    census = pl.DataFrame(schema=HELD_COLUMNS) if held is None else held
    buffers = _paired(_with_unreported_frees(events, census), census)

    was_held = pl.col("alloc_ns").is_null()
    unnamed = (
        counters.join(
            buffers.filter(was_held).group_by("device").agg(pl.col("bytes").sum()),
            on="device",
            how="left",
        )
        .select(
            "device",
            bytes=pl.col("baseline_bytes") - pl.col("bytes").fill_null(0),
            label=pl.lit("held before the step" if held is None else "held outside Python tensors"),
        )
        .filter(pl.col("bytes") > 0)
        .sort("device")
    )
    allocator = allocator_name(pl.col("device"))
    buffers = pl.concat([buffers, unnamed], how="diagonal").with_columns(allocator=allocator)
    allocators = (
        buffers.select("allocator", "device")
        .unique(maintain_order=True)
        .join(counters, on="device", how="left", maintain_order="left")
        .with_columns(baseline_known=pl.col("baseline_bytes").is_not_null() | (held is not None))
    )
    return buffers, allocators


def in_steps(
    buffers: pl.DataFrame, allocators: pl.DataFrame, steps: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """For a run of several `steps`, in order: the first and last step in which each buffer is held.

    A step's memory runs from its `start_ns` to the next one's. Each step gets all the allocators.
    """
    buffers = buffers.with_columns(
        step=clock.step_at(buffers["alloc_ns"].fill_null(-_NEVER_NS), steps),
        last_step=clock.step_at(buffers["free_ns"].fill_null(_NEVER_NS), steps),
    )
    # The counters cover the whole run. `memory` shows them with the step of the highest peak.
    return buffers, allocators.drop("step", strict=False).join(steps.select("step"), how="cross")


def counters_of(events: pl.DataFrame) -> pl.DataFrame:
    """What each accelerator's allocator says of itself over these events.

    The CPU's counter carries bytes over from earlier profiles, and is not used.
    """
    delta = pl.col("delta_bytes")
    counter, reserved = pl.col("counter_bytes"), pl.col("reserved_bytes")
    needless = lifetimes.needless_growth(reserved, counter)
    return (
        events.filter(pl.col("device") != "CPU:0", counter.is_not_null())
        .group_by("device")
        .agg(
            baseline_bytes=(counter - delta).first(),
            counter_peak_bytes=pl.max_horizontal(counter.max(), (counter - delta).first()),
            reserved_bytes=reserved.max(),
            needless_growth_bytes=needless.cum_sum().max(),
            growth_op=pl.col("op_id").filter(needless > 0, needless == needless.max()).first(),
            counter=pl.lit("the caching allocator"),
        )
    )


def _with_unreported_frees(events: pl.DataFrame, census: pl.DataFrame) -> pl.DataFrame:
    """Add the frees that only the census saw, and number all events in order."""
    if census.is_empty():
        return events.with_columns(order=pl.int_range(pl.len()))
    first = events.unique(_PLACE, keep="first").select(*_PLACE, "delta_bytes", "time_ns")
    frees = (
        census.join(first, on=_PLACE, how="left")
        .filter(pl.col("delta_bytes").fill_null(1) > 0)
        # The census has its own clock, but a buffer is gone before its address is used again.
        .select(
            *_PLACE, delta_bytes=-pl.col("bytes"), time_ns=pl.min_horizontal("free_ns", "time_ns")
        )
        .drop_nulls("time_ns")
    )
    merged = pl.concat([frees.sort(_PLACE), events], how="diagonal")
    return merged.sort("time_ns", maintain_order=True).with_columns(order=pl.int_range(pl.len()))


def _paired(events: pl.DataFrame, census: pl.DataFrame) -> pl.DataFrame:
    delta = pl.col("delta_bytes")
    places = distinct.codes(events.select(_PLACE))
    by_place = intervals.grouped(places)
    # Whatever comes next at an address ends the buffer: its free, or if that was lost, a reuse.
    follows = np.flatnonzero(np.diff(places[by_place]) == 0)
    next_order, is_first = np.full(len(events), -1), np.ones(len(events), bool)
    next_order[by_place[follows]], is_first[by_place[follows + 1]] = by_place[follows + 1], False
    events = events.with_columns(next_order=intervals.as_links(next_order), is_first=is_first)
    events = events.with_columns(next_ns=pl.col("time_ns").gather("next_order"))
    # Orders are spread out so that a free which was lost fits in before the reuse.
    made = events.filter(delta > 0).select(
        *_PLACE,
        "op_id",
        bytes=delta,
        alloc_ns="time_ns",
        alloc_order=2 * pl.col("order") + 1,
        free_ns="next_ns",
        free_order=2 * pl.col("next_order"),
    )
    freed = events.filter(delta < 0, pl.col("is_first")).select(
        *_PLACE, freed_bytes=-delta, free_ns="time_ns", free_order=2 * pl.col("order")
    )
    # The CPU allocator can report the size of an earlier buffer. Accelerators round sizes up.
    size = pl.when(pl.col("device") == "CPU:0").then(pl.coalesce("bytes", "freed_bytes"))
    older = (
        census.drop("free_ns")
        .join(freed, on=_PLACE, how="full", coalesce=True)
        .with_columns(bytes=size.otherwise(pl.coalesce("freed_bytes", "bytes")))
        .drop("freed_bytes")
        .sort(_PLACE)
    )
    return pl.concat([older, made], how="diagonal")
