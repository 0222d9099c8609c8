"""Whether a job used an accelerator whose kernels the trace lacks.

The host only queues work for an accelerator, so its times then say little about the step.
"""

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import is_kernel, is_on_accelerator

NONE_RECORDED = (
    "an accelerator was in use and the trace has none of its kernels, so the times are the host's "
    "and no finding rests on them; to get kernels, profile with the accelerator's activity on, "
    "where its tracer (such as CUPTI) is installed and permitted and no other profiler holds it"
)
STOPPED = (
    "the trace's kernels stop part way, in step {step}, so from there the times are the host's "
    "and no finding rests on them; to get all kernels, record fewer or shorter steps, so that "
    "the profiler's activity buffer does not fill, and let the device finish before it stops"
)
# The ops without their kernels that it takes: so many, and this share of a step's.
MIN_LOST, MIN_LOST_SHARE = 10, 0.05
# Every call of a driver is of kind "launch", and a job on a CPU also asks the driver questions.
_QUEUES_WORK = "(?i)launch|enqueue|execute|run|memcpy|memset"
# Ops that agree in these do the same work on the same device.
_ALIKE = ["rank", "op", "module", "phase", "input_shapes"]


def warnings(trace: Trace) -> list[str]:
    """One warning if kernels are missing, on any rank, and otherwise none."""
    ops = trace.ops
    launches = ops.lazy().filter(
        pl.col("kind") == "launch", pl.col("op").str.contains(_QUEUES_WORK)
    )
    signs = [
        launches,
        ops.lazy().filter(is_on_accelerator(pl.coalesce("placement", "device"))),
        trace.allocators.lazy().filter(is_on_accelerator(pl.col("device"))),
    ]
    in_use = set(pl.concat(rows.select("rank").unique() for rows in signs).collect()["rank"])
    # A memory snapshot has no times to mistake.
    in_use &= set(ops["rank"].unique())
    if not in_use:
        return []
    if in_use - set(ops["rank"].filter(ops.select(is_kernel).to_series()).unique()):
        return [NONE_RECORDED]
    step = _step_where_kernels_stop(ops)
    return [] if step is None else [STOPPED.format(step=step)]


def _step_where_kernels_stop(ops: pl.DataFrame) -> int | None:
    """Kernels have stopped if ops that always had one go on running, and have none.

    Launches cannot tell this alone, since they go into the same buffer as kernels.
    """
    kind = pl.col("kind")
    launches = ops["parent"].filter(ops.select(is_kernel).to_series()).drop_nulls()
    callers = intervals.nearest(ops["parent"], ops["kind"] == "op").gather(launches).drop_nulls()
    has_kernel = pl.col("id").is_in(pl.concat([launches, callers]).implode())
    calls = (
        ops.select(*_ALIKE, "step", "kind", "start_ns", has_kernel=has_kernel)
        .filter(kind.is_in(["op", "launch"]))
        .with_columns(
            is_late=pl.col("start_ns") > pl.col("start_ns").filter("has_kernel").max().over("rank")
        )
    )
    late = calls.filter("is_late")
    if len(late) < MIN_LOST:
        return None
    early = calls.filter(~pl.col("is_late"))
    reliable = early.group_by(_ALIKE).agg(pl.col("has_kernel").all()).filter("has_kernel")
    usual = early.group_by("rank", "kind").agg(
        per_step=pl.col("has_kernel").sum() / pl.col("step").n_unique()
    )
    lost = (
        late.join(reliable, on=_ALIKE, how="semi", nulls_equal=True)
        .group_by("rank", "kind")
        .agg(pl.col("step").min(), count=pl.len())
        .join(usual, on=["rank", "kind"])
        .filter(pl.col("count") >= (MIN_LOST_SHARE * pl.col("per_step")).clip(lower_bound=MIN_LOST))
    )
    return min(lost["step"], default=None)
