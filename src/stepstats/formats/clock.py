"""Events' times: setting aside those that cannot be true, and finding the step of each."""

import numpy as np
import polars as pl

from stepstats.trace import units
from stepstats.trace.schema import end_ns

HOUR_NS = 3600 * 10**9
_LATEST_NS = 2**62


def possible(events: pl.DataFrame, warnings: list[str]) -> pl.DataFrame:
    """The rows whose `start_ns` and `duration_ns` are sound. Warns with the count of the rest.

    An event is impossible if it has a negative duration, or lies more than an hour and more than
    twenty times the spread of the middle half outside that half, or starts at zero long before
    all others.
    """
    start, duration = pl.col("start_ns"), pl.col("duration_ns")
    is_sound = start.is_between(0, _LATEST_NS) & duration.is_between(0, _LATEST_NS // 2)
    times = events.select("start_ns", "duration_ns")
    starts = times.filter(is_sound, start > 0)["start_ns"].to_numpy()
    if len(starts):
        quartiles = [quarter := (len(starts) + 1) // 4, -1 - quarter]
        early_ns, late_ns = np.partition(starts, quartiles)[quartiles].tolist()
        margin_ns = min(max(HOUR_NS, 20 * (late_ns - early_ns)), _LATEST_NS - 1)
        first_ns = int(starts.min())
        zero_is_unset = first_ns > max(10**9, 10 * (late_ns - first_ns))
        is_sound &= start >= max(early_ns - margin_ns, int(zero_is_unset))
        is_sound &= start + duration <= late_ns + margin_ns
    sound = times.select(is_sound.fill_null(False)).to_series()
    kept = events if sound.all() else events.filter(sound)
    if dropped := len(events) - len(kept):
        warnings.append(f"set aside {units.count(dropped, 'event')} with impossible times")
    return kept


def step_at(times: pl.Series, steps: pl.DataFrame) -> pl.Series:
    """The last of `steps` that began by each time, or else the first. With no steps it is 0."""
    if steps.is_empty():
        return pl.zeros(len(times), pl.Int64, eager=True).alias("step")
    following = steps["start_ns"].search_sorted(times, side="right").cast(pl.Int64)
    return steps["step"].gather((following - 1).clip(lower_bound=0))


def without_ranges_around_steps(
    events: pl.DataFrame, is_range: pl.Series, steps: pl.DataFrame
) -> pl.DataFrame:
    """A range around whole steps, such as an epoch, belongs to none of them."""
    ranges = events.select("start_ns", end_ns).with_row_index().filter(is_range)
    following = steps["start_ns"].search_sorted(ranges["start_ns"], side="right")
    next_end_ns = steps["end_ns"].extend_constant(None, 1).gather(following)
    around = ranges["index"].filter(ranges["end_ns"] >= next_end_ns)
    if around.is_empty():
        return events
    return events.filter(pl.repeat(True, len(events), eager=True).scatter(around, False))
