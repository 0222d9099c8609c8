"""What a step would gain if some of its calls took less time, by the replay that `whatif` uses."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from stepstats.analysis.findings.evidence import Replayed
from stepstats.analysis.measures import call_times, dependencies, limits, op_costs
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.analysis.measures.timed import Timed
from stepstats.dialects import inputs, remedies
from stepstats.trace import distinct, dtypes, intervals, units
from stepstats.trace.model import Trace, with_steps

# A replay is a Python loop, so it takes as many steps as have this many ops, and at least one.
MAX_OPS = 30_000
MIN_SAVING_NS = {"accelerator": 200_000, "host": 2_000_000}
# No kernel is much quicker than this, however little it does.
SHORTEST_KERNEL_NS = 2_000
UPPER_BOUND = "The gain is an upper bound, which no rerun on a GPU has checked."


class Gain(NamedTuple):
    saving_ns: int
    # Of the step.
    share: float
    evidence: Replayed

    @property
    def takes(self) -> str:
        """The calls' own time, which is more than the saving where other work hides it."""
        return units.share(self.evidence["time_ns"], self.evidence["step_ns"])


class Gains:
    """Some steps of the slowest rank. Its parts are made on first use, as most go unused."""

    def __init__(self, timed: Timed) -> None:
        self.trace = _sample(dependencies.slowest_rank(timed.trace)[0])
        self._times = timed.times if self.trace is timed.trace else StepTimes(self.trace)
        self.on_accelerator = op_costs.on_accelerator(self.trace)
        self.hardware = limits.Hardware(self.trace)
        self.steps = max(self.trace.ops["step"].drop_nulls().n_unique(), 1)

    @cached_property
    def remedies(self) -> remedies.Remedies:
        return remedies.of_runtime(self.trace.ops)

    @cached_property
    def timing(self) -> call_times.Timing:
        return call_times.timed(self.trace)

    @cached_property
    def calls(self) -> pl.DataFrame:
        """The model's calls with their ceilings, in the order of each thread or stream.

        `elements` is the size of a call's largest input. An optimizer's arithmetic is not the
        model's to change, and neither is a loader's.
        """
        calls = limits.rated(self.timing.calls, self.hardware, limits.Given())
        calls = calls.filter(~pl.col("phase").is_in(["optimizer", "data"]).fill_null(False))
        calls = self._with_elements(calls)
        return calls.sort("step", "device", "lane", "start_ns", "op_id").with_columns(
            thread=pl.struct("step", "device", "lane").rle_id()
        )

    def of_calls(self, calls: pl.DataFrame, min_share: float) -> Gain | None:
        """If each of `calls` took its `new_ns`. None unless that saves `min_share` of the step."""
        time_ns, new_ns = pl.col("time_ns"), pl.col("new_ns")
        calls = calls.filter(time_ns > 0)
        if not self.could_matter(calls.select((time_ns - new_ns).sum()).item(), min_share):
            return None
        ratios = np.ones(len(self.trace.ops) + 1)  # Row -1 is for the ops of no call.
        ratios[calls["op_id"].to_numpy()] = calls.select(new_ns / time_ns).to_series().to_numpy()
        kept = ratios[intervals.as_rows(self.timing.call_of)]
        return self.of_ops(kept, calls, min_share)

    def of_ops(self, kept: np.ndarray, calls: pl.DataFrame, min_share: float) -> Gain | None:
        """If a change to `calls` left each op of the trace only the `kept` part of its time."""
        saved_ns = self._unchanged_ns - self._graph.replay(1 / kept.clip(min=1e-12))
        if not self.could_matter(saved_ns, min_share):
            return None
        observed_ns = self._times.observed_ns
        by_op = calls.group_by("op").agg(pl.col("time_ns").sum()).sort("time_ns", "op")
        evidence = Replayed(
            rank=self.trace.steps["rank"][0],
            op=by_op["op"][-1],
            calls=round(len(calls) / self.steps),
            time_ns=int(calls["time_ns"].sum()) // self.steps,
            step_ns=observed_ns // self.steps,
            is_upper_bound=self.on_accelerator,
        )
        return Gain(saved_ns // self.steps, saved_ns / observed_ns, evidence)

    def could_matter(self, time_ns: float, min_share: float) -> bool:
        """Whether saving this much, in all the steps together, would be worth a finding."""
        least_ns = MIN_SAVING_NS["accelerator" if self.on_accelerator else "host"] * self.steps
        return time_ns >= max(min_share * self._times.observed_ns, least_ns)

    def place(self, calls: pl.DataFrame) -> tuple[str | None, str | None]:
        """The module and line at which these calls spend most time, going forward if they do."""
        forward = calls.filter(pl.col("phase").ne_missing("backward"))
        calls = forward if len(forward) else calls
        calls = calls.with_columns(module=self._modules.gather(calls["op_id"]))
        sums = calls.group_by("module", "line").agg(pl.col("time_ns").sum())
        module, line, _ = sums.sort(-pl.col("time_ns"), "module", "line").row(0)
        return module, line

    def _with_elements(self, calls: pl.DataFrame) -> pl.DataFrame:
        def largest(rows: pl.DataFrame) -> pl.DataFrame:
            counts = distinct.each(rows, elements=dtypes.element_count(pl.col("shape")))
            return counts.group_by(rows["op_id"]).max()

        if calls.drop_nulls("work")["input_shapes"].has_nulls():
            return calls.join(largest(self.trace.inputs), "op_id", "left")
        # The table of inputs is slow to build, and a model has few distinct shapes.
        shapes = calls["input_shapes"].unique().drop_nulls()
        sizes = largest(inputs.from_texts(shapes, None))
        sizes = sizes.select("elements", input_shapes=shapes.gather(sizes["op_id"]))
        return calls.join(sizes, on="input_shapes", how="left")

    @cached_property
    def _modules(self) -> pl.Series:
        return op_costs.folded_modules(self.trace.ops)

    @cached_property
    def _graph(self) -> dependencies.Graph:
        return dependencies.build(self.trace)

    @cached_property
    def _unchanged_ns(self) -> int:
        return self._graph.replay(np.ones(len(self.trace.ops)))


def _sample(trace: Trace) -> Trace:
    """The steps in the middle, since the first and the last are the likeliest to be odd."""
    steps = trace.steps.filter(pl.col("step").is_in(trace.ops["step"].unique().implode()))
    count = max(MAX_OPS * len(steps) // len(trace.ops), 1)
    if count >= len(steps):
        return trace
    return with_steps(trace, steps.sort("step").slice((len(steps) - count) // 2, count))
