"""Evaluation among training steps: validation, sampling and the like, as steps of their own.

In the window, the tracer reports each outermost module call. After it nothing is traced, until
gradients are switched off or `eval()` is called at a place where training did not do so. Once
an evaluation is known to begin at some place, later ones from there are only counted: each is one
step that nothing watches, from that switch to the last time that gradients come back on.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .. import frames, places
from ..job import Job
from ..patches import Patches
from ..plan import MAX_EVALUATION_STEPS
from . import calls, devices, hooks, internals
from .calls import Iteration, ModelCall, Relation
from .window import OBSERVER, Observer, TorchWindow

# How many functions' places tell one switch to evaluation from another.
_SWITCH_DEPTH = 10
# Watching for a module call slows Python down, so it stops after this many calls of functions.
_MAX_WATCHED_CALLS = 2_000_000
_MAX_FALSE_ALARMS = 100


class Evaluation(Observer):
    def __init__(self, job: Job, on_done: Callable[[], None]) -> None:
        """`on_done` is called when no more evaluation is to be recorded."""
        self._job, self._on_done = job, on_done
        self._patches = Patches()
        # The calls that training makes, in earlier steps and in this one.
        self._routine: set[Any] = set()
        self._in_this_step: set[Any] = set()
        self._is_past_first = False
        self._trained: set[int] = set()
        # Where gradients have been switched off, and where that began an evaluation.
        self._known_switches: set[places.Place] = set()
        self._evaluating_switches: set[places.Place] = set()
        # While gradients are off, where that happened.
        self._switched_at: places.Place | None = None
        # Whether the running step is an evaluation that nothing watches.
        self._is_passing = False
        self._may_begin = self._is_waiting = self._is_busy = self._awaits_switch = False
        self._iteration: Iteration | None = None
        self._taken = self._false_alarms = 0
        self._lookout = _Lookout(self.on_call)

    @property
    def is_under_way(self) -> bool:
        return self._iteration is not None

    @property
    def is_wanted(self) -> bool:
        return self._is_waiting or self._iteration is not None

    def stop(self) -> None:
        self._patches.undo()

    def wait_for_one(self) -> None:
        self._is_waiting = True

    def on_restart(self) -> None:
        self._job.steps.cache[OBSERVER] = self
        self._is_waiting, self._is_passing, self._iteration = False, False, None
        if not self._patches:
            job, patches = self._job, self._patches
            hooks.on_gradient_switch(job, patches, self._on_switch)
            # Not `train`, which calls itself for every submodule.
            hooks.after(job, patches, torch.nn.Module, "eval", self._on_eval)

    def on_update(self, may_end: bool) -> None:
        if sys.gettrace():
            self._stop_looking()
        if self._iteration:
            # Training has gone on with no module call that we saw, as under torch.compile.
            self._finish()
            self._job.begin(TorchWindow, kept=False, is_extra=not self._job.steps.finished)
        elif self._is_passing:
            self._end_passing()
        self._may_begin = may_end
        if may_end and (self._in_this_step or not self._is_past_first):
            # A check of the model before training would pass for routine.
            self._routine = self._in_this_step | (self._routine if self._is_past_first else set())
            self._in_this_step, self._is_past_first = set(), self._job.steps.seen > 0

    def on_call(self, frame: FrameType) -> None:
        if not self._is_busy and self._job.unit and hooks.is_the_script(self._job):
            self._is_busy = True
            try:
                self._job.guarded(self._examine, frame)
            finally:
                self._is_busy = False

    def _examine(self, frame: FrameType) -> None:
        if not (calls.is_outermost(frame.f_back) and devices.can_switch_profiler()):
            return
        tracer: Any = sys.gettrace()
        if calls.is_model(module := frame.f_locals["self"]):
            self._place(ModelCall(module, frame.f_back))
        # A new window's tracer has not seen this call begin.
        if sys.gettrace() is not tracer and frames.is_ours(tracer := sys.gettrace()):
            frame.f_trace = tracer(frame, "call", None)

    def on_return(self) -> None:
        if self.is_under_way:
            self._awaits_switch = not torch.is_grad_enabled()
            self._job.reach()

    def _place(self, call: ModelCall) -> None:
        job, evaluates = self._job, self._evaluates(call)
        self._awaits_switch = False
        if evaluates and not call.has_gradients and self._switched_at:
            self._evaluating_switches.add(self._switched_at)
        if evaluates and self._iteration:
            self._go_on(self._iteration, call)
        elif evaluates and self._may_record():
            self._begin(call)
        elif evaluates and job.steps.is_idle:
            self._lookout.stop()
            self._begin_passing()
        elif not evaluates:
            if call.has_gradients or self.is_under_way:
                self._stop_looking()
            if self.is_under_way:
                self._finish()
                # If a window opens inside the optimizer's closure, it misses where that began.
                is_partial = _is_in_update() and not job.steps.has_window and not job.steps.finished
                job.begin(TorchWindow, **({"kept": False, "is_extra": True} if is_partial else {}))
            self._in_this_step.update([_key(call, call.place), _key(call, call.place[-1:])])
            self._trained.update([call.module_id] if call.is_training else [])
            self._may_begin &= not call.has_gradients

    def _evaluates(self, call: ModelCall) -> bool:
        left_training = not call.is_training and call.module_id in self._trained
        if left_training and not call.has_gradients:
            return True
        # A teacher, or a target network, runs without gradients in every step.
        is_routine = not self._routine or _key(call, call.place) in self._routine
        if is_routine or (call.has_gradients and not left_training):
            return False
        # Training's own line may have been reached by another way, or evaluation may share it.
        is_shared = self._iteration is not None and self._iteration.has_in_loop(call)
        return is_shared or _key(call, call.place[-1:]) not in self._routine

    def _may_record(self) -> bool:
        step = self._job.steps.running
        return self._is_waiting or bool(self._may_begin and step and step.kept)

    def _begin(self, call: ModelCall) -> None:
        job = self._job
        self._lookout.stop()
        if (step := job.steps.running) and step.reached_ns:
            job.next(TorchWindow, step.reached_ns)
        self._iteration, self._taken = Iteration(call), 1
        if (step := job.steps.running) and step.kept:
            # Nothing of training has run in it, and the first batch was loaded in it.
            step.kind, step.boundary, step.is_extra = "eval", calls.BOUNDARY, True
        else:
            self._begin_step()

    def _go_on(self, iteration: Iteration, call: ModelCall) -> None:
        job, step = self._job, self._job.steps.running
        if step is None or self._is_passing:
            return
        if (relation := iteration.take(call)) is Relation.WITHIN:
            step.reached_ns = None
            return
        job.end(None if relation is Relation.NEXT else step.reached_ns)
        if self._taken < MAX_EVALUATION_STEPS:
            self._iteration, self._taken = Iteration(call), self._taken + 1
            self._begin_step()
            return
        if job.steps.finished:
            self._finish()
        else:
            job.flush()
            self._lookout.start()
        self._begin_passing()

    def _begin_step(self) -> None:
        self._job.begin(TorchWindow, kind="eval", boundary=calls.BOUNDARY, is_extra=True)

    def _finish(self) -> None:
        job, step = self._job, self._job.steps.running
        self._iteration, self._is_passing = None, False
        if step and step.kind == "eval":
            job.end(step.reached_ns)
        if job.steps.finished:
            job.flush()
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        self._is_waiting = False
        self._on_done()

    def _begin_passing(self) -> None:
        steps = self._job.steps
        if self._is_passing:
            return
        if (step := steps.running) and step.reached_ns:
            steps.pass_on(step.reached_ns)
        steps.begin_unwatched(kind="eval", is_extra=True)
        self._is_passing = True

    def _end_passing(self) -> None:
        steps, self._is_passing = self._job.steps, False
        if step := steps.running:
            steps.pass_on(step.reached_ns)
            # With no switch at its end, it has taken the time of the training step after it.
            steps.has_worked |= step.reached_ns is None

    def _stop_looking(self) -> None:
        if self._lookout.stop():
            self._job.steps.has_worked = True

    def _on_eval(self, *_: Any) -> None:
        if self._is_ours() and self._may_look():
            self._look_out_from(places.of(frames.caller(), _SWITCH_DEPTH))

    def _on_switch(self, has_gradients: bool) -> None:
        # One no_grad inside another changes nothing.
        if has_gradients == (self._switched_at is None) or not self._is_ours():
            return
        job = self._job
        if has_gradients:
            self._switched_at = None
            # What follows the model's last call, up to the end of its no_grad, is part of the step.
            if self._awaits_switch or self._is_passing:
                self._awaits_switch = False
                job.reach()
            return
        place = self._switched_at = places.of(frames.caller(), _SWITCH_DEPTH)
        if self._iteration or not job.steps.is_idle:
            if self._may_look():
                self._known_switches.add(place)
        elif place in self._evaluating_switches:
            self._lookout.stop()
            self._begin_passing()
        elif self._is_passing and place in self._known_switches:
            self._end_passing()
        elif self._may_look():
            self._look_out_from(place)

    def _is_ours(self) -> bool:
        # A forked child that has not begun to train has no steps.
        return self._job.unit is not None and hooks.is_the_script(self._job)

    def _may_look(self) -> bool:
        step = self._job.steps.running
        if self._iteration or self._is_passing:
            return False
        return self._job.steps.is_idle or bool(step and step.kept)

    def _look_out_from(self, place: places.Place) -> None:
        """In a window, the tracer does the looking."""
        if place in self._known_switches:
            return
        if not self._job.steps.is_idle:
            self._known_switches.add(place)
        elif self._false_alarms < _MAX_FALSE_ALARMS:
            self._known_switches.add(place)
            self._false_alarms += 1
            self._lookout.start()
        elif self._is_waiting:
            self._stop_waiting()


class _Lookout:
    """A trace function that only reports module calls. It leaves any other tracer in charge."""

    def __init__(self, on_call: Callable[[FrameType], None]) -> None:
        self._calls_left = 0

        def trace(frame: FrameType, event: str, _: Any) -> None:
            self._calls_left -= 1
            if self._calls_left < 0:
                self.stop()
            elif frame.f_code is internals.MODULE_CALL:
                on_call(frame)

        self._trace: Any = internals.never_compiled(frames.writing_nothing_back(trace))

    def start(self) -> None:
        self._calls_left = _MAX_WATCHED_CALLS
        if sys.gettrace() is None:
            sys.settrace(self._trace)

    def stop(self) -> bool:
        """Say whether it was looking."""
        was_looking = sys.gettrace() is self._trace
        if was_looking:
            sys.settrace(None)
        return was_looking


def _is_in_update() -> bool:
    return any(frame.f_code is internals.OPTIMIZER_STEP for frame in frames.stack())


def _key(call: ModelCall, place: places.Place) -> Any:
    return call.module_id, place, call.is_training, call.has_gradients
