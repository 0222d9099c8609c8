"""`stepstats ranks`."""

from pathlib import Path
from typing import Annotated

import typer

import stepstats
from stepstats.cli.common import AsJson, Step, deliver


def ranks(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The traces of all ranks.", readable=False)
    ],
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Read the files on this Dask cluster."),
    ] = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Compare a job's ranks, and name the straggler that the others wait for."""
    deliver(stepstats.ranks(folder, scheduler=scheduler, step=step), "ranks", as_json)
