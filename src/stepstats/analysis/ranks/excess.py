"""What a straggler spends its extra time on."""

from typing import TypedDict, cast

import polars as pl

from stepstats.trace.schema import STEP_KEY

# At most so many of each kind, each this share of the rank's lateness.
EXCESS_ROWS = 3
EXCESS_SHARE = 0.1
BETWEEN_STEPS = "between steps"

_ACTIVITY = ["on", "by", "name"]


class Excess(TypedDict):
    on: str
    by: str
    name: str
    time_ns: int
    typical_ns: int


def over_typical(
    steps: pl.DataFrame, activities: pl.DataFrame, stragglers: pl.DataFrame
) -> dict[int, list[Excess]]:
    """Where each straggler spends more time per step than the median rank of `steps`."""
    time = pl.col("time_ns")
    counts = steps.group_by("rank").agg(steps=pl.len())
    pauses = (
        steps.group_by("rank")
        .agg(time_ns=pl.col("pause_ns").mean())
        .drop_nulls()
        .with_columns(on=pl.lit("host"), by=pl.lit("gap"), name=pl.lit(BETWEEN_STEPS))
    )
    means = (
        activities.join(steps, on=STEP_KEY, how="semi")
        .group_by("rank", *_ACTIVITY)
        .agg(time.sum())
        .join(counts, on="rank")
        .select("rank", *_ACTIVITY, time / pl.col("steps"))
    )
    means = pl.concat([means, pauses], how="diagonal").with_columns(time.round().cast(pl.Int64))
    # Ranks with no row spent no time there, and come first in the order.
    middle = (len(counts) - 1) // 2 - (len(counts) - pl.len().cast(pl.Int64))
    typical = means.group_by(_ACTIVITY).agg(
        typical_ns=time.sort().get(middle.clip(lower_bound=0)) * (middle >= 0)
    )
    more_ns = time - pl.col("typical_ns")
    found = (
        means.join(stragglers.select("rank", "late_ns"), on="rank")
        .join(typical, on=_ACTIVITY)
        .filter(more_ns >= pl.col("late_ns") * EXCESS_SHARE)
        .sort(-more_ns, *_ACTIVITY)
        .filter(pl.int_range(pl.len()).over("rank", "by") < EXCESS_ROWS)
    )
    return {
        rank: cast(list[Excess], rows.select(list(Excess.__annotations__)).to_dicts())
        for (rank,), rows in found.group_by("rank")
    }
