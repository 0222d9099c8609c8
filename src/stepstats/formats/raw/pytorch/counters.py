"""A step's recorded memory, checked against what each accelerator itself counted."""

from typing import Any

import polars as pl

from stepstats.dialects.pytorch.devices import allocator_name
from stepstats.trace import lifetimes, units
from stepstats.trace.buffers import Buffers

_TOLERANCE = 0.01
_COUNTER = "max_memory_allocated"


def disagreements(
    allocations: pl.DataFrame, allocators: pl.DataFrame, readings: pl.DataFrame
) -> list[str]:
    """`readings` are a device's counters at the step's start and end.

    Its peak counter belongs to the job and is never reset, so it speaks of this step only if it
    moved. The allocator also states its total with each event, whichever thread changed that.
    """
    warnings = []
    for device, stated_peak_bytes in allocators.select("device", "counter_peak_bytes").rows():
        if stated_peak_bytes is None:
            continue
        levels = _levels(allocations.filter(device=device))
        pairs: list[tuple[Any, Any]] = [(levels["held_bytes"].max(), stated_peak_bytes)]
        if len(own := readings.filter(device=device)) == 2:
            first, last = own.rows(named=True)
            until_end = levels.filter(pl.col("time_ns") <= last["time_ns"])["held_bytes"]
            pairs.append((until_end[-1], last["held_bytes"]))
            if (first["peak_bytes"] or 0) < (last["peak_bytes"] or 0):
                pairs.insert(0, (until_end.max(), last["peak_bytes"]))
        for recorded, counted in pairs:
            if counted is not None and abs(recorded - counted) > _TOLERANCE * counted:
                warnings.append(
                    f"{device}'s own counter says {units.size(counted)} where the recording has "
                    f"{units.size(recorded)}, so its peak may be wrong: the profiler does not see "
                    "what other threads allocate or free"
                )
                break
    return warnings


def stand_in(readings: pl.DataFrame, start_ns: int) -> tuple[pl.DataFrame, pl.DataFrame, str]:
    """Allocations, an allocator and a warning for one device that reported no memory events."""
    device, held_bytes = readings["device"][0], readings["held_bytes"][0]
    peak_bytes = readings["peak_bytes"][-1]
    silent = f"{device}'s allocator reports no memory events, as under cudaMallocAsync, so "
    if held_bytes is None or peak_bytes is None:
        return pl.DataFrame(), pl.DataFrame(), f"{silent}its memory is not recorded"
    key = {"device": pl.lit(device), "allocator": allocator_name(pl.lit(device))}
    allocations = pl.DataFrame(
        {
            "bytes": [held_bytes, max(peak_bytes - held_bytes, 0)],
            "alloc_ns": [None, start_ns],
            "alloc_order": [None, 0],
            "label": ["held before the step", "up to the device's own peak"],
        }
    ).with_columns(**key)
    allocator = pl.select(
        baseline_known=True,
        inferred=True,
        counter_peak_bytes=pl.lit(peak_bytes, pl.Int64),
        counter=pl.lit(_COUNTER),
    ).with_columns(**key)
    meaning = "its holders are unknown, and its peak is the device's own since that was last reset"
    return allocations, allocator, silent + meaning


def _levels(allocations: pl.DataFrame) -> pl.DataFrame:
    """What one device held from each `time_ns` on, beginning with what it held before."""
    own = allocations.with_columns(rank=0, step=0)
    baseline_bytes = own.filter(lifetimes.held_before)["bytes"].sum()
    first = pl.DataFrame({"time_ns": [0], "held_bytes": [baseline_bytes]})
    later = Buffers.of(own).levels.select(first.columns)
    return pl.concat([first, later], how="vertical_relaxed")
