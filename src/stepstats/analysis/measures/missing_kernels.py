"""Whether a job used an accelerator whose kernels the trace lacks.

The host only queues work for an accelerator, so its times then say little about the step.
"""

import polars as pl

from stepstats.dialects.gpu import driver
from stepstats.trace import distinct, intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import (
    STEP_KEY,
    end_ns,
    is_device_work,
    is_host,
    is_kernel,
    is_on_accelerator,
)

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
GRAPHS = (
    "a graph was launched and its kernels are missing from the trace ({count}), so the device's "
    "busy and idle time are unknown, and no finding rests on times; to get them, profile with "
    "graphs turned off, or with a profiler and driver that record a graph's kernels"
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
    `empty_graphs` counts its launches of a graph whose kernels are not there.
    """
    ops = trace.ops
    # Every call of a driver is of kind "launch", even the questions that a job on a CPU asks it.
    launches = ops.select("rank", "kind", "op").filter(kind="launch").unique()
    places = distinct.rows_of(ops.select("rank", "placement", "device"))
    uses = [
        launches.lazy().filter(driver.queues_work(pl.col("op"))),
        places.lazy().filter(is_on_accelerator(pl.coalesce("placement", "device"))),
        trace.allocators.lazy().filter(is_on_accelerator(pl.col("device"))),
    ]
    in_use = set(pl.concat(rows.select("rank").unique() for rows in uses).collect()["rank"])
    # A rank with no ops, as in a memory snapshot, has no times that could mislead.
    in_use &= set(ops["rank"].unique())
    with_kernels = set(ops["rank"].filter(ops.select(is_kernel).to_series()).unique())
    last_step = _step_where_kernels_stop(ops) if with_kernels and not _is_slice(trace) else None
    return trace.steps.join(_empty_graphs(ops), STEP_KEY, "left", maintain_order="left").select(
        *STEP_KEY,
        pl.col("empty_graphs").fill_null(0),
        has_kernels=pl.col("rank").is_in(list(with_kernels)),
        lacks_kernels=pl.col("rank").is_in(list(in_use - with_kernels)),
        kernels_stop=pl.col("step").eq_missing(pl.lit(last_step, pl.Int64)),
    )


def warnings_from(steps: pl.DataFrame) -> list[str]:
    step, lacks = pl.col("step"), pl.col("lacks_kernels")
    graphs = int(steps["empty_graphs"].sum())
    if len(steps.filter(lacks & ~pl.col("has_kernels").any().over("rank"))):
        also = "; a graph was launched, and some profilers leave out a graph's kernels"
        return [NONE_RECORDED + also * bool(graphs)]
    # With a file for each step, the kernels have also stopped if a rank's last files have none.
    after_last = step > step.filter("has_kernels").max().over("rank")
    stopped = steps.filter(pl.col("kernels_stop") | (lacks & after_last))["step"]
    if len(stopped):
        return [STOPPED.format(step=stopped.min())]
    return [GRAPHS.format(count="once" if graphs == 1 else f"{graphs:,} times")] if graphs else []


def _empty_graphs(ops: pl.DataFrame) -> pl.DataFrame:
    """Per step, how many launches of a graph have no work to show for it."""
    calls = ops.select("id", *STEP_KEY, "kind", "op", "start_ns").filter(kind="launch")
    graphs = calls.filter(driver.launches_graph(pl.col("op")))
    if len(graphs):
        launches = ops["parent"].filter(ops.select(is_device_work).to_series()).drop_nulls()
        has_launched = pl.repeat(False, len(ops), eager=True).scatter(launches, True)
        calls, graphs = (
            rows.with_columns(has_work=has_launched.gather(rows["id"])) for rows in (calls, graphs)
        )
        has_work = pl.col("has_work")
        last_ns = calls.filter(has_work).group_by("rank").agg(last_ns=pl.col("start_ns").max())
        # Kernels that name no launch may well be the graph's.
        strays = ops.select(*STEP_KEY, "kind", "parent", "start_ns")
        strays = strays.filter(is_kernel, pl.col("parent").is_null()).drop_nulls("step")
        strays = strays.group_by("rank").agg(stray_ns=pl.col("start_ns").max())
        graphs = graphs.join(last_ns, "rank", "left").join(strays, "rank", "left")
        # A profiler that records graphs can still stop before the device gets to the last ones.
        is_cut_off = has_work.any().over("rank") & (pl.col("start_ns") > pl.col("last_ns"))
        is_explained = has_work | is_cut_off | (pl.col("stray_ns") > pl.col("start_ns"))
        graphs = graphs.filter(~is_explained.fill_null(False))
    return graphs.group_by(STEP_KEY).agg(empty_graphs=pl.len().cast(pl.Int64))


def _is_slice(trace: Trace) -> bool:
    """Whether the trace is one stretch of time, cut at both ends while its devices were behind.

    The last launches then have no kernels, and yet all that ran in that time is there. Had the
    profiler lost kernels, the host would go on after the last of them.
    """
    if trace.steps["step"].n_unique() > 1 or not trace.ops["step"].has_nulls():
        return False
    ends = trace.ops.group_by("rank").agg(
        called_ns=pl.col("start_ns").filter(is_host).max(),
        ran_ns=end_ns.filter(is_device_work).max(),
    )
    return bool((ends["called_ns"] < ends["ran_ns"]).all())


def _step_where_kernels_stop(ops: pl.DataFrame) -> int | None:
    """Kernels have stopped if ops that always had one go on running, and have none.

    Launches cannot tell this alone, since they go into the same buffer as kernels.
    """
    kind = pl.col("kind")
    launches = ops["parent"].filter(ops.select(is_kernel).to_series()).drop_nulls()
    callers = intervals.nearest(ops["parent"], ops["kind"] == "op").gather(launches).drop_nulls()
    has_kernel = pl.repeat(False, len(ops), eager=True).scatter(
        pl.concat([launches, callers]), True
    )
    is_call = kind.is_in(["op", "launch"])
    calls = ops.select(*_ALIKE, "step", "kind", "start_ns", has_kernel=has_kernel)
    lasts = calls.select("rank", "start_ns").filter(calls.select(is_call)[:, 0] & has_kernel)
    lasts = distinct.extremes(lasts, ["rank"]).rename({"start_ns": "last_ns"})
    if lasts.is_empty():
        return None
    is_late = pl.col("start_ns") > pl.col("last_ns")
    late = calls.filter(is_call, pl.col("start_ns") > lasts["last_ns"].min())
    late = late.join(lasts, on="rank").filter(is_late)
    if len(late) < MIN_LOST:
        return None
    early = calls.filter(is_call).join(lasts, on="rank").filter(~is_late)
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
