"""The commands that write a file from a trace."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import stepstats
from stepstats.cli.common import (
    AsJson,
    Force,
    Kind,
    Model,
    Rank,
    Step,
    TracePath,
    emit,
    tell,
    tell_warnings,
)
from stepstats.cli.parsing import Option
from stepstats.errors import StepstatsError
from stepstats.trace import units

if TYPE_CHECKING:
    from stepstats.formats.convert import Converted

Out = Annotated[Path, Option("--out", "-o", help="Where to write.")]


def report(
    trace: TracePath,
    out: Out,
    base: Annotated[
        Path | None, Option(metavar="TRACE", help="An earlier trace, to show what changed.")
    ] = None,
    step: Step = None,
    rank: Rank = None,
    kind: Kind = None,
    model: Model = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write an HTML report: one file that opens offline."""
    from stepstats.formats.output import refuse_to_overwrite
    from stepstats.views.text import printable

    refuse_to_overwrite(out, force)
    loaded = stepstats.load(trace, step=step, rank=rank, kind=kind, model=model)
    try:
        earlier = None if base is None else stepstats.load(base, step=step, rank=rank, kind=kind)
    except StepstatsError as error:
        raise StepstatsError(f"--base: {error}") from error
    title = printable(trace.absolute().name)
    _announce(
        stepstats.report(loaded, out, base=earlier, title=title, overwrite=force), out, as_json
    )


def convert(
    trace: TracePath,
    to: Annotated[
        str,
        Option(
            help="chrome (for Perfetto), pprof, tensorboard or parquet; or RunMetadata as pb, "
            "pbtxt, json or delimited."
        ),
    ],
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
    _announce(answer, out, as_json)


def _announce(answer: "Converted", out: Path, as_json: bool) -> None:
    if as_json:
        emit(json.dumps(answer, indent=2))
    tell_warnings(answer)
    written = units.count(len(answer["files"]), "file")
    tell(f"wrote {out}" if answer["files"] == [str(out)] else f"wrote {written} in {out}")
