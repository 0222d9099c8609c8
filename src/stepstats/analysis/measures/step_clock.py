"""The clock of `path` and `whatif`, which stops between steps."""

import numpy as np
import polars as pl

from stepstats.analysis.measures.op_costs import on_accelerator
from stepstats.analysis.measures.step_times import StepTimes, op_spans
from stepstats.trace import intervals
from stepstats.trace.intervals import Ints
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, is_host


class StepClock:
    """For one rank, a clock that runs from each step's first op to its last.

    Steps on an accelerator are timed from end to end instead, if it is known when the one before
    the first ended. The host's time between them may hide behind kernels or not, and a change to
    the kernels decides which.
    """

    def __init__(self, trace: Trace) -> None:
        times = StepTimes(trace)
        spans, behind_ns = times.ran.select("start_ns", "end_ns"), None
        has_ops = pl.col("step").is_in(times.ran["step"].implode())
        if on_accelerator(trace):
            steps = times.queued.filter(has_ops)
            behind_ns = steps["behind_ns"][0]
        if behind_ns is not None:
            periods = times.periods.filter(has_ops).drop_nulls("behind_ns").select(spans.columns)
            lead = pl.DataFrame({"start_ns": _host_began_ns(trace, steps), "end_ns": behind_ns})
            spans = pl.concat([spans, periods, lead])
        spans = intervals.merged(spans)
        self._starts_ns = spans["start_ns"].to_numpy()
        self._lengths_ns = spans.select(intervals.length_ns).to_series().to_numpy()
        # What the clock read when the accelerator finished the work from before the first step.
        self.behind_ns = 0 if behind_ns is None else int(self.read(np.array([behind_ns]))[0])

    def read(self, times_ns: Ints) -> Ints:
        starts, lengths = self._starts_ns, self._lengths_ns
        if not len(starts):
            return np.zeros(len(times_ns), np.int64)
        span = np.maximum(np.searchsorted(starts, times_ns, side="right") - 1, 0)
        inside = np.clip(times_ns - starts[span], 0, lengths[span])
        readings: Ints = (np.cumsum(lengths) - lengths)[span] + inside
        return readings


def _host_began_ns(trace: Trace, steps: pl.DataFrame) -> int:
    """When the host ended the step before the first, if it took as long as usual between them."""
    on_host = op_spans(
        trace.ops.select(*STEP_KEY, "kind", "start_ns", "duration_ns").filter(is_host)
    )
    on_host = on_host.join(steps.select("step", "series"), on="step", maintain_order="left")
    between_ns = (pl.col("start_ns") - pl.col("end_ns").shift()).over("series")
    began_ns = pl.col("start_ns").min() - between_ns.median().cast(pl.Int64)
    return int(on_host.select(pl.min_horizontal(began_ns, steps["start_ns"][0])).item())
