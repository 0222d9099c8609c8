"""The Recorder: capture and the builder in one process, with a window of one step."""

import os
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import polars as pl

from stepstats.capture import identity, raw, runtimes
from stepstats.capture.plan import Plan
from stepstats.capture.steps import Steps
from stepstats.capture.window import Call, Step, Window
from stepstats.errors import RecordingWarning, StepstatsError
from stepstats.formats.raw.read import build
from stepstats.formats.raw.sidecar import Built, RawWindow
from stepstats.formats.runmetadata import write
from stepstats.messages import ExecutorOpts, RunMetadata
from stepstats.recording import building
from stepstats.recording.folder import Folder
from stepstats.trace.making import make_trace

T = TypeVar("T")


class Recorder:
    """Records steps as RunMetadata.

    `out` is a folder that gets a file per step; without it, only the last step is kept, in
    memory. `opts` says what to collect, and by default everything. The first `skip` steps are
    warm-up. After `steps` more, calls run untouched. A folder that already holds a recording is
    refused unless `overwrite` is set.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        opts: ExecutorOpts | None = None,
        *,
        skip: int = 0,
        steps: int | None = None,
        overwrite: bool = False,
    ) -> None:
        if skip < 0 or (steps is not None and steps < 1):
            raise StepstatsError("skip cannot be negative, and steps must be at least 1")
        names = ExecutorOpts.DESCRIPTOR.fields_by_name
        switches = {name: opts is None or getattr(opts, name) for name in names}
        plan = Plan(skip, steps, **switches)
        try:
            self._folder = None if out is None else Folder(Path(out), overwrite)
        except OSError as error:
            raise StepstatsError(f"{out}: {error.strerror}") from error
        self._steps = Steps(plan, self._save, _warn, one_step=True)
        self._run = identity.describe_process(time.time_ns())
        self._payload: bytes | None = None
        if plan.report_tensor_allocations_upon_oom:
            with _random_state_kept():
                _rehearse()

    @property
    def run_metadata(self) -> RunMetadata | None:
        """The last step that was recorded, or None before the first."""
        return None if self._payload is None else RunMetadata.FromString(self._payload)

    def run(self, target: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `target` as one step, and return what it returns."""
        if self._passes_over():
            return target(*args, **kwargs)
        kind = partial(runtimes.window_class, target)
        return cast(T, self._steps.run(kind, Call(target, args, kwargs)))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Record a block of PyTorch code as one step."""
        if self._passes_over():
            yield
            return
        try:
            self._steps.begin(partial(runtimes.window_class, None))
            yield
        except BaseException as error:
            self._steps.abandon(error)
            raise
        self._steps.end()

    def _passes_over(self) -> bool:
        if self._steps.running:
            _warn("a step began inside another, and counts as part of it")
        return self._steps.running is not None or self._steps.finished

    def _save(self, window: Window, steps: list[Step], error: BaseException | None) -> None:
        with _random_state_kept(), tempfile.TemporaryDirectory(prefix="stepstats-") as scratch:
            sidecar = raw.write(Path(scratch), window, steps, self._run, identity.stated_place())
            written = RawWindow(sidecar)
            for built in build(written):
                self._keep(written, built, error)

    def _keep(self, written: RawWindow, built: Built, error: BaseException | None) -> None:
        # The note comes first: saving takes more memory, and may fail.
        if error and (report := building.failure_report(built)):
            _add_note(error, report)
        self._payload, path = building.save(written, built, self._folder)
        if error and path:
            _add_note(error, building.where_to_see_more(path))
            self._steps.seen += 1  # A retry must not write over it.


def _warn(message: str) -> None:
    try:
        warnings.warn(f"stepstats: {message}", RecordingWarning, stacklevel=2)
    except RecordingWarning:
        # A filter that makes warnings fatal must not end the user's training either.
        print(f"stepstats: {message}", file=sys.stderr)


def _add_note(error: BaseException, note: str) -> None:
    vars(error).setdefault("__notes__", []).append(note)
    if sys.version_info < (3, 11):  # Its tracebacks leave notes out.
        print(note, file=sys.stderr)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Polars draws from Python's generator, which is the job's."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@cache
def _rehearse() -> None:
    """Report a made-up failure while there is still memory, so that every library is loaded and
    every thread started."""
    row = {"node": "n", "op": "n", "device": "CPU:0", "start_ns": 0, "duration_ns": 1}
    row |= {"allocator": "cpu", "bytes": 1, "alloc_ns": 0, "op_id": 0}
    tables = dict.fromkeys(("ops", "allocations", "failures"), pl.DataFrame([row]))
    trace = make_trace("", (), **tables)
    building.failure_report(Built(Step(0, True), trace))
    write.to_payload(trace, ExecutorOpts(record_costs=True, record_partition_graphs=True))
