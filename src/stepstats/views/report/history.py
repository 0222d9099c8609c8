"""The History view's data: each rank's run in stretches, and a way into each recorded window."""

from typing import TypedDict

from stepstats.analysis.findings.finding import Finding
from stepstats.analysis.history import STRETCHES, RankRun, with_table
from stepstats.trace import units
from stepstats.trace.model import Trace
from stepstats.trace.run_log import Window
from stepstats.views import history as words
from stepstats.views.report.leads import Lead, lead

MAX_RANKS = 16
# For one rank, and for all of them together.
MAX_STRETCHES, MAX_ALL_STRETCHES = 2000, 16_000
MAX_OPENED_WINDOWS = 10


class ShownWindow(Window):
    """`lead` goes to one of its steps. It is null if the report has no room for that."""

    cause: str
    lead: Lead | None


class ShownRun(RankRun):
    headline: str
    windows: list[ShownWindow]


class WholeRun(TypedDict):
    """The first of `runs` is the one that opens."""

    runs: list[ShownRun]
    findings: list[Finding]
    verdict: str


def of(trace: Trace, thinned: list[str]) -> WholeRun | None:
    if not trace._logs:
        return None
    points = max(min(MAX_STRETCHES, MAX_ALL_STRETCHES // len(trace._logs)), STRETCHES)
    answer, _ = with_table(trace, limit=1, points=points)
    if not answer["has_log"]:
        return None
    blamed = [finding["evidence"]["rank"] for finding in answer["findings"]]
    runs = sorted(answer["ranks"], key=lambda run: [*blamed, run["rank"]].index(run["rank"]))
    if runs[MAX_RANKS:]:
        thinned.append(f"History has {MAX_RANKS} of {units.count(len(runs), 'rank')}")
    shown = [
        ShownRun(
            **run,
            headline=words.headline(run),
            windows=[
                ShownWindow(**window, cause=words.cause(window) or "the start", lead=None)
                for window in answer["windows"]
                if window["rank"] == run["rank"]
            ],
        )
        for run in runs[:MAX_RANKS]
    ]
    _add_leads(trace, shown)
    return {"runs": shown, "findings": answer["findings"], "verdict": words.verdict(answer)}


def leads(whole: WholeRun | None) -> list[Lead]:
    windows = (window for run in (whole["runs"] if whole else []) for window in run["windows"])
    return [window["lead"] for window in windows if window["lead"]]


def _add_leads(trace: Trace, runs: list[ShownRun]) -> None:
    """To the middle step of each window, as far as there is room: the first, then the latest."""
    recorded = set(trace.steps.select("rank", "step").rows())
    windows = [window for run in runs for window in run["windows"][:1] + run["windows"][:0:-1]]
    room = MAX_OPENED_WINDOWS
    for window in windows:
        numbers = range(window["first_step"], window["last_step"] + 1)
        own = sorted(step for rank, step in recorded if rank == window["rank"] and step in numbers)
        if own and room:
            window["lead"], room = lead("timeline", window["rank"], own[len(own) // 2]), room - 1
