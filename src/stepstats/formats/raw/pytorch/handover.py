"""What a window knows of the buffers that it leaves, for a window that opens straight after it.

A census finds those buffers, but cannot say where they were made.
"""

import polars as pl

from stepstats.trace import lifetimes

_SAME_BUFFER = ["device", "address", "bytes"]


def left_by(allocations: pl.DataFrame) -> pl.DataFrame:
    left = allocations.filter(pl.col("free_ns").is_null()).unique(_SAME_BUFFER, keep="last")
    return left.select(*_SAME_BUFFER, "module", "line", "category")


def with_origins(allocations: pl.DataFrame, left: pl.DataFrame) -> pl.DataFrame:
    """Give the buffers that the census found the module, line and category that they had."""

    def earlier(name: str) -> pl.Expr:
        return pl.when(lifetimes.held_before).then(f"{name}_left")

    # A census takes an activation for an input once it has no autograd history.
    is_detached = (pl.col("category") == "input") & (earlier("category") == "activation")
    return (
        allocations.join(left, on=_SAME_BUFFER, how="left", suffix="_left", maintain_order="left")
        .with_columns(
            *(pl.col(name).fill_null(earlier(name)) for name in ("module", "line")),
            category=pl.when(is_detached).then(pl.lit("activation")).otherwise("category"),
        )
        .select(allocations.columns)
    )
