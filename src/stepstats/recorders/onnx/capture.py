"""InferenceSession.run. The user's call runs untouched, and is then repeated on a profiled twin."""

import re
from contextlib import suppress
from dataclasses import replace

import polars as pl

from stepstats.errors import StepstatsError
from stepstats.formats.onnx.events import Execution, Run, is_run, placement, runs_of
from stepstats.formats.onnx.graph import as_graph_def
from stepstats.formats.onnx.profile import Failure, read_profile, trace_of_run
from stepstats.recorders import probe
from stepstats.recorders.capture import Call, Capture, Captured
from stepstats.recorders.onnx import room, twin
from stepstats.trace.model import Trace

# The first run plans one block for all its tensors, and the second is the first to touch it.
_RUNS = 3
_METHODS = ("run", "run_with_ort_values")
_OUT_OF_MEMORY = re.compile(
    r"Failed to allocate memory|Available memory of \d+ is smaller|bad.alloc|out of memory"
)
_REQUEST = re.compile(r"(?:requested buffer of size|requested bytes of) (\d+)")
_FAILED_NODE = re.compile(r"while running (\S+) node\. Name:'(.*?)' Status Message")


class OnnxCapture(Capture):
    collects_late = True
    _call: Call

    def start(self, call: Call | None) -> None:
        assert call is not None
        if call.target.__name__ not in _METHODS:
            raise StepstatsError(f"of a session's methods, only {' and '.join(_METHODS)} record")
        self._call, self._limit_bytes = call, room.address_limit_bytes()

    def collect(self) -> Captured:
        call = self._call
        del self._call  # It holds the user's session and feeds.
        replay = twin.replay(call, _RUNS)
        if replay.error:
            raise replay.error
        probe_ns = probe.time_ns()
        starts = [event["ts"] for event in replay.events if is_run(event)]
        if len(starts) < _RUNS:
            raise StepstatsError("the run has more ops than ONNX Runtime's profiler keeps")
        context = replay.context
        last_run = [event for event in replay.events if event["ts"] >= starts[-1]]
        captured = Captured(read_profile(last_run, context), probe_ns=probe_ns)
        if self.opts.record_partition_graphs and context.graph:
            graphs = captured.message.function_graphs.add()
            if context.source:
                graphs.pre_optimization_graph.CopyFrom(as_graph_def(context.source))
            if context.graph is not context.source:
                graphs.post_optimization_graph.CopyFrom(as_graph_def(context.graph))
        return captured

    def is_out_of_memory(self, error: BaseException) -> bool:
        from_runtime = type(error).__module__.startswith("onnxruntime") or isinstance(
            error, RuntimeError
        )
        return isinstance(error, MemoryError) or (
            from_runtime and _OUT_OF_MEMORY.search(str(error)) is not None
        )

    def out_of_memory(self, error: BaseException) -> Trace:
        call, message = self._call, str(error).strip() or type(error).__name__
        request = _REQUEST.search(message)
        failure = Failure(int(request[1]) if request else None, message)
        warnings = ["ONNX Runtime names no holders or source lines: these come from its graph"]
        if request is None:
            warnings.append("ONNX Runtime did not say how much it asked for")
        room.release_arenas(call)
        with suppress(Exception):  # There may be no room for a twin.
            replay = twin.replay(call, 1, room.limited_to(room.left_under(self._limit_bytes)))
            (run,), _ = runs_of(replay.events, replay.context.origin_ns, replay.context.device_ids)
            if (row := _failed_row(run, message, replay.error)) is not None:
                # The twin's op may have got its memory, which the user's did not.
                run.executions[row:] = [
                    replace(
                        run.executions[row],
                        listed_outputs=[],
                        arena_peak_bytes=None,
                        arena_held_bytes=None,
                    )
                ]
                run.end_ns = max(execution.end_ns for execution in run.executions)
                return trace_of_run(run, replay.context, warnings, failure)
        return _without_replay(call, failure, warnings)


def _failed_row(run: Run, message: str, replay_error: Exception | None) -> int | None:
    """The execution in the twin's run that failed in the user's, if the twin got so far."""
    nodes = _FAILED_NODE.findall(message)
    if not nodes or not run.executions:
        return None
    op, name = nodes[-1]  # A Loop's error quotes that of the op inside it.
    rows = [
        row for row, one in enumerate(run.executions) if one.op == op and name in ("", one.name)
    ]
    same_request = _REQUEST.findall(str(replay_error)) == _REQUEST.findall(message)
    if replay_error and same_request and rows[-1:] == [len(run.executions) - 1]:
        return rows[-1]
    if replay_error and not name:
        return None  # The op of that type that failed may be one that the twin never reached.
    return rows[0] if len(rows) == 1 and run.executions[rows[0]].parent is None else None


def _without_replay(call: Call, failure: Failure, warnings: list[str]) -> Trace:
    """The failed op, the weights and the feeds."""
    source = None
    with suppress(Exception):
        source = twin.source_graph(twin.session_of(call))
    context = twin.context_of(call, source)
    run = Run(0, 0)
    gap = "a second session did not reach the failure, so the step's ops and tensors are unknown"
    held = trace_of_run(run, context, [*warnings, gap], failure)
    if not (nodes := _FAILED_NODE.findall(failure.message)):
        return held
    op, name = nodes[-1]
    provider = twin.session_of(call).get_providers()[0]
    run.executions.append(
        Execution(name or op, op, placement(provider, context.device_ids), "0", 0, 0, [], [])
    )
    failed = trace_of_run(run, replace(context, graph=None), (), failure)
    ops = failed.ops.with_columns(input_shapes=pl.lit(None, pl.String))
    return replace(held, ops=ops, failures=failed.failures)
