"""Training steps: each runs from the end of one iteration's last optimizer update to the next's."""

import sys
import time
from collections.abc import Callable
from threading import get_ident
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import frames
from ..faults import attempt
from ..identity import OPTIMIZER_STEP
from ..job import Job
from ..patches import Patches
from ..window import Step
from . import devices, hooks, internals, keras
from .evaluation import Evaluation
from .meter import TorchMeter
from .rounds import Rounds
from .tracer import trace_nothing
from .window import TorchWindow

# What a running function is to an update inside it.
_UNRELATED, _UPDATES, _IS_COMPILED = range(1, 4)
# By the id of its code. The list keeps those ids in use.
_roles: dict[int, int] = {}
_codes: list[CodeType] = []
_MOST_ROLES = 10_000


class Training:
    def __init__(self, job: Job, meter: TorchMeter, stop_inference: Callable[[], None]) -> None:
        self._job, self._meter, self._stop_inference = job, meter, stop_inference
        self._is_training = False
        self._rounds = Rounds()
        # The optimizers of the update that is under way.
        self._updating: set[int] = set()
        # When the optimizer last finished, until that update has been judged.
        self._updated_ns: int | None = None
        # When the last update finished, if it was not known to end its step.
        self._undecided_ns: int | None = None
        # The id of the only optimizer, while each of its updates just ends a step that is not kept.
        self._routine: int | None = None
        self._patches = Patches()
        self._evaluation = Evaluation(job, self._unhook_if_done)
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

    def _unhook_if_done(self) -> None:
        """With no log, updates matter after the window only while they may still change what a
        step is, or number the steps up to an evaluation."""
        job = self._job
        is_needed = job.stays or self._rounds.is_learning or self._evaluation.is_wanted
        if job.steps.finished and not is_needed:
            self._patches.undo()
            self._evaluation.stop()

    def _on_new_optimizer(self, optimizer: Any, *_: Any) -> None:
        if hooks.is_the_script(self._job):
            self._routine = None
            self._rounds.made(optimizer)
            if not self._is_training and self._start_training():
                self._restart()

    def _on_keras_update(self, optimizer: Any, *_: Any) -> None:
        if hooks.is_the_script(self._job):
            self._rounds.made(optimizer)
            if self._is_training or self._start_training():
                self._on_update(optimizer)

    def _start_training(self) -> bool:
        self._is_training = self._meter.is_training = True
        self._meter.watch_backward()
        self._stop_inference()
        return attempt(self._watch_updates, "optimizer steps are not recorded", self._job.warn)

    def _watch_updates(self) -> None:
        @internals.never_compiled
        def on_update(optimizer: Any) -> None:
            try:
                if id(optimizer) != self._routine or not self._has_passed_on():
                    self._on_update(optimizer)
            except Exception as error:
                self._job.note_fault(error)

        is_traced, untraced = torch.compiler.is_dynamo_compiling, torch.compiler.disable(on_update)

        @internals.not_compiled_itself
        def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            # Turning compiling off would cost a tenth of all that the log does in a step.
            (untraced if is_traced() else on_update)(optimizer)

        hook = register_optimizer_step_post_hook(after_step)
        self._patches.on_undo(hook.remove)
        self._patches.on_undo(self._meter.stop_watching_backward)
        # It skips the optimizer when gradients overflow, which would merge two iterations.
        self._after(torch.amp.GradScaler, "step", self._on_scaled_update)

    def _restart(self, *earlier: Step, **facts: Any) -> None:
        self._job.restart(OPTIMIZER_STEP, TorchWindow, len(earlier), earlier, **facts)
        self._undecided_ns = None
        self._evaluation.on_restart()

    def _has_passed_on(self) -> bool:
        """A short way to what `_on_update` would do in a loop that has settled."""
        job = self._job
        is_ours = job.unit == OPTIMIZER_STEP and get_ident() == job.script_thread
        if not (is_ours and job.is_light and devices.can_switch_profiler()):
            return False
        _, updates, is_compiled = _around_update(sys._getframe(3))
        if updates != 1 or is_compiled:
            return False
        self._evaluation.on_update(may_end=True)
        job.steps.pass_on()
        return True

    def _on_update(self, optimizer: Any) -> None:
        self._routine = None
        self._updating.add(id(optimizer))
        if internals.is_in_backward():
            meter = self._meter
            if not meter.after_backward:
                meter.after_backward = hooks.acting(self._job, self._patches, self._on_backward)
        else:
            self._judge_soon()

    def _on_scaled_update(self, _: Any, *optimizer: Any) -> None:
        self._routine = None
        self._updating.update(map(id, optimizer[:1]))
        self._judge_soon()

    def _on_backward(self) -> None:
        # A reentrant checkpoint runs one backward pass inside another.
        if not internals.is_in_backward():
            self._meter.after_backward = None
            self._judge_soon()

    def _judge_soon(self) -> None:
        """Judge the update once the optimizer has returned, and any scaler or compiled code around
        it. The profiler cannot stop in here, with their ranges open."""
        if not hooks.is_the_script(self._job) or not devices.can_switch_profiler():
            return
        frame, updates, is_compiled = _around_update(sys._getframe(1))
        if frame is None or getattr(frame.f_trace, "ends_step", False):
            return
        if self._job.is_light and self._rounds.is_settled and not self._updated_ns:
            # No profiler is to start or stop, so there is no need to wait.
            if not is_compiled:
                if updates == 1:  # Or else the hook of the outer one is still to come.
                    updated = self._updating
                    self._judge(frame.f_back, None, self._job.steps.pass_on)
                    if len(updated) == 1 and self._rounds.are_the_only(updated):
                        (self._routine,) = updated
                return
            if self._rounds.are_the_only(self._updating):
                frame.f_trace, frame.f_trace_lines = _has_ended_step, False
                self._judge(frame.f_back, None, self._job.steps.pass_on)
                return
        tracer = sys.gettrace()
        # Python drops a trace function when a signal handler raises, so an end can be missed.
        missed_ns, self._updated_ns = self._updated_ns, time.time_ns()
        # Only under a trace function written in Python does a frame's own one get called.
        lends_tracer = not isinstance(tracer, FunctionType | MethodType)

        def on_event(frame: FrameType, event: str, _: Any) -> None:
            if event == "return":
                if lends_tracer:
                    sys.settrace(tracer)
                self._job.guarded(self._judge, frame.f_back, missed_ns, self._next)

        ending: Any = internals.never_compiled(frames.writing_nothing_back(on_event))
        ending.ends_step = True
        frame.f_trace, frame.f_trace_lines = ending, False
        if lends_tracer:
            sys.settrace(trace_nothing)

    def _next(self, at_ns: int | None = None) -> None:
        self._job.next(TorchWindow, at_ns)

    def _judge(
        self, caller: FrameType | None, missed_ns: int | None, next_step: Callable[..., object]
    ) -> None:
        job, updated, self._updating = self._job, self._updating, set()
        if job.unit != OPTIMIZER_STEP:
            # A forked child trains with its parent's optimizer, or a Keras optimizer has appeared.
            # Then the step that has just ended began with the call of its model.
            self._updated_ns, now_ns, running = None, time.time_ns(), job.steps.running
            first = Step(0, False, running.start_ns if running else now_ns, now_ns)
            self._restart(*([first] if job.unit else []))
            return
        if missed_ns:
            next_step(missed_ns)
        verdict = self._rounds.updated(updated, caller)
        self._evaluation.on_update(verdict.may_end)
        if verdict.corrects:
            self._restart(kept=False)
        elif self._undecided_ns and not verdict.continues and self._is_undecided():
            next_step(self._undecided_ns)
        if (step := job.steps.running) and verdict.optimizers > 1:
            step.boundary = f"one iteration, in which {verdict.optimizers} optimizers step"
        self._undecided_ns = self._updated_ns = None
        if verdict.ends:
            next_step()
        elif verdict.may_end and step:
            job.reach()
            self._undecided_ns = step.reached_ns
        else:
            self._undecided_ns = job.possible_end_ns()
            if step:
                step.reached_ns = None
        if not job.stays:
            self._unhook_if_done()

    def _is_undecided(self) -> bool:
        """False if an evaluation has ended that step since."""
        step = self._job.steps.running
        return step is not None and step.start_ns < (self._undecided_ns or 0)


def _around_update(frame: FrameType | None) -> tuple[FrameType | None, int, bool]:
    """The outermost running function that encloses an update, how many of those are optimizers or
    scalers, and whether any is compiled."""
    outermost, updates, is_compiled = None, 0, False
    while frame:
        role = _roles.get(id(frame.f_code)) or _role_of(frame)
        if role != _UNRELATED:
            outermost = frame
            updates += role == _UPDATES
            is_compiled |= role == _IS_COMPILED
        frame = frame.f_back
    return outermost, updates, is_compiled


def _role_of(frame: FrameType) -> int:
    code, role = frame.f_code, _UNRELATED
    if code is internals.OPTIMIZER_STEP or hooks.is_wrapper(frame):
        role = _UPDATES
    elif internals.enters_compiled_code(code):
        role = _IS_COMPILED
    if len(_roles) >= _MOST_ROLES:  # The job makes new code all the time.
        _roles.clear()
        _codes.clear()
    _codes.append(code)
    return _roles.setdefault(id(code), role)


@internals.never_compiled
def _has_ended_step(*_: Any) -> None:
    """As a frame's trace function, it marks that frame. It is called only under a debugger."""


_has_ended_step.ends_step = True  # type: ignore[attr-defined]
