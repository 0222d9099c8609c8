"""The `inputs` table as our files store it. Ops repeat their inputs, so each is written once."""

import polars as pl

from stepstats.trace.schema import TABLES, Int

COLUMNS = TABLES["inputs"] | {"op_id": pl.List(Int)}
# A row lists the ops from a stretch of this many, so that it stays a small event in JSON.
_OPS_PER_ROW = 4000


def packed(inputs: pl.DataFrame) -> pl.DataFrame:
    stretch = pl.col("op_id") // _OPS_PER_ROW
    rows = inputs.group_by(pl.exclude("op_id"), stretch=stretch, maintain_order=True).agg("op_id")
    return rows.select(list(COLUMNS))


def unpacked(rows: pl.DataFrame) -> pl.DataFrame:
    rows = rows.filter(pl.col("op_id").list.len() > 0)
    return rows.explode("op_id", empty_as_null=False).sort("op_id", "position", "item")
