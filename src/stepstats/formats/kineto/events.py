"""The events of a Kineto file, as columns."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl
from msgspec import Raw, Struct, field
from msgspec.json import Decoder

from stepstats.dialects.pytorch import signatures
from stepstats.dialects.pytorch.dtypes import input_dtypes
from stepstats.formats.codecs import json_events, json_forms
from stepstats.formats.source import Source
from stepstats.trace import distinct
from stepstats.trace.schema import Int, Text

_ODD_NAME = re.compile(rb'"name": "[^"]*?(?:[\x00-\x1f]|"(?!,\s*")).*?"(?=,\s*"pid")', re.DOTALL)
STATED_RANK = re.compile(rb'"distributedInfo"\s*:\s*\{.*?"rank"\s*:\s*(\d{1,9})', re.DOTALL)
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
    input_strides: Raw = field(default=_ABSENT, name="Input Strides")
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
    collective: Raw = field(default=_ABSENT, name="Collective name")
    group: Raw = field(default=_ABSENT, name="Process Group Name")
    group_ranks: Raw = field(default=_ABSENT, name="Process Group Ranks")
    group_sequence: Raw = field(default=_ABSENT, name="Seq")
    elements: Raw = field(default=_ABSENT, name="In msg nelems")
    dtype: Raw = _ABSENT
    source_rank: Raw = field(default=_ABSENT, name="Src Rank")
    target_rank: Raw = field(default=_ABSENT, name="Dst Rank")


class Event(Struct, gc=False):
    ph: str
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: Raw = _ABSENT
    dur: Raw = _ABSENT
    args: Arguments | None = None


class CounterEvent(Struct, gc=False):
    """Its `args` have a key for each series, so `Arguments` cannot hold them."""

    args: Raw = _ABSENT


@dataclass
class Events:
    # Events with a duration: their times and ids, and `call`, a row number of `calls`.
    spans: pl.DataFrame
    # The rest of each span. A model has few distinct calls, however many it makes.
    calls: pl.DataFrame
    # [memory] and [OutOfMemory] events.
    memory: pl.DataFrame
    # Counter events: `name`, `pid`, `start_ns`, and `args` as JSON.
    counters: pl.DataFrame
    # The file's text outside its events.
    metadata: bytes
    rank: int
    base_ns: int
    warnings: list[str]


_NO_ARGUMENTS = Arguments()
_EVENT, _COUNTER_EVENT = Decoder(Event, strict=False), Decoder(CounterEvent, strict=False)
# What `_call` gives.
_CALL_COLUMNS = {
    **dict.fromkeys(["op", "cat", "pid", "tid", "device", "call_stack"], Text),
    **dict.fromkeys(["forward_thread", "wait_on_stream", "wait_on_record"], Int),
    **dict.fromkeys(["input_shapes", "input_types", "input_values", "input_strides"], Text),
    "collective": Text,
}
_MEMORY_COLUMNS = {"name": Text, "tid": Text, "device_type": Int, "device_id": Int}
_COUNTER_COLUMNS = {"name": Text, "pid": Text, "args": pl.Binary()}


def decode(source: Source, drop_odd_names: bool = False) -> Events:
    """PyTorch escapes no names. With `drop_odd_names`, a bad one does not cost its event."""
    spans = json_forms.Table(
        ["start_ns", "duration_ns"], ["correlation", "sequence", "external_id"]
    )
    memory = json_forms.Table(
        ["start_ns"], ["address", "delta_bytes", "counter_bytes", "reserved_bytes"]
    )
    counters = json_forms.Table(["start_ns"])

    def row_of(text: bytes) -> json_forms.Row | None:
        e = _EVENT.decode(text)
        a = e.args or _NO_ARGUMENTS
        if e.ph == "X":
            external_id = a.old_external_id if a.external_id is None else a.external_id
            numbers = e.ts, e.dur, a.correlation, a.sequence, external_id
            return json_forms.Row(spans, _call(e, a), numbers)
        if e.ph in "iI" and e.name in ("[memory]", "[OutOfMemory]"):
            sizes = e.ts, a.address, a.delta_bytes, a.counter_bytes, a.reserved_bytes
            return json_forms.Row(memory, (e.name, e.tid, a.device_type, a.device_id), sizes)
        if e.ph == "C":
            series = bytes(_COUNTER_EVENT.decode(text).args)
            return json_forms.Row(counters, (e.name, e.pid, series), [e.ts])
        return None

    mend = partial(_ODD_NAME.sub, rb'"name": "unknown"') if drop_odd_names else bytes
    batches = json_events.Events(source, Event, mend)
    for _ in batches.decoded(json_forms.Decoder(row_of).add):
        pass
    rank = STATED_RANK.search(batches.metadata)
    base = re.search(rb'"baseTimeNanoseconds"\s*:\s*(\d{1,19})\b', batches.metadata)
    timed, calls = spans.take("call")
    return Events(
        timed,
        _calls(calls),
        _instants(memory, _MEMORY_COLUMNS),
        _instants(counters, _COUNTER_COLUMNS),
        batches.metadata,
        rank=int(rank[1]) if rank else 0,
        base_ns=min(int(base[1]), 2**61) if base else 0,
        warnings=batches.warnings,
    )


def _call(e: Event, a: Arguments) -> tuple[Any, ...]:
    inputs = a.input_shapes or a.old_input_shapes, a.input_types, a.input_values, a.input_strides
    return (
        *(e.name, e.cat, e.pid, e.tid, a.device, a.call_stack),
        *(a.forward_thread, a.wait_on_stream, a.wait_on_record),
        *[str(text, "utf-8", "replace") or None for text in inputs],
        _collective(a) if a.collective else None,
    )


def _collective(a: Arguments) -> str:
    """What an event states of a collective, as a JSON list that `facts.collectives` reads."""
    peer = a.source_rank or a.target_rank
    values = (a.collective, a.group, a.group_ranks, a.group_sequence, a.elements, a.dtype, peer)
    return f"[{b','.join([value or b'null' for value in values]).decode(errors='replace')}]"


def _instants(table: json_forms.Table, columns: Mapping[str, pl.DataType]) -> pl.DataFrame:
    rows, shared = table.take("place")
    rows = distinct.beside(rows.drop("place"), _frame(shared, columns), rows["place"])
    return rows.with_columns(duration_ns=0)


def _calls(calls: list[tuple[Any, ...]]) -> pl.DataFrame:
    rows = _frame(calls, _CALL_COLUMNS)
    types = rows["input_types"]
    dtypes = {text: input_dtypes(text) for text in types.drop_nulls().unique()}
    rows = rows.with_columns(
        _compact(types.replace_strict(dtypes, default=None, return_dtype=pl.String)).alias(
            "input_dtypes"
        ),
        _compact(rows["collective"]),
        category=pl.col("cat").str.to_lowercase(),
        device=pl.coalesce("device", "pid"),
        # The same text, however the file was laid out.
        input_shapes=pl.col("input_shapes").str.replace_many(
            {" ": "", "\n": "", "\r": "", "\t": "", ",": ", "}
        ),
    )
    rows = rows.with_columns(signatures.of_calls(rows))
    return rows.drop("cat", "pid", "input_types", "input_strides")


def _compact(texts: pl.Series) -> pl.Series:
    """Every op gets a copy of its call's columns. As an Enum, a text takes a byte or two."""
    return texts.cast(pl.Enum(texts.drop_nulls().unique()))


def _frame(rows: list[tuple[Any, ...]], columns: Mapping[str, pl.DataType]) -> pl.DataFrame:
    # Not strict: ids mix numbers and strings, and a number out of range is as good as absent.
    return pl.DataFrame(
        pl.Series(name, [row[at] for row in rows], dtype, strict=False)
        for at, (name, dtype) in enumerate(columns.items())
    )
