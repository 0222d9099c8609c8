"""Buffers over time: their events in order, their categories, and lifetimes inferred from use."""

import polars as pl

from stepstats.trace.schema import ALLOCATOR_KEY, end_ns

held_before = pl.col("alloc_ns").is_null()


def events(allocations: pl.DataFrame) -> pl.DataFrame:
    """Every allocation and free in the order that they happened, with a signed `delta_bytes`."""
    shared = [*ALLOCATOR_KEY, "id", "op_id"]
    size = pl.col("bytes")
    made = allocations.select(*shared, order="alloc_order", time_ns="alloc_ns", delta_bytes=size)
    freed = allocations.select(*shared, order="free_order", time_ns="free_ns", delta_bytes=-size)
    return pl.concat([made, freed]).drop_nulls("time_ns").sort("rank", "step", "order")


def levels(allocations: pl.DataFrame) -> pl.DataFrame:
    """`events`, each with `held_bytes`: what its allocator holds afterwards, baseline included."""
    baseline = pl.col("bytes").filter(held_before).sum().alias("baseline_bytes")
    baselines = allocations.group_by(ALLOCATOR_KEY).agg(baseline)
    growth = pl.col("delta_bytes").cum_sum().over(ALLOCATOR_KEY)
    return (
        events(allocations)
        .join(baselines, on=ALLOCATOR_KEY, how="left", maintain_order="left")
        .with_columns(held_bytes=pl.col("baseline_bytes") + growth)
    )


def needless_growth(reserved: pl.Expr, in_use: pl.Expr) -> pl.Expr:
    """At each of one allocator's events, how far it grew though it had room for all in use.

    Taking back what it gave up earlier is no growth.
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
        .when(outlives_op)
        .then(
            maker["phase"].replace_strict(
                {"forward": "activation", "data": "input"}, default="temporary"
            )
        )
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


def split_by_step(
    allocations: pl.DataFrame, allocators: pl.DataFrame, steps: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """For one rank's run of several steps, a row per step in which each buffer is held.

    A step's memory runs from its `start_ns` to the next one's. A buffer from an earlier step has no
    `alloc_ns`, and one that outlasts the step no `free_ns`.
    """
    steps = steps.sort("start_ns")

    def place(name: str, otherwise: int) -> pl.Series:
        times = allocations[name]
        found = steps["start_ns"].search_sorted(times.fill_null(0), side="right").cast(pl.Int64)
        return (found - 1).clip(lower_bound=0).set(times.is_null(), otherwise)

    at = pl.col("at")
    rows = (
        allocations.with_columns(first=place("alloc_ns", 0), last=place("free_ns", len(steps) - 1))
        .with_columns(at=pl.int_ranges("first", pl.max_horizontal("first", "last") + 1))
        .explode("at", empty_as_null=False)
    )
    rows = rows.with_columns(
        *(
            pl.when(at == pl.col("first")).then(name).alias(name)
            for name in ("alloc_ns", "alloc_order")
        ),
        *(
            pl.when(at == pl.col("last")).then(name).alias(name)
            for name in ("free_ns", "free_order")
        ),
        step=steps["step"].gather(rows["at"]),
    )
    # Counters are for the whole run, which is what the step with the highest peak shows.
    return rows, allocators.drop("step", strict=False).join(steps.select("step"), how="cross")
