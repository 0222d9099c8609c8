"""The `plan` command."""

import sys
from pathlib import Path
from typing import Annotated

import stepstats
from stepstats.cli.common import AsJson, Force, Rank, Step, deliver, tell
from stepstats.cli.fit import SIZED_TRACE, memory_bytes_in, paths_by_size
from stepstats.cli.parsing import Argument, Option
from stepstats.errors import StepstatsError


def plan(
    recordings: Annotated[
        list[str],
        Argument(
            metavar="TRACE | SIZE=TRACE...",
            help="A training job, or with --at, the same at two or three sizes.",
        ),
    ],
    memory: Annotated[
        str | None, Option(metavar="BYTES", help="What it must fit in, such as 24GiB.")
    ] = None,
    at: Annotated[int | None, Option(metavar="SIZE", help="Plan for this size.")] = None,
    out: Annotated[
        Path | None, Option("--out", "-o", help="Write the plan here, as Python.")
    ] = None,
    force: Force = False,
    step: Step = None,
    rank: Rank = None,
    as_json: AsJson = False,
) -> None:
    """The cheapest changes that make a step fit in memory, as code."""
    from stepstats.formats.codecs.atomic import write_atomically
    from stepstats.formats.output import refuse_to_overwrite

    if out and memory is None:
        raise StepstatsError("to write a plan, say what it must fit in with --memory")
    if out:
        refuse_to_overwrite(out, force)
    memory_bytes = None if memory is None else memory_bytes_in(memory)
    first, *others = recordings
    if not others and (Path(first).exists() or not SIZED_TRACE.fullmatch(first)):
        trace = stepstats.load(first, step=step, rank=rank)
        answer = stepstats.plan(trace, memory_bytes=memory_bytes, at=at)
    else:
        paths = paths_by_size(recordings)
        traces = {size: stepstats.load(path, step=step, rank=rank) for size, path in paths.items()}
        answer = stepstats.plan(traces, memory_bytes=memory_bytes, at=at)
    code = answer["plan"] and answer["plan"]["code"]
    if out and code:
        write_atomically(out, code.encode())
    deliver(answer, "plan", as_json)
    if answer["lowest"]:
        sys.exit(1)
    if out and not code:
        raise StepstatsError(f"{out} was not written, since this trace gives no code")
    if out:
        tell(f"wrote {out}; call its apply(model, optimizer) before any wrapper such as DDP")
    elif code and answer["plan"] and answer["plan"]["options"] and not as_json:
        tell("-o plan.py writes this plan as code")
