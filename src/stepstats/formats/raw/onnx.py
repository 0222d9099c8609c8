"""The steps of an ONNX Runtime window, from the profiles and graphs that capture left."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import polars as pl

from stepstats.dialects.onnx.providers import placement
from stepstats.dialects.onnx.tensors import TensorType, dtype_of_name
from stepstats.formats.onnx import naming
from stepstats.formats.onnx.events import Event, Execution, Run, is_run
from stepstats.formats.onnx.graph import Graph, as_graph_def, graph_of, parse_model
from stepstats.formats.onnx.profile import Context, Failure, complete_runs, trace_of_run
from stepstats.formats.raw.sidecar import Built, RawWindow
from stepstats.trace.model import Trace, changed

# What the window noted about one step.
_Facts = dict[str, Any]

_ON_THREADS = "a session's runs on other threads, without the time between them"
_REQUEST = re.compile(r"(?:requested buffer of size|requested bytes of) (\d+)")
_FAILED_NODE = re.compile(r"while running (\S+) node\. Name:'(.*?)' Status Message")


def build(window: RawWindow) -> Iterator[Built]:
    observed = {int(number): facts for number, facts in window.observed["steps"].items()}
    profiles = _Profiles(window)
    # Between the calls of a server's threads lies a wait for requests, or another call.
    is_loop = all(facts["on_main_thread"] for facts in observed.values())
    of_all = _about_sessions({step.number: observed.get(step.number) for step in window.steps})
    for step in window.steps:
        if (facts := observed.get(step.number)) is None:
            continue  # Capture has warned that it is lost.
        run = profiles.run_of(facts)
        context = _context(window, facts, run)
        if step.error:
            yield Built(step, _failed(run, context, facts, step.error))
        elif run:
            trace = trace_of_run(run, context, [*facts["warnings"], *of_all])
            before = observed.get(step.number - 1, {})
            # A twin's times say nothing of the job's pace.
            is_paced = is_loop and "span" in facts and "span" in before
            if is_paced and (previous := profiles.run_of(before)):
                steps = trace.steps.with_columns(previous_end_ns=previous.work_end_ns)
                trace = changed(trace, steps=steps)
            if not facts["on_main_thread"] and "span" in facts:
                step.boundary = _ON_THREADS
            built = Built(step, trace)
            if window.plan.record_partition_graphs and context.graph:
                graphs = built.message.function_graphs.add()
                if context.source:
                    graphs.pre_optimization_graph.CopyFrom(as_graph_def(context.source))
                if context.graph is not context.source:
                    graphs.post_optimization_graph.CopyFrom(as_graph_def(context.graph))
            yield built


def _about_sessions(observed: dict[int, _Facts | None]) -> list[str]:
    by_model: dict[str | None, list[str]] = defaultdict(list)
    for number, facts in observed.items():
        if facts:
            by_model[facts.get("source")].append(str(number))
    if len(by_model) < 2:
        return []
    groups = "; ".join(
        ", ".join(steps[:3]) + ", …" * (len(steps) > 3) for steps in by_model.values()
    )
    return [
        f"the steps are runs of {len(by_model)} different models (steps {groups}), so times per "
        "step mix them and a peak leaves out the other models; --step chooses one run"
    ]


class _Profiles:
    """Reads each file once, however many steps are in it."""

    def __init__(self, window: RawWindow) -> None:
        self._folder = window.folder
        self._runs: dict[str, list[Run]] = {}

    def run_of(self, facts: _Facts) -> Run | None:
        if "profile" not in facts:
            return None
        if facts["profile"] not in self._runs:
            self._runs[facts["profile"]] = self._read(facts)
        runs = self._runs[facts["profile"]]
        if (span := facts.get("span")) is None:
            return runs[-1] if runs else None
        start_ns, end_ns = (facts["origin_ns"] + 1000 * span[k] for k in ("start_us", "end_us"))
        # The last, since a call of `run_async` may first wait for others on the same thread.
        for row in reversed(range(bisect_right(runs, end_ns, key=lambda run: run.start_ns))):
            if runs[row].start_ns < start_ns:
                break
            if runs[row].thread == str(span["thread"]):
                return runs[row]
        return None

    def _read(self, facts: _Facts) -> list[Run]:
        # ONNX Runtime writes names as they are, with any control characters.
        events = json.loads((self._folder / facts["profile"]).read_bytes(), strict=False)
        if not any(map(is_run, events)):
            return []
        context = Context(
            device_ids=facts["device_ids"],
            origin_ns=facts["origin_ns"],
            is_sequential=facts["is_sequential"],
        )
        return complete_runs([*events, *_unfinished(events, context.is_sequential)], context, [])


def _unfinished(events: list[Event], is_sequential: bool) -> Iterator[Event]:
    """Old versions have no event for an op that failed, only the marker before it."""
    by_thread: dict[object, dict[str, Event]] = defaultdict(dict)
    for event in events:
        begun = by_thread[event["tid"] if is_sequential else None]
        name, _, marker = event["name"].rpartition("_fence_")
        if marker == "before":
            begun[name] = event
        elif event["name"].endswith("_kernel_time"):
            begun.pop(event["name"].removesuffix("_kernel_time"), None)
        elif is_run(event):
            for name, start in begun.items():
                duration_us = event["ts"] + event["dur"] - start["ts"]
                yield {**start, "name": f"{name}_kernel_time", "dur": duration_us}
            begun.clear()


def _context(window: RawWindow, facts: _Facts, run: Run | None) -> Context:
    def read(key: str) -> Graph | None:
        name = facts.get(key)
        return graph_of(parse_model((window.folder / name).read_bytes()).graph) if name else None

    source = read("source")
    # Without the optimised graph, the nodes that no optimiser touched still have their edges.
    graph = read("graph") or source
    if graph and run:
        naming.name_as_profiled(graph, source, run, facts["runs_in_saved_order"])
        if "span" in facts:
            naming.rename_by_dataflow(graph, run)
    feeds = {
        name: TensorType(dtype_of_name(dtype), tuple(shape))
        for name, (dtype, shape) in facts["feeds"].items()
    }
    return Context(graph, source, feeds, facts["device_ids"])


def _failed(run: Run | None, context: Context, facts: _Facts, message: str) -> Trace:
    request = _REQUEST.search(message)
    failure = Failure(int(request[1]) if request else None, message)
    warnings = ["ONNX Runtime names no holders or source lines: these come from its graph"]
    if request is None:
        warnings.append("ONNX Runtime did not say how much it asked for")
    is_own = "span" in facts
    row = _failed_row(run, message, message if is_own else facts["twin_error"]) if run else None
    if run is None or row is None:
        cause = (
            "the profile has no op that failed"
            if is_own
            else "a second session did not reach the failure"
        )
        warnings.append(f"{cause}, so the step's ops and tensors are unknown")
        return _without_run(replace(context, graph=context.source), failure, warnings)
    # A twin's op may have got its memory, which the user's did not.
    failed = replace(
        run.executions[row], listed_outputs=[], arena_peak_bytes=None, arena_held_bytes=None
    )
    executions = [*run.executions[:row], failed]
    run = Run(run.start_ns, max(one.end_ns for one in executions), executions)
    return trace_of_run(run, context, [*warnings, *facts["warnings"]], failure)


def _failed_row(run: Run, message: str, run_error: str | None) -> int | None:
    """The execution that failed with `message`, if this run, which may be a twin's, got so far."""
    nodes = _FAILED_NODE.findall(message)
    if not nodes or not run.executions:
        return None
    op, name = nodes[-1]  # A Loop's error quotes that of the op inside it.
    rows = [
        row for row, one in enumerate(run.executions) if one.op == op and name in ("", one.name)
    ]
    same_request = _REQUEST.findall(run_error or "") == _REQUEST.findall(message)
    if run_error and same_request and rows[-1:] == [len(run.executions) - 1]:
        return rows[-1]
    if run_error and not name:
        return None  # The op of that type that failed may be one that the twin never reached.
    return rows[0] if len(rows) == 1 and run.executions[rows[0]].parent is None else None


def _without_run(context: Context, failure: Failure, warnings: list[str]) -> Trace:
    """The failed op, the weights and the feeds."""
    run = Run(0, 0)
    held = trace_of_run(run, context, warnings, failure)
    if not (nodes := _FAILED_NODE.findall(failure.message)):
        return held
    op, name = nodes[-1]
    first_provider = next(iter(context.device_ids))
    run.executions.append(
        Execution(name or op, op, placement(first_provider, context.device_ids), "0", 0, 0, [], [])
    )
    failed = trace_of_run(run, replace(context, graph=None), (), failure)
    ops = failed.ops.with_columns(input_shapes=pl.lit(None, pl.String))
    return changed(held, ops=ops, failures=failed.failures)
