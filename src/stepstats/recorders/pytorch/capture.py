"""Recording a PyTorch step: the profiler, the census and the frames, joined into a Trace."""

import os
import threading
from contextlib import ExitStack, suppress
from typing import Any

import polars as pl

from stepstats.formats import pytorch_ops
from stepstats.recorders.capture import Call, Capture, Captured
from stepstats.recorders.faults import faults_as_warnings
from stepstats.recorders.pytorch import buffers, dataflow, internals, names
from stepstats.recorders.pytorch.census import SIGHTING_COLUMNS, Census
from stepstats.recorders.pytorch.frames import Frames
from stepstats.trace.model import make_trace
from stepstats.trace.schema import is_host

_SKEW_NS = 1000
_DISPLACED = "a debugger or tracer started during the step, so it has no modules or lines"


class TorchCapture(Capture):
    def start(self, call: Call | None) -> None:
        self._profiler = internals.Profiler()
        self._census = census = Census()
        self._frames = Frames(census)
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

    def run(self, call: Call) -> Any:
        result = call()
        with faults_as_warnings("the shapes of the step's results are not recorded"):
            self._census.look_at(result)
        return result

    def stop(self) -> None:
        self._undo.close()

    def collect(self) -> Captured:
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
            [_DISPLACED] if frames.displaced else [],
            ops=ops,
            allocations=allocations,
            allocators=allocators,
            tensors=tensors,
            edges=edges,
        )
        return Captured(trace)

    def _placed_in_source(self, events: pl.DataFrame, module_names: dict[int, str]) -> pl.DataFrame:
        """Add the `module` and `line` that Python was in."""
        # Just inside the op, so that a small difference between the two clocks does not matter.
        inside_ns = pl.col("start_ns") + (pl.col("duration_ns") // 2).clip(upper_bound=_SKEW_NS)
        events = events.with_columns(step=0, time_ns=inside_ns).sort("time_ns", maintain_order=True)
        for changes in (self._frames.lines(), self._frames.modules(module_names)):
            events = events.join_asof(changes.sort("time_ns", maintain_order=True), on="time_ns")
        followed = is_host & (pl.col("lane") == self._lane) & (not self._frames.displaced)
        return events.with_columns(
            pl.when(followed).then(name).alias(name) for name in ("module", "line")
        ).sort("start_ns", -pl.col("duration_ns"), maintain_order=True)


_running: dict[int, TorchCapture] = {}


def _stop_in_forked_child() -> None:
    if capture := _running.pop(threading.get_ident(), None):
        with suppress(Exception):
            capture._frames.stop()
            capture._profiler.stop_in_forked_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_forked_child)
