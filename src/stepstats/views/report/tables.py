"""One step's modules, ops and dataflow, summed as the page's views need them."""

from typing import cast

import polars as pl

from stepstats.analysis import top
from stepstats.analysis.measures import op_costs
from stepstats.dialects.gpu.short_names import short_kernel_name
from stepstats.trace import intervals, scopes
from stepstats.trace.model import Trace
from stepstats.views.report import payload

MAX_MODULES = 5000
MAX_OP_ROWS = 5000
MAX_GRAPH_NODES = 2000
# With no modules to collapse them into, more ops than this make an unreadable graph.
MAX_LOOSE_NODES = 60


def modules(trace: Trace, costs: pl.DataFrame, thinned: list[str]) -> list[payload.Module]:
    if trace.ops["module"].is_null().all():
        return []
    rows = None
    for phase in ("all", "forward", "backward"):
        counted = pl.lit(True) if phase == "all" else pl.col("phase").eq_missing(phase)
        masked = costs.with_columns(pl.col("self_ns", "device_ns", "allocated_bytes") * counted)
        sums = top.grouped(trace, masked, "module").select(
            "name",
            pl.coalesce("device_ns", "total_ns").alias(f"{phase}_ns"),
            pl.col("allocated_bytes").alias(f"{phase}_bytes"),
        )
        rows = sums if rows is None else rows.join(sums, on="name", maintain_order="left")
    assert rows is not None
    parent = pl.col("name").str.replace(scopes.LAST_SEGMENT, "")
    rows = _capped(rows, MAX_MODULES, "modules", thinned).with_columns(parent=parent)
    return cast(list[payload.Module], rows.to_dicts())


def ops(trace: Trace, costs: pl.DataFrame, thinned: list[str]) -> list[payload.OpRow]:
    """A row per op, module, phase and input shapes, worst first."""
    key = ["op", "module", "phase", "input_shapes"]
    keys = trace.ops.select(pl.col(key).gather(costs["owner"]))
    rows = top.by_keys(trace, costs, keys).drop("forward_ns", "backward_ns", "total_ns", "name")
    named = _capped(rows, MAX_OP_ROWS, "rows of the op table", thinned).to_dicts()
    return [cast(payload.OpRow, row | {"label": short_kernel_name(row["op"])}) for row in named]


def graph(trace: Trace, costs: pl.DataFrame, thinned: list[str]) -> payload.Flow | None:
    """The forward pass as modules' own ops, their whole cost, and the bytes that flow between."""
    all_ops = trace.ops
    edges = trace.edges.filter(~pl.col("control"), pl.col("producer").is_not_null())
    forward = all_ops["phase"] == "forward"
    if (in_forward := forward.gather(edges["producer"]) & forward.gather(edges["consumer"])).any():
        edges = edges.filter(in_forward)
    if edges.is_empty():
        return None
    has_modules = all_ops["module"].gather(edges["consumer"]).n_unique() > 2
    names = all_ops["module"].fill_null(all_ops["node"]) if has_modules else all_ops["node"]
    sizes = trace.tensors.select("slot", "bytes", producer="op_id").unique(["producer", "slot"])
    links = (
        edges.with_columns(
            source=names.gather(edges["producer"]), target=names.gather(edges["consumer"])
        )
        .unique(["producer", "slot", "target"])
        .join(sizes, on=["producer", "slot"], how="left")
        .filter(pl.col("source") != pl.col("target"))
        .group_by("source", "target")
        .agg(bytes=pl.when(pl.col("bytes").count() > 0).then(pl.col("bytes").sum()))
    )
    # An op inside a node of the graph is part of that node's cost.
    in_flow = all_ops["id"].is_in(pl.concat([edges["producer"], edges["consumer"]]).implode())
    node = intervals.nearest(all_ops["parent"], in_flow)
    owners = names.gather(node).fill_null(names)
    nodes = (
        costs.group_by(name=owners)
        .agg(time_ns=op_costs.work_ns(trace).sum())
        .filter(pl.col("name").is_in(pl.concat([links["source"], links["target"]]).implode()))
        .sort(-pl.col("time_ns"), "name")
    )
    nodes = _capped(
        nodes, MAX_GRAPH_NODES if has_modules else MAX_LOOSE_NODES, "nodes of the graph", thinned
    )
    kept = nodes["name"].implode()
    links = links.filter(pl.col("source").is_in(kept), pl.col("target").is_in(kept))
    flow = {"nodes": nodes.to_dicts(), "links": links.sort("source", "target").to_dicts()}
    return cast(payload.Flow, flow) if len(nodes) else None


def _capped(rows: pl.DataFrame, limit: int, what: str, thinned: list[str]) -> pl.DataFrame:
    if len(rows) > limit:
        thinned.append(f"the report has only the {limit:,} costliest {what} of a step")
    return rows.head(limit)
