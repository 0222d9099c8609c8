"""TensorFlow's allocation records and outputs as buffers with lifetimes."""

import numpy as np
import polars as pl

from stepstats.dialects.tensorflow.ops import output_category
from stepstats.formats.runmetadata.edges import Edges
from stepstats.trace import distinct, intervals, lifetimes
from stepstats.trace.buffers import Buffers
from stepstats.trace.intervals import Ints, as_links
from stepstats.trace.schema import conform, end_ns

_ALLOCATOR = ["step", "allocator", "device"]


def to_tables(
    ops: pl.DataFrame,
    edges: Edges,
    memory: pl.DataFrame,
    changes: pl.DataFrame,
    outputs: pl.DataFrame,
) -> dict[str, pl.DataFrame]:
    """The last three are as in `Records`, with `op_id` in the place of `record`."""
    memory, changes, outputs = _with_devices(ops, memory, changes, outputs)
    # An allocator that does not count writes a zero.
    in_use = memory.filter(pl.col("in_use_bytes") > 0)
    in_use = in_use.with_columns(time_ns=ops.select(end_ns).to_series().gather(in_use["op_id"]))
    if len(changes):
        allocations, allocators = _with_baselines(_paired(changes), in_use)
        tensors = _linked(outputs, allocations, ops)
    else:
        every_edge = edges.into()
        tensors = _grouped_by_address(outputs, every_edge, ops)
        allocations = lifetimes.infer(ops, tensors, every_edge)
        allocators = allocations.select(_ALLOCATOR).unique().with_columns(inferred=True)
    updates = read_by(edges.into(ops["phase"] == "optimizer"), tensors)
    return {
        "allocations": _categorised(conform("allocations", allocations), ops, updates),
        "allocators": allocators,
        "tensors": tensors.select("op_id", "slot", "dtype", "shape", "bytes", "allocation"),
        "counters": in_use,
    }


def _with_devices(ops: pl.DataFrame, *tables: pl.DataFrame) -> list[pl.DataFrame]:
    """Virtual devices share their task's allocator, so it is listed under the first of them.

    This adds `device` and `step`.
    """
    places = ops.select("step", "task", "placement")
    firsts, of_op = distinct.numbered(places)
    key = ["step", "task", "allocator"]
    users, numbers = [], []
    for rows in tables:
        uses = rows.select(pl.col("allocator").cast(pl.Categorical), place=of_op[rows["op_id"]])
        first, number = distinct.numbered(uses)
        allocators = uses["allocator"][first].cast(pl.String)
        users.append(places[firsts[uses["place"][first]]].with_columns(allocators))
        numbers.append(number)
    allocator, placement = pl.col("allocator"), pl.col("placement")
    on_host = allocator.str.contains("(?i)cpu|host") & ~placement.str.contains("CPU:")
    device = pl.when(on_host).then(pl.col("task") + "CPU:0").otherwise(placement)
    homes = pl.concat(users).group_by(key).agg(placement.min())
    homes = homes.select(*key, device=device.cast(pl.Categorical))
    found = (user.join(homes, on=key, how="left", maintain_order="left") for user in users)
    return [
        distinct.beside(rows, own["step", "device"], number)
        for rows, own, number in zip(tables, found, numbers, strict=True)
    ]


def read_by(edges: pl.DataFrame, tensors: pl.DataFrame) -> pl.Series:
    """The buffer behind each edge's tensor."""
    return tensors["allocation"].gather(rows_read_by(edges, tensors))


def rows_read_by(edges: pl.DataFrame, tensors: pl.DataFrame) -> pl.Series:
    """The row of each edge's tensor, or null."""
    if edges.is_empty() or tensors.is_empty():
        return pl.repeat(None, len(edges), dtype=pl.Int64, eager=True)

    def ports(rows: pl.DataFrame, op: str) -> Ints:
        port = pl.col(op).cast(pl.Int64) * 2**31 + pl.col("slot")
        return rows.select(port.fill_null(-1)).to_series().to_numpy()

    known, wanted = ports(tensors, "op_id"), ports(edges, "producer")
    # Edges come in nearly the order of their tensors, which makes a search quicker than a join.
    order = np.argsort(known, kind="stable")
    rows = order[np.searchsorted(known[order], wanted).clip(max=len(known) - 1)]
    return as_links(np.where((known[rows] == wanted) & (wanted >= 0), rows, -1))


def _matched(one: pl.DataFrame, other: pl.DataFrame) -> Ints:
    """For each of `one`, the row of `other` that equals it, or -1. Equal rows pair in turn."""
    kinds = distinct.numbered(pl.concat([one, other]))[1].to_numpy().astype(np.int64)
    own, others = kinds[: len(one)], kinds[len(one) :]
    counts = np.bincount(others, minlength=len(kinds))
    turns = intervals.turns(pl.int_range(len(own), eager=True), own)
    rows = np.append(np.argsort(others, kind="stable"), -1)
    return rows[np.where(turns < counts[own], (np.cumsum(counts) - counts)[own] + turns, -1)]


def _paired(changes: pl.DataFrame) -> pl.DataFrame:
    """A free sits with the execution that allocated, and names only a size: pair them in turn."""
    changes = changes.filter(pl.col("alloc_bytes") != 0)
    rows = np.lexsort([changes[name].to_numpy() for name in ("alloc_micros", "step")])
    steps = changes["step"].to_numpy()[rows]
    changes = changes[rows].with_columns(
        order=np.arange(len(rows)) - np.searchsorted(steps, steps),
        bytes=pl.col("alloc_bytes").abs(),
        time_ns=pl.col("alloc_micros") * 1000,
    )
    key = ["op_id", *_ALLOCATOR, "bytes"]
    is_made = changes["alloc_bytes"] > 0
    made = changes.select(*key, alloc_ns="time_ns", alloc_order="order").filter(is_made)
    freed = changes.select(*key, free_ns="time_ns", free_order="order").filter(~is_made)
    frees = _matched(made[key], freed[key])
    is_older = np.ones(len(freed), bool)
    is_older[frees[frees >= 0]] = False
    parts = [
        freed.filter(is_older).drop("op_id"),
        made.hstack(freed.select(pl.exclude(key).gather(as_links(frees)))),
    ]
    return _by_step(parts)


def _by_step(parts: list[pl.DataFrame]) -> pl.DataFrame:
    """As one table of `allocations`, step after step."""
    rows = pl.concat([conform("allocations", part) for part in parts], rechunk=True)
    rows = rows if rows["step"].is_sorted() else rows.sort("step", maintain_order=True)
    return rows.with_columns(id=pl.int_range(pl.len()))


def _with_baselines(
    allocations: pl.DataFrame, in_use: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Estimate what was held before the step: the allocator's own count, less the records."""
    key = _ALLOCATOR
    # oneDNN's allocator counts only its large buffers.
    samples = in_use.filter(pl.col("allocator") != "mklcpu").cast(dict.fromkeys(key[1:], pl.String))
    if samples.is_empty():
        return allocations, conform("allocators")
    growth = pl.col("delta_bytes").cum_sum().over(key)
    running = Buffers.of(allocations).events().select(*key, "time_ns", growth_bytes=growth)
    estimate = pl.col("in_use_bytes") - pl.col("growth_bytes").fill_null(0)
    estimates = (
        samples.sort("time_ns")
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
        _by_step([allocations, unnamed]),
        rest.with_columns(baseline_known=True, baseline_inferred=True),
    )


def _linked(outputs: pl.DataFrame, allocations: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """Find each output's buffer: one that its op allocated, or one forwarded at its address."""
    # Of an op's buffers, the outputs are those that last longest. Allocators round sizes up.
    own = allocations.select(
        "id", "op_id", "bytes", "free_order", pl.col("allocator").cast(pl.Categorical)
    ).drop_nulls("op_id")
    own = own[np.argsort(-own["free_order"].fill_null(2**62).to_numpy(), kind="stable")]
    allocates = np.zeros(len(ops), bool)
    allocates[own["op_id"].to_numpy()] = True
    makers = np.flatnonzero(allocates[outputs["op_id"].to_numpy()])
    sizes = outputs.select(
        "op_id", pl.col("allocator").cast(pl.Categorical), bytes="allocated_bytes"
    )
    found = np.full(len(outputs), -1)
    found[makers] = np.append(own["id"].to_numpy(), -1)[_matched(sizes[makers], own[sizes.columns])]

    start_ns = ops["start_ns"].gather(outputs["op_id"]).to_numpy()
    order = np.argsort(start_ns, kind="stable")
    order = order[outputs["address"].to_numpy()[order] != 0]
    addresses = distinct.codes(outputs["step", "device", "address"])[order]
    by_address = intervals.grouped(addresses)
    order, addresses = order[by_address], addresses[by_address]
    # Each takes the buffer of the last output at its address that has one, or is the first there.
    is_source = (found[order] >= 0) | (np.diff(addresses, prepend=-1) != 0)
    found[order] = found[order[np.maximum.accumulate(np.arange(len(order)) * is_source)]]
    links = as_links(found)
    # Addresses are reused, and a buffer that was already freed is not this output's.
    freed = (pl.Series(start_ns) >= allocations["free_ns"].gather(links) + 1000).fill_null(False)
    return outputs.with_columns(allocation=links.set(freed, None))


def _grouped_by_address(
    outputs: pl.DataFrame, edges: pl.DataFrame, ops: pl.DataFrame
) -> pl.DataFrame:
    """Number the buffers of a trace with no records. An output at an input's address is a view."""
    outputs = outputs.with_columns(
        pl.col("slot").cast(pl.Int64), start_ns=ops["start_ns"].gather(outputs["op_id"])
    ).sort("step", "start_ns", "op_id", "slot")
    input_addresses = edges.join(
        outputs.select("slot", "address", producer="op_id"), on=["producer", "slot"]
    ).select("address", op_id="consumer", forwarded=pl.col("address") != 0)
    outputs = outputs.join(
        input_addresses.unique(), on=["op_id", "address"], how="left", maintain_order="left"
    )
    fresh = ~pl.col("forwarded").fill_null(False) & (pl.col("bytes").fill_null(0) > 0)
    return outputs.with_columns(allocation=pl.when(fresh).then(fresh.cum_sum() - 1)).with_columns(
        allocation=pl.when(pl.col("forwarded"))
        .then(pl.col("allocation").forward_fill().over("step", "device", "address"))
        .otherwise("allocation")
    )


def _categorised(allocations: pl.DataFrame, ops: pl.DataFrame, updates: pl.Series) -> pl.DataFrame:
    """`updates` has the buffers that the optimizer reads."""
    maker = ops.select(pl.col("op", "phase").gather(allocations["op_id"]))
    named = output_category(pl.lit(maker["op"]))
    category = pl.when(pl.col("id").is_in(updates.implode()) & (maker["phase"] == "backward")).then(
        pl.lit("gradient")
    )
    return lifetimes.with_categories(
        allocations.with_columns(category=pl.coalesce(named, category)), ops
    )
