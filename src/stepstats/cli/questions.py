"""The commands that answer a question about a trace. Each is a thin call of one function."""

from typing import Annotated

import typer

import stepstats
from stepstats.cli.common import AsJson, Rank, Step, TracePath, deliver

SCREEN_ROWS = 20


def summary(
    trace: TracePath, step: Step = None, rank: Rank = None, as_json: AsJson = False
) -> None:
    """Where the time and the memory went, on one screen."""
    deliver(stepstats.summary(stepstats.load(trace, step=step, rank=rank)), "summary", as_json)


def top(
    trace: TracePath,
    by: Annotated[str, typer.Option(help="op, node, module, phase, line or kernel.")] = "op",
    limit: Annotated[
        int | None,
        typer.Option(min=0, help=f"Rows to show; 0 is all. By default {SCREEN_ROWS}, in JSON all."),
    ] = None,
    step: Step = None,
    rank: Rank = None,
    as_json: AsJson = False,
) -> None:
    """What took the time, worst first."""
    if limit is None:
        limit = 0 if as_json else SCREEN_ROWS
    loaded = stepstats.load(trace, step=step, rank=rank)
    deliver(stepstats.top(loaded, by, limit=limit), "top", as_json)


def memory(trace: TracePath, step: Step = None, rank: Rank = None, as_json: AsJson = False) -> None:
    """What held the memory at its peak."""
    deliver(stepstats.memory(stepstats.load(trace, step=step, rank=rank)), "memory", as_json)
