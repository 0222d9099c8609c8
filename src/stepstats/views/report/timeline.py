"""One step's ops, laid out in rows in which none overlap."""

import heapq
from typing import TypedDict, cast

import numpy as np
import polars as pl

from stepstats.analysis.measures import dependencies
from stepstats.analysis.path import critical_pieces
from stepstats.dialects.gpu.short_names import short_kernel_name
from stepstats.dialects.ops import short_name
from stepstats.trace import distinct, intervals, units
from stepstats.trace.model import Trace
from stepstats.trace.schema import Int, end_ns, is_device_work, is_host

MAX_ROWS_PER_LANE = 24
_TEXTS = ("op", "owner", "kind", "phase", "module", "line", "input_shapes", "node")


class LaneRow(TypedDict):
    lane: str
    device: str
    on_host: bool
    depth: int
    count: int


class Lanes(TypedDict):
    """Columns with an entry per op, by row and then by start.

    A text is a position in `texts`, or -1 for none. Ops' names come first there, and `labels` and
    `short_labels` follow those. `parent` is the position of the enclosing op, or of the call that
    launched an accelerator's work, or -1. `owner` is the name of the op under which tables count
    it. `allocated_bytes` includes the ops inside.
    """

    rows: list[LaneRow]
    is_complete: bool
    texts: list[str]
    labels: list[str]
    short_labels: list[str]
    id: list[int]
    op: list[int]
    owner: list[int]
    kind: list[int]
    phase: list[int]
    module: list[int]
    line: list[int]
    input_shapes: list[int]
    node: list[int]
    parent: list[int]
    start_ns: list[int]
    duration_ns: list[int]
    self_ns: list[int]
    allocated_bytes: list[int]
    critical: list[int]


def of(
    trace: Trace, costs: pl.DataFrame, origin_ns: int, max_ops: int, thinned: list[str]
) -> Lanes | None:
    drawable = (trace.ops["kind"] != "wait").sum()
    if not drawable:
        return None
    pieces = critical_pieces(dependencies.build(trace))
    on_path = pieces.filter(pl.col("work_ns") + pl.col("wait_ns") > 0, ~pl.col("is_gap"))
    allocated = intervals.subtree_sums(trace.ops["parent"], costs.select("allocated_bytes"))
    ops = trace.ops.with_columns(
        allocated["allocated_bytes"].fill_null(0),
        owner=pl.col("op").gather(costs["owner"]),
        critical=pl.col("id").is_in(on_path["id"].implode()),
    )
    ops = _in_rows(_longest(ops.filter(pl.col("kind") != "wait"), max_ops, thinned), thinned)

    names = ops["op"].drop_nulls().unique(maintain_order=True)
    every = pl.concat([ops[name] for name in _TEXTS], rechunk=True)
    firsts, places = distinct.numbered(every.to_frame())
    texts = every[firsts]
    codes = pl.Series(np.where(texts.is_null(), -1, texts.is_not_null().cum_sum().cast(Int) - 1))
    of_ops = codes.gather(places)
    columns = ops.select(
        *(of_ops.slice(at * len(ops), len(ops)).alias(name) for at, name in enumerate(_TEXTS)),
        "id",
        "duration_ns",
        "self_ns",
        "allocated_bytes",
        pl.col("critical").cast(pl.Int8),
        parent=_drawn_parents(trace.ops["parent"], ops["id"]),
        start_ns=pl.col("start_ns") - origin_ns,
    )
    rows = ops.group_by("lane", "device", "on_host", "depth", maintain_order=True).len("count")
    labels = [short_kernel_name(name) for name in names]
    lanes = {
        "rows": rows.to_dicts(),
        "is_complete": len(ops) == drawable,
        "texts": texts.drop_nulls().to_list(),
        "labels": labels,
        "short_labels": [short_name(label) for label in labels],
        **columns.to_dict(as_series=False),
    }
    return cast(Lanes, lanes)


def _longest(ops: pl.DataFrame, max_ops: int, thinned: list[str]) -> pl.DataFrame:
    if len(ops) <= max_ops:
        return ops
    thinned.append(
        f"the timeline draws only the {max_ops:,} longest ops of a step; tables and totals "
        "count all"
    )
    # A launch counts as being as long as its kernel, so that the two are kept together.
    launched = ops.filter(is_device_work).group_by(id="parent").agg(ns=pl.col("duration_ns").max())
    ops = ops.join(launched, on="id", how="left")
    return ops.top_k(max_ops, by=[pl.max_horizontal("duration_ns", "ns"), is_host, -pl.col("id")])


def _in_rows(ops: pl.DataFrame, thinned: list[str]) -> pl.DataFrame:
    """With `lane`, `on_host` and `depth`, in the order in which they are drawn."""
    ops = ops.with_columns(
        lane=pl.concat_str("device", "lane", separator=" ", ignore_nulls=True), on_host=is_host
    ).sort("on_host", "lane", "start_ns", -pl.col("duration_ns"), "id")
    ops = ops.with_columns(depth=_depths(ops))
    if hidden := len(ops.filter(pl.col("depth") >= MAX_ROWS_PER_LANE)):
        thinned.append(
            f"the timeline leaves out {units.count(hidden, 'op')} below row {MAX_ROWS_PER_LANE} "
            "of a lane"
        )
    # Streams come first, where deep threads cannot push them out of sight.
    return ops.filter(pl.col("depth") < MAX_ROWS_PER_LANE).sort(
        "on_host",
        "device",
        pl.col("start_ns").min().over("lane"),
        "lane",
        "depth",
        "start_ns",
        "duration_ns",
    )


def _drawn_parents(parent: pl.Series, drawn: pl.Series) -> pl.Series:
    """For each op in `drawn`, the position there of its closest ancestor that is drawn, or -1."""
    position = parent.clear(len(parent)).scatter(drawn, pl.int_range(len(drawn), eager=True))
    return intervals.inherit(parent, position).gather(parent.gather(drawn)).fill_null(-1)


def _depths(ops: pl.DataFrame) -> np.ndarray:
    """The first free row of its lane for each op, which for nested ops is their depth."""
    depths, lane_before = [], None
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    # Which row is free depends on every earlier choice.
    lanes = distinct.codes(ops.select("on_host", "lane")).tolist()
    for lane, start, end in zip(
        lanes, *map(pl.Series.to_list, ops.select("start_ns", end_ns)), strict=True
    ):
        if lane != lane_before:
            busy, free, lane_before = [], [], lane
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        depths.append(heapq.heappop(free) if free else len(busy))
        heapq.heappush(busy, (end, depths[-1]))
    return np.array(depths, np.int64)
