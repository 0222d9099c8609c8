"""The `devices`, `inputs` and `counters` that TensorFlow's own records give."""

from collections.abc import Sequence
from functools import partial

import polars as pl

from stepstats.dialects.tensorflow import lanes
from stepstats.formats import counters
from stepstats.trace.schema import Int, Text
from stepstats.trace.tables import Table


def with_facts(
    tables: dict[str, pl.DataFrame], ops: pl.DataFrame, devices: Sequence[str]
) -> dict[str, Table]:
    """`tables` from `buffers.to_tables`, with more. All that no summary needs is built later."""
    edges = tables["edges"]
    tensors = tables["tensors"].select("op_id", "slot", "dtype", "shape", "bytes", "allocation")
    return {
        **tables,
        "tensors": lambda: tensors,
        "inputs": partial(_inputs, edges, tensors, ops["arity"]),
        "devices": partial(_devices, devices),
        "counters": partial(_counters, tables["counters"]),
    }


def _inputs(edges: pl.DataFrame, tensors: pl.DataFrame, arity: pl.Series) -> pl.DataFrame:
    """An input with no record has no edge. Positions are then unknown, so the op gets no rows."""
    data = edges.filter(~pl.col("control")).select("producer", "slot", op_id="consumer")
    data = data.filter(pl.len().over("op_id") == pl.lit(arity).gather("op_id"))
    made = tensors.select(pl.col("op_id").alias("producer"), "slot", "dtype", "shape")
    return (
        data.with_columns(position=pl.int_range(pl.len()).over("op_id"))
        .join(made.cast({"producer": Int, "slot": Int}), on=["producer", "slot"])
        .sort("op_id", "position")
    )


def _devices(names: Sequence[str]) -> pl.DataFrame:
    rows = {(lanes.parse(name).device, model) for name in names if (model := lanes.model(name))}
    return pl.DataFrame(sorted(rows), {"device": Text, "name": Text}, orient="row")


def _counters(readings: pl.DataFrame) -> pl.DataFrame:
    name = pl.format("{} in_use_bytes", pl.col("allocator").cast(Text))
    return counters.changes(readings.with_columns(name=name, value="in_use_bytes"))
