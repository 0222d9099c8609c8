"""The little that `ranks` needs from a trace, so that each file can be reduced by itself."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from stepstats.analysis.measures import gaps, missing_kernels, peaks
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.trace import intervals
from stepstats.trace.intervals import length_ns
from stepstats.trace.model import Trace
from stepstats.trace.schema import (
    HOST_WORK_KINDS,
    POINT_TO_POINT_CALLS,
    STEP_KEY,
    end_ns,
    is_device_work,
    is_host,
)

# An activity that takes less of its step than this cannot explain a straggler.
MIN_ACTIVITY_SHARE = 0.001

_kind, _op = pl.col("kind"), pl.col("op")
_communicates = _kind.is_in(["collective", "transfer"])


class Digest(NamedTuple):
    """Each table starts with `rank` and `step`. Times are on that rank's own clock."""

    # The trace's steps, with compute_ns, communication_ns, overlap_ns, the peak_ columns and the
    # columns of `missing_kernels.signs`.
    steps: pl.DataFrame
    # channel, turn, start_ns, duration_ns. A channel's collectives run in one order on all ranks.
    collectives: pl.DataFrame
    # on (host or accelerator), by (phase, module, op or gap), name, time_ns.
    activities: pl.DataFrame


def digest(trace: Trace) -> Digest:
    spans = trace.ops.select(*STEP_KEY, "id", "kind", "phase", "start_ns", end_ns)
    steps = _with_times(trace, spans).join(_peaks(trace), on=STEP_KEY, how="left")
    steps = steps.join(missing_kernels.signs(trace), on=STEP_KEY, how="left")
    activities = (
        pl.concat([_work(trace), _gaps(trace, spans)])
        .join(steps.select(*STEP_KEY, step_ns=length_ns), on=STEP_KEY)
        .filter(pl.col("time_ns") > pl.col("step_ns") * MIN_ACTIVITY_SHARE)
        .drop("step_ns")
    )
    return Digest(steps, _collectives(trace), activities)


def merged(digests: Sequence[Digest]) -> Digest:
    return Digest._make(pl.concat(tables, rechunk=True) for tables in zip(*digests, strict=True))


def _with_times(trace: Trace, spans: pl.DataFrame) -> pl.DataFrame:
    host_computes = (_kind == "op") & pl.col("phase").ne_missing("communication")
    # A rank may have no accelerator though others in the same trace do.
    computes = (
        pl.when(is_device_work.any().over(STEP_KEY))
        .then(_kind == "kernel")
        .otherwise(host_computes)
    )
    steps = trace.steps
    for name, counted in (
        ("compute_ns", computes),
        ("communication_ns", _communicates),
        ("either_ns", computes | _communicates),
    ):
        lengths = intervals.union_ns(spans.filter(counted), STEP_KEY).rename({"union_ns": name})
        steps = steps.join(lengths, on=STEP_KEY, how="left")
    overlap_ns = pl.col("compute_ns") + pl.col("communication_ns") - pl.col("either_ns")
    return steps.with_columns(overlap_ns=overlap_ns).drop("either_ns")


def _peaks(trace: Trace) -> pl.DataFrame:
    """Each step's highest peak in the scarcest memory: an accelerator's, if it has one."""
    return (
        peaks.scarcest_first(peaks.by_step(trace))
        .unique(STEP_KEY, keep="first")
        .select(
            *STEP_KEY,
            "peak_bytes",
            peak_device="device",
            peak_inferred=(pl.col("inferred") | pl.col("baseline_inferred")) & ~pl.col("counted"),
            peak_is_lower_bound=~pl.col("baseline_known") & ~pl.col("counted"),
        )
    )


def _collectives(trace: Trace) -> pl.DataFrame:
    ops, call = trace.ops, pl.col("call")
    # An all-reduce has one size on all its ranks. That tells those of different groups apart, and
    # also those that a backend's threads took up in a different order on each rank.
    facts = trace.collectives.select(
        "op_id", call, size=pl.when(call == "all_reduce").then("elements")
    )
    # Only two ranks take part in a send, so it says nothing of the rest.
    facts = facts.filter(~call.is_in(POINT_TO_POINT_CALLS).fill_null(False))
    rows = ops[facts["op_id"]].hstack(facts).filter(_communicates)
    # Streams race each other, but the host launches in the program's order.
    launched_ns = ops["start_ns"].gather(rows["parent"]).fill_null(rows["start_ns"])
    rows = rows.with_columns(launched_ns=launched_ns).sort("launched_ns", "start_ns", "id")
    # Each process group has a stream of its own. A stream's number differs from rank to rank, so
    # streams are matched by the order in which they are first used.
    first_use = pl.col("row").min().over(*STEP_KEY, "device", "lane")
    rows = rows.with_row_index("row").with_columns(first_use=first_use)
    stream = pl.col("first_use").rank("dense").over(STEP_KEY).cast(pl.String)
    where = pl.when(_kind == "collective").then(stream)
    # One kernel can serve several kinds of call, so the channel has both names.
    return rows.with_columns(
        channel=pl.concat_str(_op, "call", where, "size", separator=" ", ignore_nulls=True)
    ).select(
        *STEP_KEY,
        "channel",
        "start_ns",
        "duration_ns",
        turn=pl.col("row").rank("ordinal").over(*STEP_KEY, "channel"),
    )


def _work(trace: Trace) -> pl.DataFrame:
    """Time by phase, module and op, without that spent in communication or waiting."""
    ops = trace.ops
    own = (is_host | is_device_work) & ~_communicates & (_kind != "sync")
    sums = (
        ops.select(
            *STEP_KEY,
            "kind",
            "phase",
            "module",
            "op",
            on=pl.when(is_host).then(pl.lit("host")).otherwise(pl.lit("accelerator")),
            time_ns=pl.when(is_host).then("self_ns").otherwise("duration_ns"),
        )
        .filter(own, pl.col("phase").ne_missing("communication"))
        .group_by(*STEP_KEY, "on", "phase", "module", "op")
        .agg(pl.col("time_ns").sum())
    )
    return pl.concat(
        sums.drop_nulls(by)
        .group_by(*STEP_KEY, "on", name=by)
        .agg(pl.col("time_ns").sum())
        .select(*STEP_KEY, "on", pl.lit(by).alias("by"), "name", "time_ns")
        for by in ("phase", "module", "op")
    )


def _gaps(trace: Trace, spans: pl.DataFrame) -> pl.DataFrame:
    """Time in which the host ran no op and no collective was under way, by the op that ended it."""
    work = spans.filter(_kind.is_in(HOST_WORK_KINDS), length_ns > 0)
    idle = gaps.in_steps(work, StepTimes(trace).bounds).drop_nulls("next")
    busy_ns = intervals.overlap_ns(idle, spans.filter(_communicates), STEP_KEY)
    following = trace.ops.select(pl.col("op", "module", "line").gather(idle["next"]))
    name = pl.concat_str(
        "before " + _op, " in " + pl.col("module"), " at " + pl.col("line"), ignore_nulls=True
    )
    return (
        idle.hstack(following)
        .with_columns(time_ns=pl.col("gap_ns") - busy_ns)
        .group_by(*STEP_KEY, "op", "module", "line")
        .agg(pl.col("time_ns").sum())
        .select(*STEP_KEY, on=pl.lit("host"), by=pl.lit("gap"), name=name, time_ns="time_ns")
    )
