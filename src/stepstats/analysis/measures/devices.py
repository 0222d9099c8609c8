"""How busy each device was."""

from typing import Any, TypedDict

import polars as pl

from stepstats.analysis.measures.idle import CAUSES, DEVICE_KEY
from stepstats.trace import distinct, intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import device_kind, end_ns, is_device_work, is_work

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
    places = trace.ops.select(*DEVICE_KEY, "kind")
    firsts, of_place = distinct.numbered(places)
    places = places[firsts].with_row_index("place").filter(is_work)
    spans = trace.ops.select("start_ns", end_ns)

    def union_ns(chosen: pl.DataFrame, by: list[str]) -> dict[tuple[Any, ...], int]:
        """Each op gets its group as a number, which takes far less memory than the names."""
        chosen = chosen.with_columns(group=distinct.numbered(chosen.select(by))[1])
        group = chosen["group"].clear(len(firsts)).scatter(chosen["place"], chosen["group"])
        sums = intervals.union_ns(spans.with_columns(group[of_place]).drop_nulls(), ["group"])
        return _sums(chosen.join(sums, on="group").select(*by, "union_ns"))

    observed_ns = _sums(intervals.union_ns(observed, ["rank"]))
    busy = union_ns(places, DEVICE_KEY)
    on_device = places.filter(is_device_work).with_columns(pl.col("kind").replace_strict(_PARTS))
    parts = union_ns(on_device, [*DEVICE_KEY, "kind"])
    accelerators = set(on_device.select(DEVICE_KEY).unique().iter_rows())

    rows: list[Device] = []
    for key in places.select(DEVICE_KEY).unique().sort(DEVICE_KEY).iter_rows():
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
            # A host that runs ahead of its accelerator does some of its work before the observed
            # time begins, so its share is capped.
            # Ops that all take no time were not timed, as after a failure outside any window.
            if whole_ns and row["busy_ns"]:
                row["busy_share"] = min(row["busy_ns"] / whole_ns, 1.0)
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


def _sums(rows: pl.DataFrame) -> dict[tuple[Any, ...], int]:
    return {row[:-1]: row[-1] for row in rows.iter_rows()}
