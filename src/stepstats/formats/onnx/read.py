"""The JSON file that ONNX Runtime's profiler writes, to Trace."""

import re
from typing import Annotated

import msgspec
import polars as pl
from msgspec import Meta, Raw, Struct

from stepstats.formats import clock
from stepstats.formats.codecs import json_events
from stepstats.formats.onnx import events, matching, profile
from stepstats.formats.onnx.profile import Context
from stepstats.formats.source import Source
from stepstats.trace.joining import concat, with_key
from stepstats.trace.model import Trace
from stepstats.trace.steps import back_to_back

FORMAT = profile.FORMAT

_CATEGORY = re.compile(rb'"cat"\s*:\s*"(Session|Node)"')
_NAME = re.compile(rb'"name"\s*:\s*"(model_loading_\w+|session_initialization|model_run)"')
_ADVICE = (
    "for edges and lifetimes, pass --model the file that ONNX Runtime writes to "
    "SessionOptions.optimized_model_filepath"
)

_Size = Annotated[int, Meta(ge=0, le=2**50)]
_Change = Annotated[int, Meta(ge=-(2**50), le=2**50)]
_Types = list[dict[str, list[_Size]]]


class _Arguments(Struct, omit_defaults=True, gc=False):
    op_name: str = ""
    provider: str = ""
    input_type_shape: _Types = []
    output_type_shape: _Types = []
    mem_in_use_peak: _Size | None = None
    mem_arena_held: _Size | None = None
    mem_bytes_in_use: _Size | None = None
    mem_bytes_requested_in_use: _Size | None = None
    mem_arena_held_delta: _Change | None = None
    mem_in_use_delta: _Change | None = None
    mem_requested_in_use_delta: _Change | None = None
    # Of a kernel.
    parent_name: str = ""
    stream: int | str = 0


class _Event(Struct, gc=False):
    ph: str
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    ts: Raw = Raw(b"")
    dur: Raw = Raw(b"")
    args: _Arguments | None = None


def recognises(source: Source) -> bool:
    head = source.head
    named = b'_kernel_time"' in head or _NAME.search(head)
    return json_events.is_json(head) and bool(named and _CATEGORY.search(head))


def read(source: Source, model: matching.Model | None = None) -> Trace:
    warnings: list[str] = []
    found = _decode(source, warnings)
    if not found and not warnings:
        raise source.nothing_recorded("run the session before end_profiling()")
    runs = profile.complete_runs(found, Context(), warnings)
    if model is None:
        warnings.append(f"a profile has no graph; {_ADVICE}")
        return back_to_back(profile.trace_without_graph(dict(enumerate(runs)), Context(), warnings))

    matching.name_nodes(model.graph, runs)
    traces, unmatched, reasons = [], {}, []
    for step, run in enumerate(runs):
        if reason := matching.mismatch(model.graph, run):
            unmatched[step] = run
            reasons.append(reason)
        else:
            trace = profile.trace_of_run(run, Context(graph=model.graph), warnings)
            traces.append(with_key(trace, step=pl.lit(step)))
    if unmatched:
        warnings.append(
            f"{model.path} is not the graph that ran in {len(unmatched)} of {len(runs)} runs "
            f"({reasons[0]}); {_ADVICE}"
        )
        # The model as it was exported still says which module a node came from.
        traces.append(profile.trace_without_graph(unmatched, Context(source=model.graph), warnings))
    return back_to_back(concat(traces))


def _decode(source: Source, warnings: list[str]) -> list[events.Event]:
    """The runs, executions and kernels whose times are possible."""
    batches = json_events.Events(source, _Event)
    found: list[events.Event] = []
    times = []
    for batch in batches:
        wanted = [event for event in batch if _is_wanted(event)]
        raw = [(bytes(event.ts), bytes(event.dur)) for event in wanted]
        times.append(pl.DataFrame(raw, {"ts": pl.Binary, "dur": pl.Binary}, orient="row"))
        found += (
            {"cat": event.cat, "name": event.name, "tid": event.tid}
            | {"args": {"op_name": "unknown"} | msgspec.to_builtins(event.args or _Arguments())}
            for event in wanted
        )
    warnings += batches.warnings
    spans = pl.concat(times).select(
        start_ns=json_events.time_ns(pl.col("ts")), duration_ns=json_events.time_ns(pl.col("dur"))
    )
    return [
        {**found[row], "ts": start_ns // 1000, "dur": duration_ns // 1000}
        for row, start_ns, duration_ns in clock.possible(spans.with_row_index(), warnings).rows()
    ]


def _is_wanted(event: _Event) -> bool:
    is_execution = event.cat == "Node" and event.name.endswith("_kernel_time")
    is_run = (event.cat, event.name) == ("Session", "model_run")
    return is_execution or is_run or event.cat == "Kernel"
