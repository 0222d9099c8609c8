"""What a Kineto file states of its run, its devices, its collectives and its counters.

No figure rests on these, so a value of the wrong type is only left out.
"""

import json
import re
from typing import Any

import polars as pl

from stepstats.dialects.collectives import call_of
from stepstats.dialects.pytorch.dtypes import dtype_of
from stepstats.formats.counters import changes, reserved
from stepstats.trace import dtypes
from stepstats.trace.schema import TABLES, Text

_VERSION = re.compile(rb'"(\w{1,50})_version"\s*:\s*"?([\w.+-]{1,50})')


def run(metadata: bytes) -> pl.DataFrame:
    versions = {name.decode(): value.decode() for name, value in _VERSION.findall(metadata)}
    world_size = _count(_value(metadata, "distributedInfo", dict).get("world_size"))
    row = {
        "world_size": world_size,
        "versions": json.dumps(versions, sort_keys=True) if versions else None,
    }
    return pl.DataFrame([row] if versions or world_size else [], TABLES["runs"])


def devices(metadata: bytes, accelerator: str) -> pl.DataFrame:
    rows = []
    for stated in _value(metadata, "deviceProperties", list):
        if isinstance(stated, dict) and (index := _count(stated.pop("id", None))) is not None:
            name, memory_bytes = stated.pop("name", None), stated.pop("totalGlobalMem", None)
            properties = json.dumps(stated, sort_keys=True) if stated else None
            rows.append((f"{accelerator}:{index}", _text(name), _count(memory_bytes), properties))
    columns = {name: dtype for name, dtype in TABLES["devices"].items() if name != "rank"}
    return pl.DataFrame(rows, columns, orient="row")


def collectives(stated: pl.DataFrame, metadata: bytes) -> pl.DataFrame:
    """`stated` has `op_id`, and `collective` as `events` wrote it."""
    groups = _value(metadata, "distributedInfo", dict).get("pg_config")
    listed = {
        _text(group.get("pg_name")): _ranks(group.get("ranks"))
        for group in (groups if isinstance(groups, list) else [])
        if isinstance(group, dict)
    }
    rows = []
    for op_id, text in stated.select("op_id", "collective").iter_rows():
        name, group, ranks, sequence, elements, dtype, peer = _parsed(text) or [None] * 7
        # An event cuts a long list of ranks short with "...". The file's header has them all.
        members = _ranks(_parsed(ranks)) or listed.get(_text(group))
        numbers = map(_count, (sequence, elements, peer))
        rows.append((op_id, _text(name), _text(group), dtype_of(dtype), members, *numbers))
    names = ["op_id", "call", "group", "dtype", "ranks", "sequence", "elements", "peer"]
    columns = {name: TABLES["collectives"].get(name, Text) for name in names}
    return pl.DataFrame(rows, columns, orient="row").with_columns(
        call=call_of(pl.col("call")),
        bytes=(pl.col("elements") * dtypes.element_bits(pl.col("dtype")) + 7) // 8,
    )


def counters(events: pl.DataFrame, memory: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    """Each series of the counter `events`, and what the allocators had reserved."""
    rows = []
    for name, device, time_ns, text in events.select("name", "device", "start_ns", "args").rows():
        series = _parsed(text)
        for key, value in series.items() if isinstance(series, dict) else ():
            if isinstance(value, int | float) and abs(value) < 1e300:
                own_name = name if len(series) == 1 else _text(f"{name}: {key}")
                rows.append((own_name, device, time_ns, float(value)))
    columns = {name: TABLES["counters"][name] for name in ("name", "device", "time_ns", "value")}
    readings = pl.DataFrame(rows, columns, orient="row")
    return pl.concat([changes(readings, steps), reserved(memory, steps)])


def _value(metadata: bytes, key: str, expected: type) -> Any:
    """The text around the events need not be valid JSON, so only this one value is parsed."""
    if found := re.search(rb'"%b"\s*:\s*' % key.encode(), metadata):
        try:
            text = metadata[found.end() :].decode(errors="replace")
            value, _ = json.JSONDecoder(strict=False).raw_decode(text)
        except (ValueError, RecursionError):
            return expected()
        if isinstance(value, expected):
            return value
    return expected()


def _parsed(text: object) -> Any:
    """Kineto writes some lists as JSON inside a string, and others as they are."""
    try:
        return json.loads(text) if isinstance(text, str | bytes) else text
    except (ValueError, RecursionError):
        return None


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**56 else None


def _text(value: object) -> str | None:
    # JSON can spell half of a surrogate pair, which no column can hold.
    return str(value).encode(errors="replace").decode() if isinstance(value, str | int) else None


def _ranks(value: object) -> list[int] | None:
    return value if isinstance(value, list) and value and None not in map(_count, value) else None
