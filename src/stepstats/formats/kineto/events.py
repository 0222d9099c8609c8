"""The events of a Kineto file, as columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import polars as pl
from msgspec import Raw, Struct, field

from stepstats.formats import json_events
from stepstats.formats.source import Source

_ABSENT = Raw(b"")


class Arguments(Struct, gc=False):
    """Only what is listed here is decoded."""

    external_id: int | None = field(default=None, name="External id")
    old_external_id: int | None = field(default=None, name="external id")
    correlation: int | None = None
    sequence: int | None = field(default=None, name="Sequence number")
    forward_thread: int | None = field(default=None, name="Fwd thread id")
    input_shapes: Raw = field(default=_ABSENT, name="Input Dims")
    old_input_shapes: Raw = field(default=_ABSENT, name="Input dims")
    input_types: Raw = field(default=_ABSENT, name="Input type")
    input_values: Raw = field(default=_ABSENT, name="Concrete Inputs")
    call_stack: str | None = field(default=None, name="Call stack")
    device: int | str | None = None
    wait_on_stream: int | None = None
    wait_on_record: int | None = field(default=None, name="wait_on_cuda_event_record_corr_id")
    address: int | None = field(default=None, name="Addr")
    delta_bytes: int | None = field(default=None, name="Bytes")
    counter_bytes: int | None = field(default=None, name="Total Allocated")
    reserved_bytes: int | None = field(default=None, name="Total Reserved")
    device_type: int | None = field(default=None, name="Device Type")
    device_id: int | None = field(default=None, name="Device Id")


class Event(Struct, gc=False):
    ph: str
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: Raw = _ABSENT
    dur: Raw = _ABSENT
    args: Arguments | None = None


@dataclass
class Events:
    # Events with a duration.
    spans: pl.DataFrame
    # [memory] and [OutOfMemory] events.
    memory: pl.DataFrame
    rank: int
    base_ns: int
    warnings: list[str]


_NO_ARGUMENTS = Arguments()
_SPAN_NUMBERS = ["correlation", "sequence", "forward_thread", "wait_on_stream", "wait_on_record"]
_MEMORY_NUMBERS = [
    "address",
    "delta_bytes",
    "counter_bytes",
    "reserved_bytes",
    "device_type",
    "device_id",
]


def decode(source: Source) -> Events:
    batches = json_events.Events(source, Event)
    spans, memory = [], []
    for batch in batches:
        spans.append(_spans([event for event in batch if event.ph == "X"]))
        instants = [event for event in batch if event.ph in "iI"]
        memory.append(_memory([e for e in instants if e.name in ("[memory]", "[OutOfMemory]")]))
    rank = re.search(
        rb'"distributedInfo"\s*:\s*\{.*?"rank"\s*:\s*(\d{1,9})', batches.metadata, re.DOTALL
    )
    base = re.search(rb'"baseTimeNanoseconds"\s*:\s*(\d{1,19})\b', batches.metadata)
    return Events(
        pl.concat(spans, rechunk=True),
        pl.concat(memory, rechunk=True),
        rank=int(rank[1]) if rank else 0,
        base_ns=min(int(base[1]), 2**61) if base else 0,
        warnings=batches.warnings,
    )


def _spans(events: list[Event]) -> pl.DataFrame:
    arguments = [event.args or _NO_ARGUMENTS for event in events]
    texts = ("input_shapes", "old_input_shapes", "input_types", "input_values")
    rows = pl.DataFrame(
        [
            *(_column(events, name, pl.String()) for name in ("name", "cat", "pid", "tid")),
            *(_raw(events, name) for name in ("ts", "dur")),
            *(_column(arguments, name, pl.String()) for name in ("device", "call_stack")),
            *(
                _column(arguments, name, pl.Int64())
                for name in (*_SPAN_NUMBERS, "external_id", "old_external_id")
            ),
            *(_raw(arguments, name) for name in texts),
        ]
    ).with_columns(pl.col(texts).cast(pl.String, strict=False).replace("", None))
    return rows.select(
        *_SPAN_NUMBERS,
        "tid",
        "call_stack",
        "input_types",
        "input_values",
        op="name",
        category=pl.col("cat").str.to_lowercase(),
        device=pl.coalesce("device", "pid"),
        start_ns=json_events.time_ns(pl.col("ts")),
        duration_ns=json_events.time_ns(pl.col("dur")),
        external_id=pl.coalesce("external_id", "old_external_id"),
        # The same text, however the file was laid out.
        input_shapes=pl.coalesce("input_shapes", "old_input_shapes").str.replace_many(
            {" ": "", "\n": "", "\r": "", "\t": "", ",": ", "}
        ),
    )


def _memory(events: list[Event]) -> pl.DataFrame:
    arguments = [event.args or _NO_ARGUMENTS for event in events]
    columns = [_column(events, name, pl.String()) for name in ("name", "tid")]
    columns += [_column(arguments, name, pl.Int64()) for name in _MEMORY_NUMBERS]
    rows = pl.DataFrame([*columns, _raw(events, "ts")])
    return rows.with_columns(start_ns=json_events.time_ns(pl.col("ts")), duration_ns=0).drop("ts")


def _column(rows: Sequence[Any], name: str, dtype: pl.DataType) -> pl.Series:
    # Not strict: ids mix numbers and strings, and a number out of range is as good as absent.
    return pl.Series(name, list(map(attrgetter(name), rows)), dtype, strict=False)


def _raw(rows: Sequence[Any], name: str) -> pl.Series:
    return pl.Series(name, list(map(bytes, map(attrgetter(name), rows))), pl.Binary)
