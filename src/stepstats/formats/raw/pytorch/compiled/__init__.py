"""What torch.compile did in a window. docs/runtimes/torch-compile.md has the method."""

from contextlib import suppress
from functools import cached_property

import polars as pl

from stepstats.capture.window import Step
from stepstats.dialects.pytorch import compiler
from stepstats.formats.raw.pytorch.compiled import graphs, interruptions
from stepstats.formats.raw.pytorch.compiled.inside import Inside
from stepstats.formats.raw.pytorch.observed import Observed
from stepstats.formats.raw.sidecar import RawWindow
from stepstats.messages import RunMetadata
from stepstats.trace.schema import conform

_UNDIVIDED = "some compiled code is not divided among its modules, since {}"


class Compiled:
    """The builder passes its tables through the first three methods, in that order."""

    def __init__(self, window: RawWindow, observed: Observed) -> None:
        self._window, self._observed = window, observed
        self._stored = window.observed.get("compiled")
        self._inside = Inside(window, observed) if self._stored else None

    def with_kernels(self, events: pl.DataFrame) -> pl.DataFrame:
        """With an event for each fused kernel on the CPU, which the profiler does not report."""
        return self._inside.with_kernels(events) if self._inside else events

    def placed(self, ops: pl.DataFrame) -> pl.DataFrame:
        """With the `module` and `line` of the ops inside compiled graphs."""
        ops = compiler.outside_the_model(ops)
        return self._inside.placed(ops) if self._inside else ops

    def with_makers(self, allocations: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
        """With each buffer that a compiled graph allocates given to the op that fills it."""
        return self._inside.with_makers(allocations, ops) if self._inside else allocations

    @property
    def warnings(self) -> list[str]:
        return list(map(_UNDIVIDED.format, sorted(self._inside.faults))) if self._inside else []

    def interruptions(self, step: Step, ops: pl.DataFrame) -> pl.DataFrame:
        if not self._stored:
            return conform("interruptions")
        return interruptions.of_step(self._window, step, ops, self._lines)

    @cached_property
    def _lines(self) -> pl.DataFrame:
        return self._observed.lines()

    def message(self, step: Step, ops: pl.DataFrame) -> RunMetadata:
        """With the graphs of the regions that ran in the step."""
        message = RunMetadata()
        if self._stored and self._window.plan.record_partition_graphs and not step.error:
            before = {name: region["code"] for name, region in self._stored["regions"].items()}
            after = {one["key"]: one["graph"] for one in self._stored["graphs"]}
            after.pop("None", None)  # Every graph that is not cached has this key.
            with suppress(SyntaxError):  # Inductor prints some graphs as what is not quite Python.
                message.function_graphs.extend(graphs.function_graphs(ops, before, after))
        return message
