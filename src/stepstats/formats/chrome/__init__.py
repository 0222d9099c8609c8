"""A Trace to Chrome's trace event format, for Perfetto, and such a file back to a Trace.

Ops are the slices. The other tables ride along as metadata events, which viewers pass over.
"""

import io
import re
from collections.abc import Iterator
from functools import partial

import msgspec
import polars as pl
from msgspec import Raw, Struct

from stepstats.dialects.tables import interpreted_trace
from stepstats.errors import StepstatsError
from stepstats.formats import packing
from stepstats.formats.chrome import lanes
from stepstats.formats.codecs import json_events
from stepstats.formats.source import Source
from stepstats.trace.model import Trace, tables_of
from stepstats.trace.schema import ALLOCATOR_KEY, STEP_KEY, TABLES, is_host

FORMAT = "stepstats Chrome export"
VERSION = 1

_HEADER = re.compile(rb'"stepstatsExport"\s*:\s*(\{[^{}]*\})')
# On categories and tables. A bare "kernel" category is how readers know a Kineto trace.
_PREFIX = "stepstats."
_ROWS_PER_EVENT = 200
# A slice has these in its own fields, and the other columns of `ops` in its args.
_IN_SLICE = ("op", "kind", "start_ns", "duration_ns")
_ARGS = {name: dtype for name, dtype in TABLES["ops"].items() if name not in _IN_SLICE}
_CARRIED: dict[str, dict[str, pl.DataType]] = {
    **{name: columns for name, columns in TABLES.items() if name != "ops"},
    "inputs": packing.COLUMNS,
    "warnings": {"text": pl.String()},
}
# Tables and columns that the first exports of this version do not have.
_ADDED_TABLES = {"runs", "devices", "inputs", "collectives", "counters", "interruptions"}
_ADDED_TABLES |= {"calls"}
_ADDED = {"kind", "boundary", "probe_ns", "previous_end_ns", "needless_growth_bytes", "growth_op"}
_ADDED |= {"counted_bytes", "counted_op", "counter_doubt", "resident_bytes"}
_ADDED |= {"planned_bytes", "planned_held_bytes", "unplanned_bytes"}
_ADDED |= {"replayed_reserved_bytes", "private_bytes", "spare_bytes", "expandable"}
_ADDED |= {"expandable_reserved_bytes"}


class _Header(Struct):
    version: int
    # Viewers hold microseconds in doubles, so only times near zero keep their nanoseconds.
    origin_ns: int = 0
    # Counts of rows, which tell a whole file from one that has lost an event. The added tables
    # have their own, since the first readers pass over them and would find the sum short.
    rows: int = 0
    added_rows: int = 0


class _Event(Struct, gc=False):
    ph: str
    name: str | None = None
    cat: str = ""
    ts: Raw = Raw(b"null")
    dur: Raw = Raw(b"null")
    args: Raw = Raw(b"{}")


def to_json(trace: Trace) -> bytes:
    tables = tables_of(trace) | {"inputs": packing.packed(trace.inputs)}
    tables["warnings"] = pl.DataFrame({"text": trace.warnings}, _CARRIED["warnings"])
    steps = trace.steps.select(
        *STEP_KEY,
        "start_ns",
        duration_ns=pl.col("end_ns") - pl.col("start_ns"),
        op=pl.format("step {}", "step"),
        kind=pl.lit("step"),
        device=pl.lit("Steps"),
        lane=pl.lit("steps"),
    ).filter(pl.col("duration_ns") >= 0)
    slices, levels = pl.concat([trace.ops, steps], how="diagonal"), _levels(trace)
    origin_ns = pl.concat([slices["start_ns"], levels["time_ns"]]).min() or 0
    assert isinstance(origin_ns, int)

    key = ["rank", "device"]
    processes = (
        pl.concat([slices.select(key), levels.select(key)])
        .unique()
        .sort("rank", pl.col("device") != "Steps", "device")
        .with_row_index("pid", 1)
    )
    slices, levels = (
        rows.join(processes, on=key, nulls_equal=True, maintain_order="left")
        for rows in (slices, levels)
    )
    # A thread that has a process's number is taken for its main thread.
    slices, threads = lanes.placed(slices, first_tid=len(processes) + 1)
    slices = slices.with_columns(ts=_micros(pl.col("start_ns") - origin_ns))
    events = [
        *_names(processes, threads),
        _slices(slices),
        *_flows(trace, slices),
        _events(
            levels,
            "C",
            "name",
            "pid",
            pl.struct(bytes="held_bytes").alias("args"),
            ts=_micros(pl.col("time_ns") - origin_ns),
        ),
        *(_carried(name, tables[name]) for name in _CARRIED),
    ]
    header = _Header(VERSION, origin_ns, *_row_counts(tables))
    file = io.BytesIO()
    file.write(b'{"stepstatsExport":%b,' % msgspec.json.encode(header))
    file.write(b'"displayTimeUnit":"ns","traceEvents":[\n')
    pl.concat(events).sink_csv(
        file, include_header=False, quote_style="never", line_terminator=",\n"
    )
    file.seek(-len(",\n"), io.SEEK_END)
    file.write(b"\n]}\n")
    return file.getvalue()


def _row_counts(tables: dict[str, pl.DataFrame]) -> tuple[int, int]:
    added = sum(len(tables[name]) for name in _ADDED_TABLES)
    return sum(map(len, tables.values())) - added, added


def _micros(time_ns: pl.Expr) -> pl.Expr:
    """As the text of a JSON number: a float would round."""
    return time_ns.cast(pl.Decimal(24, 3)).truediv(1000).cast(pl.Decimal(24, 3)).cast(pl.String)


def _events(
    rows: pl.DataFrame, phase: str, *fields: str | pl.Expr, **numbers: str | pl.Expr
) -> pl.LazyFrame:
    """An event per row, as JSON. `numbers` are fields that are already text."""
    ready = [
        part for name, text in numbers.items() for part in (pl.lit(f'"{name}":'), text, pl.lit(","))
    ]
    rest = pl.struct(*fields).struct.json_encode().str.strip_prefix("{")
    return rows.lazy().select(event=pl.concat_str(pl.lit(f'{{"ph":"{phase}",'), *ready, rest))


def _names(processes: pl.DataFrame, threads: pl.DataFrame) -> Iterator[pl.LazyFrame]:
    device = pl.col("device").fill_null("no known device")
    if processes["rank"].n_unique() > 1:
        device = pl.format("rank {} {}", "rank", device)
    for what, rows, ids in (
        ("process", processes.with_columns(name=device), ["pid"]),
        ("thread", threads, ["pid", "tid"]),
    ):
        for name, args in (
            ("name", pl.struct("name")),
            ("sort_index", pl.struct(sort_index=ids[-1])),
        ):
            title = pl.lit(f"{what}_{name}").alias("name")
            yield _events(rows, "M", title, *ids, args.alias("args"))


def _slices(slices: pl.DataFrame) -> pl.LazyFrame:
    known = [name for name in _ARGS if name == "id" or slices[name].is_not_null().any()]
    return _events(
        # A viewer nests slices that start together in the order that it meets them.
        slices.sort("start_ns", -pl.col("duration_ns"), maintain_order=True),
        "X",
        pl.col("op").alias("name"),
        (_PREFIX + pl.col("kind")).alias("cat"),
        "pid",
        "tid",
        pl.struct(known).alias("args"),
        ts="ts",
        dur=_micros(pl.col("duration_ns")),
    )


def _flows(trace: Trace, slices: pl.DataFrame) -> Iterator[pl.LazyFrame]:
    """An arrow from each op to those that read it, and from each launch to its work."""
    start_ns = trace.ops["start_ns"]
    kind = pl.when("control").then(pl.lit("control")).otherwise(pl.lit("data"))
    launches = trace.ops.filter(~is_host).select(
        producer="parent", consumer="id", name=pl.lit("launch")
    )
    arrows = pl.concat([launches, trace.edges.select("producer", "consumer", name=kind)])
    # An arrow cannot point back in time, as one between two clocks might.
    arrows = (
        arrows.filter(
            start_ns.gather(arrows["producer"]) <= start_ns.gather(arrows["consumer"]),
            pl.col("producer") != pl.col("consumer"),
        )
        .unique(["producer", "consumer"], keep="first", maintain_order=True)
        .with_row_index("id", 1)
        .with_columns(cat="name", bp=pl.lit("e"))
    )
    for phase, end, binding in (("s", "producer", []), ("f", "consumer", ["bp"])):
        rows = arrows.hstack(slices.select(pl.col("pid", "tid", "ts").gather(arrows[end])))
        yield _events(rows, phase, "name", "cat", "id", "pid", "tid", *binding, ts="ts")


def _levels(trace: Trace) -> pl.DataFrame:
    """What each allocator holds at the start of each step and after each change."""
    changes = trace._buffers.levels
    firsts = changes.group_by(ALLOCATOR_KEY).agg(first_ns=pl.col("time_ns").min())
    baselines = (
        trace._buffers.baselines.rename({"baseline_bytes": "held_bytes"})
        .join(firsts, on=ALLOCATOR_KEY, how="left", nulls_equal=True, maintain_order="left")
        .join(trace.steps, on=STEP_KEY, maintain_order="left")
        .with_columns(time_ns=pl.min_horizontal("first_ns", "start_ns"))
        .drop_nulls("time_ns")
    )
    caveat = (
        pl.when(pl.col("inferred") | pl.col("baseline_inferred"))
        .then(pl.lit(" (inferred)"))
        .when(~pl.col("baseline_known"))
        .then(pl.lit(" (at least)"))
        .otherwise(pl.lit(""))
    )
    names = trace.allocators.select(
        *ALLOCATOR_KEY, name=pl.format("Memory: {}{}", pl.col("allocator").fill_null(""), caveat)
    )
    columns = [*ALLOCATOR_KEY, "time_ns", "held_bytes"]
    return (
        pl.concat([baselines.select(columns), changes.select(columns)])
        .join(names, on=ALLOCATOR_KEY, nulls_equal=True, maintain_order="left")
        .sort("time_ns", maintain_order=True)
    )


def _carried(table: str, rows: pl.DataFrame) -> pl.LazyFrame:
    """A table as events, each with a list per column."""
    part = (pl.int_range(pl.len()) // _ROWS_PER_EVENT).alias("part")
    parts = rows.with_columns(part).group_by("part", maintain_order=True).agg(pl.all())
    parts = parts.select(name=pl.lit(_PREFIX + table), pid=1, args=pl.struct(rows.columns))
    return _events(parts, "M", "name", "pid", "args")


def recognises(source: Source) -> bool:
    return json_events.is_json(source.head) and bool(_HEADER.search(source.head))


def read(source: Source) -> Trace:
    header = msgspec.json.decode(_HEADER.findall(source.head)[0], type=_Header)
    if header.version > VERSION:
        raise StepstatsError(
            f"exported in format version {header.version}, and this stepstats reads up to "
            f"{VERSION}: upgrade stepstats"
        )
    parts: dict[str, list[pl.DataFrame]] = {name: [] for name in ("ops", *_CARRIED)}
    batches = json_events.Events(source, _Event)
    for batch in batches:
        parts["ops"].append(_ops([e for e in batch if e.ph == "X" and e.cat != _PREFIX + "step"]))
        metadata = [event for event in batch if event.ph == "M"]
        for name, columns in _CARRIED.items():
            own = [event for event in metadata if event.name == _PREFIX + name]
            if parts[name] and not own:
                continue
            lists = _args(own, {column: pl.List(dtype) for column, dtype in columns.items()})
            lists = lists.drop(c.name for c in lists if c.name in _ADDED and c.has_nulls())
            parts[name].append(lists.explode(lists.columns, empty_as_null=False))
    tables = {name: pl.concat(rows, how="diagonal", rechunk=True) for name, rows in parts.items()}
    ops = tables["ops"].sort("id")
    # The tables point into each other by row, so a part of them would give wrong answers.
    if _row_counts(tables) != (header.rows, header.added_rows) or (
        ops.select(pl.col("id").ne_missing(pl.int_range(pl.len())).any()).item()
    ):
        raise source.damaged("some of its events are missing or changed; export it again")
    tables["ops"] = ops.with_columns(pl.col("start_ns") + pl.lit(header.origin_ns, pl.Int64))
    warnings = tables.pop("warnings")["text"].drop_nulls()
    # Where a file has no inputs, they are derived.
    inputs = tables.pop("inputs")
    later = {"inputs": partial(packing.unpacked, inputs)} if len(inputs) else {}
    return interpreted_trace(FORMAT, [*warnings, *batches.warnings], **tables, **later)


def _ops(slices: list[_Event]) -> pl.DataFrame:
    return _args(slices, _ARGS).with_columns(
        op=pl.Series([event.name for event in slices], dtype=pl.String),
        kind=pl.Series([event.cat for event in slices], dtype=pl.String).str.strip_prefix(_PREFIX),
        start_ns=_nanos([bytes(event.ts) for event in slices]),
        duration_ns=_nanos([bytes(event.dur) for event in slices]),
    )


def _nanos(micros: list[bytes]) -> pl.Series:
    return pl.select(json_events.time_ns(pl.lit(pl.Series(micros, dtype=pl.Binary)))).to_series()


def _args(events: list[_Event], schema: dict[str, pl.DataType]) -> pl.DataFrame:
    if not events:
        return pl.DataFrame(schema=schema)
    return pl.read_json(b"[%b]" % b",".join(event.args for event in events), schema=schema)
