"""A record's label, "name = Op(input, input:1, ^control)", as its op type and its inputs."""

import polars as pl

from stepstats.trace import distinct


def key(node: pl.Expr) -> pl.Expr:
    """Stands for a node's name in joins. Names are long, and a million of them is much memory."""
    return node.hash()


def split(rows: pl.DataFrame) -> pl.DataFrame:
    """Replace `label` by `op` and `inputs`, the text between its brackets."""
    label = pl.col("label")
    call = rows["label"].str.splitn(" = ", 2).struct[1].str.splitn("(", 2).struct
    rows = rows.with_columns(op=call[0], inputs=call[1])
    is_call = rows["inputs"].str.ends_with(")").fill_null(False)
    if not is_call.all():
        # A kernel's label can be "node:Op", and then details.
        typed = pl.when(label.str.starts_with(pl.col("node") + ":")).then(
            label.str.extract(r":(\w+)")
        )
        rows = rows.with_columns(
            op=pl.when(is_call).then("op").otherwise(typed), inputs=pl.when(is_call).then("inputs")
        )
    return rows.drop("label").with_columns(pl.col("inputs").str.strip_suffix(")"))


def arity(listed: pl.Series) -> pl.Series:
    """How many of each `inputs` are data."""
    commas, controls = (listed.str.count_matches(text, literal=True) for text in (", ", ", ^"))
    count = commas - controls + ~listed.str.starts_with("^")
    return (count * (listed != "")).fill_null(0).alias("arity")


def inputs(rows: pl.DataFrame) -> pl.DataFrame:
    """A row for each of `inputs`, in order, with the columns of `parsed` in its place."""
    rows = rows.filter(pl.col("inputs") != "")
    # A loop repeats its labels.
    firsts, places = distinct.numbered(rows.select("inputs"))
    lists = rows["inputs"][firsts].str.split(", ")
    each = parsed(lists.explode(empty_as_null=False).to_frame("input"))
    lengths = lists.list.len()
    ends = lengths.cum_sum()
    spans = pl.int_ranges((ends - lengths)[places], ends[places], dtype=pl.UInt32, eager=True)
    rows = rows.with_columns(inputs=spans).explode("inputs", empty_as_null=False)
    return rows.drop("inputs").hstack(each[rows["inputs"]])


def parsed(inputs: pl.DataFrame) -> pl.DataFrame:
    """Replace `input`, such as "node:1", by `key`, `slot` and `control`."""
    name, slot = inputs["input"].str.strip_prefix("^"), pl.lit(0, pl.Int32)
    if name.str.contains(":", literal=True).any():
        parts = name.str.splitn(":", 2).struct
        name, slot = parts[0], pl.lit(parts[1]).cast(pl.Int32, strict=False).fill_null(0)
    control = pl.col("input").str.starts_with("^")
    return inputs.with_columns(
        control=control, key=key(pl.lit(name)), slot=pl.when(~control).then(slot)
    ).drop("input")
