"""RunMetadata to Trace."""

from collections.abc import Iterator

import polars as pl

from stepstats.formats import tensorflow_flops
from stepstats.formats.runmetadata import buffers, details, encodings, executions, records
from stepstats.formats.source import Source
from stepstats.messages import GraphDef
from stepstats.messages._schema.frame_pb2 import RunMetadataFrame
from stepstats.trace.model import Trace, concat, make_trace, with_key

FORMAT = "RunMetadata"

recognises = encodings.recognises


def read(source: Source) -> Trace:
    warnings: list[str] = []
    # Each payload is let go as soon as it is parsed: it can be hundreds of megabytes.
    frames = map(RunMetadataFrame.FromString, encodings.payloads(source, warnings))
    return concat([_from_frame(frame, warnings) for frame in frames])


def from_payload(payload: bytes) -> Trace:
    """The trace in one binary RunMetadata."""
    return _from_frame(RunMetadataFrame.FromString(payload), [])


def _from_frame(frame: RunMetadataFrame, warnings: list[str]) -> Trace:
    stored = details.Stored(frame.details)
    warnings = [*warnings, *stored.warnings]
    decoded = records.decode(frame.step_stats)
    if stored.has_tables:
        return make_trace(FORMAT, warnings, **stored.tables(decoded.executions))

    ops = executions.to_ops(decoded.executions, decoded.devices, warnings)
    edges = executions.to_edges(ops, _graphs_with(frame, b"Send", b"Recv", b"^"))
    op_of_record = ops.select("record", op_id="id")
    memory, outputs = (
        rows.join(op_of_record, on="record", maintain_order="left")
        for rows in (decoded.memory, decoded.outputs)
    )
    tables = buffers.to_tables(ops, edges, memory, outputs)
    ops = tensorflow_flops.with_flops(ops, edges, tables["tensors"], _graphs_with(frame, b"Einsum"))
    trace = make_trace(FORMAT, warnings, ops=ops, **tables)
    return with_key(trace, step=pl.lit(stored.steps[0]), rank=pl.lit(stored.rank))


def _graphs_with(frame: RunMetadataFrame, *words: bytes) -> Iterator[GraphDef]:
    """Graphs are slow to walk, so those that cannot matter are not parsed."""
    for graph in frame.partition_graphs:
        if any(word in graph for word in words):
            yield GraphDef.FromString(graph)
