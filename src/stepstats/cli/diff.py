"""`stepstats diff`."""

import sys
from pathlib import Path
from typing import Annotated

import stepstats
from stepstats.cli.common import AsJson, Kind, Limit, Rank, Step, deliver, emit, rows_to_show, tell
from stepstats.cli.parsing import Argument, Option
from stepstats.errors import StepstatsError

SCREENFUL = 15


def diff(
    base: Annotated[Path, Argument(metavar="BASE", help="The trace before the change.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The trace after it.")],
    by: Annotated[str, Option(help="module, op, node or kind.")] = "module",
    fail_over: Annotated[
        list[str] | None,
        Option(
            metavar="BUDGET",
            help="Exit 1 over a rise (time=10%, memory=+50MiB) or a total (time=120ms, "
            "memory=8GiB). Repeatable.",
        ),
    ] = None,
    markdown: Annotated[
        bool, Option("--markdown", help="Print Markdown, for a pull request.")
    ] = False,
    limit: Limit = None,
    step: Step = None,
    rank: Rank = None,
    kind: Kind = None,
    as_json: AsJson = False,
) -> None:
    """What got slower or larger between two traces, worst first."""
    from stepstats.views.diff import as_markdown

    if markdown and as_json:
        raise StepstatsError("choose one of --markdown and --json")
    budgets = _budgets(fail_over or [])
    traces = (stepstats.load(path, step=step, rank=rank, kind=kind) for path in (base, new))
    answer = stepstats.diff(*traces, by=by, fail_over=budgets)
    if shown := rows_to_show(limit, SCREENFUL, as_json):
        answer["omitted_rows"] = len(answer["rows"][shown:])
        del answer["rows"][shown:]
    if markdown:
        emit(as_markdown(answer))
    else:
        deliver(answer, "diff", as_json)
    exceeded = [budget for budget in answer["budgets"] if budget["exceeded"]]
    for budget in exceeded:
        tell(budget["reason"])
    if exceeded:
        sys.exit(1)


def _budgets(texts: list[str]) -> dict[str, list[str]]:
    budgets: dict[str, list[str]] = {}
    for text in texts:
        name, _, limit = text.partition("=")
        budgets.setdefault(name, []).append(limit)
    return budgets
