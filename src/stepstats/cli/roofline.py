"""The `roofline` command."""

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


def roofline(
    trace: TracePath,
    peak_flops: Annotated[
        float | None,
        Option(metavar="N", help="The device's FLOPs per second, such as 989e12."),
    ] = None,
    peak_bandwidth: Annotated[
        float | None,
        Option(metavar="N", help="Its memory's bytes per second, such as 3.35e12."),
    ] = None,
    limit: Limit = None,
    step: Step = None,
    rank: Rank = None,
    kind: Kind = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """How far each op and collective is from what the hardware allows."""
    answer = stepstats.roofline(
        stepstats.load(trace, step=step, rank=rank, kind=kind, model=model),
        peak_flops=peak_flops,
        peak_bandwidth=peak_bandwidth,
        limit=rows_to_show(limit, 15, as_json),
    )
    deliver(answer, "roofline", as_json)
