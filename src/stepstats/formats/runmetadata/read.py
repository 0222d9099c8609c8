"""RunMetadata to Trace."""

from collections.abc import Iterator, Sequence

import polars as pl

from stepstats.dialects.tables import interpreted_trace
from stepstats.dialects.tensorflow import flops as tensorflow_flops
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
from stepstats.formats.source import Source
from stepstats.messages import GraphDef, RunMetadata
from stepstats.trace.joining import concat, with_key, with_step_facts
from stepstats.trace.model import Trace

FORMAT = "RunMetadata"
FILE_NAMES = ("*.pb", "*.pbtxt", "*.json", "*.delimited")

recognises = encodings.recognises
claim = claims.claim


def read(source: Source) -> Trace:
    warnings: list[str] = []
    # No payload stays referenced from here: each can be hundreds of megabytes.
    payloads = list(encodings.payloads(source, warnings))[::-1]
    return concat([from_payload(payloads.pop(), warnings) for _ in range(len(payloads))])


def from_payload(payload: bytes, warnings: Sequence[str] = ()) -> Trace:
    """The trace in one binary RunMetadata. Each large thing is let go as soon as it has served."""
    stored = details.Stored(b"".join(_fields(payload, encodings.DETAILS_FIELD)))
    warnings = [*warnings, *stored.warnings]
    decoded = records.decode(payload)
    graphs = (
        [] if stored.has_tables else _fields(payload, RunMetadata.PARTITION_GRAPHS_FIELD_NUMBER)
    )
    del payload
    if stored.has_tables:
        return interpreted_trace(FORMAT, warnings, **stored.tables(decoded.executions))

    ops = executions.to_ops(decoded.executions, decoded.devices, warnings)
    edges = executions.to_edges(ops, decoded.inputs, _graphs_with(graphs, b"Send", b"Recv", b"^"))
    memory, outputs = (executions.with_op_ids(r, ops) for r in (decoded.memory, decoded.outputs))
    devices = decoded.devices
    del decoded
    tables = buffers.to_tables(ops, edges, memory, outputs)
    del edges, memory, outputs
    # The labels give every op's inputs, but only those with a formula are worth their shapes.
    edges = tables["edges"].filter(
        tensorflow_flops.has_formula(ops).gather(tables["edges"]["consumer"])
    )
    ops = tensorflow_flops.with_flops(
        ops, edges, tables["tensors"], _graphs_with(graphs, b"Einsum")
    )
    described = facts.with_facts(tables, ops, devices) | stored.recorder_tables()
    trace = interpreted_trace(FORMAT, warnings, ops=ops, **described)
    trace = with_step_facts(trace, stored.step_facts)
    return with_key(trace, step=pl.lit(stored.steps[0]), rank=pl.lit(stored.rank))


def _fields(payload: bytes, number: int) -> list[bytes]:
    spans = wire.spans(payload, 0, len(payload))
    return [payload[start:end] for tag, start, end in spans if tag == number << 3 | 2]


def _graphs_with(graphs: list[bytes], *words: bytes) -> Iterator[GraphDef]:
    """Graphs are slow to walk, so those that cannot matter are not parsed."""
    return (GraphDef.FromString(graph) for graph in graphs if any(w in graph for w in words))
