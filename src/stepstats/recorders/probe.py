"""A fixed piece of work, timed beside each step. It tells a slower machine from a slower model."""

import statistics
import time

import numpy as np

# Stored times are compared across releases, so the work must never change.
_SQUARE = np.ones((64, 64), np.float32)
_PRODUCTS = 2
_ROUNDS = 5


def time_ns() -> int:
    """How long the work takes now. The median leaves out cold caches and interrupts."""
    return statistics.median_low(_round_ns() for _ in range(_ROUNDS))


def _round_ns() -> int:
    start_ns = time.perf_counter_ns()
    for _ in range(_PRODUCTS):
        # Unlike matmul, this uses no BLAS, whose threads and settings belong to the user.
        np.einsum("ij,jk->ik", _SQUARE, _SQUARE)
    return time.perf_counter_ns() - start_ns
