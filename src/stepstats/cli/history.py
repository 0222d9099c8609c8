"""`stepstats history`."""

import json
from pathlib import Path
from typing import Annotated

import stepstats
from stepstats.cli.common import AsJson, Kind, Rank, deliver, emit, tell_warnings
from stepstats.cli.parsing import Argument, Option

Recording = Annotated[
    Path,
    Argument(metavar="DIR", help="A recording's folder, or an archive of it."),
]
Limit = Annotated[int, Option(min=0, help="In JSON, only each rank's last so many steps.")]


def history(
    recording: Recording,
    rank: Rank = None,
    kind: Kind = None,
    limit: Limit = 0,
    as_json: AsJson = False,
) -> None:
    """The whole run: leaks, slowdowns, stalls, and how it ended."""
    from stepstats.analysis.history import with_table

    trace = stepstats.load(recording, rank=rank)
    answer, steps = with_table(trace, kind=kind, limit=limit if as_json else 1)
    if not as_json:
        deliver(answer, "history")
        return
    # Polars writes the steps, one to a line. Through `json`, a million would take half a minute.
    rows = steps.write_ndjson().rstrip().replace("\n", ",\n    ")
    opening = json.dumps(answer, indent=2).removesuffix("\n}")
    emit(f'{opening},\n  "steps": [\n    {rows}\n  ]\n}}')
    tell_warnings(answer)
