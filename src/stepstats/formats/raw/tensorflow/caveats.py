"""What a recording of tf.function steps has to say about its own figures."""

import polars as pl

from stepstats.capture.tensorflow.observed import FunctionStep
from stepstats.dialects.tensorflow.ops import XLA_LAUNCH

# With more of the ops' time than this outside any function, the model itself may run eagerly.
_MOST_EAGER = 0.2
# A buffer that loses this many batches during the window is running down, and not just varying.
_LEAST_DRAINED = 2

_is_xla = pl.col("hlo_op").is_not_null()
_on_host = pl.col("kind") == "op"


def of_step(ops: pl.DataFrame, observed: FunctionStep, has_compiled: bool) -> list[str]:
    warnings = []
    if has_compiled and not observed.is_turn:
        warnings.append("XLA compiled during this step, which its time includes: use skip=1")
    if observed.traced:
        warnings.append("a function was traced between this step's eager ops: use skip=1")
    if ops.is_empty() and observed.error_text is None:
        warnings.append("the step ran no TensorFlow kernels")
    updates = ops.filter(_on_host, phase="optimizer").group_by("call", "node").len()["len"]
    if len(updates) and (count := updates.mode().min()) != 1:
        warnings.append(f"a step is one call, in which the weights are updated {count!s} times")
    return warnings


def is_mostly_eager(ops: pl.DataFrame) -> bool:
    work = ops.filter(_on_host, pl.col("parent").is_null(), pl.col("phase") != "data")
    eager_ns, all_ns = (int(each["duration_ns"].sum()) for each in (work.filter("is_eager"), work))
    return eager_ns > _MOST_EAGER * all_ns


def of_graph(ops: pl.DataFrame, tensors: pl.DataFrame) -> list[str]:
    """What leaves the inferred memory short."""
    gaps = []
    if is_mostly_eager(ops):
        gaps.append(
            "much of the step runs outside any tf.function, where ops have times, but no shapes, "
            "FLOPs or memory"
        )
    if len(ops.filter(_on_host, pl.col("parent").is_not_null(), ~_is_xla, ~pl.col("is_eager"))):
        gaps.append("ops of a function that was not inlined have no shapes, FLOPs or memory")
    is_unsized = pl.col("shape").is_null() & ~pl.col("dtype").is_in(["resource", "variant"])
    if unsized := len(tensors.filter(is_unsized)):
        gaps.append(
            f"{unsized} of {len(tensors)} tensors have shapes that depend on values, and "
            "count towards neither FLOPs nor memory"
        )
    return gaps


def of_programs(ops: pl.DataFrame, temporaries: pl.DataFrame) -> list[str]:
    launches = ops.filter(op=XLA_LAUNCH)["id"]
    if (
        launches.is_in(temporaries["op_id"].implode()).all()
        and not temporaries["bytes"].has_nulls()
    ):
        return []
    return [
        "the profile lacks a program of XLA's, whose ops then have no shapes, modules, FLOPs or "
        "memory: record with jit_compile=False to see those"
    ]


def of_prefetching(ready: list[list[int]], is_paused: bool) -> list[str]:
    """`ready` has, for each of tf.data's prefetchers, what it had in store at each request."""
    if is_paused and ready:
        return [
            "a Recorder pauses after each step while tf.data loads ahead, which can hide a wait "
            "for input: `stepstats record` does not pause"
        ]
    for counts in filter(None, ready):
        never_rose = counts == sorted(counts, reverse=True)
        if never_rose and counts[-1] > 0 and counts[0] - counts[-1] >= _LEAST_DRAINED:
            return [
                f"tf.data's store of batches fell from {counts[0]} to {counts[-1]} in these steps, "
                "so later ones may wait for input: pass a larger --skip to see them"
            ]
    return []
