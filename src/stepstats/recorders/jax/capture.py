"""One call of a jitted function: times from JAX's profiler, all else from the compiled program."""

import time
from typing import Any

import jax
import polars as pl

from stepstats.formats.xspace import planes
from stepstats.messages import ExecutorOpts
from stepstats.recorders.capture import Call, Capture, Captured
from stepstats.recorders.jax import buffers, failure, timeline
from stepstats.recorders.jax.hlo import Module
from stepstats.recorders.jax.program import Program
from stepstats.trace.model import Trace, make_trace


class JaxCapture(Capture):
    def __init__(self, opts: ExecutorOpts) -> None:
        super().__init__(opts)
        self._session: Any = None
        self._failed: tuple[Call, Any] | None = None
        self._latest_program: Program | None = None

    def start(self, call: Call | None) -> None:
        self._failed = None
        if self.warm_up or call is None:
            return
        # The call finds both in JAX's caches, so it neither traces nor compiles again.
        self._lowered, self._compiled = _compile(call)
        jax.block_until_ready((call.args, call.kwargs))
        self._session = _start_profiler()
        self._start_ns = time.time_ns()

    def run(self, call: Call) -> Any:
        result = None
        try:
            result = call()
            # JAX returns before the work is done, and only waiting shows that memory ran out.
            jax.block_until_ready(result)
            return result
        except Exception as error:
            if self.is_out_of_memory(error):
                self._failed = call, result
            raise

    def stop(self) -> None:
        self._end_ns = time.time_ns()
        session, self._session = self._session, None
        if session is not None:
            self._profile: bytes = session.stop()

    def collect(self) -> Captured:
        program, profile = self._program(self._compiled), planes.decode(self._profile)
        ops = timeline.to_ops(profile, program)
        warnings = list(profile.warnings)
        if unknown := ops["instruction"].null_count():
            warnings.append(f"{unknown} ops are not in the compiled program, and have only times")
        if ops.is_empty():
            warnings.append("the call ran no ops")
        steps = pl.DataFrame({"start_ns": [self._start_ns], "end_ns": [self._end_ns]})
        tables = buffers.to_tables(ops, program)
        captured = Captured(make_trace("jax", warnings, steps=steps, ops=ops, **tables))
        if self.opts.record_partition_graphs:
            graphs = captured.message.function_graphs.add()
            graphs.post_optimization_graph.CopyFrom(program.module.graph())
            if self._lowered is not None:
                before = self._lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
                graphs.pre_optimization_graph.CopyFrom(Module(before).graph())
        return captured

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError) or (
            isinstance(error, RuntimeError | ValueError)
            and any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory"))
        )

    def out_of_memory(self, error: BaseException) -> Trace:
        (call, result), self._failed = self._failed or (None, None), None
        # Python's own MemoryError comes from tracing or compiling, which would fail again.
        if call is None or isinstance(error, MemoryError):
            return failure.to_trace(str(error), None, ())
        try:
            program = self._program(_compile(call)[1])
        except (RuntimeError, MemoryError):
            program = None
        return failure.to_trace(str(error), program, (call.args, call.kwargs, result))

    def _program(self, compiled: Any) -> Program:
        latest = self._latest_program
        if latest is None or latest.executable is not compiled.runtime_executable():
            latest = self._latest_program = Program(compiled)
        return latest


def _compile(call: Call) -> tuple[Any, Any]:
    """The function before and after compiling. One that came compiled has no before."""
    target: Any = call.target
    if isinstance(target, jax.stages.Compiled):
        return None, target
    lowered = target.lower(*call.args, **call.kwargs)
    return lowered, lowered.compile()


def _start_profiler() -> Any:
    # The public start_trace gives its result only as files, and converts them to JSON on the way.
    from jaxlib._profiler import ProfilerSession  # type: ignore[import-not-found]

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    return ProfilerSession(options)
