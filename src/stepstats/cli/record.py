"""`stepstats record`: its arguments, and what it is to run."""

import importlib.machinery
import importlib.util
import math
import shutil
import sys
from pathlib import Path
from typing import Annotated

import click

from stepstats.capture.triggers import MAX_WINDOWS, Wanted
from stepstats.cli import parsing
from stepstats.cli.common import Force
from stepstats.cli.parsing import Argument, Option
from stepstats.errors import StepstatsError

# With these, Python would not load capture.
_ISOLATING_FLAGS = ("-E", "-I", "-S")


class Command(parsing.Command):
    """What follows a script is the script's own. A model takes no arguments, so ours can follow."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        named, _, _ = self.make_parser(ctx).parse_args(list(args))
        ctx.allow_interspersed_args = _is_model(str(named.get("script")))
        arguments = named.get("arguments")
        own_count = len(args) - (len(arguments) if isinstance(arguments, tuple) else 0) - 1
        ctx.meta["after_dashes"] = own_count > 0 and args[own_count - 1] == "--"
        return super().parse_args(ctx, args)


def record(
    script: Annotated[
        str,
        Argument(
            metavar="-- COMMAND", help="Any command. Without --, a Python script or an .onnx model."
        ),
    ],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ARGS]...", help="Its arguments.")
    ] = None,
    *,
    out: Annotated[Path, Option("--out", "-o", help="The folder to record into.")],
    as_module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
    skip: Annotated[int, Option(min=0, help="Warm-up steps to pass over.")] = 2,
    steps: Annotated[int, Option(min=1, help="Steps to keep.")] = 5,
    exit_when_done: Annotated[
        bool, Option("--exit", help="End the script after the last step that is kept.")
    ] = False,
    until_oom: Annotated[
        bool, Option("--until-oom", help="Report a shortage of memory in any step.")
    ] = False,
    history: Annotated[bool, Option(help="Keep a log of every step of the run.")] = True,
    every: Annotated[
        int | None, Option(min=1, metavar="N", help="Record again every N steps.")
    ] = None,
    when_slower: Annotated[
        float | None,
        Option(metavar="FACTOR", help="Record again when steps take this many times as long."),
    ] = None,
    when_grown: Annotated[
        str | None,
        Option(metavar="SIZE", help="Record again when memory has grown by this much."),
    ] = None,
    max_windows: Annotated[
        int, Option(min=0, help="How often each of those, or DIR/record-now, records again.")
    ] = MAX_WINDOWS,
    timeline: Annotated[bool, Option(help="Fill step_stats.")] = True,
    costs: Annotated[bool, Option(help="Fill cost_graph.")] = True,
    partition_graphs: Annotated[
        bool, Option(help="Fill partition_graphs and function_graphs.")
    ] = True,
    oom_report: Annotated[bool, Option(help="Explain an out-of-memory error.")] = True,
    dims: Annotated[
        list[str] | None,
        Option("--dim", metavar="NAME=SIZE", help="For a model: a symbolic size."),
    ] = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE.npz", help="For a model: its inputs.")
    ] = None,
    force: Force = False,
) -> None:
    """Run a job unchanged, record a few steps and print a summary."""
    from stepstats.capture.plan import Plan
    from stepstats.cli import record_job, record_model

    is_model = _is_model(script) and not as_module
    if until_oom and (is_model or exit_when_done or not oom_report):
        raise StepstatsError("--until-oom goes with a script, without --exit or --no-oom-report")
    if arguments if is_model else dims or inputs:
        raise StepstatsError("--dim and --inputs are for a model, and arguments for a script")
    has_trigger = any(option is not None for option in (every, when_slower, when_grown))
    if has_trigger and (is_model or exit_when_done or not history):
        raise StepstatsError(
            "--every, --when-slower and --when-grown go with a script, without --exit or "
            "--no-history"
        )
    if when_slower is not None and not 1 < when_slower < math.inf:
        raise StepstatsError(
            f"--when-slower takes a factor above 1, such as 1.3, not {when_slower}"
        )
    wanted = Wanted(every, when_slower, _growth_bytes(when_grown), max_windows)
    plan = Plan(skip, steps, until_oom, timeline, costs, partition_graphs, oom_report)
    if is_model:
        sys.exit(record_model.run(Path(script), out, force, plan, dims or [], inputs))
    command = _command(script, as_module, click.get_current_context().meta["after_dashes"])
    triggers = wanted if history else None
    record_job.run([*command, *(arguments or [])], out, force, plan, exit_when_done, triggers)


def _growth_bytes(text: str | None) -> int | None:
    from stepstats.trace import units

    if text is None:
        return None
    if not (size_bytes := units.parsed_bytes(text)):
        raise StepstatsError(f"--when-grown takes a size above zero, such as 500MiB, not {text}")
    return size_bytes


def _is_model(script: str) -> bool:
    return script.lower().endswith(".onnx")


def _command(script: str, as_module: bool, after_dashes: bool) -> list[str]:
    if as_module:
        # Only the top package: finding anything below it would run its imports.
        top = script.partition(".")[0]
        found = top and (
            importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
            or importlib.util.find_spec(top)
        )
        if not found:
            raise StepstatsError(f"{script}: no such module")
        return [*_our_python(), "-m", script]
    if after_dashes and shutil.which(script) and not _is_bare_script(script):
        return [script]
    if Path(script).is_file() and not (after_dashes and _names_another_interpreter(script)):
        return [*_our_python(), *(["--"] if script.startswith("-") else []), script]
    if after_dashes:
        cause = "not executable" if Path(script).is_file() else "no such command"
        raise StepstatsError(f"{script}: {cause}")
    hint = f"; to record a command, write: -- {script} …" if shutil.which(script) else ""
    raise StepstatsError(f"{script}: no such script{hint}")


def _first_line(script: str) -> bytes:
    with Path(script).open("rb") as file:
        return file.readline(256)


def _is_bare_script(script: str) -> bool:
    """A Python file that the system could not start, though it is marked as executable."""
    return script.endswith(".py") and Path(script).is_file() and _first_line(script)[:2] != b"#!"


def _names_another_interpreter(script: str) -> bool:
    line = _first_line(script)
    return script.endswith(".sh") or (line.startswith(b"#!") and b"python" not in line)


def _our_python() -> list[str]:
    """With the flags that it was given, such as the -u that torchrun adds."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    started_as_module = flags[-1:] == ["-m"] and Path(sys.argv[0]).name == "__main__.py"
    passed_on = flags[:-1] if started_as_module else []
    return [sys.executable, *(flag for flag in passed_on if flag not in _ISOLATING_FLAGS)]
