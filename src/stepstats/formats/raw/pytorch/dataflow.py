"""Edges and outputs, from which buffers each op reads and writes.

PyTorch lists an op's inputs and not its outputs, and views share their buffer. So an op depends
on the last writer of each buffer that it reads, through whichever view.
"""

import polars as pl

from stepstats.dialects.pytorch.ops import only_reshapes
from stepstats.formats.pytorch import ops as pytorch_ops
from stepstats.formats.raw.pytorch.buffers import located
from stepstats.trace import dtypes
from stepstats.trace.schema import end_ns


def to_tables(
    ops: pl.DataFrame, inputs: pl.DataFrame, allocations: pl.DataFrame, sightings: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Tensors and edges. `inputs` has op_id, device, address, shape, dtype and writes."""
    uses = _uses(ops, inputs, allocations)
    node_end_ns = ops.select(end_ns).to_series().gather(allocations["node"])
    fresh = allocations.filter(
        pl.col("node").is_not_null() & (pl.col("free_ns") > node_end_ns).fill_null(True)
    ).select("node", "bytes", buffer="id", allocation="id")
    in_place = uses.filter("writes").select("node", "buffer", "allocation", "shape", "dtype")
    writes = (
        pl.concat([in_place, fresh], how="diagonal")
        .with_columns(start_ns=pl.lit(ops["start_ns"]).gather("node"), write=pl.int_range(pl.len()))
        .sort("start_ns", "write")
    )

    def matched(readers: pl.DataFrame, strategy: str) -> pl.DataFrame:
        return readers.join_asof(
            writes.select("buffer", "start_ns", "write", writer="node"),
            on="start_ns",
            by="buffer",
            strategy=strategy,  # type: ignore[arg-type]
            allow_exact_matches=False,
            check_sortedness=False,
        )

    reads = matched(uses, "backward")
    seen = located(sightings, allocations).select(
        "shape", "dtype", buffer="allocation", start_ns="time_ns"
    )
    tensors = _outputs(writes, pl.concat([reads, matched(seen, "backward")], how="diagonal"))
    data = reads.join(
        tensors.select("write", "slot"), on="write", how="left", maintain_order="left"
    ).select("slot", "allocation", producer="writer", consumer="node", control=False)
    # A write must also wait for those that read what it replaces.
    control = (
        matched(uses.filter(~pl.col("writes")), "forward")
        .drop_nulls("writer")
        .select(producer="node", consumer="writer", control=True)
        .unique(maintain_order=True)
        .join(data, on=["producer", "consumer"], how="anti", maintain_order="left")
    )
    known = pl.col("producer").is_not_null() | pl.col("allocation").is_not_null()
    return tensors, pl.concat([data.filter(known), control], how="diagonal")


def _uses(ops: pl.DataFrame, inputs: pl.DataFrame, allocations: pl.DataFrame) -> pl.DataFrame:
    """A row per dataflow node and buffer that it or an op inside it takes, in order of time."""
    user = ops.select(pl.col("op", "start_ns").gather(inputs["op_id"]))
    inputs = inputs.with_columns(
        node=pytorch_ops.dataflow_nodes(ops).gather(inputs["op_id"]),
        time_ns=user["start_ns"],
        writes=pl.col("writes") & ~user.select(only_reshapes).to_series(),
    ).drop_nulls("node")
    uses = located(inputs, allocations)
    made_here = allocations["node"].gather(uses["allocation"]).eq_missing(uses["node"])
    return (
        uses.filter(~made_here)
        # Memory from elsewhere, such as NumPy's, has no allocation, but still carries dataflow.
        .with_columns(buffer=pl.coalesce("allocation", -pl.col("address")))
        .group_by("node", "buffer", maintain_order=True)
        .agg(pl.col("allocation", "shape", "dtype").first(), pl.col("writes").any())
        .with_columns(start_ns=pl.lit(ops["start_ns"]).gather("node"))
        .sort("start_ns", maintain_order=True)
    )


def _outputs(writes: pl.DataFrame, views: pl.DataFrame) -> pl.DataFrame:
    """An output's shape is the one that its first reader saw, before any view changed it."""
    first = (
        views.drop_nulls("write")
        .sort("start_ns", maintain_order=True)
        .unique("write", keep="first")
        .select("write", seen_shape="shape", seen_dtype="dtype", seen_ns="start_ns")
    )
    return (
        writes.join(first, on="write", how="left")
        # What is read soonest is the result, and the rest is kept for the backward pass.
        .sort("node", pl.col("shape").is_null(), "seen_ns", "write", nulls_last=True)
        .with_columns(
            op_id="node",
            slot=pl.int_range(pl.len()).over("node"),
            shape=pl.coalesce("shape", "seen_shape"),
            dtype=pl.coalesce("dtype", "seen_dtype"),
        )
        .with_columns(
            bytes=pl.coalesce("bytes", dtypes.size_bytes(pl.col("shape"), pl.col("dtype")))
        )
    )
