"""`stepstats ranks`."""

import logging
from pathlib import Path
from typing import Annotated

import stepstats
from stepstats.cli.common import AsJson, Kind, Step, deliver
from stepstats.cli.parsing import Argument, Option


def ranks(
    folder: Annotated[Path, Argument(metavar="DIR", help="The traces of all ranks.")],
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Read the files on this Dask cluster."),
    ] = None,
    step: Step = None,
    kind: Kind = None,
    as_json: AsJson = False,
) -> None:
    """Compare a job's ranks, and name the one that others wait for."""
    if scheduler is not None:
        # Dask logs tracebacks for the failures that reach the user as one line.
        logging.getLogger("distributed.client").disabled = True
    deliver(stepstats.ranks(folder, scheduler=scheduler, step=step, kind=kind), "ranks", as_json)
