"""Telling a PyTorch export into which a tool has merged several ranks.

Their ids, threads and devices collide, and each tool renames them in its own way. Read as one
process, such a file would tie kernels to the wrong ops and add up the times of all its ranks.
"""

import polars as pl

from stepstats.dialects.pytorch import ops as meanings
from stepstats.formats.source import Source
from stepstats.trace.schema import end_ns

# Ranks run much the same ops. A few events that a tool added under another process do not count.
SHARED_OPS = 0.25


def refuse(source: Source, spans: pl.DataFrame, calls: pl.DataFrame) -> None:
    """`spans` and `calls` are as they were decoded, when a host event's `device` is its process."""
    kind = meanings.kind(pl.col("category"), pl.col("op"))
    calls = calls.select("op", "device", kind=kind, call=pl.int_range(pl.len()))
    ops = calls.filter(kind="op")
    is_shared = ops.group_by("op").agg(pl.col("device").n_unique() > 1)["device"]
    # PyTorch's profiler watches one process, which is in one step at a time.
    if is_shared.sum() > len(is_shared) * SHARED_OPS:
        sign = f"it has the ops of {ops['device'].n_unique():,} processes"
    elif (marker := _side_by_side(spans, calls)) and _has_ids_twice(spans, calls):
        sign = f"{marker} runs several times at once"
    else:
        return
    raise source.error(
        f"several ranks were merged into this file ({sign}), so their times would be mixed up; "
        "give the folder that has each rank's own file"
    )


def _side_by_side(spans: pl.DataFrame, calls: pl.DataFrame) -> str | None:
    """The name of a step marker that overlaps another of that name."""
    markers = calls.filter(meanings.is_step_marker, pl.col("kind").is_in(["op", "range"]))
    steps = _among(spans, markers).join(markers, on="call").sort("start_ns")
    twice = steps.filter(pl.col("start_ns") < end_ns.shift().over("op"))
    return twice["op"][0] if len(twice) else None


def _has_ids_twice(spans: pl.DataFrame, calls: pl.DataFrame) -> bool:
    """Each process counts its own ops and launches."""
    for kind, name in (("op", "external_id"), ("launch", "correlation")):
        ids = _among(spans, calls.filter(kind=kind)).filter(pl.col(name) > 0)[name]
        if ids.is_duplicated().sum() > len(ids) / 2:
            return True
    return False


def _among(spans: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    return spans.filter(pl.col("call").is_in(calls["call"].implode()))
