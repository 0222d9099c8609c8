"""The commands that write a file from a trace."""

import json
from pathlib import Path
from typing import Annotated

import typer

import stepstats
from stepstats.cli.common import AsJson, Force, Model, Rank, Step, TracePath, tell

Out = Annotated[Path, typer.Option("--out", "-o", help="Where to write.")]


def convert(
    trace: TracePath,
    to: Annotated[str, typer.Option(help="pb, pbtxt, json or delimited.")],
    out: Out,
    step: Step = None,
    rank: Rank = None,
    model: Model = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write a trace in another format."""
    answer = stepstats.convert(
        trace, out, to=to, step=step, rank=rank, model=model, overwrite=force
    )
    if as_json:
        print(json.dumps(answer, indent=2))
    for warning in answer["warnings"]:
        tell(f"warning: {warning}")
    count = len(answer["files"])
    tell(f"wrote {out}" if answer["files"] == [str(out)] else f"wrote {count} files in {out}")
