"""Making a Trace from a reader's tables: checking them, and deriving what they leave out."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from stepstats.errors import StepstatsError
from stepstats.trace import intervals
from stepstats.trace.buffers import Buffers
from stepstats.trace.model import Trace
from stepstats.trace.schema import (
    ALLOCATOR_KEY,
    OWNERS,
    STEP_KEY,
    TABLES,
    conform,
    end_ns,
    is_host,
)
from stepstats.trace.steps import EARLIER, enclosing
from stepstats.trace.tables import AT_ONCE, Table, built, links


def make_trace(format: str, warnings: Iterable[str] = (), **given: Table) -> Trace:
    """Complete and check a reader's tables. Ids are row numbers of the trace's tables.

    Absent columns take their defaults. Self time, rows of `steps` and `allocators`, the order
    of allocations, and their module and line are derived where they were not given.

    A table given as a function is built and checked on first use. `steps`, `ops`, `allocations`,
    `allocators` and `failures` are needed at once.

    `allocations` can have a column `last_step`. A row then stands for its buffer's rows in all the
    steps from `step` to `last_step`, which must be among the given `steps`.
    """
    later = {name: rows for name, rows in given.items() if callable(rows) and name not in AT_ONCE}
    now = {name: built(rows) for name, rows in given.items() if name not in later}
    last_step = now.get("allocations", pl.DataFrame()).get_column("last_step", default=None)
    tables = {name: conform(name, now.get(name)) for name in TABLES}
    _check_values(tables)
    counts = {"ops": len(tables["ops"]), "allocations": len(tables["allocations"])}
    for name in counts:
        _check_links(name, tables[name], counts)
    ops = tables.pop("ops")
    intervals.refuse_cycles(ops["parent"])
    ops = ops.with_columns(_self_ns(ops), pl.when(pl.col("phase").ne_missing(EARLIER)).then("step"))

    allocations = _completed(tables.pop("allocations"), ops)
    if last_step is None:
        buffers = Buffers.of(allocations)
    else:
        buffers = Buffers.lasting(allocations, last_step, tables["steps"])
    counts["allocations"] = len(buffers)
    for name, rows in tables.items():
        _check_links(name, rows, counts)
    tables["allocators"] = pl.concat(
        [tables["allocators"], conform("allocators", buffers.baselines)]
    ).unique(ALLOCATOR_KEY, keep="first", maintain_order=True)
    tables["steps"] = _steps(tables, ops, buffers)

    lazy = {name: deferred(name, build, counts) for name, build in later.items()}
    fields: dict[str, Any] = tables | lazy | {"ops": ops, "allocations": buffers}
    return Trace(format=format, warnings=tuple(dict.fromkeys(warnings)), **fields)


def deferred(name: str, build: Callable[[], pl.DataFrame], counts: dict[str, int]) -> Table:
    """A table that is built and checked on first use. `counts` has the lengths of the others."""
    return partial(_built, name, build, counts)


def _built(name: str, build: Callable[[], pl.DataFrame], counts: dict[str, int]) -> pl.DataFrame:
    try:
        rows = conform(name, build())
        _check_links(name, rows, counts)
    except (ValueError, OverflowError, pl.exceptions.PolarsError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise StepstatsError(f"the trace's {name} are damaged: {cause}") from error
    return rows


def _check_links(name: str, rows: pl.DataFrame, counts: dict[str, int]) -> None:
    for column, target in links(name).items():
        link = rows[column]
        if link.count() and not 0 <= link.min() <= link.max() < counts[target]:  # type: ignore[operator]
            raise ValueError(f"{name}.{column} points outside {target}")
    if name in OWNERS and rows[OWNERS[name]].has_nulls():
        raise ValueError(f"a row of {name} has no {OWNERS[name]}")


def _check_values(tables: dict[str, pl.DataFrame]) -> None:
    ops = tables["ops"]
    if ops["start_ns"].has_nulls() or (ops["duration_ns"].fill_null(-1) < 0).any():
        raise ValueError("an op has no start, or a negative duration")
    if (tables["allocations"]["bytes"].fill_null(-1) < 0).any():
        raise ValueError("an allocation has a negative size")


def _self_ns(ops: pl.DataFrame) -> pl.Series:
    """Each op's duration less the time that host ops inside it cover. Those can run in parallel."""
    start, end = pl.col("start_ns"), end_ns
    inner = ops.select("parent", start, end).filter(
        ops.select(is_host & pl.col("parent").is_not_null())[:, 0]
    )
    outer = ops.select(start, end)[inner["parent"]]
    inner = inner.with_columns(
        start_ns=pl.max_horizontal(start, outer["start_ns"]),
        end_ns=pl.min_horizontal("end_ns", outer["end_ns"]),
    ).filter(pl.col("end_ns") > start)
    inner = intervals.by_start(inner)
    inner = inner[np.argsort(inner["parent"].to_numpy(), kind="stable")]
    # Most children follow one another, and then their lengths just add up.
    parent = pl.col("parent")
    clashes = (parent == parent.shift()) & (start < pl.col("end_ns").shift())
    if len(parents := inner.filter(clashes)["parent"]):
        overlap = parent.is_in(parents.implode())
        parts = [inner.filter(~overlap), intervals.merged(inner.filter(overlap), ["parent"])]
        inner = pl.concat(parts)
    covered_ns = np.zeros(len(ops), np.int64)
    np.add.at(
        covered_ns, inner["parent"].to_numpy(), inner.select(intervals.length_ns)[:, 0].to_numpy()
    )
    return (ops["duration_ns"] - pl.Series(covered_ns)).alias("self_ns")


def _completed(allocations: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    allocations = allocations.with_columns(
        pl.col(name).fill_null(ops[name].gather(allocations["op_id"]))
        for name in ("module", "line")
    )
    if any(allocations[name].is_not_null().any() for name in ("alloc_order", "free_order")):
        return allocations
    # With only times to go by, a free comes before an allocation at the same instant.
    alloc, free = pl.col("alloc_ns"), pl.col("free_ns")
    events = pl.concat(
        [
            allocations.select(time=alloc, tie=pl.lit(1)),
            allocations.select(time=free, tie=pl.when(free == alloc).then(2).otherwise(0)),
        ]
    )
    position = pl.arg_sort_by("time", "tie", maintain_order=True).arg_sort().cast(pl.Int64)
    order = events.select(pl.when(pl.col("time").is_not_null()).then(position)).to_series()
    count = len(allocations)
    return allocations.with_columns(alloc_order=order[:count], free_order=order[count:])


def _steps(tables: dict[str, pl.DataFrame], ops: pl.DataFrame, buffers: Buffers) -> pl.DataFrame:
    """A row per step, with the bounds that were given or else the span of its events."""
    candidates = [
        tables["steps"],
        enclosing(ops.select(*STEP_KEY, "start_ns", end_ns)).drop_nulls("step"),
        enclosing(buffers.changes().select(*STEP_KEY, start_ns="time_ns", end_ns="time_ns")),
        conform("steps", tables["allocators"]),
        conform("steps", tables["failures"]),
    ]
    first_known = pl.exclude(STEP_KEY).drop_nulls().first()
    return pl.concat(candidates, how="diagonal").group_by(STEP_KEY).agg(first_known).sort(STEP_KEY)
