"""A record's label, "name = Op(input, input:1, ^control)", as its op type and its inputs."""

import polars as pl

from stepstats.formats import columns


def key(node: pl.Expr) -> pl.Expr:
    """Stands for a node's name in joins. Names are long, and a million of them is much memory."""
    return node.hash()


def split(executions: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """`executions` with `op` and `arity` (its count of data inputs) in place of `label`, and a row
    per input, in order: `record` and the columns of `parsed`."""
    label = pl.col("label")
    call = label.str.splitn(" = ", 2).struct[1].str.strip_suffix(")").str.splitn("(", 2)
    rows = executions.with_columns(call.struct.rename_fields(["op", "input"]).struct.unnest())
    is_call = label.str.ends_with(")") & pl.col("input").is_not_null()
    text = pl.when(is_call & (pl.col("input") != "")).then("input")
    inputs = columns.flatten(rows.select("record", input=text.str.split(",")), "input")
    # A slice of a label would keep all the labels in memory.
    types = rows["op"].drop_nulls().unique().to_list()
    op: pl.Expr = pl.when(is_call).then(pl.col("op").cast(pl.Enum(types)).cast(pl.String))
    if not rows.select(is_call.all()).item():
        # A kernel's label can be "node:Op", and then details.
        typed = label.str.starts_with(pl.col("node") + ":")
        op = op.fill_null(pl.when(typed).then(label.str.extract(r":(\w+)")))
    commas, controls = (text.str.count_matches(sign, literal=True).cast(pl.Int32) for sign in ",^")
    rows = rows.with_columns(op=op, arity=(commas + 1 - controls).fill_null(0))
    return rows.drop("label", "input"), parsed(inputs)


def parsed(inputs: pl.DataFrame) -> pl.DataFrame:
    """Replace `input`, such as "node:1", by `key`, `slot` and `control`."""
    name = pl.col("input").str.strip_chars_start(" ")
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
