"""`stepstats query`."""

from typing import Annotated

import stepstats
from stepstats.cli.common import AsJson, Kind, Model, Rank, Step, TracePath, deliver
from stepstats.cli.parsing import Argument


def query(
    trace: TracePath,
    sql: Annotated[
        str,
        Argument(
            metavar="SQL",
            help="Over steps, ops, allocations and the other tables, which SHOW TABLES lists.",
        ),
    ],
    step: Step = None,
    rank: Rank = None,
    kind: Kind = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """Ask the trace's tables a question in SQL."""
    loaded = stepstats.load(trace, step=step, rank=rank, kind=kind, model=model)
    deliver(stepstats.query(loaded, sql), "query", as_json)
