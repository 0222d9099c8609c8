"""How much communication ran beside compute, and how much was exposed, with none to hide it."""

from typing import TypedDict

import polars as pl

from stepstats.analysis.measures import op_costs
from stepstats.dialects.collectives import is_caller, is_half, is_second_half
from stepstats.trace import distinct, intervals
from stepstats.trace.intervals import length_ns
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, Int, end_ns, is_device_work

_kind = pl.col("kind")
communicates = _kind.is_in(["collective", "transfer"])


class Communication(TypedDict):
    """Sums over steps and over the `devices` that communicated."""

    devices: int
    time_ns: int
    exposed_ns: int
    overlapped_ns: int


def totals(trace: Trace) -> Communication | None:
    spans = trace.ops.filter(communicates).drop_nulls("step").with_columns(end_ns)
    if spans.is_empty():
        return None
    spans = _apart(spans)
    time_ns = spans.select(length_ns.sum()).item()
    overlapped_ns = int(overlapped(spans, compute_spans(trace.ops)).sum())
    return {
        "devices": max(spans.select("rank", "device").n_unique(), 1),
        "time_ns": time_ns,
        "exposed_ns": time_ns - overlapped_ns,
        "overlapped_ns": overlapped_ns,
    }


def each_call(trace: Trace) -> pl.DataFrame:
    """`collectives` within steps, with the columns of their ops and a `name`.

    `count` is 0 for a kernel that only continues the call of an earlier one.
    """
    calls = trace.ops[trace.collectives["op_id"]].hstack(trace.collectives).drop_nulls("step")
    if calls.is_empty():
        return calls
    calls = calls.sort("start_ns", "id")
    op = pl.col("op")
    # One call can launch several kernels, each of which then has the whole call's size.
    owner = op_costs.owners(trace.ops).gather(calls["id"]).alias("owner")
    is_first = pl.struct(owner, "device", "call", "bytes", "peer").is_first_distinct()
    repeats = is_caller(pl.lit(trace.ops["op"].gather(owner))).fill_null(False) & ~is_first
    started_bytes = pl.col("bytes").forward_fill().over("rank", "device", "call")
    return calls.with_columns(
        name=pl.coalesce("call", op, pl.lit("unknown")),
        bytes=pl.when(is_second_half(op)).then(started_bytes).otherwise("bytes"),
        count=(~repeats & ~is_second_half(op).fill_null(False)).cast(Int),
        is_half=is_half(op).fill_null(False),
    )


def exposed_ns(ops: pl.DataFrame, ids: pl.Series) -> pl.Series:
    """For each of these ops, the time with no compute beside it. Where several of them run side by
    side, the time counts only in the first."""
    spans = _apart(ops.select("id", "rank", "kind", "device", "start_ns", end_ns)[ids])
    exposed = spans.select(length_ns).to_series() - overlapped(spans, compute_spans(ops))
    return intervals.by_row(spans["id"], exposed, len(ops)).gather(ids)


def _apart(spans: pl.DataFrame) -> pl.DataFrame:
    # A rank's collectives on the host count as those of its accelerator, if that has any.
    on_device = pl.when(is_device_work).then("device")
    spans = spans.with_columns(device=on_device.fill_null(on_device.min().over("rank")))
    return intervals.merged(spans, ["rank", "device"])


def compute_spans(ops: pl.DataFrame) -> pl.DataFrame:
    """Kernels, or in a step that has no accelerator, the host's ops that do not communicate."""
    firsts, steps = distinct.numbered(ops.select(STEP_KEY))
    with_device = steps.filter(ops.select(is_device_work).to_series()).unique()
    computes = ops["kind"] == "kernel"
    if len(with_device) < len(firsts):
        computes = computes.zip_with(steps.is_in(with_device.implode()), _computes_on_host(ops))
    spans = ops.select(*STEP_KEY, "device", "start_ns", end_ns)
    return spans.filter(computes)


def _computes_on_host(ops: pl.DataFrame) -> pl.Series:
    is_communication = pl.col("phase").eq_missing("communication")
    # An op with a collective inside may only be waiting. The other ops inside it still count.
    around = pl.repeat(False, len(ops), eager=True)
    level = ops.select(is_communication | communicates).to_series().arg_true()
    while len(level := ops["parent"].gather(level).drop_nulls().unique()):
        around = around.scatter(level, True)
    return ops.select((_kind == "op") & ~is_communication & ~pl.lit(around)).to_series()


def overlapped(spans: pl.DataFrame, compute: pl.DataFrame) -> pl.Series:
    """How much of each span ran beside `compute`: its own device's, or for the host's, any."""
    on_device = intervals.overlap_ns(spans, compute, ["rank", "device"])
    if (is_on_device := spans["kind"] == "collective").all():
        return on_device
    return on_device.zip_with(is_on_device, intervals.overlap_ns(spans, compute, ["rank"]))
