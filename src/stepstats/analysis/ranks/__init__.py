"""How the ranks of a job compare, and which of them the others wait for.

No time on one rank is ever compared with a time on another: only durations are.
"""

from collections.abc import Sequence
from typing import TypedDict, cast

import polars as pl

from stepstats.analysis.measures import missing_kernels
from stepstats.analysis.ranks.digest import Digest
from stepstats.trace import intervals, units
from stepstats.trace.schema import STEP_KEY
from stepstats.trace.steps import follows_previous

# A straggler is late by this share of the step, and by MIN_LATE_NS, in MOST_STEPS of the steps
# and in more of them than chance would give.
LATE_SHARE = 0.1
MIN_LATE_NS = 2_000_000
MOST_STEPS = 0.75
STEADY_SPREAD = 0.25
# With fewer steps than this, chance is hard to rule out, and the share is higher.
ENOUGH_STEPS = 5
LATE_SHARE_OF_FEW = 0.25
# What a straggler was doing: at most so many of each kind, each this share of its lateness.
EXCESS_ROWS = 3
EXCESS_SHARE = 0.1
BETWEEN_STEPS = "between steps"

_MEANS = ("step_ns", "compute_ns", "communication_ns", "overlap_ns", "waiting_ns", "late_ns")
_ACTIVITY = ["on", "by", "name"]


class Excess(TypedDict):
    on: str
    by: str
    name: str
    time_ns: int
    typical_ns: int


class Rank(TypedDict):
    """Times are means per step. The lists by step follow the answer's `steps`."""

    rank: int
    steps: int
    step_ns: int | None
    compute_ns: int | None
    communication_ns: int | None
    overlap_ns: int | None
    waiting_ns: int | None
    late_ns: int | None
    peak_bytes: int | None
    peak_device: str | None
    peak_is_lower_bound: bool | None
    inferred: list[str]
    waiting_by_step_ns: list[int | None]
    compute_by_step_ns: list[int | None]
    excess: list[Excess]


class Ranks(TypedDict):
    steps: list[int]
    matched_steps: list[int]
    ranks: list[Rank]
    stragglers: list[int]
    # The stragglers, and in an answer about a single step, all that were late in it.
    late_ranks: list[int]
    warnings: list[str]


def compare(job: Digest, warnings: Sequence[str] = (), step: int | None = None) -> Ranks:
    notes = [*warnings, *missing_kernels.warnings_from(job.steps)]
    pause_ns = (pl.col("start_ns") - pl.col("end_ns").shift()).clip(lower_bound=0)
    steps = job.steps.sort(STEP_KEY).with_columns(
        step_ns=intervals.length_ns,
        pause_ns=pl.when(follows_previous).then(pause_ns).over("rank"),
    )
    # The pause before a rank's first step is not in the trace, so all steps go by the usual one.
    steps = steps.with_columns(usual_pause_ns=_lower_median(pl.col("pause_ns")).fill_null(0))
    _note_absences(steps, notes)
    waits = _waits(steps, job.collectives, notes)
    steps = steps.join(waits, on=STEP_KEY, how="left", maintain_order="left").with_columns(
        late_ns=pl.col("waiting_ns").quantile(0.5, "higher").over("step").cast(pl.Int64)
        - pl.col("waiting_ns")
    )
    matched = steps.drop_nulls("waiting_ns")
    late = _late_ranks(matched)
    count = matched["step"].n_unique()
    # Some rank is last in any one step, so it takes more steps than one to make a straggler.
    stragglers = late["rank"].to_list() if count > 1 else []
    if 0 < count < ENOUGH_STEPS:
        notes.append(
            f"with only {units.count(count, 'step')} to go by, a rank can be late by chance; "
            f"record at least {ENOUGH_STEPS}"
        )
    if step is not None:
        steps, matched = steps.filter(step=step), matched.filter(step=step)
        late = _late_ranks(matched)
        stragglers = [rank for rank in late["rank"] if rank in stragglers]
    rows = _rows(steps)
    excess = _excess(matched, job.activities, late)
    for row in rows:
        row["excess"] = excess.get(row["rank"], [])
    return {
        "steps": steps["step"].unique().sort().to_list(),
        "matched_steps": matched["step"].unique().sort().to_list(),
        "ranks": rows,
        "stragglers": stragglers,
        "late_ranks": late["rank"].to_list(),
        "warnings": notes,
    }


def _note_absences(steps: pl.DataFrame, notes: list[str]) -> None:
    present = steps["rank"].unique().sort()
    if len(present) == 1:
        notes.append("there is only one rank; give a folder with the traces of all ranks")
        return
    if absent := present[-1] + 1 - len(present):
        notes.append(
            f"of ranks 0 to {present[-1]}, {absent:,} had no trace, and the others may wait for "
            "one of those"
        )
    partial = steps.group_by("step").len().filter(pl.col("len") < len(present))["step"]
    if len(partial):
        notes.append(f"not every rank has {_listed(partial)}")


def _waits(steps: pl.DataFrame, collectives: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """`waiting_ns` for each rank in the steps whose collectives line up.

    All ranks leave a collective together. So the shortest is that of the last to arrive, and
    each other rank waited for as long as its own is longer.
    """
    present = steps.group_by("step").agg(ranks=pl.len()).filter(pl.col("ranks") > 1)
    one = ["step", "channel", "turn"]
    collectives = collectives.join(present, on="step").with_columns(
        complete=pl.len().over(one) == pl.col("ranks")
    )
    refused = collectives.filter(~pl.col("complete"))["step"].unique()
    if len(refused):
        notes.append(
            f"the ranks did not run the same collectives in {_listed(refused)}, so waiting is "
            "not known there"
        )
    elif collectives.is_empty() and len(present):
        notes.append(
            "the traces have no collectives, so waiting is not known; record steps in which the "
            "ranks communicate, through NCCL, gloo or XLA. Sends and receives do not count"
        )
    duration = pl.col("duration_ns")
    spans = collectives.filter(~pl.col("step").is_in(refused.implode())).with_columns(
        end_ns=pl.col("start_ns") + duration - duration.min().over(one)
    )
    # Collectives can wait side by side, and that time counts once.
    return (
        spans.select(STEP_KEY)
        .unique()
        .join(intervals.union_ns(spans, STEP_KEY), on=STEP_KEY, how="left")
        .select(*STEP_KEY, waiting_ns=pl.col("union_ns").fill_null(0))
    )


def _late_ranks(steps: pl.DataFrame) -> pl.DataFrame:
    """The `rank` and `late_ns` of those that are late by much, time after time. Latest first."""
    share = LATE_SHARE if steps["step"].n_unique() >= ENOUGH_STEPS else LATE_SHARE_OF_FEW
    late, bar = pl.col("late_ns"), pl.col("bar_ns")
    own_ns = pl.col("step_ns") - pl.col("waiting_ns")
    steps = steps.with_columns(
        bar_ns=(pl.col("step_ns").median().over("step") * share).clip(lower_bound=MIN_LATE_NS),
        slower_ns=own_ns - _lower_median(own_ns).over("step"),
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
    count = pl.col("len")
    needed = (count / 2 + count.sqrt()).clip(count * MOST_STEPS, count)
    return (
        steps.group_by("rank")
        .agg(late.mean(), bar.mean(), pl.len(), times=held_up.sum())
        .filter(pl.col("times") >= needed, late > bar)
        .sort(-late, "rank")
        .select("rank", "late_ns")
    )


def _rows(steps: pl.DataFrame) -> list[Rank]:
    highest = pl.col("peak_bytes").fill_null(-1).arg_max()
    grid = steps.select("rank").unique().join(steps.select("step").unique(), how="cross")
    by_step = (
        grid.join(steps, on=STEP_KEY, how="left")
        .sort(STEP_KEY)
        .group_by("rank")
        .agg(waiting_by_step_ns="waiting_ns", compute_by_step_ns="compute_ns")
    )
    # A step with no communication had none, if the rank's other steps show that it is recorded.
    recorded = pl.col("communication_ns").is_not_null().any().over("rank")
    rows = (
        steps.with_columns(
            pl.when(recorded).then(pl.col(name).fill_null(0)).alias(name)
            for name in ("communication_ns", "overlap_ns")
        )
        .group_by("rank")
        .agg(
            pl.len().alias("steps"),
            pl.col(*_MEANS).mean().round().cast(pl.Int64),
            pl.col("^peak_.*$").get(highest),
        )
        .join(by_step, on="rank")
        .sort("rank")
        .to_dicts()
    )
    for row in rows:
        row["inferred"] = ["peak_bytes"] if row.pop("peak_inferred") else []
        row["inferred"] += [] if row["waiting_ns"] is None else ["waiting_ns", "late_ns"]
    return cast(list[Rank], rows)


def _excess(
    steps: pl.DataFrame, activities: pl.DataFrame, stragglers: pl.DataFrame
) -> dict[int, list[Excess]]:
    """Where each straggler spends more time per step than the median rank."""
    if stragglers.is_empty():
        return {}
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
        means.join(stragglers, on="rank")
        .join(typical, on=_ACTIVITY)
        .filter(more_ns >= pl.col("late_ns") * EXCESS_SHARE)
        .sort(-more_ns, *_ACTIVITY)
        .filter(pl.int_range(pl.len()).over("rank", "by") < EXCESS_ROWS)
    )
    return {
        rank: cast(list[Excess], rows.select(list(Excess.__annotations__)).to_dicts())
        for (rank,), rows in found.group_by("rank")
    }


def _lower_median(values: pl.Expr) -> pl.Expr:
    """Of two ranks, the quicker is the typical one."""
    return values.quantile(0.5, "lower")


def _listed(steps: pl.Series) -> str:
    first = ", ".join(map(str, steps.sort().head(5)))
    more = f" and {len(steps) - 5:,} more" if len(steps) > 5 else ""
    return f"step{'s' if len(steps) > 1 else ''} {first}{more}"
