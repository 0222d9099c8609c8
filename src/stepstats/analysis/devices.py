"""How busy each device was, and why an accelerator stood idle."""

from typing import Any, TypedDict

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import (
    DEVICE_KINDS,
    HOST_WORK_KINDS,
    STEP_KEY,
    device_kind,
    end_ns,
    is_device_work,
    is_host,
)

CAUSES = ("data_loader", "sync", "launches", "other")
# A shorter call can outlast a small copy without having waited for it.
MIN_BLOCKED_NS = 100_000
_KEY = ["rank", "device"]
_PARTS = {"kernel": "compute", "copy": "copy", "memset": "copy", "collective": "communication"}


class Device(TypedDict):
    """All that follows `busy_ns` is null for a CPU."""

    name: str
    kind: str
    rank: int
    busy_ns: int
    compute_ns: int | None
    copy_ns: int | None
    communication_ns: int | None
    idle_ns: int | None
    idle_outside_ns: int | None
    idle_causes_ns: dict[str, int] | None


def step_walls(ran: pl.DataFrame) -> pl.DataFrame:
    """For each of `op_spans`, `wall_ns`: from the first op's start to the last op's end."""
    return ran.select(*STEP_KEY, wall_ns=pl.col("end_ns") - pl.col("start_ns"))


def elapsed_ns(spans: pl.DataFrame) -> int:
    """The time that `step_spans` cover on the slowest rank. Steps that overlap count once."""
    return max(intervals.union_ns(spans, ["rank"])["union_ns"], default=0)


def devices(trace: Trace, gaps: pl.DataFrame) -> list[Device]:
    """A row per physical device, accelerators first. `gaps` is from `idle_gaps`."""
    work = trace.ops.select(*_KEY, "kind", "start_ns", end_ns).filter(
        pl.col("kind").is_in([*HOST_WORK_KINDS, *DEVICE_KINDS])
    )
    busy = _sums(intervals.union_ns(work, _KEY))
    on_device = work.filter(is_device_work).with_columns(pl.col("kind").replace_strict(_PARTS))
    parts = _sums(intervals.union_ns(on_device, [*_KEY, "kind"]))
    spans = _sums(on_device.group_by(_KEY).agg(pl.col("end_ns").max() - pl.col("start_ns").min()))
    between = _sums(gaps.filter("between_work").group_by(_KEY).agg(pl.col("idle_ns").sum()))
    causes = _sums(gaps.group_by(*_KEY, "cause").agg(pl.col("idle_ns").sum()))

    rows: list[Device] = []
    for key in work.select(_KEY).unique().sort(_KEY).iter_rows():
        absent = 0 if key in spans else None
        by_cause = {cause: causes.get((*key, cause), 0) for cause in CAUSES}
        idle_ns = between.get(key, absent)
        rows.append(
            {
                "name": key[1],
                "kind": device_kind(key[1]),
                "rank": key[0],
                "busy_ns": busy.get(key, 0),
                "compute_ns": parts.get((*key, "compute"), absent),
                "copy_ns": parts.get((*key, "copy"), absent),
                "communication_ns": parts.get((*key, "communication"), absent),
                "idle_ns": idle_ns,
                "idle_outside_ns": None if idle_ns is None else sum(by_cause.values()) - idle_ns,
                "idle_causes_ns": None if idle_ns is None else by_cause,
            }
        )
    return sorted(rows, key=lambda row: row["kind"] == "cpu")


def idle_gaps(trace: Trace, spans: pl.DataFrame) -> pl.DataFrame:
    """Each accelerator's idle time within the `step_spans`, a row per gap and cause.

    The columns are rank, device, start_ns, end_ns, between_work, cause, idle_ns, `next` (the work
    that ended the gap) and `launched_ns` (when the call that launched it returned).
    """
    ops = trace.ops
    work = ops.select(*_KEY, "id", "parent", "start_ns", end_ns).filter(
        ops.select(is_device_work)[:, 0]
    )
    if work.is_empty():
        ops = ops.clear()
    # A mark at the end of time gives the stretch after the last piece of work a row too.
    marks = work.select(_KEY).unique().with_columns(start_ns=pl.lit(2**62), end_ns=pl.lit(2**62))
    gaps = (
        pl.concat([work, marks], how="diagonal_relaxed")
        .sort(*_KEY, "start_ns")
        .select(
            *_KEY,
            next="id",
            launched_ns=pl.lit(ops.select(end_ns)[:, 0]).gather("parent"),
            start_ns=pl.col("end_ns").cum_max().shift().over(_KEY),
            end_ns="start_ns",
        )
        .with_columns(between_work=pl.col("start_ns").is_not_null() & pl.col("next").is_not_null())
        .with_columns(pl.col("start_ns").fill_null(0))
        .filter(pl.col("end_ns") > pl.col("start_ns"))
    )
    host = ops.select("rank", "kind", "phase", "start_ns", end_ns)
    # The first wait to end after the device ran dry, if the next launch came only after it.
    syncs = host_waits(ops).select("rank", synced_ns="end_ns").sort("synced_ns")
    gaps = gaps.sort("start_ns").join_asof(
        syncs,
        left_on="start_ns",
        right_on="synced_ns",
        by="rank",
        strategy="forward",
        check_sortedness=False,
    )
    after_sync = pl.col("between_work") & (pl.col("synced_ns") < pl.col("launched_ns"))
    cause = (
        pl.when(after_sync)
        .then(pl.lit("sync"))
        .when(pl.col("launched_ns") > pl.col("start_ns"))
        .then(pl.lit("launches"))
        .otherwise(pl.lit("other"))
    )
    in_steps_ns = intervals.overlap_ns(gaps, spans, ["rank"])
    loading_ns = intervals.overlap_ns(gaps, host.filter(is_host, phase="data"), ["rank"])
    return pl.concat(
        [
            gaps.with_columns(cause=pl.lit("data_loader"), idle_ns=loading_ns),
            gaps.with_columns(cause=cause, idle_ns=in_steps_ns - loading_ns),
        ]
    ).filter(pl.col("idle_ns") > 0)


def gaps_in(work: pl.DataFrame, bounds: pl.DataFrame) -> pl.DataFrame:
    """Each stretch of a step's `bounds` that none of `work` covers, as `gap_ns`.

    `id` is the op after it and `before` the one before, or null at the step's edges.
    """
    # A mark at each step's end gives the stretch after its last op a row too.
    marks = bounds.select(*STEP_KEY, start_ns="end_ns")
    reached = pl.col("end_ns").cum_max().shift().over(STEP_KEY)
    return (
        pl.concat([work, marks], how="diagonal")
        .sort("start_ns", maintain_order=True)
        .with_columns(reached_ns=reached, before=pl.col("id").shift().over(STEP_KEY))
        .join(bounds.select(*STEP_KEY, first_ns="start_ns"), on=STEP_KEY)
        .with_columns(gap_ns=pl.col("start_ns") - pl.coalesce("reached_ns", "first_ns"))
        .filter(pl.col("gap_ns") > 0)
        .select(*STEP_KEY, "id", "before", "gap_ns")
    )


def host_waits(ops: pl.DataFrame) -> pl.DataFrame:
    """The calls in which a host waits for an accelerator: syncs, and copies that block.

    A copy to ordinary host memory, as in `.item()`, does its waiting in the call that launches it.
    """
    calls = ops.select("id", *STEP_KEY, "kind", "parent", "start_ns", end_ns)
    copies = calls.filter(kind="copy").group_by(id="parent").agg(copied_ns=pl.col("end_ns").max())
    blocked = pl.col("copied_ns").is_between(pl.col("start_ns") + MIN_BLOCKED_NS, "end_ns")
    return (
        calls.filter(pl.col("kind").is_in(["sync", "launch"]))
        .join(copies, on="id", how="left")
        .filter((pl.col("kind") == "sync") | blocked)
    )


def op_spans(ops: pl.DataFrame) -> pl.DataFrame:
    """Per rank and step, the first op's start and the last op's end."""
    ops = ops.select(*STEP_KEY, "kind", "start_ns", end_ns).filter(pl.col("kind") != "wait")
    return (
        ops.group_by(STEP_KEY).agg(pl.col("start_ns").min(), pl.col("end_ns").max()).sort(STEP_KEY)
    )


def step_spans(trace: Trace, ran: pl.DataFrame) -> pl.DataFrame:
    """Each step's marked bounds, and its `op_spans`, which an accelerator can run past."""
    return pl.concat([trace.steps.drop("probe_ns", "previous_end_ns"), ran]).drop_nulls()


def _sums(rows: pl.DataFrame) -> dict[tuple[Any, ...], int]:
    return {row[:-1]: row[-1] for row in rows.iter_rows()}
