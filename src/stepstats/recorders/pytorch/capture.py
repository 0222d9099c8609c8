"""Recording a PyTorch step: the profiler, the census and the frames, joined into a Trace."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import polars as pl
import torch

from stepstats.errors import StepstatsError
from stepstats.formats import pytorch_memory, pytorch_ops
from stepstats.messages import ExecutorOpts
from stepstats.recorders.capture import Call, Capture, Captured
from stepstats.recorders.faults import faults_as_warnings
from stepstats.recorders.pytorch import buffers, compiled, dataflow, internals, names
from stepstats.recorders.pytorch.census import SIGHTING_COLUMNS, Census
from stepstats.recorders.pytorch.frames import Frames
from stepstats.recorders.pytorch.workers import Workers
from stepstats.trace.model import Trace, make_trace
from stepstats.trace.schema import end_ns, is_host

_SKEW_NS = 1000
_SHORTAGE = re.compile(r"can't allocate memory|not enough memory|out of memory|bad_alloc")
_REQUEST = re.compile(r"[Tt]ried to allocate ([\d.]+) (bytes|KiB|MiB|GiB)")
_UNIT_BYTES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_PREFETCHED = (
    "the DataLoader's workers could not be paused while steps were saved, so waiting for input, "
    "and the step, can be longer than recorded; num_workers=0 shows what loading costs"
)
_DISPLACED = "a debugger or tracer started during the step, so it has no modules or lines"


class TorchCapture(Capture):
    collects_late = True

    def __init__(self, opts: ExecutorOpts) -> None:
        super().__init__(opts)
        self._workers = Workers()

    @contextmanager
    def outside_step(self) -> Iterator[None]:
        # The step's bounds leave out the time that pausing and waking take.
        self._end_ns: int | None = time.time_ns()
        with self._workers.paused():
            yield
        self._start_ns = time.time_ns()

    def start(self, call: Call | None) -> None:
        self._census = census = Census()
        self._profiler = internals.Profiler(not self.warm_up, census.profilers())
        self._frames = Frames(census, self._make_way)
        self._made_way = False
        self._lane = f"thread {threading.get_native_id()}"
        if call:
            census.look_at((call.args, call.kwargs), "input")
        with ExitStack() as undo:
            undo.callback(census.look_at_state)
            self._profiler.start()
            undo.callback(self._profiler.stop)
            undo.callback(census.stop)
            self._frames.start()
            undo.callback(self._frames.stop)
            _running[threading.get_ident()] = self
            undo.callback(_running.pop, threading.get_ident())
            self._undo = undo.pop_all()
        self._end_ns = None

    def run(self, call: Call) -> Any:
        result = call()
        with faults_as_warnings("the shapes of the step's results are not recorded"):
            self._census.look_at(result)
        return result

    def stop(self) -> None:
        self._end_ns = self._end_ns or time.time_ns()
        self._undo.close()

    def _make_way(self) -> None:
        """Two profilers at once spoil each other's events, and the second to stop raises."""
        self._made_way = True
        self.stop()

    def collect(self) -> Captured:
        trace, ops = self._trace(None)
        if ops.is_empty():
            raise StepstatsError("no PyTorch op ran; for another runtime, pass its own callable")
        captured = Captured(trace)
        if self.opts.record_partition_graphs:
            with faults_as_warnings("the graphs of compiled code are not recorded"):
                captured.message.function_graphs.extend(compiled.function_graphs(ops))
        return captured

    def is_out_of_memory(self, error: BaseException) -> bool:
        # On the CPU it is a plain RuntimeError.
        told = isinstance(error, RuntimeError) and bool(_SHORTAGE.search(str(error)))
        return told or isinstance(error, MemoryError | torch.OutOfMemoryError)

    def out_of_memory(self, error: BaseException) -> Trace:
        return self._trace(error)[0]

    def _trace(self, error: BaseException | None) -> tuple[Trace, pl.DataFrame]:
        if self._made_way:
            raise StepstatsError("another PyTorch profiler started during it, and only one can run")
        events, census, frames = self._profiler.events(), self._census, self._frames
        existing = [module for ref in census.modules if (module := ref()) is not None]
        module_names, parameters = names.name_modules(
            [*existing, *frames.called.values()], frames.called
        )
        frames.called.clear()
        ops = pytorch_ops.to_ops(self._placed_in_source(events.ops, module_names))

        op_ids = ops.filter(pl.col("kind").is_in(["op", "range"])).select("external_id", op_id="id")
        inputs, memory = (
            rows.join(
                op_ids.unique("external_id"), on="external_id", how="left", maintain_order="left"
            )
            for rows in (events.inputs, events.memory)
        )
        sightings = pl.DataFrame(census.sightings, schema=SIGHTING_COLUMNS, orient="row")
        allocations, allocators = buffers.to_tables(
            ops, memory, census.held(), sightings, parameters
        )
        tensors, edges = dataflow.to_tables(ops, inputs.drop_nulls("op_id"), allocations, sightings)
        trace = make_trace(
            "RunMetadata",
            [_DISPLACED] * frames.displaced + [_PREFETCHED] * self._workers.got_ahead,
            steps=pl.DataFrame({"start_ns": [self._start_ns], "end_ns": [self._end_ns]}),
            ops=ops,
            allocations=allocations,
            allocators=allocators,
            tensors=tensors,
            edges=edges,
            failures=_failure(error, events.shortage, ops) if error else pl.DataFrame(),
        )
        return trace, ops

    def _placed_in_source(self, events: pl.DataFrame, module_names: dict[int, str]) -> pl.DataFrame:
        """Add the `module`, `line` and `gap_module` that Python was in."""
        # Just inside the op, so that a small difference between the two clocks does not matter.
        inside_ns = pl.col("start_ns") + (pl.col("duration_ns") // 2).clip(upper_bound=_SKEW_NS)
        events = events.with_columns(step=0, time_ns=inside_ns).sort("time_ns", maintain_order=True)
        modules = self._frames.modules(module_names).sort("time_ns", maintain_order=True)
        for changes in (self._frames.lines().sort("time_ns", maintain_order=True), modules):
            events = events.join_asof(changes, on="time_ns")
        events = events.sort("start_ns", -pl.col("duration_ns"), maintain_order=True)
        followed = is_host & (pl.col("lane") == self._lane) & (not self._frames.displaced)

        # If one stretch of Python fills most of a gap between ops, it covers the gap's middle.
        idle_since_ns = pl.when(followed & (pl.col("kind") == "op")).then(end_ns).cum_max()
        gap_ns = pl.col("start_ns") - idle_since_ns.forward_fill().shift()
        middle_ns = events.select(pl.when(gap_ns > 0).then(pl.col("start_ns") - gap_ns // 2))[:, 0]
        changed = modules["time_ns"].search_sorted(middle_ns.fill_null(0), side="right")
        gap_module = pl.concat([modules["module"].clear(1), modules["module"]]).gather(changed)
        return events.with_columns(gap_module=gap_module).with_columns(
            pl.when(followed).then(name).alias(name) for name in ("module", "line", "gap_module")
        )


def _failure(
    error: BaseException, shortage: tuple[int | None, int] | None, ops: pl.DataFrame
) -> pl.DataFrame:
    message = str(error)
    request, gpu = _REQUEST.search(message), re.search(r"\bGPU (\d+)", message)
    device = (
        f"GPU:{gpu[1] if gpu else torch.cuda.current_device()}"
        if gpu or "CUDA" in message
        else "CPU:0"
    )
    number, time_ns = shortage or (None, None)
    inner = ops.filter(
        pl.col("kind").is_in(["op", "range"]), pl.col("external_id").eq_missing(number)
    )["id"]
    row = {
        "device": device,
        "requested_bytes": round(float(request[1]) * _UNIT_BYTES[request[2]]) if request else None,
        "op_id": next(iter(pytorch_ops.allocating_ops(ops, inner)), None),
        "time_ns": time_ns,
        "message": message,
    }
    return pl.DataFrame([row]).with_columns(
        allocator=pytorch_memory.allocator_name(pl.col("device"))
    )


_running: dict[int, TorchCapture] = {}


def _stop_in_forked_child() -> None:
    if capture := _running.pop(threading.get_ident(), None):
        with suppress(Exception):
            capture._frames.stop()
            capture._profiler.stop_in_forked_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_forked_child)
