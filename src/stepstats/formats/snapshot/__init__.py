"""PyTorch's CUDA memory snapshot to Trace.

A snapshot has the allocator's blocks at one moment, and a history of its last actions before
that.
"""

from collections import defaultdict

import polars as pl

from stepstats.dialects.pytorch.caching_allocator import BLOCK_ROUNDING_BYTES
from stepstats.formats import clock, counters
from stepstats.formats.snapshot import entries, pools
from stepstats.formats.snapshot.entries import BLOCK, ORIGIN, RESERVING, Device
from stepstats.formats.source import Source
from stepstats.trace import distinct, intervals, units
from stepstats.trace.making import make_trace
from stepstats.trace.model import Trace
from stepstats.trace.schema import Int, Text, conform

FORMAT = "PyTorch memory snapshot"
FILE_NAMES = ("*.pickle", "*.pkl")

_CATEGORIES = {"setup": "parameter", "forward": "activation", "data": "input"}
# What a buffer is if it outlasts the phase that made it.
_LASTING = {"backward": "gradient", "optimizer": "optimizer state"}
_name, _phase, _made, _freed = (pl.col(name) for name in ("name", "phase", "made", "freed"))

recognises = entries.recognises


def read(source: Source) -> Trace:
    warnings: list[str] = []
    parts: dict[str, list[pl.DataFrame]] = defaultdict(list)
    devices = entries.decode(source, warnings)
    for index, device in sorted(devices.items()):
        key = {"allocator": pl.lit(f"cuda:{index}"), "device": pl.lit(f"GPU:{index}")}
        for name, rows in _tables(device, f"GPU:{index}", warnings).items():
            parts[name].append(rows.with_columns(**key))
    tables = {name: pl.concat(rows) for name, rows in parts.items()}
    # A snapshot has no ops, so its stacks say whether the step trains.
    if any(one.history["phase"].is_in(list(_LASTING)).any() for one in devices.values()):
        tables["steps"] = pl.DataFrame({"kind": ["train"]})
    return make_trace(FORMAT, warnings, **tables)


def _tables(device: Device, name: str, warnings: list[str]) -> dict[str, pl.DataFrame]:
    if device.history.is_empty() and device.held:
        warnings.append(
            f"{name} has no history, so its peak is only what it held at the snapshot; call "
            "torch.cuda.memory._record_memory_history() before the step"
        )
    history = device.history.with_columns(
        time_ns=_times_ns(device.history["time_ns"], warnings), position=pl.int_range(pl.len())
    )
    history = device.history = history.with_columns(
        _phase.fill_null(_annotated_phases(device.marks, history["time_ns"])),
        private=pools.in_private_pool(history, device.segments),
    )
    buffers, disagreements = _replayed(device)
    if disagreements:
        warnings.append(
            f"the history of {name} disagrees with its final blocks on "
            f"{units.count(disagreements, 'buffer')}, so its baseline is an estimate"
        )
    readings = history.select("time_ns", reserved_bytes=pools.reserved_after(device.segments))
    is_reading = history.select(_name.is_in(list(RESERVING)) | (pl.col("position") == 0))
    allocator = {
        "baseline_known": True,
        "baseline_inferred": bool(disagreements),
        "counter_peak_bytes": pools.most_held_bytes(buffers, len(history)),
        "counter": "whole blocks (a lower bound)" if len(history) else "whole blocks",
        **pools.figures(device, buffers, is_sound=not disagreements),
    }
    failed = history.filter(name="oom")
    failures = failed.select(
        "time_ns",
        requested_bytes=pl.col("size_bytes").replace(0, None),
        message=pl.Series(list(map(_why, failed["line"], failed["device_free_bytes"])), dtype=Text),
    )
    return {
        "allocations": _allocations(buffers, history),
        "counters": counters.reserved(readings.filter(is_reading.to_series())),
        "allocators": conform("allocators", pl.DataFrame([allocator])),
        "failures": conform("failures", failures),
    }


def _times_ns(stated: pl.Series, warnings: list[str]) -> pl.Series:
    """A rising time for each action. Those in one microsecond are put a nanosecond apart."""
    stamps = stated.to_frame("start_ns")
    # An action with a bad time still happened, so it is kept, next to the one before it.
    sound = clock.possible(stamps.with_row_index().with_columns(duration_ns=0), [])
    if untimed := len(stated) - len(sound):
        warnings.append(
            f"the history has no usable time for {units.count(untimed, 'event')}: their order "
            "and sizes are right, and their times are stand-ins"
        )
    known = stated.clear(len(stated)).scatter(sound["index"], sound["start_ns"])
    position = pl.int_range(len(stated), eager=True)
    filled = known.forward_fill().backward_fill().fill_null(0)
    return (filled - position).cum_max() + position


def _annotated_phases(marks: list[tuple[int, bool, str]], times: pl.Series) -> pl.Series:
    """The phase of the annotation around each time."""
    marks = sorted(marks, key=lambda mark: mark[0])
    phases = pl.Series(
        [None, *(phase if starts else None for _, starts, phase in marks)], dtype=Text
    )
    marked = pl.Series([time_ns for time_ns, _, _ in marks], dtype=Int)
    return phases.gather(marked.search_sorted(times, side="right"))


def _replayed(device: Device) -> tuple[pl.DataFrame, int]:
    """Every buffer, and the number on which the history and the final blocks disagree.

    A buffer has the columns of BLOCK and ORIGIN, `block_bytes`, and `made` and `freed`, which are
    positions in the history.
    """
    history = device.history
    events = history.select("position", "address", makes=_name == "alloc").filter(
        history["name"].is_in(["alloc", "free_completed"])
    )
    address, makes = pl.col("address"), pl.col("makes")
    events = events[intervals.grouped(distinct.codes(events.select(address)))].with_columns(
        # A free of something that was made before the history, or dropped out of the ring buffer.
        is_older=~makes & address.ne_missing(address.shift()),
        # Where a free was lost, the next use of the address ends the buffer.
        following=pl.when(address == address.shift(-1)).then(pl.col("position").shift(-1)),
    )
    repeats = (address == address.shift()) & (makes == makes.shift())
    disagreements = events.select(repeats.sum()).item()
    spans = events.filter(makes | pl.col("is_older")).sort("position")
    spans = spans.select(
        "position",
        made=pl.when(makes).then("position"),
        freed=pl.when(makes).then("following").otherwise("position"),
    )
    buffers = history.select(*BLOCK, *ORIGIN)[spans["position"]].hstack(spans.drop("position"))
    buffers = buffers.with_columns(pl.when(_made.is_not_null()).then(pl.col(list(ORIGIN))))

    schema = {**BLOCK, **ORIGIN, "block_bytes": Int}
    held = pl.DataFrame(list(device.held.values()), schema, orient="row")
    is_seen = held["address"].is_in(buffers["address"].implode())
    sizes = address.replace_strict(
        held["address"], held["block_bytes"], default=None, return_dtype=Int
    )
    buffers = buffers.with_columns(block_bytes=pl.when(_freed.is_null()).then(sizes))
    final = buffers["block_bytes"].count()
    disagreements += (is_seen.sum() - final) + (buffers["freed"].null_count() - final)
    # Of a block that is gone, only the least that the allocator rounds up to is known.
    size, block = pl.col("size_bytes"), pl.col("block_bytes")
    least = pl.when(block > 0).then(block).otherwise(size + -size % BLOCK_ROUNDING_BYTES)
    buffers = pl.concat([buffers, held.filter(~is_seen)], how="diagonal", rechunk=True)
    return buffers.with_columns(block_bytes=least), disagreements


def _allocations(buffers: pl.DataFrame, history: pl.DataFrame) -> pl.DataFrame:
    # For each allocation, where the next one of another phase is.
    phased = history.select("position", "name", "phase").filter(name="alloc").drop_nulls("phase")
    change = pl.when(_phase != _phase.shift(-1)).then(pl.col("position").shift(-1))
    ends = phased.select(change.backward_fill().fill_null(len(history))).to_series()
    phase_end = pl.lit(
        ends.clear(len(history)).scatter(phased["position"], ends).gather(buffers["made"])
    )
    # A phase that ran out of memory never got to free its temporaries.
    is_cut_off = phase_end.eq_missing(len(history)) & (history["name"] == "oom").any()
    category = (
        pl.when(~_phase.is_in(list(_LASTING)))
        .then(_phase.replace_strict(_CATEGORIES, default=None))
        .when(_freed < phase_end)
        .then(pl.lit("temporary"))
        .when(~is_cut_off)
        .then(_phase.replace_strict(_LASTING, default=None))
    )
    maker = pl.col("maker").replace("", None)
    label = pl.coalesce(
        pl.format("{} ({})", maker, _phase),
        maker,
        _phase,
        pl.when("is_older").then(pl.lit("held before the history")),
    )
    rows = buffers.select(
        "line",
        bytes="size_bytes",
        alloc_ns=history["time_ns"].gather(buffers["made"]),
        free_ns=history["time_ns"].gather(buffers["freed"]),
        # A free that was lost fits in just before the reuse of its address.
        alloc_order=2 * _made + 1,
        free_order=2 * _freed,
        category=category,
    )
    labels = distinct.each(buffers.with_columns(is_older=_made.is_null()), label=label)
    return conform("allocations", rows.hstack(labels))


def _why(line: str | None, free_bytes: int | None) -> str:
    place = f" at {line}" if line else ""
    free = "" if free_bytes is None else f", with {units.size(free_bytes)} free on the device"
    return f"CUDA out of memory{place}{free}"
