"""Which buffer of a smaller recording is which buffer of a larger one."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stepstats.analysis.measures import repeats
from stepstats.analysis.measures.holders import is_model_state
from stepstats.trace import lifetimes
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, end_ns

Integers = NDArray[np.int64]

# Buffers pair only within a group. What the first grouping leaves gets a second chance in one
# that ignores numbers in names and the choice of kernel, as both can change between runs.
GROUPINGS = (
    ("before", "kept", "category", "label", "module", "phase", "op", "outer_op"),
    ("before", "kept", "stem", "phase"),
)
# A gradient that the first micro-batch makes and keeps is a temporary in the others.
ACROSS_ROUNDS = ("stem", "phase")
# As a `round`: held before the step, and made after its last backward pass.
BEFORE, AFTER = -1, -2
ROUNDING_BYTES = 512
MAX_ALIGNMENT_CELLS = 20_000_000


def described(trace: Trace, buffers: pl.DataFrame) -> pl.DataFrame:
    """Rows of `allocations` with the columns of GROUPINGS, in an order that runs agree on.

    That is by node name, which does not depend on threads, with its numbers compared as numbers,
    so that a shift keeps the order. Buffers from before the step go by size.
    """
    makers = trace.ops.select("node", "op", "phase", outer_op=pl.col("op").gather("parent"))
    before = lifetimes.held_before
    of_maker = ("node", "op", "phase", "outer_op", "module")
    node = repeats.numerical_order(pl.col("node"))
    return (
        _with_rounds(trace, buffers)
        .hstack(makers.select(pl.all().gather(buffers["op_id"])))
        .with_columns(pl.when(~before).then(name).alias(name) for name in of_maker)
        .with_columns(
            before=before,
            kept=pl.col("free_ns").is_null(),
            stem=repeats.stem(pl.coalesce("module", "op", "category")),
        )
        .sort(node, "alloc_order", "bytes")
    )


def _with_rounds(trace: Trace, buffers: pl.DataFrame) -> pl.DataFrame:
    """Under gradient accumulation, a step has a `round` of forward and backward per micro-batch.

    A buffer `piles_up` if an earlier round made it, and it is still held in the last backward pass.
    """
    phase = pl.col("phase")
    passes = (
        trace.ops.select(*STEP_KEY, "kind", "phase", "start_ns", end_ns)
        .join(buffers.select(STEP_KEY).head(1), on=STEP_KEY, how="semi")
        .filter(phase.is_in(["forward", "backward"]), kind="op")
        .sort("start_ns")
        .with_columns(number=phase.rle_id())
        .filter(phase="backward")
        .group_by("number", maintain_order=True)
        .agg(pl.col("start_ns").min(), pl.col("end_ns").max())
    )
    number = passes["end_ns"].sort().search_sorted(buffers["alloc_ns"].fill_null(0)).cast(pl.Int64)
    made_in = pl.when(number < len(passes)).then(number).otherwise(AFTER)
    outlasts = (pl.col("free_ns") > pl.lit(passes["start_ns"].max(), pl.Int64)).fill_null(True)
    return buffers.with_columns(
        round=pl.when(lifetimes.held_before).then(BEFORE).otherwise(made_in)
    ).with_columns(
        piles_up=pl.col("round").is_between(0, len(passes) - 2) & outlasts & ~is_model_state
    )


def rounds(buffers: pl.DataFrame) -> int:
    """The number of micro-batches in `described` rows."""
    return int(buffers.select(pl.col("round").max().clip(BEFORE) + 1).item() or 0)


def partners(small: pl.DataFrame, large: pl.DataFrame, ratio: float) -> Integers:
    """For each `described` row of `large`, its row of `small`, or -1. `ratio` is of their sizes.

    If the numbers of micro-batches differ, each of `large` is paired with the like one of `small`.
    """
    few, many = rounds(small), rounds(large)
    if few == many or not (few and many):
        return _partners(small, large, ratio, GROUPINGS)
    found = np.full(len(large), -1)
    for number in (BEFORE, *range(many), AFTER):
        like = few - 1 if 0 < number == many - 1 else min(number, max(few - 2, 1), few - 1)
        ours, theirs = (
            rows["round"].to_numpy() == n for rows, n in ((small, like), (large, number))
        )
        own = _partners(
            small.filter(ours), large.filter(theirs), ratio, (*GROUPINGS, ACROSS_ROUNDS)
        )
        # The row for no partner is the last, -1.
        found[theirs] = np.append(np.flatnonzero(ours), -1)[own]
    return found


def _partners(
    small: pl.DataFrame, large: pl.DataFrame, ratio: float, groupings: Sequence[Sequence[str]]
) -> Integers:
    found = np.full(len(large), -1)
    small_bytes, large_bytes = small["bytes"].to_numpy(), large["bytes"].to_numpy()
    for key in groupings:
        left_small = small.with_row_index("small").filter(~np.isin(np.arange(len(small)), found))
        left_large = large.with_row_index("large").filter(found < 0)
        groups = (
            left_small.group_by(key)
            .agg("small")
            .join(left_large.group_by(key).agg("large"), on=key, nulls_equal=True)
        )
        # A loop, since each group is an alignment of its own.
        for small_rows, large_rows in groups.select("small", "large").iter_rows():
            ours, theirs = np.array(small_rows), np.array(large_rows)
            if len(ours) != len(theirs):
                ours, theirs = _aligned(ours, theirs, small_bytes, large_bytes, ratio)
            likely = _likeness(small_bytes[ours], large_bytes[theirs], ratio) > 0
            found[theirs[likely]] = ours[likely]
    return found


def _likeness(small_bytes: Integers, large_bytes: Integers, ratio: float) -> Integers:
    """2 for a size that is fixed, linear or square; 1 for one near that range; otherwise 0."""
    exact = [np.abs(small_bytes * ratio**power - large_bytes) < 1 for power in range(3)]
    possible = (large_bytes + ROUNDING_BYTES >= small_bytes / 2) & (
        large_bytes <= (small_bytes + ROUNDING_BYTES) * 2 * ratio**2
    )
    return np.asarray(possible.astype(np.int64) + np.any(exact, axis=0))


def _aligned(
    ours: Integers, theirs: Integers, small_bytes: Integers, large_bytes: Integers, ratio: float
) -> tuple[Integers, Integers]:
    """Leave out rows of the longer list, so that the rest are as alike as they can be."""
    count, spare = min(len(ours), len(theirs)), abs(len(ours) - len(theirs))
    if count * (spare + 1) > MAX_ALIGNMENT_CELLS:
        return ours[:count], theirs[:count]
    # totals[i, k]: the best score up to pair i, with k rows left out before it.
    totals = np.zeros((count, spare + 1), np.int32)
    best = totals[0].copy()
    for i in range(count):
        one, window = slice(i, i + 1), slice(i, i + spare + 1)
        a, b = (one, window) if len(ours) == count else (window, one)
        totals[i] = best + _likeness(small_bytes[ours[a]], large_bytes[theirs[b]], ratio)
        best = np.maximum.accumulate(totals[i])
    kept = np.arange(count)
    for i in reversed(range(count)):
        spare = int(totals[i, : spare + 1].argmax())
        kept[i] += spare
    return (ours, theirs[kept]) if len(ours) == count else (ours[kept], theirs)
