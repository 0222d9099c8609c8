"""What the counts of TensorFlow's allocators cover."""

import polars as pl

# oneDNN's allocator takes smaller buffers from another, which keeps no count.
ONEDNN, ONEDNN_LEAST_COUNTED_BYTES = "mklcpu", 256 << 10


def is_of_tensors(allocator: pl.Expr) -> pl.Expr:
    """Whether it holds a device's tensors, and not pinned copies or the buffers of collectives."""
    return ~allocator.str.contains("(?i)host|pinned|collective")
