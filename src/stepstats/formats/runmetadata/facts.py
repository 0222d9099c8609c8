"""What else TensorFlow's own records give: FLOPs, `edges`, `inputs`, `devices` and `counters`."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import numpy as np
import polars as pl

from stepstats.dialects.tensorflow import flops, lanes
from stepstats.formats import counters
from stepstats.formats.runmetadata import labels
from stepstats.formats.runmetadata.buffers import read_by, rows_read_by
from stepstats.formats.runmetadata.edges import Edges
from stepstats.messages import GraphDef
from stepstats.trace import intervals
from stepstats.trace.schema import Text
from stepstats.trace.tables import Table


def with_facts(
    tables: dict[str, pl.DataFrame], ops: pl.DataFrame, edges: Edges, devices: Sequence[str]
) -> dict[str, Table]:
    """`tables` from `buffers.to_tables`, with more. All that no summary needs is built later."""
    tensors, every_edge = tables["tensors"], cache(edges.into)
    return {
        **tables,
        "tensors": lambda: tensors,
        "edges": lambda: every_edge().with_columns(allocation=read_by(every_edge(), tensors)),
        "inputs": partial(_inputs, every_edge, tensors, ops["inputs"]),
        "devices": partial(_devices, devices),
        "counters": partial(_counters, tables["counters"]),
    }


def with_flops(
    ops: pl.DataFrame, edges: Edges, tensors: pl.DataFrame, graphs: Iterable[GraphDef]
) -> pl.DataFrame:
    """The labels give every op's inputs, but only those with a formula are worth their shapes."""
    counts = flops.has_formula(ops)
    arity = intervals.by_row(
        counts.arg_true(), labels.arity(ops["inputs"].filter(counts)), len(ops)
    )
    return flops.with_flops(ops.with_columns(arity), edges.into(counts), tensors, graphs)


def _inputs(
    edges: Callable[[], pl.DataFrame], tensors: pl.DataFrame, listed: pl.Series
) -> pl.DataFrame:
    """An input with no record has no edge. Positions are then unknown, so the op gets no rows."""
    data = edges().filter(~pl.col("control")).select("producer", "slot", op_id="consumer")
    op_id = pl.col("op_id")
    # An op's edges lie together, in the order of its inputs.
    first = (pl.int_range(pl.len()) * op_id.ne_missing(op_id.shift())).cum_max()
    counts = np.bincount(data["op_id"].to_numpy(), minlength=len(listed))
    is_whole = (labels.arity(listed) == pl.Series(counts)).gather(data["op_id"])
    data = data.with_columns(position=pl.int_range(pl.len()) - first).filter(is_whole)
    made = rows_read_by(data, tensors)
    return data.with_columns(tensors[name].gather(made) for name in ("dtype", "shape")).filter(
        made.is_not_null()
    )


def _devices(names: Sequence[str]) -> pl.DataFrame:
    rows = {(lanes.parse(name).device, model) for name in names if (model := lanes.model(name))}
    return pl.DataFrame(sorted(rows), {"device": Text, "name": Text}, orient="row")


def _counters(readings: pl.DataFrame) -> pl.DataFrame:
    name = pl.format("{} in_use_bytes", pl.col("allocator").cast(Text))
    return counters.changes(readings.with_columns(name=name, value="in_use_bytes"))
