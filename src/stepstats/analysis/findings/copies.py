"""An accelerator that runs no kernel while it copies to or from the host."""

import polars as pl

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import Ranked, ranked
from stepstats.analysis.measures.idle import DEVICE_KEY
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.dialects.gpu import copies
from stepstats.trace import intervals, units
from stepstats.trace.model import Trace
from stepstats.trace.schema import end_ns, is_device_work

MIN_SHARE, MIN_NS = 0.2, 1_000_000


def with_host(trace: Trace, times: StepTimes) -> Ranked | None:
    columns = [*DEVICE_KEY, "kind", "op", "moved_bytes", "duration_ns", "start_ns", end_ns]
    ops = trace.ops.select(columns)
    own = ops.filter(kind="copy").filter(copies.crosses_to_host)
    if own.is_empty() or own["duration_ns"].sum() < MIN_SHARE * times.observed_ns:
        return None
    work = ops.filter(is_device_work)
    busy_ns, others_ns = (
        _observed_ns(rows, times) for rows in (work, work.filter(~copies.crosses_to_host))
    )
    exposed = {key: ns - others_ns.get(key, 0) for key, ns in sorted(busy_ns.items())}
    (rank, device), exposed_ns = max(exposed.items(), key=lambda item: item[1])
    steps = len(trace.steps.filter(rank=rank))
    # A device that is idle for longer still waits for the host, which copies may not hold up.
    idle_ns = times.observed_ns - busy_ns[rank, device]
    if exposed_ns < max(MIN_SHARE * times.observed_ns, MIN_NS * steps, idle_ns):
        return None
    own = own.filter(rank=rank, device=device)
    copying_ns = int(own["duration_ns"].sum())
    uploads, pageable = (
        2 * own.filter(sign)["duration_ns"].sum() > copying_ns
        for sign in (copies.is_upload, copies.is_pageable)
    )
    moved_bytes = None if own["moved_bytes"].has_nulls() else int(own["moved_bytes"].sum())
    rate = "" if moved_bytes is None else f" at {moved_bytes / copying_ns:.1f} GB/s"
    return ranked(
        exposed_ns / times.observed_ns,
        "copies",
        f"{device} runs no kernel for {units.share(exposed_ns, times.observed_ns)} of the step, "
        f"while it copies{rate}, mostly {'from' if uploads else 'to'} the host",
        evidence.Copies(
            rank=rank,
            device=device,
            exposed_ns=exposed_ns // steps,
            step_ns=times.observed_ns // steps,
            moved_bytes=None if moved_bytes is None else moved_bytes // steps,
        ),
        "Pin the host's memory, and copy on a second stream, beside the kernels."
        if pageable
        else "Keep that data on the device, as by turning offloading off, or copy less of it.",
        saving_ns=exposed_ns // steps,
    )


def _observed_ns(work: pl.DataFrame, times: StepTimes) -> dict[tuple[int, str], int]:
    """How long each device did this work, within the observed time."""
    spans = intervals.merged(work, DEVICE_KEY)
    spans = spans.with_columns(inside_ns=intervals.overlap_ns(spans, times.observed, ["rank"]))
    sums = spans.group_by(DEVICE_KEY).agg(pl.col("inside_ns").sum())
    return {(rank, device): ns for rank, device, ns in sums.rows()}
