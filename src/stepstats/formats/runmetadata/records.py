"""The NodeExecStats of a RunMetadata, as flat columns."""

from dataclasses import dataclass

import polars as pl

from stepstats.formats import columns
from stepstats.formats.runmetadata import dtypes
from stepstats.messages import NodeExecStats
from stepstats.messages._schema.frame_pb2 import StepStatsFrame

# Decoding gives every field its own column. Small batches keep the unused ones small.
BATCH_RECORDS = 20_000


@dataclass
class Records:
    """`record` is a position among all node_stats; `entry` is a position in `devices`."""

    devices: list[str]
    # record, entry, node, label, start_ns, duration_ns, thread_id, thread_name
    executions: pl.DataFrame
    # record, allocator, in_use_bytes, allocation_records
    memory: pl.DataFrame
    # record, slot, dtype, shape, bytes, allocated_bytes, allocator, address
    outputs: pl.DataFrame


def decode(step_stats: StepStatsFrame) -> Records:
    parts = [_flat(columns.decode(NodeExecStats, []), 0, 0, {})]
    count = 0
    for entry, device in enumerate(step_stats.dev_stats):
        for start in range(0, len(device.node_stats), BATCH_RECORDS):
            batch = columns.decode(NodeExecStats, device.node_stats[start : start + BATCH_RECORDS])
            parts.append(_flat(batch, count, entry, dict(device.thread_names)))
            count += len(batch)
    tables = (pl.concat(table, rechunk=True) for table in zip(*parts, strict=True))
    return Records([device.device for device in step_stats.dev_stats], *tables)


def _flat(
    batch: pl.DataFrame, first_record: int, entry: int, thread_names: dict[int, str]
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    def time_ns(name: str) -> pl.Expr:
        # Micros often round to zero, but stream and transfer records have nothing else.
        nanos, micros = pl.col(f"{name}_nanos"), pl.col(f"{name}_micros")
        return pl.when(nanos != 0).then(nanos).otherwise(micros * 1000)

    batch = batch.with_columns(record=pl.int_range(first_record, first_record + len(batch)))
    end_rel_ns = time_ns("all_end_rel")
    executions = batch.select(
        "record",
        entry=pl.lit(entry, pl.Int32),
        node="node_name",
        label="timeline_label",
        start_ns=time_ns("all_start"),
        duration_ns=pl.when(end_rel_ns != 0).then(end_rel_ns).otherwise(time_ns("op_end_rel")),
        thread_id="thread_id",
        thread_name=pl.col("thread_id").replace_strict(
            thread_names, default=None, return_dtype=pl.String
        ),
    )
    memory = columns.flatten(batch.select("record", "memory"), "memory").select(
        "record",
        "allocation_records",
        allocator="allocator_name",
        in_use_bytes="allocator_bytes_in_use",
    )
    tensor = pl.col("tensor_description").struct
    shape, buffer = tensor["shape"].struct, tensor["allocation_description"].struct
    outputs = columns.flatten(batch.select("record", "output"), "output").select(
        "record",
        "slot",
        dtype=tensor["dtype"].replace_strict(dtypes.NAMES, default=None, return_dtype=pl.String),
        shape=pl.when(~shape["unknown_rank"]).then(
            shape["dim"].list.eval(pl.element().struct["size"])
        ),
        bytes=buffer["requested_bytes"],
        allocated_bytes=pl.max_horizontal(buffer["requested_bytes"], buffer["allocated_bytes"]),
        allocator=buffer["allocator_name"],
        address=buffer["ptr"],
    )
    return executions, memory, outputs
