"""The NodeExecStats of a RunMetadata, as flat columns."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from stepstats.dialects.tensorflow import dtypes
from stepstats.formats import clock
from stepstats.formats.codecs import columns, wire
from stepstats.formats.runmetadata import labels
from stepstats.messages import TensorShapeProto
from stepstats.messages._schema.frame_pb2 import RecordFrame, RecordsFrame, TimesFrame
from stepstats.trace import distinct
from stepstats.trace.schema import end_ns
from stepstats.trace.steps import enclosing

# Only a batch at a time is held with its labels and nested columns.
BATCH_BYTES = 8 << 20
# A field 2 that starts with a name in its field 1.
_RECORD = re.compile(rb"\x12[\x80-\xff]{0,3}[\x01-\x7f]\n[\x80-\xff]?[\x01-\x7f][ -~]")
_FIELD_1 = 1 << 3 | 2
_THREAD = ["entry", "thread_id"]
# A number for each dtype and encoded shape.
_Types = dict[tuple[int | None, bytes | None], int]


class Records(NamedTuple):
    """`record` is a position among all node_stats; `entry` is a position in `devices`."""

    devices: list[str]
    # record, entry, step, node, op, inputs, start_ns, duration_ns, thread_id, thread_name
    executions: pl.DataFrame
    # record, allocator, in_use_bytes
    memory: pl.DataFrame
    # record, allocator, alloc_micros, alloc_bytes
    changes: pl.DataFrame
    # record, slot, dtype, shape, bytes, allocated_bytes, allocator, address
    outputs: pl.DataFrame


def decode(payloads: Sequence[bytes], steps: Sequence[int]) -> Records:
    """The records of binary RunMetadata messages, each of which is one of `steps`.

    Parsing one whole would take several times its size.
    """
    entries = [
        (payload, step, *span)
        for payload, step in zip(payloads, steps, strict=True)
        for span in _entries(payload)
    ]
    devices = [""] * len(entries)
    thread_names: list[tuple[int, int, str]] = []
    types: _Types = {}
    parts = []
    count = 0
    pieces = (
        (entry, piece)
        for entry, (payload, _, start, end) in enumerate(entries)
        for piece in wire.pieces(payload, start, end, BATCH_BYTES, _RECORD)
    )
    for group in wire.batches(pieces, BATCH_BYTES, lambda one: len(one[1])):
        fields = columns.decode(RecordsFrame, [piece for _, piece in group])
        fields = fields.with_columns(entry=pl.Series([entry for entry, _ in group], dtype=pl.Int32))
        for entry, device, names in fields["entry", "device", "thread_names"].iter_rows():
            devices[entry] = device or devices[entry]
            thread_names += [(entry, one["key"], one["value"]) for one in names]
        batch = columns.flatten(fields["entry", "node_stats"], "node_stats")
        parts.append(_flat(batch, count, types))
        count += len(batch)
    if not parts:
        nothing = columns.decode(RecordFrame, []).with_columns(entry=pl.lit(0, pl.Int32))
        parts.append(_flat(nothing, 0, types))
    tables = list(zip(*parts, strict=True))
    parts.clear()
    executions, memory, changes, outputs = (
        pl.concat(tables.pop(0), rechunk=True) for _ in range(len(tables))
    )
    of_entries = pl.DataFrame({"step": [step for _, step, _, _ in entries]}, {"step": pl.Int64})
    executions = distinct.beside(executions, of_entries, executions["entry"])
    outputs = outputs.drop("type").hstack(_described(types)[outputs["type"]])
    return Records(devices, _with_thread_names(executions, thread_names), memory, changes, outputs)


def are_alike(decoded: Records, step_count: int) -> bool:
    """Whether all steps ran the same nodes, with records of memory or without, in sound times.

    What is worked out from a whole step is then the same for all of them together.
    """
    rows = decoded.executions
    device = pl.Series(decoded.devices, dtype=pl.String).gather(rows["entry"])
    _, node = distinct.numbered(rows.select("node", "op", device=device))
    ran = distinct.rows_of(rows.select("step", node=node))
    with_changes = rows["step"].gather(decoded.changes["record"]).n_unique()
    spans = enclosing(rows.select("step", "start_ns", end_ns, rank=0))
    is_sound = (pl.col("start_ns") > 0) & (pl.col("end_ns") - pl.col("start_ns") < clock.HOUR_NS)
    return (
        len(ran) == step_count * node.n_unique() > 0
        and with_changes in (0, step_count)
        and spans.select(is_sound.all()).item()
    )


def _with_thread_names(executions: pl.DataFrame, names: list[tuple[int, int, str]]) -> pl.DataFrame:
    if not names:
        return executions.with_columns(thread_name=pl.lit(None, pl.String))
    schema = {"entry": pl.Int32(), "thread_id": pl.UInt32(), "thread_name": pl.String()}
    known = pl.DataFrame(names, schema, orient="row").unique(_THREAD, keep="last")
    threads = executions.select(_THREAD)
    firsts, places = distinct.numbered(threads)
    named = threads[firsts].join(known, on=_THREAD, how="left", maintain_order="left")
    return distinct.beside(executions, named.drop(_THREAD), places)


def times(payloads: Sequence[bytes]) -> pl.DataFrame:
    """Each record's `node`, `start_ns` and `duration_ns`, and `part`, its payload's place."""
    rows = columns.decode(TimesFrame, payloads).with_row_index("part")
    for field in ("step_stats", "dev_stats", "node_stats"):
        rows = columns.flatten(rows, field)
    return rows.select("part", *_times(), node="node_name")


def _times() -> tuple[pl.Expr, pl.Expr]:
    def time_ns(name: str) -> pl.Expr:
        # Micros often round to zero, but stream and transfer records have nothing else.
        nanos, micros = pl.col(f"{name}_nanos"), pl.col(f"{name}_micros")
        return pl.when(nanos != 0).then(nanos).otherwise(micros * 1000)

    end_rel_ns = time_ns("all_end_rel")
    duration_ns = pl.when(end_rel_ns != 0).then(end_rel_ns).otherwise(time_ns("op_end_rel"))
    return time_ns("all_start").alias("start_ns"), duration_ns.alias("duration_ns")


def _entries(payload: bytes) -> Iterator[tuple[int, int]]:
    """Where each DeviceStepStats is: in field 1 of field 1."""
    for tag, start, end in wire.spans(payload, 0, len(payload)):
        if tag == _FIELD_1:
            inner = wire.spans(payload, start, end)
            yield from ((first, last) for tag, first, last in inner if tag == _FIELD_1)


def _flat(batch: pl.DataFrame, first_record: int, types: _Types) -> tuple[pl.DataFrame, ...]:
    batch = batch.with_row_index("record", first_record)
    executions = batch.select("record", *_times(), "thread_id", "entry")
    memory = columns.flatten(batch["record", "memory"], "memory").select(
        "record",
        "allocation_records",
        allocator=pl.col("allocator_name").cast(pl.Categorical),
        in_use_bytes="allocator_bytes_in_use",
    )
    changes = columns.flatten(memory.drop("in_use_bytes"), "allocation_records")
    outputs = columns.flatten(batch["record", "output"], "output").unnest("tensor_description")
    kinds = outputs["dtype", "shape"]
    firsts, places = distinct.numbered(kinds)
    numbers = [types.setdefault(one, len(types)) for one in kinds[firsts].rows()]
    outputs = outputs.unnest("allocation_description").select(
        "record",
        "slot",
        type=pl.Series(numbers, dtype=pl.UInt32).gather(places),
        bytes="requested_bytes",
        allocated_bytes=pl.max_horizontal("requested_bytes", "allocated_bytes"),
        allocator=pl.col("allocator_name").cast(pl.Categorical),
        address="ptr",
    )
    return (
        _copied(executions).hstack(_labelled(batch)),
        *map(_copied, (memory.drop("allocation_records"), changes, outputs)),
    )


def _copied(rows: pl.DataFrame) -> pl.DataFrame:
    """A column of numbers that is still in the decoder's buffers keeps them all in memory."""
    return rows.head(1).vstack(rows.slice(1)).rechunk()


def _labelled(batch: pl.DataFrame) -> pl.DataFrame:
    """Each record's `node`, `op` and `inputs`. A loop repeats its labels."""
    rows = batch["node_name", "timeline_label"]
    rows.columns = ["node", "label"]
    firsts, places = distinct.numbered(rows)
    repeats = len(firsts) < len(rows)
    named = labels.split(rows[firsts] if repeats else rows)
    # The concatenation copies the text out of the decoder's buffers.
    named = named.select(pl.concat_str(name, pl.lit("")) for name in named.columns)
    return named[places] if repeats else named


def _described(types: _Types) -> pl.DataFrame:
    """The `dtype` and `shape` of each."""
    protos = columns.decode(TensorShapeProto, [shape or b"" for _, shape in types])
    is_stated = pl.Series([shape is not None for _, shape in types], dtype=pl.Boolean)
    sizes = pl.col("dim").list.eval(pl.element().struct["size"])
    names = [None if dtype is None else dtypes.NAMES.get(dtype) for dtype, _ in types]
    return protos.select(
        dtype=pl.Series(names, dtype=pl.String),
        shape=pl.when(~pl.col("unknown_rank") & is_stated).then(sizes),
    )
