"""What readers work out about buffers: their categories, and lifetimes inferred from use."""

import polars as pl

from stepstats.trace.schema import end_ns

held_before = pl.col("alloc_ns").is_null()
# What a buffer is that outlives its op, by the op's phase.
_LASTING = {"forward": "activation", "recompute": "activation", "data": "input"}


def needless_growth(reserved: pl.Expr, in_use: pl.Expr) -> pl.Expr:
    """At each of one allocator's events, how far it grew though it had room for all in use.

    Reserving again what it had reserved earlier does not count as growth.
    """
    grown = (reserved - reserved.cum_max().shift()).clip(lower_bound=0)
    return pl.when(reserved.is_not_null()).then((grown * (in_use <= reserved.shift())).fill_null(0))


def with_categories(allocations: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """Fill in `category` for buffers made by an op, from its phase and how long they last."""
    maker = ops.select(pl.col("phase"), end_ns).select(pl.all().gather(allocations["op_id"]))
    outlives_op = pl.col("free_ns").is_null() | (pl.col("free_ns") > maker["end_ns"])
    derived = (
        pl.when(held_before)
        .then(None)
        .when(maker["phase"] == "communication")
        .then(pl.lit("communication"))
        .when(outlives_op)
        .then(maker["phase"].replace_strict(_LASTING, default="temporary"))
        .otherwise(pl.lit("temporary"))
    )
    known = [pl.col("category")] if "category" in allocations.columns else []
    return allocations.with_columns(category=pl.coalesce(*known, derived))


def infer(ops: pl.DataFrame, tensors: pl.DataFrame, edges: pl.DataFrame) -> pl.DataFrame:
    """Lifetimes from dataflow: each buffer lives from its first writer to its last reader.

    `tensors.allocation` names each output's buffer, so aliases share one. The result has a row
    per buffer, in that order. A buffer that nothing reads is a result, and is not freed.
    """
    read = edges.drop_nulls("slot").select(
        op_id="producer",
        slot="slot",
        read_until_ns=ops.select(end_ns).to_series().gather(edges.drop_nulls("slot")["consumer"]),
    )
    last_reads = read.group_by("op_id", "slot").agg(pl.col("read_until_ns").max())
    return (
        tensors.with_columns(alloc_ns=ops["start_ns"].gather(tensors["op_id"]))
        .drop_nulls("allocation")
        .join(last_reads, on=["op_id", "slot"], how="left")
        .sort("alloc_ns", "op_id")
        .group_by("allocation")
        .agg(
            pl.exclude("read_until_ns", "bytes").first(),
            pl.col("bytes").max(),
            free_ns=pl.col("read_until_ns").max(),
        )
        .sort("allocation")
    )


def within(allocations: pl.DataFrame, start_ns: int, until_ns: int) -> pl.DataFrame:
    """The buffers held in one stretch of time, without their events from outside it."""
    alloc, free = pl.col("alloc_ns"), pl.col("free_ns")
    held = allocations.filter(alloc.fill_null(0) < until_ns, free.fill_null(until_ns) >= start_ns)
    return held.with_columns(
        pl.when(alloc >= start_ns).then(pl.col("alloc_ns", "alloc_order")),
        pl.when(free < until_ns).then(pl.col("free_ns", "free_order")),
    )
