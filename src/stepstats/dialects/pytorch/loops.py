"""The names that show where one turn of a PyTorch loop ends."""

import polars as pl

from stepstats.dialects.pytorch import ops

_op = pl.col("op")

is_update = _op.str.starts_with("Optimizer.step#")
is_backward = ops.TRAITS["wraps_backward"] | ops.TRAITS["named_backward"]
# Ops that make, move or read a tensor. A script also runs them to set up, and to log now and then.
is_chore = _op.str.contains(
    r"^aten::_?(empty|zeros?|ones|full|fill|rand|randn|randint|random|uniform|normal|to|copy"
    r"|pin_memory|item|local_scalar_dense|is_nonzero|detach|lift_fresh|resolve_(conj|neg))"
    r"(_|_like|_strided|_copy)?$"
)
