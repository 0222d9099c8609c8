"""`stepstats record`."""

import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import stepstats
from stepstats.cli.common import Force, deliver, tell
from stepstats.errors import RecordingWarning, StepstatsError

if TYPE_CHECKING:
    from stepstats.recorders.hooks import Steps

# Everything after the script's name is the script's own.
SETTINGS = {"allow_interspersed_args": False}


def record(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python script to run.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Its arguments.")
    ] = None,
    *,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to record into.")],
    as_module: Annotated[bool, typer.Option("-m", help="SCRIPT names a module.")] = False,
    skip: Annotated[int, typer.Option(min=0, help="Warm-up steps to pass over.")] = 2,
    steps: Annotated[int, typer.Option(min=1, help="Steps to keep.")] = 5,
    exit_when_done: Annotated[
        bool, typer.Option("--exit", help="End the script after the last step that is kept.")
    ] = False,
    force: Force = False,
) -> None:
    """Run a script unchanged, record a few of its steps and print their summary."""
    from stepstats.recorders import script as runner
    from stepstats.recorders.folder import Folder
    from stepstats.recorders.hooks import Steps

    runner.check(script, as_module)
    folder = Folder(out, force).path
    _show_our_warnings_plainly()
    counter = Steps(
        lambda: stepstats.Recorder(folder, skip=skip, steps=steps, overwrite=True), exit_when_done
    )
    process = os.getpid()
    status = runner.run(script, arguments or [], as_module, counter)
    if os.getpid() == process:  # A child that the script forked can end up here too.
        # The script may have left these pointing anywhere.
        sys.stdout.flush()
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        _report(counter, out, skip, steps, failed=status != 0)
    raise typer.Exit(status)


def _show_our_warnings_plainly() -> None:
    original = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *rest: Any, **named: Any) -> str:
        if issubclass(category, RecordingWarning):
            return f"{message}\n"
        return original(message, category, *rest, **named)

    warnings.formatwarning = format_warning


def _report(counter: "Steps", out: Path, skip: int, steps: int, failed: bool) -> None:
    from stepstats.recorders.folder import rank_and_world_size
    from stepstats.trace import units

    recorder = counter.recorder
    seen, saved = (recorder._steps_seen, recorder._saved) if recorder else (0, [])
    if seen < skip + steps:
        if failed:
            tell(f"the script failed after {units.count(seen, 'step')}")
        else:
            tell(_too_few(counter.unit, seen, skip, steps))
    if not saved or rank_and_world_size()[0] != 0:
        return
    tell(f"recorded {units.count(len(saved), 'step')} in {out}")
    try:
        from stepstats.formats.load import load_files

        deliver(stepstats.summary(load_files(saved)), "summary")
    except StepstatsError as error:
        tell(f"no summary: {error}")


def _too_few(unit: str | None, seen: int, skip: int, steps: int) -> str:
    if unit is None or seen == 0:
        return (
            f"no {unit or 'optimizer step or module call'} ran on the script's main thread, so "
            "nothing was recorded; mark a step with stepstats.Recorder instead"
        )
    ran = f"the script ran only {seen} {unit}{'s' if seen > 1 else ''}"
    if seen > skip:
        return f"{ran}, too few to skip {skip} and keep {steps}; run it for longer to keep more"
    return (
        f"{ran}, too few to skip {skip}, so nothing was recorded; run it for {skip + steps} "
        f"steps, or pass --skip {seen - 1} --steps 1"
    )
