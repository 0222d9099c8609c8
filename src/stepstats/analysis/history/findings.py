"""The findings about a whole run. docs/methods/history.md has the methods and thresholds."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from stepstats.analysis.findings import MAX_FINDINGS
from stepstats.analysis.findings.finding import Finding, Ranked
from stepstats.analysis.history import growth, no_exit, slowdown, stalls, steps, straggler
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.errors import StepstatsError
from stepstats.trace.model import Trace, with_steps
from stepstats.trace.run_log import RunLog
from stepstats.trace.schema import step_kind


def logs_of(trace: Trace, warnings: list[str]) -> Iterator[RunLog]:
    """One at a time, as each can be large. One that cannot be read is only a warning."""
    for _, read in sorted(trace._logs.items()):
        try:
            yield read()
        except StepstatsError as error:
            warnings.append(f"left out {error}")


class Judge:
    """It is shown each rank's log, and keeps only the little that the findings need."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        # The ranks that have enough comparable steps.
        self.judged: set[int] = set()
        self._kinds: set[str] = set()
        self._growing: list[growth.Growing] = []
        self._ended: list[no_exit.Ended] = []
        # These are by kind of step.
        self._slower: dict[str, list[slowdown.Slower]] = defaultdict(list)
        self._stalls: dict[str, list[Ranked]] = defaultdict(list)
        self._paces: dict[str, list[straggler.Pace]] = defaultdict(list)
        # The rank and first step of the last window that `--when-slower` opened.
        self._triggered: dict[str, tuple[int, int]] = {}
        self._recorded_step_ns = cache(self._first_step_ns)

    def see(self, log: RunLog) -> None:
        self._kinds.update(steps.kinds_in(log))
        growing = growth.in_log(log)
        self._growing += growing
        self._ended += filter(None, [no_exit.in_log(log, growing)])
        for own in steps.by_kind(log):
            self.judged.add(log.rank)
            self._slower[own.kind] += filter(None, [slowdown.in_steps(own)])
            recorded_ns = self._recorded_step_ns(own.kind) if own.runs_ahead else None
            self._stalls[own.kind] += filter(None, [stalls.in_steps(own, recorded_ns)])
            if len(self._trace._logs) > 1:
                self._paces[own.kind].append(straggler.pace_of(own))
        for window in log.windows:
            first = self._trace.steps.filter(rank=log.rank, step=window["first_step"])
            if window["reason"] == "slower" and len(first):
                self._triggered[first.select(step_kind).item()] = log.rank, window["first_step"]

    def findings(self) -> list[Finding]:
        trace = self._trace
        found: list[Ranked | None] = [*growth.findings(trace, self._growing)]
        found += [slowdown.finding(trace, slower) for slower in self._slower.values() if slower]
        found += [
            slowdown.of_a_window(trace, rank, kind, step)
            for kind, (rank, step) in self._triggered.items()
            if not self._slower[kind]
        ]
        # One rank's stall holds up the others, and only its own log knows the cause.
        found += [max(own, key=_clarity) for own in self._stalls.values() if own]
        found += map(straggler.among, self._paces.values())
        if self._ended:
            found.append(no_exit.finding(self._ended, len(trace._logs) > 1))
        ranked = sorted(filter(None, found), key=lambda each: -each.share)
        is_mixed = len(self._kinds - {"compile"}) > 1
        return [(each if is_mixed else each.of_kind(None)).finding for each in ranked]

    def _first_step_ns(self, kind: str) -> int | None:
        recorded = self._trace.steps.filter(step_kind == kind)
        return StepTimes(with_steps(self._trace, recorded)).step_ns if len(recorded) else None


def _clarity(stall: Ranked) -> tuple[bool, float]:
    return stall.finding["evidence"].get("cause") not in (None, "waiting"), stall.share


def with_the_runs(trace: Trace, of_steps: list[Finding]) -> tuple[list[Finding], list[str]]:
    """The whole run's findings, then the recorded steps' as far as there is room, and warnings."""
    warnings: list[str] = []
    judge = Judge(trace)
    for log in logs_of(trace, warnings):
        judge.see(log)
    found = judge.findings()
    told = {_leak(finding) for finding in found} - {None}
    others = [finding for finding in of_steps if _leak(finding) not in told]
    return found + others[: max(MAX_FINDINGS - len(found), 0)], warnings


def _leak(finding: Finding) -> object:
    """The device on which a finding says that tensors pile up."""
    is_of_tensors = finding["evidence"].get("where") not in ("workers", "outside_runtime")
    return (
        finding["evidence"].get("device") if finding["kind"] == "growth" and is_of_tensors else None
    )
