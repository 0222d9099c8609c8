"""A record's label, "name = Op(input, input:1, ^control)", as its op type and its inputs."""

from typing import Literal

import polars as pl

_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


def key(node: pl.Expr) -> pl.Expr:
    """Stands for a node's name in joins. Names are long, and a million of them is much memory."""
    return node.hash()


def split(executions: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """`executions` with `op` and `arity` (its count of data inputs) in place of `label`, and a row
    per input, in order: `record` and the columns of `parsed`."""
    label = pl.col("label")
    call = label.str.splitn(" = ", 2).struct[1].str.strip_suffix(")").str.splitn("(", 2)
    rows = executions.with_columns(call.struct.rename_fields(["op", "input"]).struct.unnest())
    is_call = rows.select(label.str.ends_with(")") & pl.col("input").is_not_null()).to_series()
    lists = rows.select("record", "input").filter(is_call, pl.col("input") != "")
    inputs = parsed(
        lists.with_columns(pl.col("input").str.split(", ")).explode("input", empty_as_null=False)
    )
    # A slice of a label would keep all the labels in memory.
    op = rows["op"].cast(pl.Enum(rows["op"].drop_nulls().unique())).cast(pl.String)
    if not is_call.all():
        # A kernel's label can be "node:Op", and then details.
        typed = pl.when(label.str.starts_with(pl.col("node") + ":")).then(
            label.str.extract(r":(\w+)")
        )
        op = op.zip_with(is_call, rows.select(typed).to_series())
    readers = inputs["record"].filter(~inputs["control"])
    first, last = (readers.search_sorted(rows["record"], side=side) for side in _SIDES)
    return rows.drop("label", "input").with_columns(op, arity=last - first), inputs


def parsed(inputs: pl.DataFrame) -> pl.DataFrame:
    """Replace `input`, such as "node:1", by `key`, `slot` and `control`."""
    name = pl.col("input")
    parts = inputs.with_columns(
        name.str.strip_prefix("^")
        .str.splitn(":", 2)
        .struct.rename_fields(["input", "slot"])
        .struct.unnest(),
        control=name.str.starts_with("^"),
    )
    slot = pl.col("slot").cast(pl.Int32, strict=False).fill_null(0)
    return parts.with_columns(
        key=key(pl.col("input")), slot=pl.when(~pl.col("control")).then(slot)
    ).drop("input")
