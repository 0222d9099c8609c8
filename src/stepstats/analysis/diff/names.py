"""Which row of one trace is which row of another: shifted numbering, and kinds of op."""

import polars as pl

from stepstats.analysis.measures import repeats
from stepstats.dialects.ops import family_of
from stepstats.trace import intervals


def op_kinds(ops: pl.DataFrame) -> pl.Series:
    """The kind of the outermost op that has one: a copy inside a convolution is convolution."""
    known = {op: family_of(op) for op in ops["op"].drop_nulls().unique()}
    kinds = ops["op"].replace_strict(known, default=None, return_dtype=pl.String)
    marked = kinds.is_not_null() & ~ops["kind"].is_in(["range", "launch", "sync"])
    return kinds.gather(intervals.outermost(ops["parent"], marked)).fill_null("other")


def paired(base: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """`name` in the base and `name_new`, for what is the same thing in both.

    Each table has a row per op, with the `name` of its group, `op` and `input_shapes`.
    """
    names = base.select("name").unique()
    if names["name"].sort().equals(new["name"].unique().sort()):
        return names.with_columns(name_new="name")
    left, right = _described(base), _described(new)
    found = []
    for keys in (["stem"], ["stem", "types", "shapes"], ["stem", "types"], ["name"]):
        matched = _paired(left, right, keys)
        found.append(matched)
        left = left.join(matched, on="name", how="anti", maintain_order="left")
        right = right.join(
            matched, left_on="name", right_on="name_new", how="anti", maintain_order="left"
        )
    return pl.concat(found)


def _described(ops: pl.DataFrame) -> pl.DataFrame:
    """A row per name, in numerical order, with what identifies it apart from its numbers."""
    name = pl.col("name")
    return (
        ops.group_by("name")
        .agg(
            types=(pl.col("op").hash() // 2**32).unique().sum(),
            shapes=(pl.col("input_shapes").hash() // 2**32).unique().sum(),
        )
        .with_columns(stem=repeats.stem(name))
        .sort(repeats.numerical_order(name), "name")
    )


def _paired(left: pl.DataFrame, right: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Within groups alike in `keys`: by name if no number moved, and otherwise in order."""
    left, right = (
        side.select("name", group=pl.struct(keys).hash()).with_columns(
            place=pl.int_range(pl.len()).over("group"), size=pl.len().over("group")
        )
        for side in (left, right)
    )
    # A stem alone says too little to reorder by, so there the names must all be the same.
    by_stem = keys == ["stem"]
    needed = (pl.max_horizontal if by_stem else pl.min_horizontal)("size", "size_new")
    kept = left.join(right, on=["group", "name"], suffix="_new").filter(
        pl.len().over("group") == needed
    )
    same = kept.select("name", name_new="name")
    if by_stem:
        return same
    moved = left.join(kept, on="group", how="anti").join(
        right, on=["group", "place"], suffix="_new"
    )
    return pl.concat([same, moved.select("name", "name_new")])
