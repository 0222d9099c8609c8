"""The JSON that TensorFlow's timeline.py makes of a StepStats, to Trace."""

import re
from collections.abc import Iterable

import polars as pl
from msgspec import Raw, Struct

from stepstats.dialects.tables import interpreted_trace
from stepstats.dialects.tensorflow import dtypes, lanes
from stepstats.dialects.tensorflow import flops as tensorflow_flops
from stepstats.formats.codecs import json_events
from stepstats.formats.runmetadata import buffers, executions, facts, labels, records
from stepstats.formats.runmetadata.edges import Edges
from stepstats.formats.source import Source
from stepstats.messages import DataType
from stepstats.trace import units
from stepstats.trace.model import Trace
from stepstats.trace.schema import end_ns

FORMAT = "TensorFlow timeline"

_SIGNS = re.compile(rb'"name"\s*:\s*"(Allocators|/[^"]* Compute)"|"cat"\s*:\s*"Op"')
_ABSENT = Raw(b"null")
_DTYPES = {name: dtypes.NAMES.get(number) for name, number in DataType.items()}
_COLUMNS = {
    "ph": pl.String(),
    "pid": pl.Int64(),
    "row": pl.Int64(),
    "ts": pl.Binary(),
    "dur": pl.Binary(),
    "name": pl.String(),
    "op": pl.String(),
    "text": pl.String(),
}


class _Snapshot(Struct, gc=False):
    tensor_description: str = ""


class _Event(Struct, gc=False):
    ph: str
    name: str = ""
    pid: int = 0
    # A row of the drawing, not a thread.
    tid: int = 0
    ts: Raw = _ABSENT
    dur: Raw = _ABSENT
    # Inputs have a key each: input0, input1 and so on.
    args: dict[str, str | float | _Snapshot | None] = {}


def recognises(source: Source) -> bool:
    return json_events.is_json(source.head) and bool(_SIGNS.search(source.head))


def read(source: Source) -> Trace:
    batches = json_events.Events(source, _Event)
    events = pl.concat(map(_flat, batches))
    warnings = batches.warnings
    # Each device is drawn as two processes, one for its ops and one for its tensors.
    processes = (
        events.filter(ph="M")
        .select("pid", device=pl.col("name").str.extract(r"^(.*) (?:Compute|Tensors)$"))
        .drop_nulls()
        .unique("pid", keep="first", maintain_order=True)
    )
    devices = processes["device"].unique(maintain_order=True).to_list()
    entries = processes.select("pid", entry=pl.col("device").cast(pl.Enum(devices)).to_physical())
    events = events.join(entries, on="pid", how="left", maintain_order="left")
    spans = events.filter(ph="X")
    if homeless := spans["entry"].null_count():
        if homeless == len(spans):
            raise source.damaged("it does not name the devices that its ops ran on")
        warnings.append(f"set aside {units.count(homeless, 'event')} of no known device")
    spans = spans.drop_nulls("entry").with_row_index("record")

    ops = executions.to_ops(labels.split(_executions(spans, devices)), devices, warnings)
    edges = Edges(ops, [])
    # The file's memory counters are left alone: they count a view as a second buffer.
    none = records.decode([], [])
    memory, changes = (executions.with_op_ids(rows, ops) for rows in (none.memory, none.changes))
    snapshots = events.filter(ph="O")
    if unread := len(snapshots.filter(~pl.col("text").str.contains("dtype: "))):
        tensors = units.count(unread, "tensor")
        warnings.append(f"the size of {tensors} could not be read, so the peak may be too low")
    outputs = _outputs(snapshots, spans, ops)
    tables = buffers.to_tables(ops, edges, memory, changes, outputs)
    ops = tensorflow_flops.with_flops(
        ops.with_columns(labels.arity(ops["inputs"])), edges.into(), tables["tensors"], []
    )
    described = facts.with_facts(tables, ops, edges, devices)
    return interpreted_trace(FORMAT, warnings, ops=ops, **described)


def _flat(events: Iterable[_Event]) -> pl.DataFrame:
    """`text` is an op's inputs, or a tensor's description."""
    rows = []
    for event in events:
        args = event.args
        name, op, text = args.get("name", event.name), args.get("op", event.name), ""
        if event.ph == "X":
            keys = (f"input{index}" for index in range(len(args)))
            text = ", ".join(str(args[key]) for key in keys if key in args)
        elif event.ph == "O" and isinstance(snapshot := args.get("snapshot"), _Snapshot):
            text = snapshot.tensor_description
        elif event.ph != "M":
            continue
        times = bytes(event.ts), bytes(event.dur)
        rows.append((event.ph, event.pid, event.tid, *times, str(name), str(op), text))
    return pl.DataFrame(rows, schema=_COLUMNS, orient="row", strict=False).with_columns(
        start_ns=json_events.time_ns(pl.col("ts")), duration_ns=json_events.time_ns(pl.col("dur"))
    )


def _executions(spans: pl.DataFrame, devices: list[str]) -> pl.DataFrame:
    """Put back together the names and labels that timeline.py took apart."""
    by_executor = pl.Series([lanes.parse(d).role == "executor" for d in devices], dtype=pl.Boolean)
    labelled = by_executor.gather(spans["entry"])
    typed = ~pl.col("op").is_in(["unknown", ""])
    return spans.select(
        "record",
        "entry",
        "start_ns",
        "duration_ns",
        node=pl.when(typed & ~labelled).then(pl.format("{}:{}", "name", "op")).otherwise("name"),
        label=pl.when(typed & labelled)
        .then(pl.format("{} = {}({})", "name", "op", "text"))
        .otherwise(pl.lit("")),
        step=pl.lit(0, pl.Int64),
        thread_id=pl.lit(0),
        thread_name=pl.lit(None, pl.String),
    )


def _outputs(snapshots: pl.DataFrame, spans: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """A snapshot is drawn in its op's row, a microsecond before the op ends."""
    key = ["entry", "row", "name", "end_ns"]
    makers = spans.join(ops.select("record", op_id="id"), on="record", maintain_order="left")
    makers = makers.with_columns(end_ns).select(*key, "op_id").unique(key, keep="first")
    name, text = pl.col("name"), pl.col("text")

    def number(field: str, dtype: pl.DataType) -> pl.Expr:
        return text.str.extract(rf"\b{field}: (\d+)").cast(dtype, strict=False).fill_null(0)

    size = pl.element().str.extract(r"(-?\d+)").cast(pl.Int64, strict=False).fill_null(0)
    requested_bytes = number("requested_bytes", pl.Int64())
    return (
        snapshots.with_columns(
            name=name.str.replace(r":\d+$", ""),
            slot=name.str.extract(r":(\d{1,9})$").cast(pl.Int32).fill_null(0),
            end_ns=pl.col("start_ns") + 1000,
        )
        .join(makers, on=key, maintain_order="left")
        .select(
            "op_id",
            "slot",
            dtype=text.str.extract(r"dtype: (\w+)").replace_strict(
                _DTYPES, default=None, return_dtype=pl.String
            ),
            shape=pl.when(~text.str.contains("unknown_rank: true")).then(
                text.str.extract_all(r"dim \{[^}]*\}").list.eval(size)
            ),
            bytes=requested_bytes,
            allocated_bytes=pl.max_horizontal(
                requested_bytes, number("allocated_bytes", pl.Int64())
            ),
            allocator=text.str.extract(r"allocator_name: (.*)").fill_null(""),
            address=number("ptr", pl.UInt64()),
        )
    )
