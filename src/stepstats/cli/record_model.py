"""`stepstats record MODEL.onnx`, which has no job to watch and so runs in our own process."""

import sys
import warnings
from pathlib import Path
from typing import Any

from stepstats.capture.plan import Plan
from stepstats.errors import RecordingWarning, StepstatsError


def run(
    model: Path, out: Path, force: bool, plan: Plan, dims: list[str], inputs: Path | None
) -> int:
    from stepstats.cli.record_results import summarise
    from stepstats.formats import output
    from stepstats.messages import ExecutorOpts
    from stepstats.recording.onnx_model import record_model
    from stepstats.recording.recorder import Recorder

    sizes = dict(map(_named_size, dims))
    opts = ExecutorOpts(**plan.switches())
    recorder = Recorder(out, opts, skip=plan.skip, steps=plan.steps, overwrite=force)
    _show_our_warnings_plainly()
    try:
        record_model(model, recorder, plan.skip + (plan.steps or 1), sizes, inputs)
    except Exception as error:
        # The note is the out-of-memory report, which belongs with the runtime's own words.
        if not hasattr(error, "__notes__"):
            raise
        print(error, *error.__notes__, sep="\n", file=sys.stderr)
        return 1
    if recorder.run_metadata is not None:
        summarise(output.step_files(out), out, plan.record_timeline)
    return 0


def _named_size(dim: str) -> tuple[str, int]:
    name, _, size = dim.rpartition("=")
    if not name or not size.isdecimal():
        raise StepstatsError(f"--dim takes NAME=SIZE, such as batch=4, not {dim!r}")
    return name, int(size)


def _show_our_warnings_plainly() -> None:
    original = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *rest: Any, **named: Any) -> str:
        if issubclass(category, RecordingWarning):
            return f"{message}\n"
        return original(message, category, *rest, **named)

    warnings.formatwarning = format_warning
