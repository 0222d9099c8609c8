"""How long steps take. docs/methods/time.md defines each measure.

An accelerator runs behind its host, so steps overlap: the host begins one while the device still
runs the last. What a step adds to the run is the time from the end of the last to its own end.
"""

from functools import cached_property
from typing import TypedDict, cast

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.intervals import length_ns
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, end_ns, is_device_work, step_kind
from stepstats.trace.steps import follows_previous, with_work_end

# A step's first kernel was queued behind earlier work if it waited at least this long after its
# launch, and for at least this share of the time since the step began.
MIN_QUEUED_NS, MIN_QUEUED_SHARE = 1_000_000, 0.05
_start, _end, _previous_end = pl.col("start_ns"), pl.col("end_ns"), pl.col("previous_end_ns")
_SPAN = [*STEP_KEY, "start_ns", "end_ns"]


class StepKind(TypedDict):
    kind: str
    count: int
    step_ns: int


def op_spans(ops: pl.DataFrame) -> pl.DataFrame:
    """Per rank and step, the first op's start and the last op's end."""
    ops = ops.select(*STEP_KEY, "kind", "start_ns", end_ns).filter(pl.col("kind") != "wait")
    return _enclosing(ops)


class StepTimes:
    """Every way in which a trace's steps are timed. Each is worked out on first use.

    The tables have `rank`, `start_ns` and `end_ns`, and all but `observed` have a row per step.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @cached_property
    def ran(self) -> pl.DataFrame:
        """From the first op's start to the last op's end. A step with no ops is absent."""
        return op_spans(self._trace.ops)

    @cached_property
    def bounds(self) -> pl.DataFrame:
        """What encloses a step's markers and its ops, since kernels can run past the markers."""
        return _enclosing(self._marked_and_ran)

    @cached_property
    def queued(self) -> pl.DataFrame:
        """`bounds`, and how each step stands to the work from before it.

        `series` numbers the runs of steps that have no pause between them. `behind_ns` is when the
        earlier work ended, or null if that is unknown. `queued_until_ns` is when the step's first
        kernel began, if it had to wait long after its launch.
        """
        ops = self._trace.ops
        did_work = ops.group_by(STEP_KEY).agg(
            did_work=((pl.col("kind") == "op") | is_device_work).any()
        )
        steps = (
            with_work_end(self._trace)
            .select(*STEP_KEY, "previous_end_ns", "work_end_ns")
            .join(self.bounds, on=STEP_KEY)
            .join(did_work, on=STEP_KEY, how="left")
            .join(_first_launched(ops), on=STEP_KEY, how="left")
            .sort(STEP_KEY)
        )
        continues = (follows_previous & _previous_end.is_not_null()).over("rank")
        steps = steps.with_columns(series=(~continues.fill_null(False)).cum_sum())
        # A profiler that starts in mid-run finds the device still busy with earlier steps. No end
        # is recorded for those, so the wait of the first kernel stands in for it.
        least_ns = (MIN_QUEUED_SHARE * (pl.col("first_ns") - _start)).clip(MIN_QUEUED_NS)
        steps = steps.with_columns(
            queued_until_ns=pl.when(pl.col("queued_ns") > least_ns).then("first_ns")
        )
        is_lone = pl.len().over("series") == 1
        return steps.with_columns(
            pl.col("did_work").fill_null(False),
            behind_ns=pl.coalesce(_previous_end, pl.when(~is_lone).then("queued_until_ns")),
        )

    @cached_property
    def periods(self) -> pl.DataFrame:
        """From the end of the step before to a step's own end, or else its `bounds`."""
        return self.queued.with_columns(_period(pl.col("behind_ns")))

    @cached_property
    def exclusive(self) -> pl.DataFrame:
        """The `bounds` of steps with ops, less the time that a device spent on the step before."""
        start_ns = pl.max_horizontal("start_ns", "behind_ns")
        return self.queued.join(self.ran, on=STEP_KEY, how="semi").select(
            *STEP_KEY, start_ns=start_ns, end_ns=pl.max_horizontal("end_ns", start_ns)
        )

    @cached_property
    def observed(self) -> pl.DataFrame:
        """The period of each series of steps, taken as one. Shares of time are shares of these.

        It includes the time between steps, and not that in which a device still ran earlier steps.
        """
        series = self.queued.group_by("rank", "series", maintain_order=True).agg(
            pl.col("behind_ns", "queued_until_ns").first(),
            _start.min(),
            pl.col("end_ns", "work_end_ns").max(),
        )
        return series.select("rank", "queued_until_ns", *_period(pl.col("behind_ns")))

    @cached_property
    def observed_ns(self) -> int:
        return _covered_ns(self.observed)

    @cached_property
    def timed(self) -> pl.DataFrame:
        """The periods that `step_ns` is the median of, with each step's `kind`."""
        return self._worked.filter("is_timed")

    @cached_property
    def _worked(self) -> pl.DataFrame:
        steps = self.queued.join(self._trace.steps.select(*STEP_KEY, step_kind), on=STEP_KEY)
        # A profiler that is stopped just after a step marks one more, in which nothing is run.
        if steps["did_work"].any():
            steps = steps.filter("did_work")
        # A first step can only be timed by its own length, so it counts only if all steps must.
        is_timed = _previous_end.is_not_null() | _previous_end.is_null().all().over("kind", "rank")
        return steps.with_columns(*_period(_previous_end), is_timed=is_timed)

    @cached_property
    def kinds(self) -> list[StepKind]:
        """The kind that takes most of the time comes first. Compiling is never that, unless alone.

        A kind's `step_ns` is its median period, on the slowest rank.
        """
        if self.ran.is_empty():
            return []
        kinds = (
            self._worked.group_by("kind", "rank")
            .agg("step", step_ns=length_ns.filter(pl.col("is_timed")).median())
            .group_by("kind")
            .agg(
                count=pl.col("step").explode(empty_as_null=False).n_unique(),
                step_ns=pl.col("step_ns").max().round().cast(pl.Int64),
            )
            .sort(pl.col("kind") == "compile", -pl.col("step_ns") * pl.col("count"), "kind")
        )
        return cast(list[StepKind], kinds.to_dicts())

    @property
    def step_ns(self) -> int | None:
        """What one more step of the main kind would add to the run."""
        return self.kinds[0]["step_ns"] if self.kinds else None

    @property
    def wall_ns(self) -> int | None:
        """The sum of `ran`. Ranks run side by side, so each step counts as on its slowest."""
        longest = self.ran.group_by("step").agg(length_ns.max())["length_ns"]
        return int(longest.sum()) if len(longest) else None

    @property
    def elapsed_ns(self) -> int | None:
        """The time that markers or ops cover on the slowest rank."""
        return _covered_ns(self._marked_and_ran) if len(self.ran) else None

    @property
    def _marked_and_ran(self) -> pl.DataFrame:
        return pl.concat([self._trace.steps.select(_SPAN), self.ran]).drop_nulls()


def _enclosing(spans: pl.DataFrame) -> pl.DataFrame:
    return spans.group_by(STEP_KEY).agg(_start.min(), _end.max()).sort(STEP_KEY)


def _period(behind_ns: pl.Expr) -> list[pl.Expr]:
    """A new start and end: from `behind_ns` to the end of the work, where the former is known."""
    last_ns = pl.max_horizontal("work_end_ns", behind_ns)
    return [
        pl.coalesce(behind_ns, _start).alias("start_ns"),
        pl.when(behind_ns.is_null()).then(_end).otherwise(last_ns).alias("end_ns"),
    ]


def _covered_ns(spans: pl.DataFrame) -> int:
    """The time that `spans` cover on the slowest rank. Where they overlap, it counts once."""
    return max(intervals.union_ns(spans, ["rank"])["union_ns"], default=0)


def _first_launched(ops: pl.DataFrame) -> pl.DataFrame:
    """Of each step's first device work with a launch, `first_ns`, and `queued_ns` before that."""
    queued_ns = _start - end_ns.gather("parent")
    work = ops.select(*STEP_KEY, "kind", first_ns=_start, queued_ns=queued_ns)
    first = pl.col("first_ns", "queued_ns").get(pl.col("first_ns").arg_min())
    return work.filter(is_device_work).drop_nulls("queued_ns").group_by(STEP_KEY).agg(first)
