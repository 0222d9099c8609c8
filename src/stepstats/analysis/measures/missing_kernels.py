"""Whether a job used an accelerator whose kernels the trace lacks.

The host only queues work for an accelerator, so its times then say little about the step.
"""

import polars as pl

from stepstats.dialects.gpu import driver
from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, is_kernel, is_on_accelerator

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
# Kernels count as stopped once this many ops, and this share of a step's, have lost theirs.
MIN_LOST, MIN_LOST_SHARE = 10, 0.05
# Ops that agree in these do the same work on the same device.
_ALIKE = ["rank", "op", "module", "phase", "input_shapes"]


def warnings(trace: Trace) -> list[str]:
    """One warning if kernels are missing, on any rank, and otherwise none."""
    return warnings_from(signs(trace))


def signs(trace: Trace) -> pl.DataFrame:
    """A row per step for `warnings_from`. The rows of a job's files can be put together.

    `has_kernels` and `lacks_kernels` say whether the step's rank has any kernels in this trace, or
    has none though it used an accelerator. `kernels_stop` marks a step in which they cease.
    """
    ops = trace.ops
    # Every call of a driver is of kind "launch", even the questions that a job on a CPU asks it.
    launches = ops.lazy().filter(pl.col("kind") == "launch", driver.queues_work(pl.col("op")))
    uses = [
        launches,
        ops.lazy().filter(is_on_accelerator(pl.coalesce("placement", "device"))),
        trace.allocators.lazy().filter(is_on_accelerator(pl.col("device"))),
    ]
    in_use = set(pl.concat(rows.select("rank").unique() for rows in uses).collect()["rank"])
    # A rank with no ops, as in a memory snapshot, has no times that could mislead.
    in_use &= set(ops["rank"].unique())
    with_kernels = set(ops["rank"].filter(ops.select(is_kernel).to_series()).unique())
    last_step = _step_where_kernels_stop(ops) if with_kernels else None
    return trace.steps.select(
        *STEP_KEY,
        has_kernels=pl.col("rank").is_in(list(with_kernels)),
        lacks_kernels=pl.col("rank").is_in(list(in_use - with_kernels)),
        kernels_stop=pl.col("step").eq_missing(pl.lit(last_step, pl.Int64)),
    )


def warnings_from(steps: pl.DataFrame) -> list[str]:
    step, lacks = pl.col("step"), pl.col("lacks_kernels")
    if len(steps.filter(lacks & ~pl.col("has_kernels").any().over("rank"))):
        return [NONE_RECORDED]
    # With a file for each step, the kernels have also stopped if a rank's last files have none.
    after_last = step > step.filter("has_kernels").max().over("rank")
    stopped = steps.filter(pl.col("kernels_stop") | (lacks & after_last))["step"]
    return [STOPPED.format(step=stopped.min())] if len(stopped) else []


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
