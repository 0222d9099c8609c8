"""Signs that a job's highest memory lay outside the steps that were recorded."""

import polars as pl

from stepstats.capture.window import DEVICE_PEAK, RISE_AFTER, RISE_BEFORE
from stepstats.trace import units
from stepstats.trace.model import Trace

MIN_DEVICE_SHARE = 0.01
# Resident memory also moves with imports and with the heap's layout.
MIN_RESIDENT_BYTES, MIN_RESIDENT_SHARE = 48 * 2**20, 0.1
_ADVICE = "; a job's peak often comes in loading, evaluation or saving"


def warnings(trace: Trace, step_peaks: pl.DataFrame) -> list[str]:
    """`step_peaks` has the rows of `peaks.by_step`. Of several ranks, the worst speaks."""
    # Only recordings have these counters, and other traces' tables are costly to build.
    if step_peaks.is_empty() or not trace.runs["run"].count():
        return []
    name, peak_bytes, value = pl.col("name"), pl.col("peak_bytes"), pl.col("value")
    recorded = step_peaks.group_by("rank", "device").agg(peak_bytes.max())
    excess_bytes = (
        # Before the window, the warm-up's own steps can have risen and fallen by a whole peak.
        pl.when(name.is_in([DEVICE_PEAK, RISE_BEFORE]))
        .then(value - peak_bytes)
        .when(name == RISE_AFTER)
        .then(value)
    )
    least_bytes = (
        pl.when(name == DEVICE_PEAK)
        .then(MIN_DEVICE_SHARE * peak_bytes)
        .otherwise((MIN_RESIDENT_SHARE * peak_bytes).clip(MIN_RESIDENT_BYTES))
    )
    higher = (
        trace.counters.join(recorded, on=["rank", "device"])
        .with_columns(excess_bytes=excess_bytes)
        .filter(pl.col("excess_bytes") > least_bytes)
        .sort(-pl.col("excess_bytes"), "rank", "device")
    )
    if higher.is_empty():
        return []
    row = higher.row(0, named=True)
    rank = f"on rank {row['rank']}, " if trace.steps["rank"].n_unique() > 1 else ""
    counted, seen = units.size(row["value"]), units.size(row["peak_bytes"])
    claims = {
        DEVICE_PEAK: f"{row['device']}'s own counter reached {counted} in this run, and the peak "
        f"of these steps is only {seen}",
        RISE_BEFORE: f"before these steps, the process's resident memory had a peak that stood "
        f"{counted} above its level at their start, and their peak is only {seen}",
        RISE_AFTER: f"after these steps, whose peak is {seen}, the process's resident memory "
        f"reached a peak that was {counted} higher",
    }
    return [rank + claims[row["name"]] + _ADVICE]
