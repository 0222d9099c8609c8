"""The whole run, from its log. docs/methods/history.md says how it is judged."""

from typing import TypedDict, cast

import polars as pl

from stepstats.analysis.findings.finding import Finding
from stepstats.analysis.findings.growth import with_window
from stepstats.analysis.history import stretches
from stepstats.analysis.history.findings import Judge, logs_of
from stepstats.analysis.history.stretches import Stretch
from stepstats.analysis.measures import peaks
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.errors import StepstatsError
from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.run_log import LOG_COLUMNS, ONLY_A_LOG, Ending, RunLog, Window
from stepstats.trace.schema import STEP_KEY, Int, step_kind

NO_LOG = (
    "there is no log of the whole run, so these are only the steps that were recorded in full; "
    "`stepstats record` keeps a log of a script or a command, unless it is given --no-history"
)
STRETCHES = 120


class Step(TypedDict):
    """A step is `disturbed` if it holds work of ours, and then no finding rests on it."""

    rank: int
    step: int
    kind: str
    duration_ns: int
    input_ns: int | None
    gc_ns: int | None
    cpu_ns: int | None
    queued_ns: int | None
    allocated_bytes: int | None
    reserved_bytes: int | None
    peak_bytes: int | None
    rss_bytes: int | None
    workers_rss_bytes: int | None
    disturbed: bool


class LoggedKind(TypedDict):
    """The median and the mean leave out disturbed steps, unless all are."""

    kind: str
    count: int
    step_ns: int
    mean_ns: int


class RankRun(TypedDict):
    """One rank's run. The kind that took most of its time comes first."""

    rank: int
    steps: int
    elapsed_ns: int | None
    step_kinds: list[LoggedKind]
    # The device whose counters the log has.
    device: str | None
    ending: Ending
    # Whether it has enough comparable steps for findings about time.
    is_judged: bool
    stretches: list[Stretch]


class Overview(TypedDict):
    has_log: bool
    ranks: list[RankRun]
    windows: list[Window]
    omitted_steps: int
    findings: list[Finding]
    warnings: list[str]


class History(Overview):
    steps: list[Step]


def history(trace: Trace, *, kind: str | None = None, limit: int = 0) -> History:
    """Every step of the run, how it ended, and what went wrong on the way.

    With a `kind`, only those steps are listed. A `limit` keeps only each rank's last so many.
    """
    overview, steps = with_table(trace, kind=kind, limit=limit)
    return {**overview, "steps": cast(list[Step], steps.to_dicts())}


def with_table(
    trace: Trace, *, kind: str | None = None, limit: int = 0, points: int = STRETCHES
) -> tuple[Overview, pl.DataFrame]:
    """As `history`, but with the steps as a table, and up to `points` stretches for each rank."""
    if limit < 0:
        raise StepstatsError("the limit must be zero, for every step, or more")
    warnings: list[str] = []
    judge, kinds = Judge(trace), {}
    runs, tables, windows = [], [], []

    def add(log: RunLog) -> None:
        kinds.update(dict.fromkeys(log.steps["kind"].unique(maintain_order=True)))
        steps = log.steps if kind is None else log.steps.filter(kind=kind)
        runs.append(_run(log, steps, points, log.rank in judge.judged))
        shown = (steps.tail(limit) if limit else steps).with_columns(rank=pl.lit(log.rank, Int))
        tables.append(shown.select(list(Step.__annotations__)))
        windows.extend(log.windows)
        warnings.extend(log.warnings)

    for log in logs_of(trace, warnings):
        judge.see(log)
        add(log)
    if not (has_log := bool(runs)):
        if trace.steps.is_empty():
            raise StepstatsError(warnings[0].removeprefix("left out ") if warnings else NO_LOG)
        warnings.append(NO_LOG)
        for log in _of_recorded_steps(trace):
            add(log)
    if kind is not None and kind not in kinds:
        raise StepstatsError(
            f"there is no step of kind {kind!r}: the run has {', '.join(kinds) or 'no step yet'}"
        )
    overview: Overview = {
        "has_log": has_log,
        "ranks": runs,
        "windows": windows,
        "omitted_steps": sum(run["steps"] for run in runs) - sum(map(len, tables)),
        "findings": [
            one for one in judge.findings() if kind is None or one["step_kind"] in (None, kind)
        ],
        # With no step recorded in full, the trace's warning only points here.
        "warnings": list(
            dict.fromkeys([*(w for w in trace.warnings if w != ONLY_A_LOG), *warnings])
        ),
    }
    return overview, pl.concat(tables)


def _run(log: RunLog, steps: pl.DataFrame, points: int, is_judged: bool) -> RankRun:
    kinds = stretches.kinds(steps)
    span = log.steps.select(
        pl.col("end_ns").last() - pl.col("end_ns").first() + pl.col("duration_ns").first()
    )
    return {
        "rank": log.rank,
        "steps": len(steps),
        "elapsed_ns": span.item(),
        "step_kinds": cast(list[LoggedKind], kinds.to_dicts()),
        "device": log.devices[-1].name if log.devices else None,
        "ending": log.ending,
        "is_judged": is_judged,
        "stretches": stretches.of(steps, kinds["kind"][0], points) if len(steps) else [],
    }


def _of_recorded_steps(trace: Trace) -> list[RunLog]:
    """What stands in for the logs of a trace that has none."""
    highest = peaks.scarcest_first(peaks.by_step(trace)).unique(STEP_KEY, keep="first")
    steps = (
        StepTimes(trace)
        .periods.select(*STEP_KEY, "end_ns", duration_ns=intervals.length_ns)
        .join(trace.steps.select(*STEP_KEY, step_kind), on=STEP_KEY)
        .join(highest.select(*STEP_KEY, "peak_bytes"), on=STEP_KEY, how="left")
        .join(with_window(trace.steps), on=STEP_KEY)
        .with_columns(disturbed=True)
        .sort(STEP_KEY)
    )
    if steps.is_empty():
        raise StepstatsError("the trace has neither a log of its run nor a step with a time")
    steps = pl.concat([pl.DataFrame(schema=LOG_COLUMNS), steps], how="diagonal_relaxed")
    ending = Ending(state="unknown", cause=None, signal=None, status=None, out_of_memory=None)
    logs = []
    for (rank,), own in steps.group_by("rank", maintain_order=True):
        bounds = own.group_by("window", maintain_order=True).agg(
            rank=rank, reason=None, first_step=pl.col("step").min(), last_step=pl.col("step").max()
        )
        windows = cast(list[Window], bounds.drop("window").to_dicts())
        logs.append(RunLog(rank, 1, "", False, own, windows, [], ending, []))
    return logs
