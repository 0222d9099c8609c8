"""Which ranks hold up the others of their team, which is a process group or a pipeline."""

import polars as pl

# A straggler is late by this share of the step, and by MIN_LATE_NS, in MOST_STEPS of the steps
# and in more of them than chance would give.
LATE_SHARE = 0.1
MIN_LATE_NS = 2_000_000
MOST_STEPS = 0.75
STEADY_SPREAD = 0.25
# With fewer steps than this, chance is hard to rule out, and the share is higher.
ENOUGH_STEPS = 5
LATE_SHARE_OF_FEW = 0.25
# At least this part of a rank's lateness must show in a group's own collectives.
SHARE_IN_GROUP = 0.25
# Only the slowest stage sets a pipeline's pace, along with any that has this part of its work.
SLOWEST_SHARE = 0.9

_TOGETHER = ["team", "step"]
_COLUMNS = ["team", "rank", "step", "step_ns", "usual_pause_ns", "own_ns", "late_ns"]


def in_groups(rows: pl.DataFrame) -> pl.DataFrame:
    """`rows` has each rank's whole `waiting_ns`, and the `team_waiting_ns` in one group.

    A rank that comes late to a group because it waited in another is not at fault, so it is the
    whole waiting that counts.
    """

    def less_than_typical(name: str) -> pl.Expr:
        return pl.col(name).quantile(0.5, "higher").over(_TOGETHER).cast(pl.Int64) - pl.col(name)

    overall, here = less_than_typical("waiting_ns"), less_than_typical("team_waiting_ns")
    return rows.with_columns(
        late_ns=pl.when(here >= overall * SHARE_IN_GROUP).then(overall).otherwise(here),
        own_ns=pl.col("step_ns") - pl.col("waiting_ns"),
    ).select(_COLUMNS)


def in_pipelines(rows: pl.DataFrame) -> pl.DataFrame:
    """`rows` has each stage's `work_ns`."""
    work = pl.col("work_ns")
    more_ns = work - lower_median(work).over(_TOGETHER).cast(pl.Int64)
    is_slowest = work >= work.max().over(_TOGETHER) * SLOWEST_SHARE
    rows = rows.drop_nulls("work_ns")
    return rows.with_columns(
        late_ns=pl.when(is_slowest).then(more_ns).otherwise(more_ns.clip(upper_bound=0)),
        own_ns=work,
    ).select(_COLUMNS)


def judged(rows: pl.DataFrame) -> pl.DataFrame:
    """For each `team` and `rank`, its `steps`, its mean `late_ns`, and whether it `is_late` by
    much, time after time. The latest comes first."""
    has_enough = pl.col("step").n_unique().over("team") >= ENOUGH_STEPS
    share = pl.when(has_enough).then(LATE_SHARE).otherwise(LATE_SHARE_OF_FEW)
    late, bar, own_ns = pl.col("late_ns"), pl.col("bar_ns"), pl.col("own_ns")
    rows = rows.with_columns(
        bar_ns=(pl.col("step_ns").median().over(_TOGETHER) * share).clip(lower_bound=MIN_LATE_NS),
        slower_ns=own_ns - lower_median(own_ns).over(_TOGETHER),
    )
    # A recorder that saves between steps makes each rank late by a varying amount. A rank's own
    # time within the step is not affected, so it holds up the others if that time is longer than
    # theirs, either steadily or while it is also late. If its own time is no longer than theirs,
    # it must be late by more than a whole pause between steps.
    slower = pl.col("slower_ns")
    steady = slower.std() < slower.mean() * STEADY_SPREAD
    held_up = ((slower > bar) & (steady | (late > bar))) | (late > bar + pl.col("usual_pause_ns"))
    # By chance a rank is late in half of the steps. It must beat that by two standard deviations,
    # or where there are too few steps for that, be late in all.
    count = pl.col("steps")
    needed = (count / 2 + count.sqrt()).clip(count * MOST_STEPS, count)
    return (
        rows.group_by("team", "rank")
        .agg(late.mean(), bar.mean(), steps=pl.len(), times=held_up.sum())
        .select(
            "team",
            "rank",
            "steps",
            late.round().cast(pl.Int64),
            is_late=(pl.col("times") >= needed) & (late > bar),
        )
        .sort(-late, "rank", "team")
    )


def lower_median(values: pl.Expr) -> pl.Expr:
    """Of two ranks, the quicker is the typical one."""
    return values.quantile(0.5, "lower")
