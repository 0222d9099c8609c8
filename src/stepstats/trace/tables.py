"""How a trace's tables are held, how they point into each other, and choosing rows of them all."""

from collections.abc import Callable, Mapping

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.buffers import Buffers
from stepstats.trace.schema import OWNERS, REFERENCES, TABLES

# A table, or a function that builds it when it is first used.
Table = pl.DataFrame | Callable[[], pl.DataFrame]
Change = Callable[[str, pl.DataFrame], pl.DataFrame]
# The tables that are always built at once. The others can be given as functions.
AT_ONCE = ("steps", "ops", "allocations", "allocators", "failures")


def built(table: Table) -> pl.DataFrame:
    return table() if callable(table) else table


def mapped(tables: Mapping[str, Table], change: Change) -> dict[str, Table]:
    """`change` of each table's name and rows. One that is not built yet stays so."""

    def applied(name: str, table: Table) -> Table:
        return (lambda: change(name, table())) if callable(table) else change(name, table)

    return {name: applied(name, table) for name, table in tables.items()}


def links(table: str) -> dict[str, str]:
    """The columns of `table` that hold row numbers, and the table that each points into."""
    targets = {"id": table, **REFERENCES}
    return {column: targets[column] for column in TABLES[table] if column in targets}


def is_of_ranks(table: str) -> bool:
    """Whether its rows describe a whole rank, and not one step."""
    return "rank" in TABLES[table] and "step" not in TABLES[table]


def selected(
    tables: Mapping[str, Table], buffers: Buffers, wanted: pl.Expr
) -> tuple[dict[str, Table], Buffers]:
    """The rows of the `wanted` ranks and steps. A link to a row that is left out becomes null."""
    new_op_ids = intervals.new_rows(built(tables["ops"]).select(wanted).to_series()).gather
    buffers, new_allocation_ids = buffers.selected(wanted)
    new_ids: dict[str, Callable[[pl.Series], pl.Series]] = {
        "ops": new_op_ids,
        "allocations": new_allocation_ids,
    }
    ranks = built(tables["steps"]).filter(wanted)["rank"].implode()

    def kept(name: str, rows: pl.DataFrame) -> pl.DataFrame:
        if name in OWNERS:
            rows = rows.filter(new_op_ids(rows[OWNERS[name]]).is_not_null())
        else:
            rows = rows.filter(pl.col("rank").is_in(ranks) if is_of_ranks(name) else wanted)
        return rows.with_columns(
            new_ids[target](rows[column]).alias(column) for column, target in links(name).items()
        )

    relinked = buffers.rows.with_columns(op_id=new_op_ids(buffers.rows["op_id"]))
    return mapped(tables, kept), Buffers(relinked, buffers.steps)
