"""How busy each device was."""

from typing import TypedDict

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import DEVICE_KINDS, HOST_WORK_KINDS, STEP_KEY, device_kind, end_ns


class Device(TypedDict):
    name: str
    kind: str
    rank: int
    busy_ns: int


def step_walls(trace: Trace) -> pl.DataFrame:
    """Per rank and step, `wall_ns`: from the first op's start to the last op's end."""
    spans = trace.ops.filter(pl.col("kind") != "wait").group_by(STEP_KEY)
    return spans.agg(wall_ns=end_ns.max() - pl.col("start_ns").min()).sort(STEP_KEY)


def devices(trace: Trace) -> list[Device]:
    """A row per physical device, accelerators first."""
    work = trace.ops.select("rank", "device", "kind", "start_ns", end_ns).filter(
        pl.col("kind").is_in([*HOST_WORK_KINDS, *DEVICE_KINDS])
    )
    key = ["rank", "device"]
    busy = work.select(key).unique().join(intervals.union_ns(work, key), on=key, how="left")
    rows: list[Device] = [
        {"name": name, "kind": device_kind(name), "rank": rank, "busy_ns": busy_ns or 0}
        for rank, name, busy_ns in busy.sort(key).iter_rows()
    ]
    return sorted(rows, key=lambda row: row["kind"] == "cpu")
