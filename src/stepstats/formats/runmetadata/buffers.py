"""TensorFlow's allocation records and outputs as buffers with lifetimes."""

import polars as pl

from stepstats.formats import columns
from stepstats.trace import lifetimes
from stepstats.trace.schema import conform, end_ns


def to_tables(
    ops: pl.DataFrame, edges: pl.DataFrame, memory: pl.DataFrame, outputs: pl.DataFrame
) -> dict[str, pl.DataFrame]:
    """`memory` and `outputs` are as in `Records`, with `op_id` in the place of `record`."""
    # Virtual devices share their task's allocator, so it is listed under the first of them.
    placed = pl.concat(
        rows.select("allocator", "op_id").hstack(ops.select("task", "placement")[rows["op_id"]])
        for rows in (memory, outputs)
    )
    homes = placed.group_by("task", "allocator").agg(pl.col("placement").min())
    on_host = pl.col("allocator").str.contains("(?i)cpu|host") & ~pl.col("placement").str.contains(
        "CPU:"
    )
    homes = homes.select(
        "task",
        "allocator",
        device=pl.when(on_host).then(pl.col("task") + "CPU:0").otherwise("placement"),
    )
    memory, outputs = (
        rows.with_columns(task=ops["task"].gather(rows["op_id"]))
        .join(homes, on=["task", "allocator"], how="left", maintain_order="left")
        .drop("task")
        for rows in (memory, outputs)
    )
    records = columns.flatten(memory.drop("in_use_bytes"), "allocation_records")
    if len(records):
        allocations, allocators = _with_baselines(_paired(records), memory, ops)
        tensors = _linked(outputs, allocations, ops)
    else:
        tensors = _grouped_by_address(outputs, edges, ops)
        allocations = lifetimes.infer(ops, tensors, edges)
        allocators = allocations.select("allocator", "device").unique().with_columns(inferred=True)
    buffer_of_output = tensors.select("allocation", producer="op_id", slot=pl.col("slot").cast(int))
    edges = edges.drop("allocation").join(
        buffer_of_output.unique(["producer", "slot"]),
        on=["producer", "slot"],
        how="left",
        maintain_order="left",
    )
    allocations = _categorised(conform("allocations", allocations), ops, edges)
    return {
        "allocations": allocations,
        "allocators": allocators,
        "tensors": tensors,
        "edges": edges,
    }


def _paired(records: pl.DataFrame) -> pl.DataFrame:
    """A free sits with the execution that allocated, and names only a size: pair them in turn."""
    signed = pl.col("alloc_bytes")
    key = ["op_id", "allocator", "device", "bytes", "turn"]
    records = (
        records.filter(signed != 0)
        .sort("alloc_micros", maintain_order=True)
        .with_row_index("order")
        .with_columns(
            bytes=signed.abs(),
            time_ns=pl.col("alloc_micros") * 1000,
            turn=pl.col("order").rank("ordinal").over("op_id", "allocator", "alloc_bytes"),
        )
    )
    made = records.filter(signed > 0).select(*key, alloc_ns="time_ns", alloc_order="order")
    freed = records.filter(signed < 0).select(*key, free_ns="time_ns", free_order="order")
    buffers = made.join(freed, on=key, how="full", coalesce=True).sort("alloc_order", "free_order")
    return conform(
        "allocations", buffers.with_columns(op_id=pl.when(~lifetimes.held_before).then("op_id"))
    )


def _with_baselines(
    allocations: pl.DataFrame, memory: pl.DataFrame, ops: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Estimate what was held before the step: the allocator's own count, less the records."""
    key = ["allocator", "device"]
    # oneDNN's allocator counts only its large buffers.
    samples = memory.filter(pl.col("in_use_bytes") > 0, pl.col("allocator") != "mklcpu")
    if samples.is_empty():
        return allocations, conform("allocators")
    growth = pl.col("delta_bytes").cum_sum().over(key)
    running = lifetimes.events(allocations).select(*key, "time_ns", growth_bytes=growth)
    estimate = pl.col("in_use_bytes") - pl.col("growth_bytes").fill_null(0)
    estimates = (
        samples.with_columns(time_ns=ops.select(end_ns).to_series().gather(samples["op_id"]))
        .sort("time_ns")
        .join_asof(running, on="time_ns", by=key, check_sortedness=False)
        .group_by(key)
        .agg(baseline_bytes=estimate.quantile(0.5, "lower").cast(pl.Int64))
    )
    freed = allocations.filter(lifetimes.held_before).group_by(key).agg(pl.col("bytes").sum())
    rest = (
        estimates.join(freed, on=key, how="left")
        .with_columns(bytes=pl.col("baseline_bytes") - pl.col("bytes").fill_null(0))
        .filter(pl.col("bytes") >= 0)
        .sort(key)
    )
    unnamed = rest.filter(pl.col("bytes") > 0).with_columns(label=pl.lit("held before the step"))
    return (
        conform("allocations", pl.concat([allocations, conform("allocations", unnamed)])),
        rest.with_columns(baseline_known=True, baseline_inferred=True),
    )


def _linked(outputs: pl.DataFrame, allocations: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """Find each output's buffer: one that its op allocated, or one forwarded at its address."""
    key = ["op_id", "allocator"]
    # Of an op's buffers, the outputs are those that last longest. Allocators round sizes up.
    own = allocations.sort("free_order", descending=True, nulls_last=False).select(
        *key, "bytes", allocation="id", turn=pl.int_range(pl.len()).over(*key, "bytes")
    )
    outputs = (
        outputs.with_columns(
            turn=pl.int_range(pl.len()).over(*key, "allocated_bytes"),
            start_ns=ops["start_ns"].gather(outputs["op_id"]),
        )
        .join(
            own.rename({"bytes": "allocated_bytes"}),
            on=[*key, "allocated_bytes", "turn"],
            how="left",
        )
        .sort("start_ns", "op_id", "slot")
    )
    earlier = pl.col("allocation").forward_fill().over("device", "address")
    outputs = outputs.with_columns(
        allocation=pl.when(pl.col("address") != 0).then(earlier).otherwise("allocation")
    )
    # Addresses are reused, and a buffer that was already freed is not this output's.
    freed_ns = allocations["free_ns"].gather(outputs["allocation"])
    alive = (pl.col("start_ns") < freed_ns + 1000).fill_null(True)
    return outputs.with_columns(allocation=pl.when(alive).then("allocation"))


def _grouped_by_address(
    outputs: pl.DataFrame, edges: pl.DataFrame, ops: pl.DataFrame
) -> pl.DataFrame:
    """Number the buffers of a trace with no records. An output at an input's address is a view."""
    outputs = outputs.with_columns(
        pl.col("slot").cast(pl.Int64), start_ns=ops["start_ns"].gather(outputs["op_id"])
    ).sort("start_ns", "op_id", "slot")
    input_addresses = edges.join(
        outputs.select("slot", "address", producer="op_id"), on=["producer", "slot"]
    ).select("address", op_id="consumer", forwarded=pl.col("address") != 0)
    outputs = outputs.join(
        input_addresses.unique(), on=["op_id", "address"], how="left", maintain_order="left"
    )
    fresh = ~pl.col("forwarded").fill_null(False) & (pl.col("bytes").fill_null(0) > 0)
    return outputs.with_columns(allocation=pl.when(fresh).then(fresh.cum_sum() - 1)).with_columns(
        allocation=pl.when(pl.col("forwarded"))
        .then(pl.col("allocation").forward_fill().over("device", "address"))
        .otherwise("allocation")
    )


def _categorised(allocations: pl.DataFrame, ops: pl.DataFrame, edges: pl.DataFrame) -> pl.DataFrame:
    updates = edges.filter(ops["phase"].gather(edges["consumer"]) == "optimizer")["allocation"]
    maker = ops.select(pl.col("op", "phase").gather(allocations["op_id"]))
    category = (
        pl.when(maker["op"].str.starts_with("Variable"))
        .then(pl.lit("parameter"))
        .when(maker["op"].is_in(["_Arg", "Placeholder"]))
        .then(pl.lit("input"))
        .when((maker["phase"] == "backward") & pl.col("id").is_in(updates.implode()))
        .then(pl.lit("gradient"))
    )
    return lifetimes.with_categories(allocations.with_columns(category=category), ops)
