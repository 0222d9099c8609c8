"""A memory snapshot's pickle as checked entries. Nothing in it is taken on trust."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import polars as pl

from stepstats.dialects.pytorch import caching_allocator
from stepstats.dialects.pytorch.allocation_stacks import Origin, Origins
from stepstats.formats.codecs import plain_pickle
from stepstats.formats.source import NotATraceError, Source
from stepstats.trace import units
from stepstats.trace.schema import Flag, Int, Text

# Limits by the size of the file as stored, so that gzip does not multiply them.
FREE_OBJECTS = 1_000_000
OBJECTS_PER_BYTE = 30
# An entry takes at least this many bytes of pickle, unless it is the same object over again.
MIN_ENTRY_BYTES = 8
MAX_DEVICES = 256
MAX_SIZE_BYTES = 1 << 44
_MAX_TIME_US = 1 << 52

_SIGNS = re.compile(rb"segments|device_traces|total_size")
RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_NEED_A_BLOCK = ("alloc", "free_completed", *RESERVING)
# The actions that mean something here. Any other counts as the first.
_ACTIONS = ["other", "oom", *_NEED_A_BLOCK, None]
_CODES = {name: place for place, name in enumerate(_ACTIONS)}
ORIGIN = dict.fromkeys(Origin._fields, Text)
BLOCK = {"address": pl.UInt64(), "size_bytes": Int, "private": Flag}
_ANNOTATED_PHASE = re.compile(r"\W*(optimizer|backward|forward)\b", re.IGNORECASE)


@dataclass(slots=True)
class Segment:
    address: int
    size_bytes: int
    stream: int
    private: bool
    # Only an expandable segment has pages.
    page_bytes: int | None
    # Each free block's offset and size.
    free: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class Device:
    """What is `private` is in a pool, such as a CUDA graph's, that serves no other requests."""

    # By address, the values of BLOCK and ORIGIN, and then the size of the whole block.
    held: dict[int, tuple[object, ...]] = field(default_factory=dict)
    # The columns of BLOCK and ORIGIN, name, time_ns, stream and device_free_bytes.
    history: pl.DataFrame = field(default_factory=lambda: _history([], Origins()))
    # Times at which annotated phases start (True) and end.
    marks: list[tuple[int, bool, str]] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    has_default_settings: bool = True


def recognises(source: Source) -> bool:
    """Any pickle that names code is taken too, so that its refusal can say why."""
    head = source.head
    if not plain_pickle.is_pickle(head):
        return False
    try:
        with suppress(ValueError):
            plain_pickle.loads(head, len(head) + 1)
    except plain_pickle.NamesCodeError:
        return True
    return bool(_SIGNS.search(head))


def _unpickled(source: Source) -> tuple[dict[str, Any], int]:
    """The snapshot, and the size of its pickle."""
    is_snapshot = _SIGNS.search(source.head)
    content = source.read() if is_snapshot else source.head
    limit = FREE_OBJECTS + OBJECTS_PER_BYTE * source.stored_bytes
    try:
        snapshot = plain_pickle.loads(content, limit)
    except plain_pickle.NamesCodeError:
        cause = "the pickle names a class or function, so it could run code; it was not loaded"
        if is_snapshot:
            raise source.error(cause) from None
        raise NotATraceError(f"{source.path}: {cause}") from None
    except plain_pickle.TooManyObjectsError:
        raise source.error(
            f"the pickle could make over {limit:,} objects, the limit for its size; if it is a "
            "real snapshot, gunzip it first"
        ) from None
    except ValueError as error:
        raise source.damaged(error) from error
    if isinstance(snapshot, list) and snapshot and "blocks" in _mapping(snapshot[0]):
        snapshot = {"segments": snapshot}
    if not isinstance(_mapping(snapshot).get("segments"), list):
        raise NotATraceError(f"{source.path}: the pickle is not a PyTorch memory snapshot")
    return snapshot, len(content)


def decode(source: Source, warnings: list[str]) -> dict[int, Device]:
    snapshot, pickle_bytes = _unpickled(source)
    default = caching_allocator.has_default_settings(_mapping(snapshot.get("allocator_settings")))
    devices: dict[int, Device] = defaultdict(lambda: Device(has_default_settings=default))
    origins = Origins()
    room, unreadable = pickle_bytes // MIN_ENTRY_BYTES, 0

    def entries(items: object) -> list[dict[str, Any]]:
        nonlocal room
        if not isinstance(items, list):
            return []
        room -= len(items)
        if room < 0:
            raise source.damaged("it lists the same entries over and over")
        return _of_type(items, dict, {})

    # The history is worked back from the blocks, so one that is lost would falsify every figure.
    for segment in entries(snapshot["segments"]):
        index, address = (
            _count(segment.get("device", 0), MAX_DEVICES),
            _count(segment.get("address")),
        )
        total_bytes = _count(segment.get("total_size"), MAX_SIZE_BYTES)
        if index is None or address is None or total_bytes is None:
            raise source.damaged("a segment has no device, address or size")
        device = devices[index]
        own = _segment(segment, address, total_bytes)
        device.segments.append(own)
        for block in entries(segment.get("blocks")):
            size_bytes, state = _count(block.get("size"), MAX_SIZE_BYTES), block.get("state")
            if size_bytes is None or not isinstance(state, str):
                raise source.damaged("a block has no size or state")
            if state == "inactive":
                own.free.append((address - own.address, size_bytes))
            else:
                # Before PyTorch 2.1, a block's stack and requested size were in its own history.
                old = next(iter(entries(block.get("history"))), {})
                requested = _count(
                    block.get("requested_size", old.get("real_size")), size_bytes + 1
                )
                origin = origins.of(block.get("frames", old.get("frames")))
                start = _count(block.get("address")) or address
                device.held[start] = (
                    start,
                    requested or size_bytes,
                    own.private,
                    *origin,
                    size_bytes,
                )
            address += size_bytes

    histories = snapshot.get("device_traces")
    for index, history in enumerate(histories if isinstance(histories, list) else []):
        if history and index >= MAX_DEVICES:
            raise source.damaged(f"it has more than {MAX_DEVICES} devices")
        if listed := entries(history):
            actions = _history(listed, origins)
            unreadable += len(listed) - len(actions)
            if len(actions):
                devices[index].history = actions
    if unreadable:
        warnings.append(f"{units.count(unreadable, 'event')} could not be read, and the rest was")

    for note in entries(snapshot.get("external_annotations")):
        name, time_ns, index = note.get("name"), _time_ns(note), _count(note.get("device"))
        phase = isinstance(name, str) and _ANNOTATED_PHASE.match(name[:100])
        if phase and time_ns is not None and index is not None and index in devices:
            devices[index].marks.append((time_ns, note.get("stage") == "START", phase[1].lower()))
    return devices


def _segment(entry: dict[str, Any], address: int, size_bytes: int) -> Segment:
    page_bytes = caching_allocator.page_bytes(entry.get("segment_type") == "small")
    return Segment(
        address,
        size_bytes,
        stream=_count(entry.get("stream")) or 0,
        private=_is_private(entry.get("segment_pool_id")),
        page_bytes=page_bytes if entry.get("is_expandable") else None,
    )


def _is_private(pool_id: object) -> bool:
    """The general pool is (0, 0)."""
    return isinstance(pool_id, list) and any(pool_id[:2])


def _history(entries: list[dict[str, Any]], origins: Origins) -> pl.DataFrame:
    """The entries that can be read. There can be millions, so a key is taken from all at once."""

    def values(key: str, among: list[dict[str, Any]] = entries) -> list[Any]:
        return list(map(dict.get, among, repeat(key)))

    def counts(key: str, among: list[dict[str, Any]] = entries) -> pl.Series:
        return pl.Series(_of_type(values(key, among), int, None), dtype=pl.UInt64, strict=False)

    def below(column: str, limit: pl.Expr | int) -> pl.Expr:
        return pl.when(pl.col(column) < limit).then(column).cast(Int, strict=False)

    codes = map(_CODES.get, _of_type(values("action"), str, None), repeat(0))
    names = pl.Series(_ACTIONS).gather(pl.Series(list(codes), dtype=pl.UInt32))
    pools = values("pool_id")
    rows = pl.DataFrame(
        {
            "name": names,
            "address": counts("addr"),
            "size_bytes": counts("size"),
            "time_ns": counts("time_us"),
            "stream": counts("stream").fill_null(0),
            "private": pl.Series(
                list(map(_is_private, pools) if any(pools) else map(bool, pools)), dtype=Flag
            ),
        }
    )
    asks = names.is_in(["alloc", "oom"]).arg_true()
    requests = [entries[row] for row in asks.to_list()]
    numbers: dict[Origin, int] = {}
    found = map(origins.of, values("frames", requests))
    places = pl.Series([numbers.setdefault(one, len(numbers)) for one in found], dtype=pl.UInt32)
    free_bytes = counts("device_free", requests)
    name = pl.col("name")
    rows = rows.with_columns(
        *pl.DataFrame(list(numbers), ORIGIN, orient="row").select(
            pl.all().gather(places.clear(len(rows)).scatter(asks, places))
        ),
        below("size_bytes", pl.when(name == "oom").then(2**63 - 1).otherwise(MAX_SIZE_BYTES)),
        below("time_ns", _MAX_TIME_US) * 1000,
        device_free_bytes=free_bytes.clear(len(rows)).scatter(asks, free_bytes),
    )
    block = pl.col("address", "size_bytes")
    is_whole = pl.all_horizontal(block.is_not_null()) | ~name.is_in(_NEED_A_BLOCK)
    return rows.filter(name.is_not_null() & is_whole).with_columns(block.fill_null(0))


def _of_type(values: list[Any], kind: type, otherwise: object) -> list[Any]:
    if set(map(type, values)) <= {kind, type(otherwise)}:
        return values
    return [value if type(value) is kind else otherwise for value in values]


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _count(value: object, limit: int = 2**64) -> int | None:
    return value if type(value) is int and 0 <= value < limit else None


def _time_ns(entry: dict[str, Any]) -> int | None:
    time_us = _count(entry.get("time_us"), _MAX_TIME_US)
    return None if time_us is None else time_us * 1000
