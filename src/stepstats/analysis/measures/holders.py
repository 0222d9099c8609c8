"""The buffers that hold an allocator's memory at one moment."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict, cast

import polars as pl

from stepstats.trace import lifetimes
from stepstats.trace.labels import BUCKET, COUNTED_ONLY, UNEXPLAINED
from stepstats.trace.model import Trace

# The categories that a model holds whatever the size of its input.
is_model_state = (
    pl.col("category").is_in(["parameter", "gradient", "optimizer state"]).fill_null(False)
)
# For rows of `allocations`.
LARGEST_FIRST = (-pl.col("bytes"), pl.col("label").is_not_null(), pl.col("label"), pl.col("id"))


class Place(TypedDict):
    """An op, and where in the model it is."""

    node: str | None
    op: str | None
    module: str | None
    line: str | None
    phase: str | None


class Holder(Place):
    bytes: int
    category: str | None
    label: str | None
    dtype: str | None
    shape: list[int] | None
    alloc_ns: int | None
    free_ns: int | None


class Group(TypedDict):
    name: str | None
    bytes: int
    count: int


class AllocatorKey(NamedTuple):
    """One allocator in one step. A request that failed may not name its allocator or device."""

    rank: int
    step: int
    allocator: str | None
    device: str | None


def in_allocator(key: AllocatorKey) -> pl.Expr:
    pairs = zip(AllocatorKey._fields, key, strict=True)
    return pl.all_horizontal(pl.col(name).eq_missing(value) for name, value in pairs)


def buffers_of(trace: Trace, key: AllocatorKey) -> pl.DataFrame:
    """One allocator's rows of `allocations` in one step."""
    return trace._buffers.in_step(key.rank, key.step).filter(in_allocator(key))


def levels_of(trace: Trace, key: AllocatorKey) -> pl.DataFrame:
    """One allocator's events in one step, each with the `held_bytes` after it."""
    return trace._buffers.levels.filter(in_allocator(key))


def live_after(order: int | None) -> pl.Expr:
    """The buffers that are held just after an event, or for None as the step begins."""
    if order is None:
        return lifetimes.held_before
    return (pl.col("alloc_order") <= order).fill_null(True) & (
        pl.col("free_order") > order
    ).fill_null(True)


def live_at(time_ns: int | None) -> pl.Expr:
    """The buffers that are held at a time, or for None as the step ends."""
    if time_ns is None:
        return pl.col("free_ns").is_null()
    made = (pl.col("alloc_ns") <= time_ns).fill_null(True)
    return made & (pl.col("free_ns") > time_ns).fill_null(True)


def holders(
    trace: Trace, buffers: pl.DataFrame, start_ns: int, more: Sequence[str] = ()
) -> pl.DataFrame:
    """Rows of `allocations` as Holders, largest first, with any `more` of their columns."""
    # A write to a part of a buffer does not give the whole's shape, and a bucket has only parts.
    shaped = buffers.filter(pl.col("label").ne_missing(BUCKET))
    shapes = trace.tensors.filter(pl.col("allocation").is_in(shaped["id"].implode()))
    shapes = shapes.sort("bytes", descending=True, nulls_last=True, maintain_order=True)
    shapes = shapes.unique("allocation", keep="first").select("dtype", "shape", id="allocation")
    makers = trace.ops.select(pl.col("node", "op", "phase").gather(buffers["op_id"]))
    return (
        buffers.hstack(makers)
        .join(shapes, on="id", how="left")
        .sort(LARGEST_FIRST)
        .with_columns(pl.col("alloc_ns", "free_ns") - start_ns)
        .select("bytes", *(name for name in Holder.__annotations__ if name != "bytes"), *more)
    )


def with_unexplained(held: pl.DataFrame, size_bytes: int) -> pl.DataFrame:
    """Add to Holders one that makes them add up to a counter's peak."""
    if not size_bytes:
        return held
    label = COUNTED_ONLY if size_bytes > 0 else "(inferred, but not counted)"
    row = pl.DataFrame([{"bytes": size_bytes, "category": UNEXPLAINED, "label": label}])
    return pl.concat([held, row], how="diagonal").sort(-pl.col("bytes"), maintain_order=True)


def place(trace: Trace, op_id: int | None) -> Place | None:
    if op_id is None:
        return None
    return cast(Place, trace.ops.select(list(Place.__annotations__)).row(op_id, named=True))


def groups(held: pl.DataFrame, column: str) -> list[Group]:
    sums = held.group_by(name=column).agg(pl.col("bytes").sum(), count=pl.len())
    return cast(list[Group], sums.sort(-pl.col("bytes"), "name").to_dicts())
