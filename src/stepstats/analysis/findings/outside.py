"""Long stretches outside the model in which no op runs, as when a generator loads the batches."""

import polars as pl

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import Ranked, ranked
from stepstats.analysis.measures import gaps
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.trace import intervals, units
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, end_ns, is_device_work, is_work

# A shorter gap is the framework's own work between two ops.
MIN_GAP_NS = 1_000_000
MIN_NS, MIN_SHARE = 20_000_000, 0.2


def between_ops(trace: Trace, times: StepTimes) -> Ranked | None:
    ops = trace.ops
    # A trace that never says which module Python was in between ops cannot show that a gap lies
    # outside all of them.
    if not ops["gap_module"].count():
        return None
    busy = is_work | pl.col("phase").is_in(["data", "communication"])
    work = ops.select(*STEP_KEY, "id", "start_ns", end_ns).filter(ops.select(busy).to_series())
    stalls = gaps.in_steps(work, times.periods).filter(pl.col("gap_ns") >= MIN_GAP_NS)
    # A gap costs nothing while a device is busy, with whichever step.
    on_device = ops.select("rank", "kind", "start_ns", end_ns).filter(is_device_work)
    stalls = stalls.with_columns(
        idle_ns=pl.col("gap_ns") - intervals.overlap_ns(stalls, on_device, ["rank"]),
        in_steps_ns=intervals.overlap_ns(stalls, times.bounds, ["rank"]),
    )
    following, previous = (
        ops.select(pl.col("phase", "line", "gap_module").gather(stalls[side]))
        for side in ("next", "previous")
    )
    phase = following["phase"]
    in_framework = phase.is_in(["backward", "optimizer"]) & (phase == previous["phase"])
    stalls = stalls.with_columns(line=following["line"], after=previous["line"]).filter(
        following["gap_module"].is_null() & ~in_framework.fill_null(False)
    )
    # The median, since a checkpoint that is saved in one step is no fault of the others.
    usual = (
        trace.steps.join(stalls.group_by(STEP_KEY).agg(pl.col("idle_ns").sum()), STEP_KEY, "left")
        .group_by("rank")
        .agg(pl.col("idle_ns").fill_null(0).quantile(0.5, "lower").cast(pl.Int64), steps=pl.len())
    )
    rank, idle_ns, count = usual.sort(-pl.col("idle_ns"), "rank").row(0)
    step_ns = times.observed_ns // count
    if idle_ns < max(MIN_NS, MIN_SHARE * step_ns):
        return None
    stalls = stalls.filter(rank=rank)
    share = units.share(idle_ns, step_ns)
    # Whether ops ran between the steps is not in the trace.
    claim = (
        f"Code outside the model runs no op for {share} of the step"
        if 2 * stalls["in_steps_ns"].sum() > stalls["gap_ns"].sum()
        else f"Code between calls of the model takes {share} of the step"
    )
    places = stalls.group_by("after", "line").agg(pl.col("idle_ns").sum())
    after, before, _ = places.sort("idle_ns", "after", "line").row(-1)
    if before or after:
        claim += f", most of it just {'before' if before else 'after'} this line"
    return ranked(
        idle_ns / step_ns,
        "python",
        claim,
        evidence.Python(rank=rank, idle_ns=idle_ns, step_ns=step_ns, after=after, before=before),
        "If it loads batches, do that ahead of the step, in workers; else do it less often.",
        line=before or after,
        saving_ns=idle_ns,
    )
