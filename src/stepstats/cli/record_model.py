"""`stepstats record MODEL.onnx`, which has no job to watch and so runs in our own process."""

import sys
from pathlib import Path

from stepstats.capture.plan import Plan
from stepstats.cli.common import tell
from stepstats.errors import StepstatsError


def run(
    model: Path, out: Path, force: bool, plan: Plan, dims: list[str], inputs: Path | None
) -> int:
    from stepstats.cli.record_results import build_and_summarise
    from stepstats.recording.folder import Folder
    from stepstats.recording.onnx_model import record_model

    sizes = dict(map(_named_size, dims))
    folder = Folder(out, force)
    told: set[str] = set()

    def warn(message: str) -> None:
        # Each step can meet the same cause.
        if (cause := message.partition(": ")[2]) not in told:
            told.add(cause)
            tell(message)

    outcome = record_model(model, folder, plan, sizes, inputs, warn)
    if outcome.error:
        print(outcome.error, file=sys.stderr)
    build_and_summarise(folder, outcome.launch, out, plan)
    return 1 if outcome.error else 0


def _named_size(dim: str) -> tuple[str, int]:
    name, _, size = dim.rpartition("=")
    if not name or not size.isdecimal():
        raise StepstatsError(f"--dim takes NAME=SIZE, such as batch=4, not {dim!r}")
    return name, int(size)
