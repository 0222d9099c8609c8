"""The profiler's memory events and the census, as buffers with lifetimes and categories."""

import polars as pl

from stepstats.formats.pytorch import memory as pytorch_memory
from stepstats.formats.pytorch import ops as pytorch_ops
from stepstats.trace import lifetimes


def to_tables(
    ops: pl.DataFrame,
    memory: pl.DataFrame,
    held: pl.DataFrame,
    sightings: pl.DataFrame,
    parameters: pl.DataFrame,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Allocations, each with its `address` and dataflow `node`, and allocators."""
    allocations, allocators = pytorch_memory.to_buffers(memory, held)
    node = pytorch_ops.dataflow_nodes(ops).gather(allocations["op_id"])
    maker = pytorch_ops.allocating_ops(ops, allocations["op_id"])
    allocations = allocations.with_columns(id=pl.int_range(pl.len()), node=node)

    # The longest-lived purpose wins: a parameter passed to a module is not an input.
    precedence = pl.Enum(["parameter", "optimizer state", "gradient", "cache", "input"])
    purposes = (
        located(sightings.drop_nulls("category"), allocations)
        .drop_nulls("allocation")
        .join(parameters, on="owner", how="left", maintain_order="left")
        .sort(pl.col("category").cast(precedence), maintain_order=True)
        .unique("allocation", keep="first")
        .select(
            "module",
            id="allocation",
            purpose="category",
            label=pl.concat_str("name", "label", separator=".", ignore_nulls=True).replace(
                "", None
            ),
        )
    )
    allocations = allocations.join(
        purposes, on="id", how="left", maintain_order="left", suffix="_seen"
    )
    # What one module hands to the next, such as logits to a loss, is no input to the step.
    computed = ops["module"].gather(maker).is_not_null() & (ops["phase"].gather(maker) == "forward")
    purpose = pl.when(~((pl.col("purpose") == "input") & computed)).then("purpose")
    allocations = allocations.with_columns(
        category=pl.coalesce(purpose, "category"),
        label=pl.coalesce("label_seen", "label"),
        op_id=node.fill_null(maker),
    )
    # The module and line are kept for the later steps that hold it, which lack its op.
    allocations = lifetimes.with_categories(allocations, ops).with_columns(
        op_id=maker,
        module=pl.col("module").fill_null(ops["module"].gather(maker)),
        line=ops["line"].gather(maker),
    )
    return allocations, allocators


def located(tensors: pl.DataFrame, allocations: pl.DataFrame) -> pl.DataFrame:
    """Add `allocation`: the buffer at each row's `device` and `address` at its `time_ns`."""
    buffers = allocations.select(
        "device", "address", "free_ns", allocation="id", time_ns=pl.col("alloc_ns").fill_null(0)
    )
    return (
        tensors.sort("time_ns", maintain_order=True)
        .join_asof(
            buffers.sort("time_ns", "allocation"),
            on="time_ns",
            by=["device", "address"],
            check_sortedness=False,
        )
        .with_columns(
            allocation=pl.when((pl.col("time_ns") <= pl.col("free_ns")).fill_null(True)).then(
                "allocation"
            )
        )
        .drop("free_ns")
    )
