"""The Recorder: counts steps, applies the switches and saves, for every runtime."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import polars as pl

from stepstats.analysis.failure import failures
from stepstats.errors import StepstatsError
from stepstats.formats.runmetadata import details, write
from stepstats.messages import ExecutorOpts, RunMetadata
from stepstats.recorders import probe, runtimes, shortage
from stepstats.recorders.capture import Call, Capture, Captured
from stepstats.recorders.faults import faults_as_warnings, warn
from stepstats.recorders.folder import Folder, rank_and_world_size
from stepstats.trace.model import Trace, with_key, with_probe
from stepstats.views.failure import report

T = TypeVar("T")
# As `skip`: every step is only watched, and `_keep_latest` saves the last.
WHOLE_RUN = 2**62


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
        self._opts = ExecutorOpts(**dict.fromkeys(ExecutorOpts.DESCRIPTOR.fields_by_name, True))
        if opts is not None:
            self._opts.CopyFrom(opts)
        self._folder = None if out is None else Folder(Path(out), overwrite)
        self._skip, self._steps = skip, steps
        self._captures = runtimes.Captures(self._opts)
        self._in_step = False
        self._capture: Capture | None = None
        self._steps_seen = 0
        self._probe_before_ns = 0
        self._saved: list[Path] = []
        self._payload: bytes | None = None
        self._reserve = shortage.Reserve()
        self._ran_out = False
        # Under `record --until-oom`: the last step that finished, not yet collected.
        self._latest: Capture | None = None
        if self._opts.report_tensor_allocations_upon_oom:
            shortage.rehearse()

    @property
    def run_metadata(self) -> RunMetadata | None:
        """The last step that was recorded, or None before the first."""
        return None if self._payload is None else RunMetadata.FromString(self._payload)

    def run(self, target: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `target` as one step, and return what it returns."""
        call = Call(target, args, kwargs)
        with self._one_step(call) as capture:
            return cast(T, capture.run(call) if capture else call())

    @contextmanager
    def step(self) -> Iterator[None]:
        """Record a block of PyTorch code as one step."""
        with self._one_step(None):
            yield

    # The rest is shared with `stepstats record`, whose steps begin and end in hooks.

    @property
    def _finished(self) -> bool:
        return self._steps is not None and self._steps_seen >= self._skip + self._steps

    @contextmanager
    def _one_step(self, call: Call | None) -> Iterator[Capture | None]:
        if self._in_step:
            warn("a step began inside another, and counts as part of it")
        if self._in_step or self._finished:
            yield None
            return
        self._begin(call)
        try:
            yield self._capture
        except BaseException as error:
            self._abandon(error)
            raise
        self._end()

    def _begin(self, call: Call | None = None) -> None:
        self._in_step = True
        warm_up = self._steps_seen < self._skip
        if warm_up and not self._opts.report_tensor_allocations_upon_oom:
            return
        with faults_as_warnings(f"step {self._steps_seen} is not recorded"):
            if self._opts.report_tensor_allocations_upon_oom:
                self._reserve.take()
            capture = self._captures.for_call(call)
            capture.warm_up = warm_up
            with capture.outside_step():
                self._probe_before_ns = 0 if warm_up else probe.time_ns()
                capture.start(call)
                self._capture = capture

    def _end(self) -> None:
        step = self._steps_seen
        self._steps_seen += 1
        self._latest = None
        self._reserve.release()
        with faults_as_warnings(f"step {step} is not recorded"), ExitStack() as outside:
            try:
                if self._capture:
                    outside.enter_context(self._capture.outside_step())
            finally:
                capture = self._stop()
            if capture and not capture.warm_up:
                probe_ns = (self._probe_before_ns + probe.time_ns()) // 2
                self._keep(capture.collect(), step, probe_ns)
            elif capture and capture.collects_late and self._skip == WHOLE_RUN:
                self._latest = copy.copy(capture)

    def _abandon(self, error: BaseException | None = None) -> None:
        """End a step that did not finish. It is kept only if memory ran out."""
        self._reserve.release()
        capture = self._capture
        with faults_as_warnings("an unfinished step is not recorded"), shortage.limits_lifted():
            self._stop()
            wanted = self._opts.report_tensor_allocations_upon_oom
            if wanted and capture and error and capture.is_out_of_memory(error):
                self._latest, self._ran_out = None, True
                self._report(capture.out_of_memory(error), error)

    def _keep_latest(self) -> None:
        with faults_as_warnings("the last step is not recorded"):
            if self._latest:
                self._keep(self._latest.collect(), self._steps_seen - 1)

    def _stop(self) -> Capture | None:
        capture, self._capture, self._in_step = self._capture, None, False
        if capture:
            capture.stop()
        return capture

    def _report(self, trace: Trace, error: BaseException) -> None:
        # The note comes first: saving takes more memory, and may fail.
        (failure,) = failures(trace)
        failure["step"] = self._steps_seen
        error.add_note("\n".join([*report(failure), *trace.warnings]))
        self._keep(Captured(trace), self._steps_seen)
        if self._folder:
            error.add_note(f"The step is saved. See more with: stepstats memory {self._saved[-1]}")
            # A retry must not write over it.
            self._steps_seen += 1

    def _keep(self, captured: Captured, step: int, probe_ns: int | None = None) -> None:
        probe_ns = captured.probe_ns or probe_ns
        rank, _ = rank_and_world_size()
        if captured.trace is None:
            ours = details.encode_header(step, rank, probe_ns=probe_ns)
        else:
            trace = with_key(captured.trace, step=pl.lit(step), rank=pl.lit(rank))
            ours = write.to_payload(with_probe(trace, probe_ns), self._opts)
        # Protobuf reads two messages in a row as one, merged.
        self._payload = captured.message.SerializeToString() + ours
        if self._folder:
            self._saved.append(self._folder.save(self._payload, step, rank))
