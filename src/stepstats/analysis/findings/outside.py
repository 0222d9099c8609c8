"""Long stretches outside the model in which no op runs, as when a generator loads the batches."""

import polars as pl

from stepstats.analysis import devices
from stepstats.analysis.findings.finding import Ranked, ranked
from stepstats.trace import units
from stepstats.trace.model import Trace
from stepstats.trace.schema import DEVICE_KINDS, HOST_WORK_KINDS, STEP_KEY, end_ns

# A shorter gap is the framework's own work between two ops.
MIN_GAP_NS = 1_000_000
MIN_NS, MIN_SHARE = 20_000_000, 0.2


def between_ops(trace: Trace, elapsed_ns: int) -> Ranked | None:
    ops = trace.ops
    # Only where the trace knows Python's place between ops can it say that this is no module.
    if not ops["gap_module"].count():
        return None
    busy = pl.col("kind").is_in([*HOST_WORK_KINDS, *DEVICE_KINDS]) | (pl.col("phase") == "data")
    work = ops.select(*STEP_KEY, "id", "start_ns", end_ns).filter(ops.select(busy).to_series())
    gaps = devices.gaps_in(work, trace.steps).rename({"gap_ns": "idle_ns"})
    gaps = gaps.filter(pl.col("idle_ns") >= MIN_GAP_NS)
    following, previous = (
        ops.select(pl.col("phase", "line", "gap_module").gather(gaps[side]))
        for side in ("id", "before")
    )
    phase = following["phase"]
    in_framework = phase.is_in(["backward", "optimizer"]) & (phase == previous["phase"])
    gaps = gaps.with_columns(line=following["line"], after=previous["line"]).filter(
        following["gap_module"].is_null() & ~in_framework.fill_null(False)
    )
    # The median, since a checkpoint that is saved in one step is no fault of the others.
    usual = (
        trace.steps.join(gaps.group_by(STEP_KEY).agg(pl.col("idle_ns").sum()), STEP_KEY, "left")
        .group_by("rank")
        .agg(pl.col("idle_ns").fill_null(0).quantile(0.5, "lower").cast(pl.Int64), steps=pl.len())
    )
    rank, idle_ns, steps = usual.sort(-pl.col("idle_ns"), "rank").row(0)
    step_ns = elapsed_ns // steps
    if idle_ns < max(MIN_NS, MIN_SHARE * step_ns):
        return None
    places = gaps.filter(rank=rank).group_by("after", "line").agg(pl.col("idle_ns").sum())
    after, before, _ = places.sort("idle_ns", "after", "line").row(-1)
    return ranked(
        idle_ns / step_ns,
        "python",
        f"Code outside the model runs no op for {units.share(idle_ns, step_ns)} of the step, "
        f"most of it just {'before' if before else 'after'} this line",
        {"rank": rank, "idle_ns": idle_ns, "step_ns": step_ns, "after": after, "before": before},
        "If it loads batches, do that ahead of the step, in workers; else do it less often.",
        line=before or after,
        saving_ns=idle_ns,
    )
