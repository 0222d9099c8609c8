"""How busy each device was, and why an accelerator stood idle."""

from typing import Any, TypedDict

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import (
    STEP_KEY,
    device_kind,
    end_ns,
    is_device_work,
    is_host,
    is_work,
)

CAUSES = ("data_loader", "sync", "launches", "other")
# A shorter call can outlast a small copy without having waited for it.
MIN_BLOCKED_NS = 100_000
_KEY = ["rank", "device"]
_PARTS = {"kernel": "compute", "copy": "copy", "memset": "copy", "collective": "communication"}


class Device(TypedDict):
    """All that follows `busy_share` is null for a CPU."""

    name: str
    kind: str
    rank: int
    busy_ns: int
    busy_share: float | None
    compute_ns: int | None
    copy_ns: int | None
    communication_ns: int | None
    idle_ns: int | None
    idle_outside_ns: int | None
    idle_causes_ns: dict[str, int] | None


def devices(trace: Trace, observed: pl.DataFrame, gaps: pl.DataFrame | None) -> list[Device]:
    """A row per physical device, accelerators first.

    `gaps` is from `idle_gaps`, or None if kernels are missing, so that idle time is unknown.
    """
    work = trace.ops.select(*_KEY, "kind", "start_ns", end_ns).filter(is_work)
    observed_ns = _sums(intervals.union_ns(observed, ["rank"]))
    busy = _sums(intervals.union_ns(work, _KEY))
    on_device = work.filter(is_device_work).with_columns(pl.col("kind").replace_strict(_PARTS))
    parts = _sums(intervals.union_ns(on_device, [*_KEY, "kind"]))
    accelerators = set(on_device.select(_KEY).unique().iter_rows())

    rows: list[Device] = []
    for key in work.select(_KEY).unique().sort(_KEY).iter_rows():
        rank, name = key
        absent = 0 if key in accelerators else None
        whole_ns = observed_ns.get((rank,))
        row: Device = {
            "name": name,
            "kind": device_kind(name),
            "rank": rank,
            "busy_ns": busy.get(key, 0),
            "busy_share": None,
            "compute_ns": parts.get((*key, "compute"), absent),
            "copy_ns": parts.get((*key, "copy"), absent),
            "communication_ns": parts.get((*key, "communication"), absent),
            "idle_ns": None,
            "idle_outside_ns": None,
            "idle_causes_ns": None,
        }
        if key not in accelerators:
            # A host that runs ahead does the steps' work earlier than the time that they take up.
            row["busy_share"] = min(row["busy_ns"] / whole_ns, 1.0) if whole_ns else None
        elif gaps is not None:
            own = gaps.filter(rank=rank, device=name)
            causes = dict(own.group_by("cause").agg(pl.col("idle_ns").sum()).iter_rows())
            idle_ns, between_ns = sum(causes.values()), own.filter("between_work")["idle_ns"].sum()
            row["busy_share"] = 1 - idle_ns / whole_ns if whole_ns else None
            row["idle_ns"] = int(between_ns)
            row["idle_outside_ns"] = idle_ns - int(between_ns)
            row["idle_causes_ns"] = {cause: causes.get(cause, 0) for cause in CAUSES}
        rows.append(row)
    return sorted(rows, key=lambda row: row["kind"] == "cpu")


def idle_gaps(trace: Trace, observed: pl.DataFrame) -> pl.DataFrame:
    """Each accelerator's idle time within the `observed` time, a row per gap and cause.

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
    firsts = observed.group_by("rank").agg(
        pl.col("queued_until_ns").first(), first_ns=pl.col("start_ns").min()
    )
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
        .join(firsts, on="rank")
        .with_columns(
            pl.col("start_ns").fill_null(pl.col("first_ns")),
            # First work that waited long after its launch was behind work from before the trace.
            was_queued=pl.col("start_ns").is_null()
            & pl.col("end_ns").eq_missing(pl.col("queued_until_ns")),
        )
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
        .when((pl.col("launched_ns") > pl.col("start_ns")) & ~pl.col("was_queued"))
        .then(pl.lit("launches"))
        .otherwise(pl.lit("other"))
    )
    loading = host.filter(is_host, phase="data")
    observed_ns, loading_ns, either_ns = (
        intervals.overlap_ns(gaps, cover, ["rank"])
        for cover in (observed, loading, pl.concat([observed, loading], how="diagonal"))
    )
    loading_ns = (observed_ns + loading_ns - either_ns) * ~gaps["was_queued"]
    return pl.concat(
        [
            gaps.with_columns(cause=pl.lit("data_loader"), idle_ns=loading_ns),
            gaps.with_columns(cause=cause, idle_ns=observed_ns - loading_ns),
        ]
    ).filter(pl.col("idle_ns") > 0)


def gaps_in(work: pl.DataFrame, bounds: pl.DataFrame) -> pl.DataFrame:
    """Each stretch of a step's `bounds` that none of `work` covers, and its `gap_ns`.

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
        .with_columns(start_ns=pl.max_horizontal("reached_ns", "first_ns"), end_ns="start_ns")
        .select(*STEP_KEY, "id", "before", "start_ns", "end_ns")
        .with_columns(gap_ns=pl.col("end_ns") - pl.col("start_ns"))
        .filter(pl.col("gap_ns") > 0)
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


def _sums(rows: pl.DataFrame) -> dict[tuple[Any, ...], int]:
    return {row[:-1]: row[-1] for row in rows.iter_rows()}
