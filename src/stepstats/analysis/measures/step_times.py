"""How long steps take. docs/methods/time.md defines each measure.

An accelerator runs behind its host, so steps overlap: the host begins one while the device still
runs the last. What a step adds to the run is the time from the end of the last to its own end.
"""

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, end_ns, is_device_work
from stepstats.trace.steps import with_work_end

# Work was behind other work if it waited this long after its launch, and this share of the time
# since its step began.
MIN_QUEUED_NS, MIN_QUEUED_SHARE = 1_000_000, 0.05
_start, _end, _previous_end = pl.col("start_ns"), pl.col("end_ns"), pl.col("previous_end_ns")
_SPAN = [*STEP_KEY, "start_ns", "end_ns"]


def op_spans(ops: pl.DataFrame) -> pl.DataFrame:
    """Per rank and step, the first op's start and the last op's end."""
    ops = ops.select(*STEP_KEY, "kind", "start_ns", end_ns).filter(pl.col("kind") != "wait")
    return ops.group_by(STEP_KEY).agg(_start.min(), _end.max()).sort(STEP_KEY)


def step_walls(ran: pl.DataFrame) -> pl.DataFrame:
    """For each of `op_spans`, `wall_ns`: from the first op's start to the last op's end."""
    return ran.select(*STEP_KEY, wall_ns=_end - _start)


def step_spans(trace: Trace, ran: pl.DataFrame) -> pl.DataFrame:
    """Each step's marked bounds, and its `op_spans`, which an accelerator can run past."""
    return pl.concat([trace.steps.select(_SPAN), ran]).drop_nulls()


def covered_ns(spans: pl.DataFrame) -> int:
    """The time that `spans` cover on the slowest rank. Where they overlap, it counts once."""
    return max(intervals.union_ns(spans, ["rank"])["union_ns"], default=0)


def measured(trace: Trace, ran: pl.DataFrame) -> pl.DataFrame:
    """A row per step with times, in order, for the functions below. `ran` is from `op_spans`.

    `start_ns` and `end_ns` enclose its markers and its ops. `behind_ns` is when the work from
    before it ended, or null: `previous_end_ns`, or else judged by how long its own work was queued.
    """
    own = step_spans(trace, ran).group_by(STEP_KEY).agg(_start.min(), _end.max())
    did_work = trace.ops.group_by(STEP_KEY).agg(
        did_work=((pl.col("kind") == "op") | is_device_work).any()
    )
    steps = (
        with_work_end(trace)
        .select(*STEP_KEY, "previous_end_ns", "work_end_ns")
        .join(own, on=STEP_KEY)
        .join(did_work, on=STEP_KEY, how="left")
        .join(_first_launched(trace.ops), on=STEP_KEY, how="left")
        .sort(STEP_KEY)
    )
    follows = ((pl.col("step").diff() == 1) & _previous_end.is_not_null()).over("rank")
    # A series is a run of steps with no pause between them.
    steps = steps.with_columns(series=(~follows.fill_null(False)).cum_sum())
    # A profiler that starts in mid-run finds the device still busy with earlier steps.
    least_ns = (MIN_QUEUED_SHARE * (pl.col("first_ns") - _start)).clip(lower_bound=MIN_QUEUED_NS)
    steps = steps.with_columns(
        queued_until_ns=pl.when(pl.col("queued_ns") > least_ns).then("first_ns")
    )
    is_lone = pl.len().over("series") == 1
    return steps.with_columns(
        pl.col("did_work").fill_null(False),
        behind_ns=pl.coalesce(_previous_end, pl.when(~is_lone).then("queued_until_ns")),
    )


def periods(steps: pl.DataFrame) -> pl.DataFrame:
    """Each of the `measured` steps from the end of the one before, or else its own length."""
    behind = pl.col("behind_ns")
    return steps.with_columns(
        start_ns=pl.coalesce(behind, _start),
        end_ns=pl.when(behind.is_null())
        .then(_end)
        .otherwise(pl.max_horizontal("work_end_ns", behind)),
    )


def step_ns(steps: pl.DataFrame) -> int | None:
    """What one more of the `measured` steps would add to the run, on the slowest rank."""
    # A profiler that is stopped just after a step marks one more, in which nothing is run.
    if steps["did_work"].any():
        steps = steps.filter("did_work")
    # A first step's own length is no guide where others can be timed from end to end.
    rows = periods(steps.with_columns(behind_ns=_previous_end)).filter(
        _previous_end.is_not_null() | _previous_end.is_null().all().over("rank")
    )
    medians = rows.group_by("rank").agg(ns=(_end - _start).median())["ns"]
    return round(max(medians)) if len(medians) else None


def observed(steps: pl.DataFrame) -> pl.DataFrame:
    """The stretch that each series of `measured` steps takes up. Shares are shares of these.

    It includes the time between steps, and not that in which a device still ran earlier steps.
    """
    behind = pl.col("behind_ns").first()
    return steps.group_by("rank", "series", maintain_order=True).agg(
        pl.col("queued_until_ns").first(),
        start_ns=pl.coalesce(behind, _start.min()),
        end_ns=pl.when(behind.is_null())
        .then(_end.max())
        .otherwise(pl.max_horizontal(pl.col("work_end_ns").max(), behind)),
    )


def _first_launched(ops: pl.DataFrame) -> pl.DataFrame:
    """Of each step's first device work with a launch, `first_ns`, and `queued_ns` before that."""
    queued_ns = _start - end_ns.gather("parent")
    work = ops.select(*STEP_KEY, "kind", first_ns=_start, queued_ns=queued_ns)
    first = pl.col("first_ns", "queued_ns").get(pl.col("first_ns").arg_min())
    return work.filter(is_device_work).drop_nulls("queued_ns").group_by(STEP_KEY).agg(first)
