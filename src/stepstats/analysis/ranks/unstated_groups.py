"""Who took part in a collective whose file names no group, as with gloo and older PyTorch.

Ranks that run the same calls are one group, unless their times show that they are several.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stepstats.trace.schema import end_ns

# What two clocks may be out by, once any fixed offset is allowed for, and their drift.
SLACK_NS, DRIFT = 1_000_000, 2e-4
# Groups that only a shared clock tells apart must agree on the time of the transfer itself, to
# this share of the longest wait.
TRANSFER_SHARE = 0.1
MIN_GROUP = 2

# A row per rank and a column per collective, with NaN where a rank lacks the step.
Times = NDArray[np.float64]
Labels = NDArray[np.intp]


def inferred(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The digest's collectives with a `team` for each, and the table of those groups."""
    rows = rows.drop("team").with_columns(calls=pl.len().over("rank", "step", "channel"))
    alike = ["channel", "calls"]
    several = rows.filter(pl.col("rank").n_unique().over(alike) >= 2 * MIN_GROUP)
    parts = [rows.select(*alike, "rank", part=pl.lit(0, pl.Int64)).clear()]
    parts += [_parts(same) for same in several.partition_by(alike)]
    rows = rows.join(pl.concat(parts), on=[*alike, "rank"], how="left")
    key = [*alike, "part"]
    sets = rows.group_by(key).agg(ranks=pl.col("rank").unique().sort())
    listed = pl.col("ranks").cast(pl.List(pl.String)).list.join(",")
    sets = sets.with_columns(team=pl.format("inferred {}", listed.rank("dense")))
    groups = sets.unique("team").select("team", pl.lit(None, pl.String).alias("name"), "ranks")
    return (
        rows.join(sets.drop("ranks"), on=key, nulls_equal=True),
        groups.with_columns(inferred=True),
    )


def _parts(rows: pl.DataFrame) -> pl.DataFrame:
    """For each rank of one channel, the number of the `part` that it belongs to."""
    start = pl.col("start_ns")
    row, column, start_ns, stop_ns = rows.select(
        row=pl.col("rank").rank("dense") - 1,
        column=pl.struct("step", "turn").rank("dense") - 1,
        start=start - start.min(),
        stop=end_ns - start.min(),
    )
    cells = row.to_numpy(), column.to_numpy()
    starts, ends = np.full((2, cells[0].max() + 1, cells[1].max() + 1), np.nan)
    starts[cells], ends[cells] = start_ns.to_numpy(), stop_ns.to_numpy()
    labels = _split(starts, ends, on_one_clock=True)
    if labels is None or not _transfers_agree(ends - starts, labels):
        labels = _split(starts, ends, on_one_clock=False)
    ranks = rows.select("channel", "calls", "rank").unique().sort("rank")
    return ranks.with_columns(part=pl.lit(0 if labels is None else pl.Series(labels), pl.Int64))


def _split(starts: Times, ends: Times, *, on_one_clock: bool) -> Labels | None:
    """A label for each rank, or None unless they fall into several groups of several ranks.

    The ranks of a group are all inside each collective at some instant. If no offset between two
    clocks makes that so, the two ranks are in different groups. A rank that could be in either of
    two groups is in the one that it leaves the collectives with.
    """
    slack_ns = SLACK_NS + DRIFT * (np.nanmax(ends[0]) - np.nanmin(starts[0]))
    distances: list[Times] = []
    is_placed = np.zeros(len(starts), bool)
    # The ranks that wait least leave the least room for doubt, so each group begins with one.
    for first in np.argsort(np.nanmean(ends - starts, axis=1), kind="stable"):
        if is_placed[first]:
            continue
        least_ns = np.fmax.reduce(starts[first] - ends, axis=1)
        most_ns = np.fmin.reduce(ends[first] - starts, axis=1)
        apart_ns = ends - ends[first]
        if on_one_clock:
            fits = (least_ns <= slack_ns) & (most_ns >= -slack_ns)
            distance_ns = np.fmax.reduce(np.abs(apart_ns), axis=1)
        else:
            fits = least_ns <= most_ns + slack_ns
            distance_ns = np.fmax.reduce(apart_ns, axis=1) - np.fmin.reduce(apart_ns, axis=1)
        if fits.sum() < MIN_GROUP:
            return None
        distances.append(np.where(fits, distance_ns, np.inf))
        is_placed |= fits
    labels: Labels = np.argmin(distances, axis=0)
    return labels if len(distances) > 1 and np.bincount(labels).min() >= MIN_GROUP else None


def _transfers_agree(durations: Times, labels: Labels) -> bool:
    """Two hosts whose clocks differ also look like two groups. But if they are one group, all the
    ranks of one host wait for the last of the other."""
    shortest = [np.fmin.reduce(durations[labels == label]) for label in np.unique(labels)]
    transfers_ns = [np.nanmedian(one) for one in shortest]
    longest_ns = np.nanmedian(np.fmax.reduce(durations))
    return bool(np.ptp(transfers_ns) <= SLACK_NS + TRANSFER_SHARE * longest_ns)
