"""Some steps, with the measures of time that several parts of a summary share."""

from functools import cached_property

import polars as pl

from stepstats.analysis.measures import idle, op_costs
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.trace.model import Trace


class Timed:
    def __init__(self, trace: Trace, *, has_kernels: bool) -> None:
        """`has_kernels` is false where an accelerator's work is missing from the trace."""
        self.trace, self.has_kernels = trace, has_kernels
        self.times = StepTimes(trace)

    def part(self, trace: Trace) -> "Timed":
        """For some of these steps."""
        return self if trace is self.trace else Timed(trace, has_kernels=self.has_kernels)

    @cached_property
    def costs(self) -> pl.DataFrame:
        return op_costs.per_op(self.trace)

    @cached_property
    def gaps(self) -> pl.DataFrame | None:
        """When each accelerator was idle, and why. None where kernels are missing."""
        return idle.idle_gaps(self.trace, self.times.observed) if self.has_kernels else None
