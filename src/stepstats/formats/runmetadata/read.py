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
from stepstats.trace.joining import concat, with_key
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
    headers = list(map(claims.header_of, payloads))
    if are_distinct_steps(headers) or not any(header.ByteSize() for header in headers):
        return of_distinct_steps(_emptied(payloads), warnings)
    return _one_by_one(payloads, warnings)


def are_distinct_steps(headers: Iterable[Details]) -> bool:
    """Whether the messages all state their steps, and no two have the same rank and step."""
    keys = []
    for header in headers:
        if not header.steps:
            return False
        keys += [(header.rank, one.step) for one in header.steps]
    return len(set(keys)) == len(keys)


def of_distinct_steps(payloads: Iterable[bytes], warnings: Sequence[str] = ()) -> Trace:
    """For messages that are distinct steps, or that all leave their numbers unstated."""
    batches = wire.batches(payloads, BATCH_BYTES, len)
    return concat([_at_once(batch, warnings) or _one_by_one(batch, warnings) for batch in batches])


def _one_by_one(payloads: list[bytes], warnings: Sequence[str]) -> Trace:
    payloads.reverse()
    return concat([from_payload(payloads.pop(), warnings) for _ in range(len(payloads))])


def _at_once(payloads: list[bytes], warnings: Sequence[str]) -> Trace | None:
    """None unless there are several, and that gives the same tables as `_one_by_one`."""
    if len(payloads) < 2:
        return None
    stored = _stored(payloads)
    if stored.has_tables:
        return _with_tables(payloads, stored, warnings)
    steps = stored.steps_of_records
    graphs = {tuple(_fields(one, RunMetadata.PARTITION_GRAPHS_FIELD_NUMBER)) for one in payloads}
    if not steps or len(graphs) > 1:
        return None
    decoded = records.decode(payloads, steps)
    if not records.are_alike(decoded, len(steps)):
        return None
    trace = _of_records([decoded], list(*graphs), stored, warnings)
    # A warning counts what one message had.
    return trace if set(trace.warnings) <= {*warnings, *stored.warnings} else None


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
    decoded = [records.decode([payload], stored.steps[:1])]
    graphs = _fields(payload, RunMetadata.PARTITION_GRAPHS_FIELD_NUMBER)
    del payload
    return _of_records(decoded, graphs, stored, warnings)


def _of_records(
    decoded: list[records.Records],
    graphs: list[bytes],
    stored: details.Stored,
    warnings: Sequence[str],
) -> Trace:
    """It takes the one item out of `decoded`, to free it."""
    warnings = [*warnings, *stored.warnings]
    devices, rows, *of_memory = decoded.pop()
    ops = executions.to_ops(rows, devices, warnings)
    del rows
    edges = Edges(ops, _graphs_with(graphs, b"Send", b"Recv", b"^"))
    of_memory = [executions.with_op_ids(part, ops) for part in of_memory]
    tables = buffers.to_tables(ops, edges, *of_memory)
    del of_memory
    ops = facts.with_flops(ops, edges, tables["tensors"], _graphs_with(graphs, b"Einsum"))
    described = facts.with_facts(tables, ops, edges, devices) | stored.recorder_tables()
    steps = stored.step_facts if len(ops) else stored.step_facts.clear()
    trace = interpreted_trace(FORMAT, warnings, ops=ops, steps=steps, **described)
    return with_key(trace, rank=pl.lit(stored.rank))


def _fields(payload: bytes, number: int) -> list[bytes]:
    spans = wire.spans(payload, 0, len(payload))
    return [payload[start:end] for tag, start, end in spans if tag == number << 3 | 2]


def _graphs_with(graphs: list[bytes], *words: bytes) -> Iterator[GraphDef]:
    """Graphs are slow to walk, so those that cannot matter are not parsed."""
    return (GraphDef.FromString(graph) for graph in graphs if any(w in graph for w in words))
