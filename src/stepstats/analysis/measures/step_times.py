"""How long steps take. docs/methods/time.md defines each measure.

An accelerator runs behind its host, so steps overlap: the host begins one while the device still
runs the last. What a step adds to the run is the time from the end of the last to its own end.
"""

from functools import cached_property
from typing import TypedDict, cast

import polars as pl

from stepstats.trace import distinct, intervals, units
from stepstats.trace.intervals import length_ns
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, Int, end_ns, is_device_work, step_kind
from stepstats.trace.steps import enclosing, follows_previous, with_work_end

# A step's first kernel was queued behind earlier work if it waited at least this long after its
# launch, and for at least this share of the time since the step began.
MIN_QUEUED_NS, MIN_QUEUED_SHARE = 1_000_000, 0.05
# A lone step gets a warning if that wait was this share of it.
MIN_WARNED_SHARE = 0.1
# This many steps get one if their mean is this far above their median.
MIN_UNEVEN_STEPS, MAX_MEAN_OVER_MEDIAN = 10, 2
_start, _end, _previous_end = pl.col("start_ns"), pl.col("end_ns"), pl.col("previous_end_ns")
_SPAN = [*STEP_KEY, "start_ns", "end_ns"]


class StepKind(TypedDict):
    kind: str
    count: int
    step_ns: int


def op_spans(ops: pl.DataFrame) -> pl.DataFrame:
    """Per rank and step, the first op's start and the last op's end."""
    ops = ops.select(*STEP_KEY, "kind", "start_ns", end_ns).filter(pl.col("kind") != "wait")
    return enclosing(ops).drop_nulls("step")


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
        return enclosing(self._marked_and_ran)

    @cached_property
    def queued(self) -> pl.DataFrame:
        """`bounds`, and how each step stands to the work from before it.

        `series` numbers the runs of steps that have no pause between them. `behind_ns` is when the
        earlier work ended, or null if that is unknown. `queued_until_ns` is when the step's first
        kernel began, if it had to wait long after its launch. `ahead_ns` is that, or when the work
        from before the trace ended, where the trace has some.
        """
        ops = self._trace.ops
        works = ops.select(
            *STEP_KEY, did_work=((pl.col("kind") == "op") | is_device_work).cast(Int)
        )
        did_work = distinct.extremes(works, STEP_KEY).cast({"did_work": pl.Boolean})
        steps = (
            with_work_end(self._trace)
            .select(*STEP_KEY, "previous_end_ns", "work_end_ns")
            .join(self.bounds, on=STEP_KEY)
            .join(did_work, on=STEP_KEY, how="left")
            .join(_first_launched(ops), on=STEP_KEY, how="left")
            .sort(STEP_KEY)
        )
        steps = steps.with_columns(_earlier_end_ns(ops, steps))
        continues = (follows_previous & _previous_end.is_not_null()).over("rank")
        steps = steps.with_columns(series=(~continues.fill_null(False)).cum_sum())
        # A profiler that starts in mid-run finds the device still busy with earlier steps. No end
        # is recorded for those, so the wait of the first kernel stands in for it.
        least_ns = (MIN_QUEUED_SHARE * (pl.col("first_ns") - _start)).clip(MIN_QUEUED_NS)
        steps = steps.with_columns(
            queued_until_ns=pl.when(pl.col("queued_ns") > least_ns).then("first_ns")
        )
        steps = steps.with_columns(ahead_ns=pl.coalesce("earlier_end_ns", "queued_until_ns"))
        is_lone = pl.len().over("series") == 1
        return steps.with_columns(
            pl.col("did_work").fill_null(False),
            behind_ns=pl.coalesce(_previous_end, pl.when(~is_lone).then("ahead_ns")),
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
        # On the host, a step with a window to itself overlaps no other, so its length is as good.
        is_timed |= (pl.len().over("series") == 1) & pl.col("first_ns").is_null()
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
    def warnings(self) -> list[str]:
        """What a reader needs to know to square `step_ns` with the other times."""
        if not self.kinds:
            return []
        return [*self._of_earlier_work(), *self._of_queueing(), *self._of_uneven_steps()]

    def _of_earlier_work(self) -> list[str]:
        if not (count := self._trace.ops["step"].null_count()):
            return []
        return [
            f"work that was launched before the trace began ({count:,} of its kernels and copies) "
            "counts in a device's busy time, and in no step"
        ]

    def _of_uneven_steps(self) -> list[str]:
        main = self.kinds[0]
        steps = self.periods.join(self._worked.filter(kind=main["kind"]), STEP_KEY, "semi")
        steps = steps.group_by("step").agg(length_ns.max()).sort("length_ns", "step")
        mean_ns = int(steps["length_ns"].sum()) // len(steps)
        if len(steps) < MIN_UNEVEN_STEPS or mean_ns <= MAX_MEAN_OVER_MEDIAN * main["step_ns"]:
            return []
        step, longest_ns = steps.row(-1)
        return [
            f"the steps are uneven: their mean is {units.duration(mean_ns)}, and step {step} took "
            f"{units.duration(longest_ns)}; the step time is a median, but shares and savings "
            "are of all the time; --step shows one step"
        ]

    def _of_queueing(self) -> list[str]:
        """Where `step_ns` is a step's own length, that can include a long wait in the queue."""
        steps = self.timed.filter(_previous_end.is_null(), kind=self.kinds[0]["kind"])
        waited_ns = pl.col("ahead_ns").fill_null(_start) - _start
        steps = steps.select(length_ns, waited_ns=waited_ns).sort("length_ns")
        if steps.is_empty():
            return []
        step_ns, ahead_ns = steps.row(len(steps) // 2)
        if ahead_ns < max(MIN_QUEUED_NS, MIN_WARNED_SHARE * step_ns):
            return []
        return [
            f"the step's first {units.duration(ahead_ns)} passed before the device got to it, "
            "most likely behind earlier work; in a long run, a step may add only the other "
            f"{units.duration(step_ns - ahead_ns)}, and a trace of more steps would tell"
        ]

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


def _earlier_end_ns(ops: pl.DataFrame, steps: pl.DataFrame) -> pl.Series:
    """For each of `steps`, when the work from before the trace ended, if that was in the step."""
    ends = pl.repeat(None, len(steps), dtype=pl.Int64, eager=True).alias("earlier_end_ns")
    if not ops["step"].has_nulls():
        return ends
    earlier = ops.filter(pl.col("step").is_null()).select("rank", earlier_end_ns=end_ns)
    # One trace can join several windows, each with earlier work of its own.
    found = (
        steps.with_row_index()
        .sort("work_end_ns")
        .join_asof(
            earlier.sort("earlier_end_ns"),
            left_on="work_end_ns",
            right_on="earlier_end_ns",
            by="rank",
            check_sortedness=False,
        )
    )
    found = found.filter(pl.col("earlier_end_ns") > _start)
    return ends.scatter(found["index"], found["earlier_end_ns"])


def _first_launched(ops: pl.DataFrame) -> pl.DataFrame:
    """Of each step's first device work with a launch, `first_ns`, and `queued_ns` before that."""
    rows = ops.select(is_device_work & pl.col("parent").is_not_null()).to_series().arg_true()
    work = ops.select(*STEP_KEY, "parent", first_ns=_start)[rows]
    # Only a row that starts before the one above it can be the first, or one that opens a step.
    opens = pl.any_horizontal(pl.col(STEP_KEY).ne_missing(pl.col(STEP_KEY).shift()))
    work = work.filter(opens | (pl.col("first_ns").diff() < 0))
    launches = ops.select("start_ns", "duration_ns")[work["parent"]].select(end_ns)
    work = work.with_columns(queued_ns=work["first_ns"] - launches["end_ns"])
    first = pl.col("first_ns", "queued_ns").get(pl.col("first_ns").arg_min())
    return work.group_by(STEP_KEY).agg(first)
