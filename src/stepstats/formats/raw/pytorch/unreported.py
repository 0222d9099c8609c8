"""Memory that the profiler misses in a job with several ranks: DDP's buckets, and gloo's frees."""

from typing import NamedTuple

import polars as pl

from stepstats.trace import dtypes

_PLACE = ["device", "address"]
_NEVER_NS = 2**62
_delta, _time = pl.col("delta_bytes"), pl.col("time_ns")


def older_buckets(uses: pl.DataFrame, memory: pl.DataFrame, held: pl.DataFrame) -> pl.DataFrame:
    """More rows for `held`. Only C++ holds DDP's buckets, so the census cannot find them.

    `uses` are the tensors that ops took. One of them, such as the all-reduce, takes a whole bucket.
    """
    places = uses.filter("fills_bucket").select(_PLACE).unique()
    events = memory.join(places, on=_PLACE, how="semi")
    firsts = events.group_by(_PLACE).agg(event_ns=_time.min())
    older = (
        uses.join(places, on=_PLACE, how="semi")
        .join(held, on=_PLACE, how="anti")
        .join(firsts, on=_PLACE, how="left")
        .filter(_time < pl.col("event_ns").fill_null(_NEVER_NS))
        .with_columns(bytes=dtypes.size_bytes(pl.col("shape"), pl.col("dtype")))
        .group_by(_PLACE)
        .agg(pl.col("bytes").max(), pl.col("fills_bucket").any(), time_ns=_time.max())
        .filter("fills_bucket", pl.col("bytes") > 0)
        .sort("time_ns")
    )
    # After its first step, DDP drops its buckets and makes new ones.
    made = (
        uses.filter("fills_bucket")
        .sort("time_ns")
        .join_asof(
            events.filter(_delta > 0).select(*_PLACE, "time_ns", free_ns=_time),
            on="time_ns",
            by=_PLACE,
            check_sortedness=False,
        )
        .select(time_ns="free_ns", free_ns="free_ns")
    )
    return older.join_asof(
        made.drop_nulls().sort("time_ns"), on="time_ns", strategy="forward"
    ).select(*_PLACE, "bytes", category=pl.lit("communication"), free_ns="free_ns")


class _Buffer(NamedTuple):
    address: int
    bytes: int
    # It was freed between its last use and the next use of its address.
    used_ns: int
    reused_ns: int


def with_other_threads(
    memory: pl.DataFrame, uses: pl.DataFrame, held: pl.DataFrame
) -> pl.DataFrame:
    """`memory`, with the events of threads that the profiler does not follow.

    Each event states the allocator's total. Where that has changed by more than the event's own
    size, such a thread has allocated or freed the difference since the event before.
    """
    events = memory.filter(device="CPU:0").drop_nulls("counter_bytes")
    jumps = events.select("time_ns", bytes=pl.col("counter_bytes").diff() - _delta)
    jumps = jumps.filter(pl.col("bytes") != 0)
    if jumps.is_empty():
        return memory
    unfreed = _never_reported_freed(events, uses)
    found = _frees(jumps, unfreed) + _allocations(jumps, events, held)
    columns = dict.fromkeys(("time_ns", "address", "delta_bytes"), pl.Int64)
    rows = pl.DataFrame(found, columns, orient="row").with_columns(device=pl.lit("CPU:0"))
    return pl.concat([rows, memory], how="diagonal").sort("time_ns", maintain_order=True)


def _never_reported_freed(events: pl.DataFrame, uses: pl.DataFrame) -> list[_Buffer]:
    made = events.select(
        "address",
        "time_ns",
        bytes=_delta,
        reused_ns=_time.shift(-1).over("address").fill_null(_NEVER_NS),
    ).filter(
        events.select((_delta > 0) & (_delta.shift(-1).over("address").fill_null(1) > 0))[:, 0]
    )
    used = uses.filter(device="CPU:0").select("address", used_ns=_time).sort("used_ns")
    made = made.sort("reused_ns").join_asof(
        used, left_on="reused_ns", right_on="used_ns", by="address", check_sortedness=False
    )
    made = made.with_columns(used_ns=pl.max_horizontal("used_ns", "time_ns"))
    # Those that are known to be gone come first. Any other may still be alive.
    made = made.sort(pl.col("reused_ns") == _NEVER_NS, -pl.col("bytes"), "used_ns")
    return list(map(_Buffer._make, made.select(_Buffer._fields).rows()))


def _frees(jumps: pl.DataFrame, unfreed: list[_Buffer]) -> list[tuple[int, int, int]]:
    """Give each fall of the total to buffers of its size. Each choice limits the later ones."""
    frees, rises = [], []
    for time_ns, jump_bytes in jumps.rows():
        if jump_bytes > 0:
            rises.append(jump_bytes)
        elif -jump_bytes in rises:  # The thread has freed what it made itself.
            rises.remove(-jump_bytes)
        else:
            idle = [one for one in unfreed if one.used_ns < time_ns <= one.reused_ns]
            for one in _adding_up_to(-jump_bytes, idle):
                unfreed.remove(one)
                frees.append((time_ns, one.address, -one.bytes))
    return frees


def _adding_up_to(total_bytes: int, buffers: list[_Buffer]) -> list[_Buffer]:
    """The first that has this size, or else as many as fit."""
    if exact := next((one for one in buffers if one.bytes == total_bytes), None):
        return [exact]
    chosen = []
    for one in buffers:
        if one.bytes <= total_bytes:
            chosen.append(one)
            total_bytes -= one.bytes
    return chosen


def _allocations(
    jumps: pl.DataFrame, events: pl.DataFrame, held: pl.DataFrame
) -> list[tuple[int, int, int]]:
    """A buffer whose free alone is reported was made at the last rise that has room for it."""
    unknown = events.unique("address", keep="first", maintain_order=True).filter(_delta < 0)
    unknown = unknown.join(held, on=_PLACE, how="anti", maintain_order="left")
    rises = dict(jumps.filter(pl.col("bytes") > 0).reverse().rows())
    made = []
    for free_ns, address, size in unknown.select("time_ns", "address", -_delta).rows():
        if time_ns := next((t for t, room in rises.items() if t <= free_ns and room >= size), None):
            rises[time_ns] -= size
            made.append((time_ns, address, size))
    return made
