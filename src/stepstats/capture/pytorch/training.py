"""Training steps: each runs from the end of one iteration's last optimizer update to the next's."""

import sys
import time
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import frames
from ..faults import attempt
from ..job import Job
from ..patches import Patches
from . import devices, hooks, internals, keras
from .evaluation import Evaluation
from .rounds import Rounds
from .tracer import trace_nothing
from .window import TorchWindow

_UNIT = "optimizer step"


class Training:
    def __init__(self, job: Job, stop_inference: Callable[[], None]) -> None:
        self._job, self._stop_inference = job, stop_inference
        self._is_training = self._updated_in_backward = False
        self._rounds = Rounds()
        # The optimizers of the update that is under way.
        self._updating: set[int] = set()
        # When the optimizer last finished, until that update has been judged.
        self._updated_ns: int | None = None
        # When the last update finished, if it was not known to end its step.
        self._undecided_ns: int | None = None
        self._patches = Patches()
        self._evaluation = Evaluation(job, self._hook_or_unhook)
        # An optimizer that was sent to another process is not made there, but unpickled.
        for name in ("__init__", "__setstate__"):
            self._after(torch.optim.Optimizer, name, self._on_new_optimizer)
        job.on_finish(self._on_finish)

    def look_for_keras(self) -> None:
        """Keras has optimizers of its own, which were made before we could know of them."""
        if optimizer_class := keras.optimizer_class():
            keras.mark_updates(self._patches, optimizer_class, self._job)
            self._after(optimizer_class, "apply", self._on_keras_update)

    def _after(self, owner: Any, name: str, action: Callable[..., object]) -> None:
        hooks.after(self._job, self._patches, owner, name, action)

    def _on_finish(self) -> None:
        # Module calls may have been only a check before training, which is what was wanted.
        if self._is_training:
            self._evaluation.wait_for_one()
            self._hook_or_unhook()

    def _hook_or_unhook(self) -> None:
        """After the window, updates matter only if they may still change what a step is, or end
        an evaluation."""
        is_needed = self._rounds.is_learning or self._evaluation.is_under_way
        is_needed |= not self._job.steps.finished
        if not is_needed:
            self._patches.undo()
        elif not self._patches:
            self._watch_updates()
        self._evaluation.counts_by_updates = is_needed

    def _on_new_optimizer(self, optimizer: Any, *_: Any) -> None:
        if hooks.is_the_script(self._job):
            self._rounds.made(optimizer)
            if not self._is_training and self._start_training():
                self._restart()

    def _on_keras_update(self, optimizer: Any, *_: Any) -> None:
        if hooks.is_the_script(self._job):
            self._rounds.made(optimizer)
            if self._is_training or self._start_training():
                self._on_update(optimizer)

    def _start_training(self) -> bool:
        self._is_training = True
        self._stop_inference()
        return attempt(self._watch_updates, "optimizer steps are not recorded", self._job.warn)

    def _watch_updates(self) -> None:
        def on_update(optimizer: Any, *_: Any) -> None:
            self._job.guarded(self._on_update, optimizer)

        hook = register_optimizer_step_post_hook(torch.compiler.disable(on_update))
        self._patches.on_undo(hook.remove)
        if internals.RUN_BACKWARD:
            self._after(torch.autograd, internals.RUN_BACKWARD, self._on_backward)
        # It skips the optimizer when gradients overflow, which would merge two iterations.
        self._after(torch.amp.GradScaler, "step", self._on_scaled_update)

    def _restart(self, number: int = 0, **facts: Any) -> None:
        self._job.restart(_UNIT, TorchWindow, number, **facts)
        self._undecided_ns = None
        self._evaluation.on_restart()

    def _on_update(self, optimizer: Any) -> None:
        self._updating.add(id(optimizer))
        if internals.is_in_backward():
            self._updated_in_backward = True
        else:
            self._judge_soon()

    def _on_scaled_update(self, _: Any, *optimizer: Any) -> None:
        self._updating.update(map(id, optimizer[:1]))
        self._judge_soon()

    def _on_backward(self, *_: Any) -> None:
        # A reentrant checkpoint runs one backward pass inside another.
        if self._updated_in_backward and not internals.is_in_backward():
            self._updated_in_backward = False
            self._judge_soon()

    def _judge_soon(self) -> None:
        """Judge the update once the optimizer has returned, and any scaler or compiled code around
        it. The profiler cannot stop in here, with their ranges open."""
        if not hooks.is_the_script(self._job) or not devices.can_switch_profiler():
            return
        outermost = [frame for frame in frames.stack() if _encloses_update(frame)][-1:]
        if not outermost or getattr(outermost[0].f_trace, "ends_step", False):
            return
        frame, tracer = outermost[0], sys.gettrace()
        # Python drops a trace function when a signal handler raises, so an end can be missed.
        missed_ns, self._updated_ns = self._updated_ns, time.time_ns()
        # Only under a trace function written in Python does a frame's own one get called.
        lends_tracer = not isinstance(tracer, FunctionType | MethodType)

        def on_event(frame: FrameType, event: str, _: Any) -> None:
            if event == "return":
                if lends_tracer:
                    sys.settrace(tracer)
                self._job.guarded(self._judge, frame.f_back, missed_ns)

        ending: Any = internals.never_compiled(frames.writing_nothing_back(on_event))
        ending.ends_step = True
        frame.f_trace, frame.f_trace_lines = ending, False
        if lends_tracer:
            sys.settrace(trace_nothing)

    def _judge(self, caller: FrameType | None, missed_ns: int | None) -> None:
        job, updated, self._updating = self._job, self._updating, set()
        if job.unit != _UNIT:
            # A forked child trains with its parent's optimizer, or a Keras optimizer has appeared.
            self._updated_ns = None
            self._restart(int(job.unit is not None))
            return
        if missed_ns:
            job.next(TorchWindow, missed_ns)
        verdict = self._rounds.updated(updated, caller)
        self._evaluation.on_update(verdict.may_end)
        if verdict.corrects:
            self._restart(kept=False)
        elif self._undecided_ns and not verdict.continues and self._is_undecided():
            job.next(TorchWindow, self._undecided_ns)
        if (step := job.steps.running) and verdict.optimizers > 1:
            step.boundary = f"one iteration, in which {verdict.optimizers} optimizers step"
        self._undecided_ns = None if verdict.ends else time.time_ns()
        self._updated_ns = None
        if verdict.ends:
            job.next(TorchWindow)
        elif verdict.may_end:
            job.reach()
        elif step:
            step.reached_ns = None
        if job.steps.finished:
            self._hook_or_unhook()

    def _is_undecided(self) -> bool:
        """False if an evaluation has ended that step since."""
        step = self._job.steps.running
        return step is not None and step.start_ns < (self._undecided_ns or 0)


def _encloses_update(frame: FrameType) -> bool:
    code = frame.f_code
    is_optimizer = code is internals.OPTIMIZER_STEP or hooks.is_wrapper(frame)
    return is_optimizer or internals.enters_compiled_code(code)
