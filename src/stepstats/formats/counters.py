"""Readings of a counter, as rows of the `counters` table."""

import polars as pl

from stepstats.formats import clock
from stepstats.trace.schema import conform

# What an allocator has taken from its device, used or not.
RESERVED = "reserved_bytes"


def changes(readings: pl.DataFrame, steps: pl.DataFrame | None = None) -> pl.DataFrame:
    """Each series' first reading in each step, and every one that differs from the one before.

    With the bounds of `steps`, a reading's step goes by its time.
    """
    if steps is not None:
        readings = readings.with_columns(step=clock.step_at(readings["time_ns"], steps))
    rows = conform("counters", readings).drop_nulls(["time_ns", "value"])
    value = pl.col("value")
    return (
        rows.filter(value.is_finite())
        .sort("time_ns", maintain_order=True)
        .filter(value.ne_missing(value.shift().over("step", "name", "device")))
    )


def reserved(events: pl.DataFrame, steps: pl.DataFrame | None = None) -> pl.DataFrame:
    """From rows with `device`, `time_ns` and `reserved_bytes`."""
    return changes(events.with_columns(name=pl.lit(RESERVED), value="reserved_bytes"), steps)
