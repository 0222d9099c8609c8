"""The `fit` command."""

import re
from pathlib import Path
from typing import Annotated

import stepstats
from stepstats.cli.common import AsJson, Kind, Rank, Step, deliver
from stepstats.cli.parsing import Argument, Option
from stepstats.errors import StepstatsError
from stepstats.trace import units

SIZED_TRACE = re.compile(r"(\d{1,20})=(.+)")


def fit(
    recordings: Annotated[
        list[str],
        Argument(metavar="SIZE=TRACE...", help="The same step at two or three sizes."),
    ],
    at: Annotated[int | None, Option(metavar="SIZE", help="Predict the peak at this size.")] = None,
    memory: Annotated[
        str | None,
        Option(metavar="BYTES", help="Find the largest size that fits, such as in 16GiB."),
    ] = None,
    step: Step = None,
    rank: Rank = None,
    kind: Kind = None,
    as_json: AsJson = False,
) -> None:
    """Predict the peak at another size, and the largest that fits."""
    memory_bytes = None if memory is None else memory_bytes_in(memory)
    traces = {
        size: stepstats.load(path, step=step, rank=rank, kind=kind)
        for size, path in paths_by_size(recordings).items()
    }
    deliver(stepstats.fit(traces, at=at, memory_bytes=memory_bytes), "fit", as_json)


def paths_by_size(recordings: list[str]) -> dict[int, Path]:
    paths = {}
    for text in recordings:
        match = SIZED_TRACE.fullmatch(text)
        if not match:
            raise StepstatsError(f"a recording is SIZE=TRACE, such as 8=runs/batch8, not {text!r}")
        if (size := int(match[1])) in paths:
            raise StepstatsError(f"size {size} is given twice; the sizes must differ")
        # A shell leaves the tilde of 8=~/run alone.
        paths[size] = Path.home() / match[2][2:] if match[2].startswith("~/") else Path(match[2])
    return paths


def memory_bytes_in(text: str) -> int:
    if (size_bytes := units.parsed_bytes(text)) is None:
        raise StepstatsError(f"--memory takes a size such as 16GiB or 500MB, not {text!r}")
    return size_bytes
