"""The profiler's memory events and the census, as buffers with lifetimes and categories."""

import polars as pl

from stepstats.formats.pytorch import memory as pytorch_memory
from stepstats.formats.pytorch import ops as pytorch_ops
from stepstats.formats.raw.pytorch import unreported
from stepstats.trace import lifetimes
from stepstats.trace.labels import BUCKET


def to_tables(
    ops: pl.DataFrame,
    memory: pl.DataFrame,
    held: pl.DataFrame,
    sightings: pl.DataFrame,
    parameters: pl.DataFrame,
    inputs: pl.DataFrame | None = None,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Allocations, each with its `address` and dataflow `node`, and allocators."""
    uses = _uses_with_ranks(ops, inputs)
    seen = sightings.select("device", "address", "time_ns")
    if uses is not None:
        held = pl.concat([held, unreported.older_buckets(uses, memory, held)])
        seen = pl.concat([seen, uses.select(seen.columns)])
    memory = unreported.with_other_threads(memory, seen, held)
    allocations, allocators = pytorch_memory.to_buffers(memory, held)
    node = pytorch_ops.dataflow_nodes(ops).gather(allocations["op_id"])
    maker = pytorch_ops.allocating_ops(ops, allocations["op_id"])
    allocations = allocations.with_columns(id=pl.int_range(pl.len()), node=node)

    sighted = located(sightings.drop_nulls("category"), allocations).drop_nulls("allocation")
    if uses is not None:
        uses = located(uses.filter(pl.col("fills_bucket") | pl.col("is_sent")), allocations)
        sighted = _with_communication(sighted, uses, ops["phase"].gather(maker))
    allocations = allocations.join(
        purposes(sighted, parameters), on="id", how="left", maintain_order="left", suffix="_seen"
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
    if uses is not None:
        # Such as a whole gradient, which FSDP keeps only until it has scattered it.
        is_sent = pl.col("id").is_in(uses["allocation"].drop_nulls().implode())
        allocations = allocations.with_columns(
            category=pl.when(is_sent, category="temporary")
            .then(pl.lit("communication"))
            .otherwise("category")
        )
    return allocations, allocators


def purposes(sighted: pl.DataFrame, parameters: pl.DataFrame) -> pl.DataFrame:
    """By `id`, the `purpose`, `label` and `module` of each allocation that was `sighted`."""
    # The longest-lived purpose wins: a parameter passed to a module is not an input.
    precedence = pl.Enum(
        ["parameter", "optimizer state", "gradient", "communication", "cache", "input"]
    )
    return (
        sighted.join(parameters, on="owner", how="left", maintain_order="left")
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


def _uses_with_ranks(ops: pl.DataFrame, inputs: pl.DataFrame | None) -> pl.DataFrame | None:
    """The tensors that ops took, and whether to communicate. None if no op did."""
    communicates = ops["phase"] == "communication"
    if inputs is None or not communicates.any():
        return None
    users = ops.select(
        "kind",
        "external_id",
        time_ns="start_ns",
        is_sent=communicates,
        fills_bucket=pytorch_ops.fills_bucket(ops),
    ).filter(kind="op")
    return inputs.join(users.unique("external_id", keep="first"), on="external_id").with_columns(
        pl.col("fills_bucket") & pl.col("writes")
    )


def _with_communication(
    sighted: pl.DataFrame, uses: pl.DataFrame, made_in: pl.Series
) -> pl.DataFrame:
    """Add DDP's buckets. A gathered parameter is only a copy of its shards, so is no parameter."""
    buckets = uses.filter("fills_bucket").select(
        pl.col("allocation").drop_nulls().unique(),
        category=pl.lit("communication"),
        label=pl.lit(BUCKET),
    )
    gathered = sighted.filter(category="communication")["allocation"].implode()
    is_copy = pl.col("allocation").is_in(gathered) | (
        made_in.gather(sighted["allocation"]) == "communication"
    )
    sighted = sighted.filter(~(is_copy & (pl.col("category") == "parameter")).fill_null(False))
    return pl.concat([sighted, buckets], how="diagonal")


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
