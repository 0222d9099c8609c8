"""RunMetadata to Trace."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from stepstats.dialects.tables import interpreted_trace
from stepstats.formats.codecs import wire
from stepstats.formats.runmetadata import (
    buffers,
    claims,
    details,
    encodings,
    executions,
    facts,
    records,
)
from stepstats.formats.runmetadata.edges import Edges
from stepstats.formats.source import Source
from stepstats.messages import GraphDef, RunMetadata
from stepstats.messages._schema.details_pb2 import Details
from stepstats.trace.joining import concat, with_key, with_step_facts
from stepstats.trace.model import Trace

FORMAT = "RunMetadata"
FILE_NAMES = ("*.pb", "*.pbtxt", "*.json", "*.delimited")
BATCH_BYTES = 16 << 20

recognises = encodings.recognises
claim = claims.claim


def read(source: Source) -> Trace:
    if not source.gzipped and encodings.is_one_binary_message(source.head):
        return from_payload(wire.mapped(source.path))
    warnings: list[str] = []
    return from_payloads(list(encodings.payloads(source, warnings)), warnings)


def from_payloads(payloads: list[bytes], warnings: Sequence[str] = ()) -> Trace:
    """Messages, one after another. It empties `payloads`, as each can be hundreds of megabytes."""
    if len(payloads) > 1 and are_distinct_steps(map(claims.header_of, payloads)):
        return of_distinct_steps(_emptied(payloads), warnings)
    payloads.reverse()
    return concat([from_payload(payloads.pop(), warnings) for _ in range(len(payloads))])


def are_distinct_steps(headers: Iterable[Details]) -> bool:
    """Whether the messages all store their tables, and no two have the same rank and step."""
    keys = []
    for header in headers:
        if not (header.has_tables and header.steps):
            return False
        keys += [(header.rank, one.step) for one in header.steps]
    return len(set(keys)) == len(keys)


def of_distinct_steps(payloads: Iterable[bytes], warnings: Sequence[str] = ()) -> Trace:
    """Many messages are decoded at once. A small one alone is nearly all overhead."""
    batch: list[bytes] = []
    traces, batch_bytes = [], 0
    for payload in payloads:
        if batch and batch_bytes + len(payload) > BATCH_BYTES:
            traces.append(_with_tables(batch, _stored(batch), warnings))
            batch, batch_bytes = [], 0
        batch.append(payload)
        batch_bytes += len(payload)
    return concat([*traces, _with_tables(batch, _stored(batch), warnings)])


def _emptied(payloads: list[bytes]) -> Iterator[bytes]:
    payloads.reverse()
    while payloads:
        yield payloads.pop()


def _stored(payloads: list[bytes]) -> details.Stored:
    return details.Stored(*(b"".join(_fields(one, encodings.DETAILS_FIELD)) for one in payloads))


def _with_tables(payloads: list[bytes], stored: details.Stored, warnings: Sequence[str]) -> Trace:
    tables = stored.tables(records.times(payloads))
    return interpreted_trace(FORMAT, [*warnings, *stored.warnings], **tables)


def from_payload(payload: bytes, warnings: Sequence[str] = ()) -> Trace:
    """The trace in one binary RunMetadata. Each large thing is let go as soon as it has served."""
    stored = _stored([payload])
    if stored.has_tables:
        return _with_tables([payload[:]], stored, warnings)
    warnings = [*warnings, *stored.warnings]
    devices, rows, *of_memory = records.decode(payload)
    graphs = _fields(payload, RunMetadata.PARTITION_GRAPHS_FIELD_NUMBER)
    del payload

    ops = executions.to_ops(rows, devices, warnings)
    del rows
    edges = Edges(ops, _graphs_with(graphs, b"Send", b"Recv", b"^"))
    of_memory = [executions.with_op_ids(part, ops) for part in of_memory]
    tables = buffers.to_tables(ops, edges, *of_memory)
    del of_memory
    ops = facts.with_flops(ops, edges, tables["tensors"], _graphs_with(graphs, b"Einsum"))
    described = facts.with_facts(tables, ops, edges, devices) | stored.recorder_tables()
    trace = interpreted_trace(FORMAT, warnings, ops=ops, **described)
    trace = with_step_facts(trace, stored.step_facts)
    return with_key(trace, step=pl.lit(stored.steps[0]), rank=pl.lit(stored.rank))


def _fields(payload: bytes, number: int) -> list[bytes]:
    spans = wire.spans(payload, 0, len(payload))
    return [payload[start:end] for tag, start, end in spans if tag == number << 3 | 2]


def _graphs_with(graphs: list[bytes], *words: bytes) -> Iterator[GraphDef]:
    """Graphs are slow to walk, so those that cannot matter are not parsed."""
    return (GraphDef.FromString(graph) for graph in graphs if any(w in graph for w in words))
