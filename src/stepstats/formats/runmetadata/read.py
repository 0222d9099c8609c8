"""RunMetadata to Trace."""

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
    linked = (graph for graph in frame.partition_graphs if b"Send" in graph or b"Recv" in graph)
    edges = executions.to_edges(ops, map(GraphDef.FromString, linked))
    op_of_record = ops.select("record", op_id="id")
    memory, outputs = (
        rows.join(op_of_record, on="record", maintain_order="left")
        for rows in (decoded.memory, decoded.outputs)
    )
    tables = buffers.to_tables(ops, edges, memory, outputs)
    with_equations = (graph for graph in frame.partition_graphs if b"Einsum" in graph)
    ops = tensorflow_flops.with_flops(
        ops, edges, tables["tensors"], map(GraphDef.FromString, with_equations)
    )
    trace = make_trace(FORMAT, warnings, ops=ops, **tables)
    return with_key(trace, step=pl.lit(stored.steps[0]), rank=pl.lit(stored.rank))
