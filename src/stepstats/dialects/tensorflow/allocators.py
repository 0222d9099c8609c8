"""What the counts of TensorFlow's allocators cover."""

import polars as pl

# The names that recordings give to the counters.
COUNTER = "TensorFlow's allocator"
# oneDNN's allocator takes buffers under 256 KiB from another, which keeps no count.
ONEDNN, ONEDNN_COUNTER = "mklcpu", "oneDNN's allocator, for buffers of 256 KiB or more"


def is_of_tensors(allocator: pl.Expr) -> pl.Expr:
    """Whether it holds a device's tensors, and not pinned copies or the buffers of collectives."""
    return ~allocator.str.contains("(?i)host|pinned|collective")
