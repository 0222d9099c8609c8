"""The commands that answer a question about a trace. Each is a thin call of one function."""

from typing import Annotated

import stepstats
from stepstats.cli.common import (
    AsJson,
    Kind,
    Limit,
    Model,
    Rank,
    Step,
    TracePath,
    deliver,
    rows_to_show,
)
from stepstats.cli.parsing import Option
from stepstats.errors import StepstatsError


def summary(
    trace: TracePath,
    step: Step = None,
    rank: Rank = None,
    kind: Kind = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """Where the time and the memory went, and what to change."""
    loaded = stepstats.load(trace, step=step, rank=rank, kind=kind, model=model)
    deliver(stepstats.summary(loaded), "summary", as_json)


def top(
    trace: TracePath,
    by: Annotated[str, Option(help="op, node, module, phase, line, kernel or class.")] = "op",
    limit: Limit = None,
    step: Step = None,
    rank: Rank = None,
    kind: Kind = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """What took the time, worst first."""
    loaded = stepstats.load(trace, step=step, rank=rank, kind=kind, model=model)
    deliver(stepstats.top(loaded, by, limit=rows_to_show(limit, 20, as_json)), "top", as_json)


def memory(
    trace: TracePath,
    step: Step = None,
    rank: Rank = None,
    kind: Kind = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """What held the memory at its peak, or when it ran out."""
    loaded = stepstats.load(trace, step=step, rank=rank, kind=kind, model=model)
    deliver(stepstats.memory(loaded), "memory", as_json)


def path(
    trace: TracePath,
    limit: Limit = None,
    step: Step = None,
    rank: Rank = None,
    kind: Kind = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """The chain of work and waiting that set the step's length."""
    loaded = stepstats.load(trace, step=step, rank=rank, kind=kind, model=model)
    deliver(stepstats.path(loaded, limit=rows_to_show(limit, 5, as_json)), "path", as_json)


def whatif(
    trace: TracePath,
    speedup: Annotated[
        list[str],
        Option(
            metavar="PATTERN=FACTOR",
            help="A glob over module, op, kernel or phase names, and how much faster. Repeatable.",
        ),
    ],
    step: Step = None,
    rank: Rank = None,
    kind: Kind = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """Predict the step's time with some ops made faster."""
    factors = {}
    for text in speedup:
        pattern, _, factor = text.rpartition("=")
        try:
            factors[pattern] = float(factor.removesuffix("x") if pattern else "")
        except ValueError:
            raise StepstatsError(
                f"--speedup takes PATTERN=FACTOR, such as 'lm_head=2', not {text!r}"
            ) from None
    loaded = stepstats.load(trace, step=step, rank=rank, kind=kind, model=model)
    deliver(stepstats.whatif(loaded, factors), "whatif", as_json)
