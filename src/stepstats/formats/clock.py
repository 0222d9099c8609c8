"""Events' times: setting aside those that cannot be true, and finding the step of each."""

import polars as pl

from stepstats.trace import units

_HOUR_NS = 3600 * 10**9
_LATEST_NS = 2**62


def possible(events: pl.DataFrame, warnings: list[str]) -> pl.DataFrame:
    """The rows whose `start_ns` and `duration_ns` are sound. Warns with the count of the rest.

    An event is impossible if it has a negative duration, or lies more than an hour and more than
    twenty times the spread of the middle half outside that half, or starts at zero long before
    all others.
    """
    start, duration = pl.col("start_ns"), pl.col("duration_ns")
    kept = events.filter(start.is_between(0, _LATEST_NS), duration.is_between(0, _LATEST_NS // 2))
    starts = kept["start_ns"].filter(kept["start_ns"] > 0).sort()
    if len(starts):
        quarter = (len(starts) + 1) // 4
        early_ns, late_ns = starts[quarter], starts[-1 - quarter]
        margin_ns = min(max(_HOUR_NS, 20 * (late_ns - early_ns)), _LATEST_NS - 1)
        zero_is_unset = starts[0] > max(10**9, 10 * (late_ns - starts[0]))
        kept = kept.filter(
            start >= max(early_ns - margin_ns, int(zero_is_unset)),
            start + duration <= late_ns + margin_ns,
        )
    if dropped := len(events) - len(kept):
        warnings.append(f"set aside {units.count(dropped, 'event')} with impossible times")
    return kept


def step_at(times: pl.Series, steps: pl.DataFrame) -> pl.Series:
    """The last of `steps` that began by each time, or else the first. With no steps it is 0."""
    if steps.is_empty():
        return pl.zeros(len(times), pl.Int64, eager=True).alias("step")
    following = steps["start_ns"].search_sorted(times, side="right").cast(pl.Int64)
    return steps["step"].gather((following - 1).clip(lower_bound=0))
