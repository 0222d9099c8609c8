"""What a snapshot's allocator reserved beyond what it held, and whether a model of it agrees."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np
import polars as pl

from stepstats.dialects.pytorch import caching_allocator as model
from stepstats.formats.snapshot.entries import RESERVING, Device, Segment
from stepstats.trace.schema import Int

# A replay takes long, so expandable segments are tried only where this much could be gained.
MIN_SPARE_SHARE = 0.1

_name, _private = pl.col("name"), pl.col("private")
_reserved_change = _name.replace_strict(RESERVING, default=0, return_dtype=Int) * pl.col(
    "size_bytes"
)


def in_private_pool(history: pl.DataFrame, segments: list[Segment]) -> pl.Series:
    """Whether each action was. Only recent versions of PyTorch state that."""
    own = sorted((s for s in segments if s.private), key=lambda s: s.address)
    if not own:
        return history["private"]
    starts, sizes = np.array([(s.address, s.size_bytes) for s in own], np.uint64).T
    address = history["address"].to_numpy()
    place = np.maximum(np.searchsorted(starts, address, side="right") - 1, 0)
    is_inside = (address >= starts[place]) & (address - starts[place] < sizes[place])
    # Before a segment was last reserved, its addresses were another's.
    reserving = np.flatnonzero(is_inside & (history["name"] == "segment_alloc").to_numpy())
    since = np.zeros(len(own), np.int64)
    np.maximum.at(since, place[reserving], reserving)
    return history["private"] | pl.Series(is_inside & (np.arange(len(place)) >= since[place]))


def figures(device: Device, buffers: pl.DataFrame, is_sound: bool) -> dict[str, int | bool | None]:
    """Columns of `allocators`. `is_sound` is whether the history agrees with the final blocks."""
    history = device.history
    names = set(history["name"].unique())
    general = [segment for segment in device.segments if not segment.private]
    expandable = any(s.page_bytes for s in general) or "segment_map" in names
    has_private = len(general) < len(device.segments) or history["private"].any()
    reserving = history.filter(_name.is_in(list(RESERVING)))
    spare_bytes = _most_reserved_bytes(reserving.filter(~_private), general) - most_held_bytes(
        buffers.filter(~_private), len(history)
    )
    if expandable:
        spare_bytes = min(spare_bytes, sum(map(_stranded_bytes, general)))
    follows_rules = device.has_default_settings and not expandable and not has_private
    can_replay = follows_rules and is_sound and "alloc" in names
    reserved_bytes = _most_reserved_bytes(reserving, device.segments)
    could_gain = can_replay and spare_bytes >= MIN_SPARE_SHARE * reserved_bytes
    return {
        "reserved_bytes": reserved_bytes,
        "largest_free_bytes": max((size for s in general for _, size in s.free), default=0),
        "replayed_reserved_bytes": _replayed_bytes(device, buffers) if can_replay else None,
        "expandable_reserved_bytes": _mapped_bytes(device, buffers) if could_gain else None,
        "private_bytes": sum(s.size_bytes for s in device.segments if s.private),
        "spare_bytes": max(spare_bytes, 0),
        "expandable": expandable,
    }


def reserved_after(final: list[Segment]) -> pl.Expr:
    """For each action of a history that ends with these segments."""
    later = _reserved_change.sum() - _reserved_change.cum_sum()
    return sum(segment.size_bytes for segment in final) - later


def _most_reserved_bytes(history: pl.DataFrame, final: list[Segment]) -> int:
    before = history.select(reserved_after(final) - _reserved_change).to_series()
    return max([sum(segment.size_bytes for segment in final), *before.top_k(1)])


def most_held_bytes(buffers: pl.DataFrame, actions: int) -> int:
    """In whole blocks."""
    # The first change is what was held before the history, and the last never comes.
    changes, size = np.zeros(actions + 2, np.int64), buffers["block_bytes"].to_numpy()
    np.add.at(changes, buffers["made"].fill_null(-1).to_numpy() + 1, size)
    np.subtract.at(changes, buffers["freed"].fill_null(actions).to_numpy() + 1, size)
    return int(np.cumsum(changes).max())


def _stranded_bytes(segment: Segment) -> int:
    """Its free memory, less the whole pages that the allocator can unmap and use elsewhere."""
    stranded_bytes = sum(size_bytes for _, size_bytes in segment.free)
    if page_bytes := segment.page_bytes:
        for offset, size_bytes in segment.free:
            first_page, end_page = -(-offset // page_bytes), (offset + size_bytes) // page_bytes
            stranded_bytes -= max(end_page - first_page, 0) * page_bytes
    return stranded_bytes


def _replayed_bytes(device: Device, buffers: pl.DataFrame) -> int | None:
    try:
        return model.most_reserved_bytes(events(device, buffers), segments_before(device, buffers))
    except ValueError:
        return None


def _mapped_bytes(device: Device, buffers: pl.DataFrame) -> int:
    """What was held before the history is taken to have been packed without gaps."""
    before = (model.Request(key, size_bytes) for key, _, size_bytes in _held_before(buffers))
    return model.most_mapped_bytes(chain(before, events(device, buffers)))


def events(device: Device, buffers: pl.DataFrame) -> Iterator[model.Event]:
    """The history's requests, frees and releases. A buffer's key is its place in `buffers`."""
    history, keys = device.history, pl.int_range(len(buffers), eager=True)

    def key_at(positions: pl.Series) -> pl.Series:
        known = positions.is_not_null()
        return keys.clear(len(history)).scatter(positions.filter(known), keys.filter(known))

    frees_segment = _name == "segment_free"
    rows = history.select(
        "size_bytes",
        "stream",
        made=key_at(buffers["made"]),
        freed=key_at(buffers["freed"]),
        releases=frees_segment & ~frees_segment.shift(fill_value=False),
    )
    for size_bytes, stream, made, freed, releases in rows.iter_rows():
        if made is not None:
            yield model.Request(made, size_bytes, stream)
        elif freed is not None:
            yield model.Free(freed)
        elif releases:
            yield model.ReleaseCache()


def _held_before(buffers: pl.DataFrame) -> list[tuple[int, int, int]]:
    """The key, address and size of each block that is older than the history."""
    older = buffers.with_row_index("key").filter(pl.col("made").is_null())
    return older.select("key", "address", "block_bytes").rows()


def segments_before(device: Device, buffers: pl.DataFrame) -> list[model.Segment]:
    """The allocator's state when the history began. Raises ValueError if it cannot have been."""
    found = {s.address: model.Segment(s.address, s.size_bytes, s.stream) for s in device.segments}
    changes = device.history.filter(_name.is_in(["segment_alloc", "segment_free"])).reverse()
    for name, *segment in changes.select("name", "address", "size_bytes", "stream").iter_rows():
        if name == "segment_free":
            found[segment[0]] = model.Segment(*segment)
        elif not found.pop(segment[0], None):
            raise ValueError("a segment was reserved, and is neither there nor freed")
    starts = sorted(found)
    held = defaultdict(list)
    for block in sorted(map(model.Held._make, _held_before(buffers)), key=lambda one: one.address):
        if not (following := bisect_right(starts, block.address)):
            raise ValueError("a block lies in no segment")
        held[starts[following - 1]].append(block)
    return [found[start]._replace(held=held[start]) for start in starts]
