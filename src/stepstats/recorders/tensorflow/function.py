"""Recording a tf.function or a Keras step: the real call is timed, then joined to its graph."""

import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import polars as pl
import tensorflow as tf
from tensorflow.python.eager import context

from stepstats.errors import StepstatsError
from stepstats.formats.xspace import planes
from stepstats.messages import ExecutorOpts
from stepstats.recorders.capture import Call, Capture, Captured
from stepstats.recorders.tensorflow import failure, kernels
from stepstats.recorders.tensorflow.calls import Calls, Dispatch
from stepstats.recorders.tensorflow.dataflow import Dataflow
from stepstats.recorders.tensorflow.optimised import Optimised, is_compiled, optimised
from stepstats.recorders.tensorflow.program import Program
from stepstats.trace.model import Trace, make_trace
from stepstats.trace.schema import Int, Text, conform

_COUNTER = "tf.config.experimental.get_memory_info"


class FunctionCapture(Capture):
    def __init__(self, opts: ExecutorOpts) -> None:
        super().__init__(opts)
        # By function, and the shapes and devices of its arguments.
        self._graphs: dict[tuple[Any, ...], Optimised] = {}

    def start(self, call: Call | None) -> None:
        assert call is not None
        if context.is_async() or not tf.executing_eagerly():
            raise StepstatsError("TensorFlow must be executing eagerly, and synchronously")
        self._model = getattr(call.target, "__self__", None)
        self._is_eager = _is_eager(call.target)
        self._profile: bytes | None = None
        self._peaks: dict[str, int] = {}
        with ExitStack() as started:
            if not self.warm_up:
                self._start_profiler(started)
            self._calls = Calls(
                eager_ops=self._is_eager and not self.warm_up, only_failures=self.warm_up
            )
            started.callback(self._calls.stop)
            self._started = started.pop_all()

    def stop(self) -> None:
        self._started.close()

    def collect(self) -> Captured:
        flow, graphs, warnings = self._flow()
        if flow.ops.is_empty():
            warnings.append("the step ran no TensorFlow kernels")
        captured = Captured(self._trace(flow.tables(), warnings))
        if self.opts.record_partition_graphs:
            for graph in graphs:
                payload = graph.graphs.SerializeToString()
                captured.message.function_graphs.add().ParseFromString(payload)
        return captured

    def is_out_of_memory(self, error: BaseException) -> bool:
        return failure.is_out_of_memory(error)

    def out_of_memory(self, error: BaseException) -> Trace:
        stated = failure.trace_of(error)
        flow, _, warnings = self._flow()
        ops, failures = flow.ops, stated.failures
        named = stated.ops.gather(failures["op_id"].drop_nulls())
        attempts = ops.filter(pl.col("kernel").is_in(named["node"].implode())).sort("start_ns")
        failed = attempts["id"][-1] if len(attempts) else None
        tables = flow.tables(failed, finished=False)
        if failed is not None:
            failures = failures.with_columns(op_id=failed, time_ns=ops["start_ns"][failed])
        elif len(named):
            named = named.with_columns(start_ns=ops["end_ns"].max() or 0)
            tables["ops"] = pl.concat([conform("ops", ops), conform("ops", flow.described(named))])
            failures = failures.with_columns(op_id=len(ops))
        device = failures["device"][0] or "CPU:0"
        allocator = failures["allocator"][0] or device.partition(":")[0].lower()
        tables["failures"] = failures.with_columns(
            device=pl.lit(device), allocator=pl.lit(allocator)
        )
        tables["allocations"] = tables["allocations"].with_columns(
            allocator=pl.when(device=device).then(pl.lit(allocator)).otherwise("allocator")
        )
        if self.warm_up:
            warnings = [
                "a warm-up step shows only what was held before it; record with skip=0 to see "
                "what its ops held"
            ]
        return self._trace(tables, warnings, complete=not self.warm_up)

    def _start_profiler(self, started: ExitStack) -> None:
        folder = started.enter_context(tempfile.TemporaryDirectory())
        for device in tf.config.list_logical_devices():
            name = device.name.rpartition("device:")[2]
            # Most CPU allocators keep no count.
            with suppress(ValueError):
                tf.config.experimental.get_memory_info(name)
                tf.config.experimental.reset_memory_stats(name)
                started.callback(self._read_counter, name)
        tf.profiler.experimental.start(folder)
        started.callback(self._stop_profiler, Path(folder))
        with tf.profiler.experimental.Trace(kernels.MARK):
            pass

    def _stop_profiler(self, folder: Path) -> None:
        time.sleep(0.001)  # The executor's threads end their events just after the call returns.
        tf.profiler.experimental.stop()
        (file,) = folder.rglob("*.xplane.pb")
        self._profile = file.read_bytes()

    def _read_counter(self, device: str) -> None:
        if peak_bytes := tf.config.experimental.get_memory_info(device)["peak"]:
            self._peaks[device] = peak_bytes

    def _flow(self) -> tuple[Dataflow, list[Optimised], list[str]]:
        # Taking them lets go of the step's arguments.
        dispatches, self._calls.dispatches = self._calls.dispatches, []
        if not self._is_eager:
            # Any earlier call was part of tracing: it gave new variables their first values.
            dispatches = dispatches[-1:]
        program = Program(_variable_names(self._model, dispatches))
        graphs: dict[str, Optimised] = {}
        warnings = []
        for index, dispatch in enumerate(dispatches):
            graph = None
            if dispatch.function and not is_compiled(dispatch):
                graph = graphs[dispatch.name] = self._graph(dispatch)
            program.add(index, dispatch, graph)
        ran = None
        if self._profile is not None:
            events = planes.decode(self._profile)
            ran = kernels.kernels(events)
            if events.events["name"].str.contains(kernels.COMPILING).any():
                warnings.append(
                    "XLA compiled during this step, which its time includes: use skip=1"
                )
        if self._calls.traced:
            warnings.append("a function was traced between this step's eager ops: use skip=1")
        return Dataflow(program, dispatches, ran), list(graphs.values()), warnings

    def _graph(self, call: Dispatch) -> Optimised:
        key = (call.name, *((value.shape, value.device) for value in call.inputs))
        if key not in self._graphs:
            # A function whose shapes keep changing must not fill the memory with graphs.
            if len(self._graphs) >= 16:
                self._graphs.clear()
            self._graphs[key] = optimised(call)
        return self._graphs[key]

    def _trace(
        self, tables: dict[str, pl.DataFrame], warnings: list[str], complete: bool = True
    ) -> Trace:
        ops, tensors = tables["ops"], tables["tensors"]
        gaps = []
        if (ops["op"] == "XlaLaunch").any():
            gaps.append(
                "XLA's ops have times, but no shapes, modules, FLOPs or memory: record with "
                "jit_compile=False to see those"
            )
        elif ops["parent"].is_not_null().any():
            gaps.append("ops of a function that was not inlined have no shapes, FLOPs or memory")
        is_unsized = pl.col("shape").is_null() & ~pl.col("dtype").is_in(["resource", "variant"])
        if unsized := len(tensors.filter(is_unsized)):
            gaps.append(
                f"{unsized} of {len(tensors)} tensors have shapes that depend on values, and "
                "count towards neither FLOPs nor memory"
            )
        if (ops["kind"] == "launch").any():
            warnings.append("only the launches of accelerator work are timed, not its kernels")
        peaks = pl.DataFrame(
            list(self._peaks.items()), {"device": Text, "counter_peak_bytes": Int}, orient="row"
        )
        allocators = (
            tables["allocations"]
            .select("allocator", "device")
            .unique(maintain_order=True)
            .join(peaks.with_columns(counter=pl.lit(_COUNTER)), on="device", how="left")
            .with_columns(inferred=True, baseline_known=complete and not gaps)
        )
        return make_trace("TensorFlow", [*warnings, *gaps], allocators=allocators, **tables)


def _is_eager(target: Any) -> bool:
    """Whether the step is anything more than one call of a traced function."""
    if tf.config.functions_run_eagerly():
        return True
    types = tf.types.experimental
    if isinstance(target, types.PolymorphicFunction | types.ConcreteFunction):
        return False
    return not target.__name__.endswith("_on_batch") or bool(target.__self__.run_eagerly)


def _variable_names(model: Any, dispatches: list[Dispatch]) -> dict[int, str]:
    """By the id of each variable's handle."""
    # A graph's public list raises if one of them has gone, though its handle still works.
    graphs = [call.function.graph for call in dispatches if call.function]
    variables = [reference() for graph in graphs for reference in graph._weak_variables]
    for owner in (model, getattr(model, "optimizer", None), *getattr(model, "metrics", ())):
        variables += [getattr(v, "value", v) for v in getattr(owner, "variables", ())]
    handles = ((getattr(v, "_handle", None), v) for v in variables)
    return {handle._id: v.name.partition(":")[0] for handle, v in handles if handle is not None}
