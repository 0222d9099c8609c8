"""What an XSpace states of its devices, and its allocators' counters."""

import json

import polars as pl

from stepstats.dialects.allocators import device_of_allocator
from stepstats.formats.counters import changes
from stepstats.formats.xspace.accelerators import device_of
from stepstats.trace.schema import TABLES

# By a memory event's stat, the name of its series.
COUNTERS = {"bytes_reserved": "reserved_for_programs_bytes", "bytes_available": "available_bytes"}


def devices(plane_stats: pl.DataFrame) -> pl.DataFrame:
    stats = plane_stats.with_columns(device=device_of(pl.col("plane"))).drop_nulls("device")
    rows = []
    for (device,), own in stats.group_by("device", maintain_order=True):
        stated = {
            name: value
            for name, *values in own.select("name", "integer", "number", "text").iter_rows()
            for value in values
            if value is not None
        }
        row = {"device": device, "name": stated.pop("device_type_string", None)}
        row["memory_bytes"] = stated.pop("memory_size", None)
        rows.append(row | {"properties": json.dumps(stated, sort_keys=True) if stated else None})
    return pl.DataFrame(rows, TABLES["devices"], strict=False)


def counters(events: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    """`events` has `allocator`, `time_ns` and the stats in COUNTERS."""
    allocator = pl.col("allocator")
    readings = pl.concat(
        events.select(
            "time_ns",
            name=allocator + f" {name}",
            device=device_of_allocator(allocator),
            value=stat,
        )
        for stat, name in COUNTERS.items()
    )
    return changes(readings, steps)
