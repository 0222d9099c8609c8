"""A window's raw files, as `capture.raw` wrote them, and what a builder makes of them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepstats.capture import raw
from stepstats.capture.plan import Plan
from stepstats.capture.window import Step
from stepstats.errors import StepstatsError
from stepstats.messages import RunMetadata
from stepstats.trace import paths

# The launcher reads sidecars, and does without Polars while the job runs.
if TYPE_CHECKING:
    from stepstats.trace.model import Trace


class RawWindow:
    def __init__(self, sidecar: Path) -> None:
        self.sidecar, self.folder = sidecar, sidecar.parent
        with sidecar.open("rb") as file:
            header = json.loads(file.readline())
        if header[raw.VERSION_KEY] != raw.VERSION:
            raise StepstatsError(
                "another version of stepstats wrote these raw files; convert them with that one"
            )
        self.builder: str = header["builder"]
        self.rank: int = header["rank"]
        self.run: dict[str, Any] = header["run"]
        self.plan = Plan(**header["plan"])
        self.warnings: list[str] = header["warnings"]
        # The steps to build, and all that the window saw, warm-up included.
        self.steps = [Step(**step) for step in header["steps"]]
        self.watched = [Step(**step) for step in header["watched"]]
        self.working_folder: str = header["working_folder"]

    @cached_property
    def observed(self) -> dict[str, Any]:
        """What the window's `write` returned."""
        with self.sidecar.open("rb") as file:
            file.readline()
            observed: dict[str, Any] = json.load(file)
        return observed

    def step_before(self, step: Step) -> Step | None:
        """If it was watched to its end. A lead-in is dropped, but says when the first kept step's
        turn on the device began."""
        before = (one for one in self.watched if one.end_ns and one.number == step.number - 1)
        return next(before, None)

    def earlier(self) -> Iterator["RawWindow"]:
        """The sound windows that the same process wrote before this one, the latest first."""
        pattern = f"{raw.FOLDER_PREFIX}{self.run['process']}-*/{raw.SIDECAR}"
        for sidecar in sorted(self.folder.parent.glob(pattern), reverse=True):
            if sidecar < self.sidecar:
                with suppress(OSError, ValueError, KeyError, TypeError, StepstatsError):
                    yield RawWindow(sidecar)

    def just_before(self) -> Iterator["RawWindow"]:
        """Those of `earlier` that lead up to this one with no unwatched step between them."""
        later = self
        for window in self.earlier():
            last, first = window.watched[-1:], later.watched[:1]
            is_next = [step.number + 1 for step in last] == [step.number for step in first]
            if not is_next or window.builder != self.builder:
                return
            yield (later := window)

    def shortened(self, file: str) -> str:
        """A source file of the job's, as a recording shows it."""
        return paths.shortened(file, self.working_folder)


@dataclass
class Built:
    """One step. Its number, rank, probe and switches are applied afterwards, whatever it has.

    The trace of a step that ran out of memory has one row in `failures`. Its holders are the
    allocations of that row's allocator that are live at its `time_ns`, or with no time, those
    never freed.
    """

    step: Step
    # None where the runtime filled `message` itself.
    trace: "Trace | None" = None
    # With a trace, only what that cannot give: function_graphs, if record_partition_graphs is on.
    message: RunMetadata = field(default_factory=RunMetadata)


def is_sidecar(path: Path) -> bool:
    return path.name == raw.SIDECAR and path.parent.name.startswith(raw.FOLDER_PREFIX)
