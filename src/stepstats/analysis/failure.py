"""Why a step ran out of memory."""

from typing import Any, TypedDict, cast

from stepstats.analysis.measures.holders import (
    Group,
    Holder,
    Place,
    groups,
    holders,
    in_allocator,
    live_at,
    place,
)
from stepstats.trace import lifetimes
from stepstats.trace.model import Trace
from stepstats.trace.schema import full_device_name


class Failure(TypedDict):
    rank: int
    step: int
    device: str | None
    full_device: str | None
    allocator: str | None
    requested_bytes: int | None
    op: Place | None
    message: str | None
    held_bytes: int | None
    baseline_bytes: int | None
    inferred: list[str]
    holders: list[Holder]
    by_category: list[Group]


def failures(trace: Trace) -> list[Failure]:
    """Each request that failed, with what its allocator held at that moment."""
    return [_failure(trace, row) for row in trace.failures.iter_rows(named=True)]


def _failure(trace: Trace, row: dict[str, Any]) -> Failure:
    start_ns = trace.steps.filter(rank=row["rank"], step=row["step"])["start_ns"].item()
    buffers = trace.allocations.filter(in_allocator(row))
    allocator = trace.allocators.filter(in_allocator(row))
    held = holders(trace, buffers.filter(live_at(row["time_ns"])), start_ns or 0)
    baseline_bytes = int(buffers.filter(lifetimes.held_before)["bytes"].sum())
    return {
        "rank": row["rank"],
        "step": row["step"],
        "device": row["device"],
        "full_device": row["device"] and full_device_name(row["device"], row["rank"]),
        "allocator": row["allocator"],
        "requested_bytes": row["requested_bytes"],
        "op": place(trace, row["op_id"]),
        "message": row["message"],
        "held_bytes": int(held["bytes"].sum()) if len(buffers) else None,
        "baseline_bytes": baseline_bytes if allocator["baseline_known"].any() else None,
        "inferred": ["held_bytes", "holders"] if allocator["inferred"].any() else [],
        "holders": cast(list[Holder], held.to_dicts()),
        "by_category": groups(held, "category"),
    }
