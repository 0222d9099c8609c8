"""When each step's work ended, which on an accelerator is long after the host has moved on."""

import polars as pl

from stepstats.trace import distinct
from stepstats.trace.model import Trace, changed
from stepstats.trace.schema import STEP_KEY, end_ns, is_work

# The phase of device work that was launched before the trace began. Its step is null.
EARLIER = "earlier"
# For one rank's steps in order: whether the row before is the step just before.
follows_previous = pl.col("step").diff() == 1


def enclosing(spans: pl.DataFrame) -> pl.DataFrame:
    """Per rank and step in order, the first `start_ns` and the last `end_ns`."""
    spans = spans.select(*STEP_KEY, "start_ns", "end_ns")
    return distinct.extremes(spans, STEP_KEY, least=["start_ns"]).sort(STEP_KEY)


def with_work_end(trace: Trace) -> pl.DataFrame:
    """`steps` with `work_end_ns`: the end of its last op or kernel, or with neither its own end."""
    ends = trace.ops.select(*STEP_KEY, work_end_ns=pl.when(is_work).then(end_ns))
    last = distinct.extremes(ends, STEP_KEY)
    return trace.steps.join(last, on=STEP_KEY, how="left", maintain_order="left").with_columns(
        pl.col("work_end_ns").fill_null(pl.col("end_ns"))
    )


def back_to_back(trace: Trace) -> Trace:
    """Fill `previous_end_ns` for steps that ran under one profiler, with no pause between.

    A step follows the one of its rank whose number is one less. Any other keeps what it has.
    """
    # A step with no kernels can end while those of an earlier one still run.
    reached_ns = pl.col("work_end_ns").cum_max().shift()
    previous_end_ns = pl.when(follows_previous).then(reached_ns).otherwise("previous_end_ns")
    steps = with_work_end(trace).with_columns(previous_end_ns=previous_end_ns.over("rank"))
    return changed(trace, steps=steps.drop("work_end_ns"))
