"""A device that is idle for most of the step, for a cause that no other finding names."""

import polars as pl

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import Ranked, ranked
from stepstats.analysis.measures import op_costs
from stepstats.analysis.measures.idle import DEVICE_KEY
from stepstats.analysis.measures.timed import Timed
from stepstats.trace import distinct, intervals, units
from stepstats.trace.intervals import length_ns
from stepstats.trace.schema import (
    HOST_WORK_KINDS,
    STEP_KEY,
    end_ns,
    is_device_work,
    is_host,
    is_work,
)

MIN_SHARE = 0.5
# Python and the profiler take some time between any two ops of a host, so more is asked there.
MIN_HOST_SHARE, MIN_HOST_NS = 0.75, 1_000_000
# An op is named as the cause if the host is in it for this share of the idle time.
MIN_CAUSE_SHARE = 0.3
_IN_OP = (
    "Make that op cheaper on the host, or run it while the device is busy. If this is an early "
    "step, record a later one, since first calls also set up libraries."
)
_IN_MANY_OPS = "Give the device more work for each call: raise the batch size, or capture a graph."
_IN_NO_OP = (
    "Find what the host does then, such as Python code, reading files or waiting for requests. "
    "A Python profiler will show it."
)


def idle_device(timed: Timed, explained_share: float) -> Ranked | None:
    """`explained_share` is the part of the step that the other findings account for."""
    trace, times = timed.trace, timed.times
    on_accelerator = op_costs.on_accelerator(trace)
    if on_accelerator and timed.gaps is not None:
        # No device was starved for longer than all were idle, and that is much quicker to tell.
        most_share = int(timed.gaps["idle_ns"].sum()) / max(times.observed_ns, 1)
        if most_share - explained_share < MIN_SHARE:
            return None
    idle = _of_accelerators(timed) if on_accelerator else _of_hosts(timed)
    if idle.is_empty() or not times.step_ns:
        return None
    # The busiest one sets the pace, and the others may only be waiting for it.
    sums = idle.group_by(DEVICE_KEY).agg(pl.col("idle_ns").sum())
    rank, device, total_ns = sums.sort("idle_ns", *DEVICE_KEY).row(0)
    idle_share, step_ns = min(total_ns / times.observed_ns, 1), times.step_ns
    idle_ns = round(idle_share * step_ns)
    least_share = MIN_SHARE if on_accelerator else max(MIN_HOST_SHARE, MIN_HOST_NS / step_ns)
    if idle_share - explained_share < least_share:
        return None
    share = _in_words(idle_share)
    title, change, cause = f"No op runs for {share} of the step", _IN_NO_OP, {}
    if on_accelerator:
        title = f"{device} has no work for {share} of the step"
        calls = _host_calls(trace.ops, idle.filter(rank=rank, device=device))
        if len(calls) and calls["idle_ns"][0] >= MIN_CAUSE_SHARE * total_ns:
            cause, change = calls.row(0, named=True), _IN_OP
            part = _in_words(cause["idle_ns"] / total_ns)
            title += f"; for {part} of that the host is in {cause['op']}"
        elif 2 * calls["idle_ns"].sum() >= total_ns:
            title, change = f"{title}, while the host runs many different ops", _IN_MANY_OPS
        else:
            title += ", and for most of that the trace shows no op on the host"
    return ranked(
        idle_share - explained_share,
        "idle",
        title,
        evidence.Idle(
            rank=rank, device=device, idle_ns=idle_ns, step_ns=step_ns, op=cause.get("op")
        ),
        change,
        module=cause.get("module"),
        line=cause.get("line"),
        saving_ns=idle_ns,
    )


def _in_words(share: float) -> str:
    return units.share(share, 1).replace("100%", "nearly all")


def _of_accelerators(timed: Timed) -> pl.DataFrame:
    """Gaps in which none of the rank's accelerators had work, running or queued."""
    assert timed.gaps is not None
    work = timed.trace.ops.select("rank", "kind", "start_ns", end_ns).filter(is_device_work)
    # A gap has a row for each of its causes.
    idle = timed.gaps.group_by(*DEVICE_KEY, "start_ns", "end_ns", "was_queued").agg(
        pl.col("idle_ns").sum()
    )
    starved_ns = (pl.col("idle_ns") - intervals.overlap_ns(idle, work, ["rank"])).clip(0)
    idle = idle.with_columns(idle_ns=starved_ns * ~pl.col("was_queued"))
    return pl.concat([idle, _never_idle(timed, is_device_work)], how="diagonal_relaxed")


def _of_hosts(timed: Timed) -> pl.DataFrame:
    """Gaps inside the steps. Between two, a server may just be waiting for a request."""
    ops = timed.trace.ops
    waits_for_others = pl.col("phase").is_in(["data", "communication"]) & is_host
    work = ops.select(*STEP_KEY, "start_ns", end_ns, busy=is_work | waits_for_others).filter("busy")
    steps = timed.times.bounds.join(intervals.union_ns(work, STEP_KEY), on=STEP_KEY)
    idle = steps.select("rank", idle_ns=length_ns - pl.col("union_ns"))
    idle = idle.filter(pl.col("idle_ns") > 0)
    # A pause in one step says nothing of the others, so none counts for more than the median.
    usual_ns = pl.col("idle_ns").median().over("rank").cast(pl.Int64)
    idle = idle.select("rank", pl.col("idle_ns").clip(upper_bound=usual_ns))
    hosts = _never_idle(timed, is_work).group_by("rank").min()
    return pl.concat([idle.join(hosts.drop("idle_ns"), on="rank"), hosts], how="diagonal_relaxed")


def _never_idle(timed: Timed, has_work: pl.Expr) -> pl.DataFrame:
    """An empty gap for each device, so that one without gaps still counts as the busiest."""
    devices = distinct.rows_of(timed.trace.ops.select(*DEVICE_KEY, "kind")).filter(has_work)
    return devices.select(DEVICE_KEY).unique().with_columns(idle_ns=pl.lit(0, pl.Int64))


def _host_calls(ops: pl.DataFrame, idle: pl.DataFrame) -> pl.DataFrame:
    """By name, the outermost host ops with the `idle_ns` that passed in them, most first."""
    outermost = intervals.outermost(ops["parent"], ops["kind"].is_in(HOST_WORK_KINDS))
    calls = ops.filter(pl.col("id") == outermost).select(
        "rank", "op", "module", "line", "start_ns", end_ns
    )
    idle_ns = pl.col("idle_ns")
    return (
        calls.with_columns(idle_ns=intervals.overlap_ns(calls, idle.filter(idle_ns > 0), ["rank"]))
        .group_by("op")
        .agg(pl.col("module", "line").get(idle_ns.arg_max()), idle_ns.sum())
        # Several threads can be in one op at once.
        .with_columns(idle_ns.clip(upper_bound=idle["idle_ns"].sum()))
        .sort(-idle_ns, "op")
    )
