"""Trace to RunMetadata. The standard fields follow TensorFlow's conventions, and stand alone."""

import polars as pl

from stepstats.dialects.tensorflow import dtypes
from stepstats.formats.codecs import columns
from stepstats.formats.runmetadata import details, graphs
from stepstats.messages import ExecutorOpts, NodeExecStats, RunMetadata
from stepstats.messages._schema.frame_pb2 import RunMetadataFrame
from stepstats.trace.model import Trace
from stepstats.trace.schema import ALLOCATOR_KEY, end_ns, full_device_name, is_host


def to_payload(trace: Trace, opts: ExecutorOpts) -> bytes:
    """One rank of a trace as a binary RunMetadata, with the parts that `opts` asks for."""
    rank, step = trace.steps.select("rank", "step").row(0)
    message = RunMetadata()
    if opts.record_costs:
        message.cost_graph.CopyFrom(graphs.cost_graph(trace))
    if opts.record_partition_graphs:
        message.partition_graphs.extend(graphs.partition_graphs(trace))
    # A failed step needs its records to say what held the memory, as on a TensorFlow worker.
    if not opts.record_timeline and trace.failures.is_empty():
        return message.SerializeToString() + details.encode_header(step, rank, trace.warnings)
    frame, record_of_op = _step_stats(trace, rank)
    return b"".join(
        [
            frame.SerializeToString(),
            message.SerializeToString(),
            details.encode(trace, record_of_op),
        ]
    )


def _step_stats(trace: Trace, rank: int) -> tuple[RunMetadataFrame, pl.Series]:
    ops = trace.ops
    # What no op allocated goes to a _SOURCE record, as do frees of what was held before the step.
    source_id = len(ops)
    source = trace.steps.select(
        id=pl.lit(source_id, pl.Int64),
        node=pl.lit("_SOURCE"),
        op=pl.lit("NoOp"),
        kind=pl.lit("op"),
        device=pl.lit("CPU:0"),
        start_ns=ops["start_ns"].min() if len(ops) else pl.col("start_ns").min().fill_null(0),
        duration_ns=pl.lit(0, pl.Int64),
    )
    rows = pl.concat([ops, source.head(1)], how="diagonal_relaxed")
    for extra in (graphs.input_names(trace), _outputs(trace), _memory(trace, rows, source_id)):
        rows = rows.join(extra, on="id", how="left", maintain_order="left")
    rows = rows.filter((pl.col("id") != source_id) | pl.col("memory").is_not_null())

    homes = rows.select(pl.coalesce("placement", "device").unique()).to_series()
    full_names = {device: full_device_name(device, rank) for device in homes}
    lane = pl.col("lane")
    stream = lane.str.extract(r"(\d+)").fill_null("0")
    tag = pl.col("kind").replace_strict({"copy": "<Memcpy>", "memset": "<Memset>"}, default="")
    # Only in a cluster do an accelerator's lanes name their task.
    device_lane = pl.col("device").str.replace("^(?:(.*)/)?([^/]*)$", "${1}/device:${2}/")
    rows = rows.with_columns(
        entry=pl.when(is_host)
        .then(pl.coalesce("placement", "device").replace_strict(full_names, default=None))
        .when(pl.col("kind") == "wait")
        .then(device_lane + "sync")
        .otherwise(pl.format("{}stream:{}{}", device_lane, stream, tag)),
        thread_id=pl.when(is_host).then(lane.rank("dense")),
    ).sort("entry", "id")

    frame = RunMetadataFrame()
    frame.step_stats.SetInParent()
    for (name,), part in rows.group_by("entry", maintain_order=True):
        threads = part.select("thread_id", "lane").drop_nulls().unique()
        frame.step_stats.dev_stats.add(
            device=name, node_stats=_node_stats(part), thread_names=dict(threads.iter_rows())
        )
    # TensorFlow's own readers take accelerator time from this copy of the kernels.
    kernels = rows.filter(pl.col("kind").is_in(["kernel", "collective"]))
    for (name,), part in kernels.group_by(device_lane + "stream:all", maintain_order=True):
        frame.step_stats.dev_stats.add(device=name, node_stats=_node_stats(part))
    return frame, rows["id"].arg_sort()[:source_id]


def _node_stats(rows: pl.DataFrame) -> list[bytes]:
    start, duration = pl.col("start_ns"), pl.col("duration_ns")
    # Rounding both ends, not the length, keeps nested ops inside their parents.
    duration_micros = end_ns // 1000 - start // 1000
    inputs = pl.col("inputs").list.join(", ").fill_null("")
    fields = rows.select(
        "thread_id",
        "memory",
        "output",
        node_name="node",
        timeline_label=pl.format("{} = {}({})", "node", "op", inputs),
        all_start_nanos=start,
        op_end_rel_nanos=duration,
        all_end_rel_nanos=duration,
        all_start_micros=start // 1000,
        op_end_rel_micros=duration_micros,
        all_end_rel_micros=duration_micros,
    )
    return columns.encode(NodeExecStats, fields)


def _outputs(trace: Trace) -> pl.DataFrame:
    tensors = trace.tensors.sort("op_id", "slot")
    buffer = trace.allocations.select(pl.col("allocator", "bytes").gather(tensors["allocation"]))
    description = pl.struct(
        dtype=dtypes.as_data_type,
        shape=dtypes.as_shape_proto,
        allocation_description=pl.struct(
            requested_bytes="bytes",
            allocated_bytes=buffer["bytes"],
            allocator_name=buffer["allocator"],
            # Not addresses, but like them equal exactly when two tensors share a buffer.
            allocation_id=pl.col("allocation") + 1,
            ptr=pl.col("allocation") + 1,
        ),
    )
    output = tensors.select(id="op_id", output=pl.struct("slot", tensor_description=description))
    return output.group_by("id").agg("output")


def _memory(trace: Trace, rows: pl.DataFrame, source_id: int) -> pl.DataFrame:
    """Each op's AllocatorMemoryUsed. Inferred lifetimes stay out: records are measurements."""
    measured = trace.allocators.filter(~pl.col("inferred"))
    levels = trace._buffers.levels.join(
        measured.select(*ALLOCATOR_KEY, "baseline_known"), on=ALLOCATOR_KEY, maintain_order="left"
    )
    levels = levels.with_columns(id=pl.col("op_id").fill_null(source_id))
    # Readers sort records by microsecond. Moving ties apart is what keeps their order exact.
    position = pl.int_range(pl.len())
    micros = ((pl.col("time_ns") // 1000 - position).cum_max() + position).over("allocator")
    delta = pl.col("delta_bytes")
    levels = levels.with_columns(
        alloc_micros=micros, op_end_ns=rows.select(end_ns).to_series().gather(levels["id"])
    )
    used = levels.group_by("id", "allocator").agg(
        pl.col("op_end_ns").first(),
        total_bytes=delta.clip(lower_bound=0).sum(),
        peak_bytes=delta.cum_sum().max().clip(lower_bound=0),
        live_bytes=delta.filter(pl.col("time_ns") <= pl.col("op_end_ns")).sum(),
        allocation_records=pl.struct("alloc_micros", alloc_bytes=delta),
    )
    in_use = levels.filter("baseline_known").select(
        "allocator", op_end_ns=pl.col("alloc_micros") * 1000, allocator_bytes_in_use="held_bytes"
    )
    used = used.sort("op_end_ns", "allocator").join_asof(
        in_use, on="op_end_ns", by="allocator", check_sortedness=False
    )
    entry = pl.struct(pl.exclude("id", "op_end_ns", "allocator"), allocator_name="allocator")
    return used.select("id", memory=entry).group_by("id").agg("memory")
