"""Kineto JSON to Trace."""

import re
from functools import partial

import numpy as np
import polars as pl

from stepstats.dialects.pytorch import compiler, devices, frames
from stepstats.dialects.pytorch import ops as meanings
from stepstats.dialects.tables import interpreted_trace
from stepstats.formats import clock, step_finding, streams
from stepstats.formats.codecs import json_events
from stepstats.formats.kineto import events, facts, merged_ranks, stacks
from stepstats.formats.pytorch import memory as pytorch_memory
from stepstats.formats.pytorch import ops as pytorch_ops
from stepstats.formats.source import Claim, Source
from stepstats.trace import distinct, intervals, lifetimes, units
from stepstats.trace.joining import with_key
from stepstats.trace.model import Trace
from stepstats.trace.schema import Int, Text, conform, end_ns, is_host
from stepstats.trace.tables import Table

FORMAT = "Kineto"
FILE_NAMES = ("*.json",)

_SIGNS = re.compile(
    rb'"(schemaVersion|deviceProperties|distributedInfo|baseTimeNanoseconds)"\s*:'
    rb'|"cat"\s*:\s*"(cpu_op|Operator|[kK]ernel|\w+_runtime|user_annotation|python_function)"'
)
_EPOCH_NS = 10**18
_TIMES = ["call", "start_ns", "duration_ns"]
_OP_COLUMNS = [
    *("op", "kind", "device", "lane", "line", "forward_thread"),
    *("input_shapes", "signature", "input_values", "wait_on_stream", "wait_on_record"),
    *("input_dtypes", "collective"),
]
_THREAD_LANE = pl.format("thread {}", "tid")


def recognises(source: Source) -> bool:
    head = source.head
    if not json_events.is_json(head):
        return False
    signs = {match[1] for match in _SIGNS.finditer(head)}
    # Other JSON has a schemaVersion too.
    return bool(signs - {b"schemaVersion"}) or bool(signs and b'"traceEvents"' in head)


def claim(source: Source) -> Claim | None:
    """PyTorch writes the rank before the events. A tool that rewrites the file may move it."""
    metadata = source.head.partition(b'"traceEvents"')[0]
    rank = events.STATED_RANK.search(metadata)
    return Claim(int(rank[1])) if rank and rank.end() < len(metadata) else None


def read(source: Source) -> Trace:
    export = Export(source)
    steps = export.steps()
    ops = step_finding.without_closing_syncs(export.take_events(steps), steps)
    ops = stacks.placed(ops, export.take_frames())
    ops = pytorch_ops.to_ops(ops)
    ops = ops.drop("external_id", "sequence", "forward_thread", "forward", "input_values")
    ops = streams.with_earlier_work(compiler.outside_the_model(ops))
    tables: dict[str, Table] = {"steps": steps, "edges": streams.waits(ops)}
    ops, memory = ops.drop("correlation", "wait_on_stream", "wait_on_record"), None
    if export.has_memory:
        memory, failures = export.memory_events(ops)
        tables |= _memory_tables(memory, failures, ops, steps)
    tables |= export.stated_tables(ops, memory, steps)
    tables["ops"] = conform("ops", ops).with_columns(ops["input_dtypes"])
    del ops, memory
    trace = step_finding.timed(interpreted_trace(FORMAT, export.warnings, **tables))
    return with_key(trace, rank=pl.lit(export.rank))


class Export:
    """A file's events. A recording's builder starts from these too, so that the two agree."""

    def __init__(
        self, source: Source, accelerator: str | None = None, drop_odd_names: bool = False
    ) -> None:
        """A recording knows the kind of `accelerator`, such as "GPU", and has odd names itself."""
        decoded = events.decode(source, drop_odd_names)
        merged_ranks.refuse(source, decoded.spans, decoded.calls)
        self.warnings, self.rank = decoded.warnings, decoded.rank
        spans, self._memory = (
            _on_clock(rows, decoded.base_ns, self.warnings)
            for rows in (decoded.spans, decoded.memory)
        )
        calls, self._metadata = decoded.calls, decoded.metadata
        # A counter's bad time changes no figure, and is not worth a warning.
        self._counters = _on_clock(decoded.counters, decoded.base_ns, [])
        del decoded
        self.has_memory = len(self._memory) > 0
        # Text is worked on once per distinct call, and joins the spans only when they are in order.
        counts = np.bincount(spans["call"].to_numpy(), minlength=len(calls))
        calls = calls.with_columns(events=counts)
        categories = calls.filter(pl.col("events") > 0)["category"].unique()
        self._accelerator = accelerator or devices.accelerator_of(categories)
        self._calls = calls = frames.with_places(
            _classified(calls, self._accelerator, self.warnings)
        )
        self._frames = _among(spans, calls, pl.col("category") == "python_function").select(_TIMES)
        self._spans = _among(spans, calls, pl.col("kind").is_not_null())

    def steps(self) -> pl.DataFrame:
        markers, calls = self._step_markers(), self._calls.select("op", "kind", "lane")
        if markers.is_empty():
            return step_finding.found(_joined(self._spans.select(*_TIMES, "correlation"), calls))
        ranges = _among(self._spans, calls, pl.col("kind") == "range")
        return step_finding.marked(markers, _joined(ranges, calls))

    def _step_markers(self) -> pl.DataFrame:
        number = pl.col("op").str.extract(r"#(\d{1,15})$").cast(pl.Int64)
        return (
            _joined(
                _among(self._spans, self._calls, meanings.is_step_marker), self._calls.select("op")
            )
            .select("start_ns", end_ns, step=number)
            .drop_nulls()
            .sort("start_ns")
            .unique("step", keep="first", maintain_order=True)
        )

    # These two can be called once. They let go of what they return, since files can be huge.

    def take_events(self, steps: pl.DataFrame) -> pl.DataFrame:
        """What `pytorch_ops.to_ops` takes, in order, each in the one of `steps` where it starts."""
        spans, self._spans = self._spans, self._spans.clear()
        spans = _among(spans, self._calls, ~meanings.is_step_marker)
        spans = spans[intervals.outer_first(spans)]
        spans = _in_steps(spans, self._calls, steps)
        rows = _joined(spans, self._calls.select(_OP_COLUMNS))
        return compiler.without_traced_ops(streams.one_at_a_time(rows, self.warnings))

    def take_frames(self) -> pl.DataFrame:
        spans, self._frames = self._frames, self._frames.clear()
        return _joined(spans, self._calls.select(stacks.FRAME_COLUMNS))

    def stated_tables(
        self, ops: pl.DataFrame, memory: pl.DataFrame | None, steps: pl.DataFrame
    ) -> dict[str, Table]:
        """`runs`, `devices`, `collectives` and `counters`, each built on first use."""
        stated = ops.select("collective", op_id="id").drop_nulls()
        columns = {"device": Text, "time_ns": Int, "reserved_bytes": Int}
        memory = pl.DataFrame(schema=columns) if memory is None else memory.select(list(columns))
        # The CPU's allocator reserves nothing, and writes a zero.
        memory = memory.filter(pl.col("device") != "CPU:0")
        # An accelerator's events have its index as their process.
        in_use = self._calls.filter(~is_host)["device"].unique().implode()
        device = pl.format("{}:{}", pl.lit(self._accelerator), "pid")
        counters = self._counters.with_columns(
            device=pl.when(device.is_in(in_use)).then(device).otherwise(pl.lit("CPU:0"))
        )
        return {
            "runs": partial(facts.run, self._metadata),
            "devices": partial(facts.devices, self._metadata, self._accelerator),
            "collectives": partial(facts.collectives, stated, self._metadata),
            "counters": partial(facts.counters, counters, memory, steps),
        }

    def memory_events(self, ops: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """What `pytorch_memory.to_buffers` takes, and the requests that failed."""
        kind = devices.kind_of_type(pl.col("device_type"), self._accelerator)
        memory = self._memory.drop_nulls("delta_bytes").with_columns(time_ns="start_ns")
        device = pl.format("{}:{}", kind, pl.col("device_id").fill_null(0).clip(lower_bound=0))
        memory = memory.with_columns(distinct.each(memory, lane=_THREAD_LANE, device=device))
        spans = ops.select("id", "kind", "lane", "start_ns", "duration_ns")
        spans = spans.filter(pl.col("kind").is_in(["op", "range"]))
        inner = intervals.enclosing(memory, spans, ["lane"])
        memory = intervals.by_start(
            memory.with_columns(op_id=pytorch_ops.allocating_ops(ops, inner))
        )
        failures = memory.filter(name="[OutOfMemory]").with_columns(
            requested_bytes="delta_bytes", allocator=devices.allocator_name(pl.col("device"))
        )
        memory = memory.filter(pl.col("name") == "[memory]", pl.col("delta_bytes").abs() < 2**50)
        if memory["address"].has_nulls():
            self.warnings.append("memory events have no addresses, so frees were matched by size")
            memory = memory.with_columns(address=_stand_in_address())
        return memory, failures


def _on_clock(rows: pl.DataFrame, base_ns: int, warnings: list[str]) -> pl.DataFrame:
    rows = clock.possible(rows, warnings)
    start = pl.col("start_ns")
    return rows.with_columns(
        start_ns=start + pl.when(start.min() < _EPOCH_NS).then(base_ns).otherwise(0)
    )


def _among(spans: pl.DataFrame, calls: pl.DataFrame, wanted: pl.Expr) -> pl.DataFrame:
    is_wanted = calls.select(wanted.fill_null(False)).to_series().gather(spans["call"])
    return spans if is_wanted.all() else spans.filter(is_wanted)


def _joined(spans: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    # Without the calls that go unused, more columns have one value, and so take no memory.
    is_used = np.bincount(spans["call"].to_numpy(), minlength=len(calls)) > 0
    places = pl.Series(is_used.cumsum() - is_used, dtype=pl.UInt32).gather(spans["call"])
    return distinct.beside(spans.drop("call"), calls.filter(pl.Series(is_used)), places)


def _classified(calls: pl.DataFrame, accelerator: str, warnings: list[str]) -> pl.DataFrame:
    category = pl.col("category")
    calls = calls.with_columns(kind=meanings.kind(category, pl.col("op")))
    made = calls.filter(pl.col("events") > 0)
    unknown = made.filter(pl.col("kind").is_null(), ~category.is_in(meanings.IGNORED_CATEGORIES))
    if len(unknown):
        names = ", ".join(unknown["category"].unique().sort().head(5))
        count = units.count(int(unknown["events"].sum()), "event")
        warnings.append(f"set aside {count} of unknown category: {names}")
    on_device = ~is_host.fill_null(True)
    return calls.with_columns(
        device=pl.when(on_device)
        .then(accelerator + ":" + pl.col("device").str.extract(r"(\d+)").fill_null("0"))
        .otherwise(pl.lit("CPU:0")),
        lane=pl.when(on_device)
        .then("stream " + pl.col("tid").str.strip_prefix("stream "))
        .otherwise(_THREAD_LANE),
    )


def _in_steps(spans: pl.DataFrame, calls: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    if steps.is_empty():
        return spans.with_columns(step=0)
    is_range = (calls["kind"] == "range").gather(spans["call"])
    spans = clock.without_ranges_around_steps(spans, is_range, steps)
    return spans.with_columns(clock.step_at(spans["start_ns"], steps))


def _memory_tables(
    memory: pl.DataFrame, failures: pl.DataFrame, ops: pl.DataFrame, steps: pl.DataFrame
) -> dict[str, pl.DataFrame]:
    allocations, allocators = pytorch_memory.to_buffers(memory, None)

    by_node = allocations.with_columns(
        op_id=pytorch_ops.dataflow_nodes(ops)
        .gather(allocations["op_id"])
        .fill_null(allocations["op_id"])
    )
    allocations = allocations.with_columns(lifetimes.with_categories(by_node, ops)["category"])
    if len(steps):
        allocations, allocators = pytorch_memory.in_steps(allocations, allocators, steps)
        failures = failures.with_columns(clock.step_at(failures["time_ns"], steps))
    return {"allocations": allocations, "allocators": allocators, "failures": failures}


def _stand_in_address() -> pl.Expr:
    """Pairs each free with the latest buffer of its size that is still held."""
    delta = pl.col("delta_bytes")
    depth = delta.sign().cum_sum().over("device", delta.abs()) + (delta < 0)
    return pl.struct(size=delta.abs(), depth=depth).rank("dense").cast(pl.Int64)
