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
    from stepstats.recorders.recorder import Recorder


class Command(typer.core.TyperCommand):
    """What follows a script is the script's own. A model takes no arguments, so ours can follow."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        named, _, _ = self.make_parser(ctx).parse_args(list(args))
        ctx.allow_interspersed_args = _is_model(str(named.get("script")))
        return super().parse_args(ctx, args)


def record(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python script, or an .onnx model.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARGS", help="The script's arguments.")
    ] = None,
    *,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to record into.")],
    as_module: Annotated[bool, typer.Option("-m", help="SCRIPT names a module.")] = False,
    skip: Annotated[int, typer.Option(min=0, help="Warm-up steps to pass over.")] = 2,
    steps: Annotated[int, typer.Option(min=1, help="Steps to keep.")] = 5,
    exit_when_done: Annotated[
        bool, typer.Option("--exit", help="End the script after the last step that is kept.")
    ] = False,
    until_oom: Annotated[
        bool, typer.Option("--until-oom", help="Watch the whole run, and keep only its last step.")
    ] = False,
    timeline: Annotated[bool, typer.Option(help="Fill step_stats.")] = True,
    costs: Annotated[bool, typer.Option(help="Fill cost_graph.")] = True,
    partition_graphs: Annotated[
        bool, typer.Option(help="Fill partition_graphs and function_graphs.")
    ] = True,
    oom_report: Annotated[bool, typer.Option(help="Explain an out-of-memory error.")] = True,
    dims: Annotated[
        list[str] | None,
        typer.Option("--dim", metavar="NAME=SIZE", help="For a model: a symbolic size."),
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="For a model: its inputs.")
    ] = None,
    force: Force = False,
) -> None:
    """Run a script unchanged, record a few of its steps and print their summary."""
    from stepstats.recorders import script as runner
    from stepstats.recorders.folder import Folder
    from stepstats.recorders.hooks import Steps

    is_model = _is_model(script) and not as_module
    if until_oom and (is_model or exit_when_done or not oom_report):
        raise StepstatsError("--until-oom goes with a script, without --exit or --no-oom-report")
    if arguments if is_model else dims or inputs:
        raise StepstatsError("--dim and --inputs are for a model, and arguments for a script")
    if not is_model:
        runner.check(script, as_module)
    folder = Folder(out, force).path
    _show_our_warnings_plainly()

    def make_recorder() -> "Recorder":
        from stepstats.recorders.recorder import WHOLE_RUN

        opts = stepstats.ExecutorOpts(
            record_timeline=timeline,
            record_costs=costs,
            record_partition_graphs=partition_graphs,
            report_tensor_allocations_upon_oom=oom_report,
        )
        warm_up = WHOLE_RUN if until_oom else skip
        return stepstats.Recorder(folder, opts, skip=warm_up, steps=steps, overwrite=True)

    if is_model:
        recorder = make_recorder()
        status = _run_model(Path(script), recorder, skip + steps, dims or [], inputs)
        _summarise(recorder, out, timeline)
        raise typer.Exit(status)

    counter = Steps(make_recorder, exit_when_done)
    process = os.getpid()
    status = runner.run(script, arguments or [], as_module, counter)
    if os.getpid() == process:  # A child that the script forked can end up here too.
        # The script may have left these pointing anywhere.
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        seen = counter.recorder._steps_seen if counter.recorder else 0
        if status == 0 and seen < (1 if until_oom else skip + steps):
            _tell_too_few(counter, seen, skip, steps)
        elif status == 0 and until_oom:
            tell(f"none of {seen} steps ran out of memory")
        if counter.recorder:
            counter.recorder._keep_latest()
            _summarise(counter.recorder, out, timeline)
    raise typer.Exit(status)


def _is_model(script: str) -> bool:
    return script.lower().endswith(".onnx")


def _run_model(
    model: Path, recorder: "Recorder", runs: int, dims: list[str], inputs: Path | None
) -> int:
    from stepstats.recorders.onnx.model import record_model

    sizes = {}
    for dim in dims:
        name, _, size = dim.rpartition("=")
        if not name or not size.isdecimal():
            raise StepstatsError(f"--dim takes NAME=SIZE, such as batch=4, not {dim!r}")
        sizes[name] = int(size)
    try:
        record_model(model, recorder, runs, sizes, inputs)
    except Exception as error:
        # The note is the out-of-memory report, which belongs with the runtime's own words.
        if not hasattr(error, "__notes__"):
            raise
        print(error, *error.__notes__, sep="\n", file=sys.stderr)
        return 1
    return 0


def _show_our_warnings_plainly() -> None:
    original = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *rest: Any, **named: Any) -> str:
        if issubclass(category, RecordingWarning):
            return f"{message}\n"
        return original(message, category, *rest, **named)

    warnings.formatwarning = format_warning


def _summarise(recorder: "Recorder", out: Path, has_timeline: bool) -> None:
    from stepstats.formats.load import load_files
    from stepstats.recorders import shortage
    from stepstats.recorders.folder import rank_and_world_size
    from stepstats.trace import units

    if not recorder._saved or rank_and_world_size()[0] != 0:
        return
    tell(f"recorded {units.count(len(recorder._saved), 'step')} in {out}")
    # After running out of memory, the report has said it all, and there may be no room for more.
    if has_timeline and not recorder._ran_out:
        try:
            with shortage.limits_lifted():
                deliver(stepstats.summary(load_files(recorder._saved)), "summary")
        except StepstatsError as error:
            tell(f"no summary: {error}")


def _tell_too_few(counter: "Steps", seen: int, skip: int, steps: int) -> None:
    from stepstats.trace import units

    if counter.unit is None or seen == 0:
        unit = counter.unit or "optimizer step, module call or session run"
        tell(f"no {unit} ran on the script's main thread, so `record` found no step")
        for advice in counter.advice.values() or ["Mark a step with stepstats.Recorder instead."]:
            print(f"\n{advice}", file=sys.stderr)
        return
    ran = f"the script ran only {units.count(seen, counter.unit)}, too few to skip {skip}"
    if seen > skip:
        tell(f"{ran} and keep {steps}; run it for longer to keep more")
    else:
        tell(
            f"{ran}, so nothing was recorded; run it for {skip + steps} steps, or pass "
            f"--skip {seen - 1} --steps 1"
        )
