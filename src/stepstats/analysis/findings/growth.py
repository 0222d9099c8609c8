"""An allocator whose memory grows from step to step."""

import statistics

import polars as pl

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import MIB, Ranked, ranked
from stepstats.analysis.measures.holders import is_model_state
from stepstats.analysis.measures.peaks import ACROSS_STEPS
from stepstats.trace import lifetimes, units
from stepstats.trace.model import Trace
from stepstats.trace.schema import ALLOCATOR_KEY, STEP_KEY

MIN_GROWTH_STEPS = 3
MIN_GROWTH_BYTES, MIN_GROWTH_SHARE = MIB // 4, 0.001
# A cache of keys and values is meant to grow.
could_leak = ~is_model_state & pl.col("category").ne_missing("cache")
KEEP_NUMBERS = (
    "Find what collects these tensors, or a result whose graph holds them, and keep plain "
    "numbers or nothing instead."
)


def between_steps(trace: Trace, peaks: pl.DataFrame) -> Ranked | None:
    """`peaks` has the rows of `peaks.by_step` that are to be judged.

    Memory that grows in a late window alone counts too, as when a leak began after the first.
    """
    if found := _through(trace, peaks):
        return found
    windows = peaks.join(with_window(trace.steps), on=STEP_KEY).sort("window")
    if not trace._logs or windows["window"].n_unique() < 2:
        return None
    late = reversed(windows.partition_by("window"))
    return next(filter(None, (_through(trace, window) for window in late)), None)


def with_window(steps: pl.DataFrame) -> pl.DataFrame:
    """Each step's key, and `window`, which numbers a rank's runs of steps with no gap in them."""
    is_first = (pl.col("step").diff() != 1).fill_null(True)
    return (
        steps.select(STEP_KEY).sort(STEP_KEY).with_columns(window=is_first.cum_sum().over("rank"))
    )


def _through(trace: Trace, peaks: pl.DataFrame) -> Ranked | None:
    if peaks["step"].n_unique() < MIN_GROWTH_STEPS:
        return None
    others = trace._buffers.where(could_leak)
    starts = others.baselines.rename({"baseline_bytes": "start_bytes"})
    start = pl.col("start_bytes").fill_null(0)
    growing = (
        peaks.join(starts, on=ALLOCATOR_KEY, how="left")
        .sort("step")
        .group_by(ACROSS_STEPS)
        .agg("step", start, pl.col("peak_bytes").max(), rises=start.diff().drop_nulls())
        .filter(
            pl.col("step").list.len() >= MIN_GROWTH_STEPS,
            pl.col("rises").list.min()
            >= (pl.col("peak_bytes") * MIN_GROWTH_SHARE).clip(lower_bound=MIN_GROWTH_BYTES),
        )
        .sort(-pl.col("rises").list.sum() / pl.col("peak_bytes"), *ACROSS_STEPS)
    )
    if growing.is_empty():
        return None
    worst = growing.row(0, named=True)
    rank, allocator, device = (worst[name] for name in ACROSS_STEPS)
    steps = worst["step"]
    rise_bytes = statistics.median_low(
        rise // (later - earlier)
        for rise, earlier, later in zip(worst["rises"], steps, steps[1:], strict=False)
    )
    # No step shows whether what the last one left is freed, so the one before it is examined.
    buffers = others.in_step(rank, steps[-2]).filter(allocator=allocator, device=device)
    sources = _left_behind(buffers)
    sure = sources.head(1).filter("is_sure")
    module, line = sure.select("module", "line").row(0) if len(sure) else (None, None)
    # A first step also leaves much that is made only once, so the saving goes by the median rise.
    saving_bytes = rise_bytes * (steps[-1] - steps[0])
    return ranked(
        saving_bytes / worst["peak_bytes"],
        "growth",
        f"Memory on {device} grows by {units.size(rise_bytes)} a step",
        evidence.Growth(
            rank=rank,
            allocator=allocator,
            device=device,
            growth_bytes=rise_bytes,
            steps=steps,
            start_bytes=worst["start_bytes"],
            lines=sources["line"].drop_nulls().unique(maintain_order=True).head(5).to_list(),
            where=None,
            from_step=None,
            room_bytes=None,
            runs_out_step=None,
        ),
        KEEP_NUMBERS,
        module=module,
        line=line,
        saving_bytes=saving_bytes,
    )


def _left_behind(buffers: pl.DataFrame) -> pl.DataFrame:
    """Where a step made buffers that outlive it, and replace no older one of their size.

    Assigning to a variable frees its old value just after the new one is made. So each free of an
    older buffer pairs with the latest new one, as a closing bracket does with an opening one.
    """
    released = buffers.filter(lifetimes.held_before, pl.col("free_ns").is_not_null())
    made = buffers.filter(~lifetimes.held_before, pl.col("free_ns").is_null())
    events = pl.concat(
        [
            made.select("bytes", "module", "line", order="alloc_order", change=1),
            released.select("bytes", order="free_order", change=-1),
        ],
        how="diagonal",
    ).sort("order")
    depth = pl.col("change").cum_sum()
    unpaired = (pl.col("change") > 0) & (depth == depth.cum_min(reverse=True))
    # After `del`, the free comes before the buffer that replaces it. Any unpaired buffer of that
    # size could be the replacement, so each of them counts only in part.
    early = -depth.min().clip(upper_bound=0)
    share = 1 - early / unpaired.sum()
    return (
        events.with_columns(unpaired=unpaired.over("bytes"), share=share.over("bytes"))
        .filter("unpaired", pl.col("share") > 0)
        .with_columns(
            is_sure=(pl.col("share") == 1) | (pl.col("line").n_unique().over("bytes") == 1)
        )
        .group_by("module", "line")
        .agg(pl.col("is_sure").any(), new_bytes=(pl.col("bytes") * pl.col("share")).sum())
        .sort(-pl.col("new_bytes"), "line", "module")
    )
