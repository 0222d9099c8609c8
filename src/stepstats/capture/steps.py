"""Counting steps, and opening, closing and saving the windows that watch them."""

import os
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from . import resident, shortage
from .faults import Warn, attempt, cause_of, reraise_the_jobs
from .plan import Plan
from .probe import Probes
from .window import Call, Context, Step, Window

# Stores these steps of a closed window. The error is given if the job is still raising it.
Save = Callable[[Window, list[Step], BaseException | None], None]
# A job may shrug off a shortage in every step, and looking back takes a large part of a second.
MOST_LATE_FAILURES = 5


class Steps:
    """Both the Recorder and the hooks of `stepstats record` drive one of these."""

    def __init__(self, plan: Plan, save: Save, warn: Warn, *, one_step: bool) -> None:
        self.plan = plan
        # Is told of each step that finishes, before any window is saved; whether work of ours fell
        # in it; and whether we are idle.
        self.on_end: Callable[[Step, bool, bool], None] | None = None
        # Set by any work on a window, until `on_end` has been told.
        self.has_worked = False
        # Just before the latest window opened.
        self.rss_before_bytes: int | None = None
        # All finished steps, and those among them that do not count toward the plan.
        self.seen = self.extras = 0
        self.running: Step | None = None
        # True while a window opens, closes or is saved, and so must not be disturbed.
        self.busy = False
        self._save, self._warn = save, warn
        self._context = Context(plan, warn, one_step, self.note_error, self.settle)
        self.cache = self._context.cache
        self._window: Window | None = None
        # Under `until_oom`: the last window of warm-up, in case the job ends before any is saved.
        self._latest: Window | None = None
        self._keeps_warm_up = plan.until_oom
        # What would watch these steps, and what stops it from listening for their errors.
        self._kind: Callable[[], type[Window]] | None = None
        self._stop_listening: Callable[[], None] | None = None
        self._late_failures = 0
        self._probes = Probes()
        self._reserve = shortage.Reserve()
        _all_in_this_process.add(self)

    @property
    def finished(self) -> bool:
        return self.seen - self.extras >= self.plan.length

    @property
    def has_window(self) -> bool:
        return self._window is not None

    @property
    def is_idle(self) -> bool:
        """Whether no window is open, and the plan has no more."""
        return self._window is None and self.seen - self.extras >= self.plan.length

    @property
    def has_unsaved_steps(self) -> bool:
        window = self._window or self._latest
        return window is not None and (
            self._keeps_warm_up
            or any(step.kept and (step.end_ns or step.reached_ns) for step in window.steps)
        )

    def run(self, kind: Callable[[], type[Window]], call: Call) -> Any:
        """Make `call` one step."""
        try:
            self.begin(kind, call)
            window = self.watching()
            result = window.run(call) if window else call()
        except BaseException as error:
            self.abandon(error, call)
            raise
        self.end()
        return result

    def begin(
        self, kind: Callable[[], type[Window]], call: Call | None = None, /, **facts: Any
    ) -> None:
        """`kind` gives the class of window that can watch the step, or raises.

        `facts` are fields of the Step. Once the plan is done, only extra steps are watched.
        """
        is_wanted = facts.get("is_extra") or not self.finished
        facts.setdefault("kept", bool(is_wanted) and self.plan.keeps(self.seen))
        step = self.running = Step(self.seen, **facts)
        leads_in = not self._context.one_step and self.plan.keeps(step.number + 1)
        may_matter = leads_in or step.is_on_trial or self.plan.report_tensor_allocations_upon_oom
        self._kind = kind
        try:
            if step.kept or (is_wanted and may_matter):
                self._attempt(partial(self._watch, kind, step, call), step)
            elif self.plan.until_oom:
                self._listen()
        finally:
            step.start_ns = time.time_ns()

    def begin_unwatched(self, **facts: Any) -> None:
        """As `begin`, while no window is open, for a step that is only to be counted."""
        self.running = Step(self.seen, False, time.time_ns(), **facts)

    def pass_on(self, at_ns: int | None = None) -> Step:
        """While idle: end the step that is running, now or at `at_ns`, and begin this one then."""
        step, end_ns = self.running, at_ns or time.time_ns()
        if self.plan.until_oom:
            self._listen()
        if step is None:
            self.running = Step(self.seen, False, end_ns)
            return self.running
        following = Step(step.number + 1, False, end_ns)
        step.end_ns, step.ended_earlier = end_ns, at_ns is not None
        self.running, self.seen = following, following.number
        self.extras += step.is_extra
        self.tell_of(step)
        return following

    def tell_of(self, ended: Step) -> None:
        if self.on_end:
            is_disturbed, self.has_worked = self.has_worked or self._window is not None, False
            self.on_end(ended, is_disturbed, self.is_idle)

    def keep_again(self) -> None:
        """Plan as many steps as at first. The next step to begin is their lead-in."""
        self.plan = self._context.plan = replace(self.plan, skip=self.seen + 1)
        self.extras = 0

    def end(self, at_ns: int | None = None, *, next_has_begun: bool = False) -> None:
        if (step := self.running) is None:
            return
        # A step that finished has survived any shortage on its way.
        step.end_ns, step.error = (
            at_ns or time.time_ns(),
            step.error if self.plan.until_oom else None,
        )
        step.ended_earlier = at_ns is not None
        window = self.watching()
        self.running, self.seen = None, step.number + 1
        self.extras += step.is_extra
        # A new window would miss the part of a kept step that has already run.
        must_go_on = next_has_begun and self.plan.keeps(self.seen)
        is_last = self._context.one_step or (self.finished and not step.is_extra)
        try:
            if window and not self._attempt(partial(window.end, step), step):
                window.steps[:] = [other for other in window.steps if other is not step]
            if window:
                step.resident_bytes = resident.share.after_step(step.number)
            self.tell_of(step)
        finally:
            if is_last or (not must_go_on and self._should_end_window()):
                self.flush()

    def settle(self) -> None:
        """Close the window. A step that has reached a possible end ends there."""
        if (step := self.running) and step.reached_ns and not step.error:
            self.end(step.reached_ns)
        self.flush()

    def note_error(self, error: BaseException, call: Call | None = None) -> None:
        """If memory ran out and the step then never finishes, it is saved as a failure. Under
        `until_oom` it is so in any case. `call` is what raised, if that is known."""
        window, step = self.watching(), self.running
        if not (step and self.plan.report_tensor_allocations_upon_oom):
            return
        if window is None:
            self._look_back(step, error, call)
        elif window.is_out_of_memory(error):
            self._fail(window, step, error)

    def abandon(self, error: BaseException, call: Call | None = None) -> None:
        """End a step that raised. It does not count, and is kept only if memory ran out."""
        step = self.running
        if step:
            # Only the error that ends the step decides, whatever was caught inside it.
            window = self.watching()
            if window and not window.is_out_of_memory(error) and not self.plan.until_oom:
                step.error = None
            self.note_error(error, call)
        self.running = None
        if self._context.one_step or (step and step.error) or self._should_end_window():
            self.flush(error)

    def flush(self, error: BaseException | None = None) -> None:
        """Close the window, and save what is to be kept of it."""
        if (window := self._window) is None:
            return
        was_tried = False

        def close_and_save() -> None:
            nonlocal was_tried
            was_tried = True
            self._close_and_save(window, error)

        try:
            self._attempt(close_and_save, *_to_keep(window))
        finally:
            # If a signal handler raised before that, the profiler is still on.
            if was_tried:
                self._window = None

    def close(self) -> None:
        """The job is ending, or its steps turn out to be of another kind."""
        self.settle()
        self._end_listening()
        self.running = None
        window, self._latest = self._latest, None
        if window:
            last = [step for step in window.steps if step.end_ns][-1:]
            self._attempt(partial(self._save, window, last, None), *last)

    def discard(self) -> None:
        """Close the window, and save nothing of it."""
        if self._window:
            self._window.steps.clear()
        self._latest = None
        self.close()

    def forget(self) -> None:
        """In a forked child, whose copy of the window is its parent's business."""
        window, self._window, self._latest, self.running = self._window, None, None, None
        self._reserve.release()
        self._end_listening()
        if window:
            attempt(window.forget, "a forked child keeps the profiler", self._warn)

    def is_out_of_memory(self, kind: type[Window], error: BaseException) -> bool:
        """With or without an open window. One that is only made does nothing."""
        return kind(self._context).is_out_of_memory(error)

    def watching(self) -> Window | None:
        """The window, if it watches the step that is running."""
        window = self._window
        return window if window and window.steps and window.steps[-1] is self.running else None

    def _listen(self) -> None:
        try:
            if self._kind and self._late_failures < MOST_LATE_FAILURES:
                self._stop_listening = self._kind().listen(self._context)
        except Exception as error:
            reraise_the_jobs(error)
            self._warn(f"an error that the job catches may go unseen: {cause_of(error)}")

    def _end_listening(self) -> None:
        stop, self._stop_listening = self._stop_listening, None
        if stop:
            stop()

    def _fail(self, window: Window, step: Step, error: BaseException) -> None:
        self._reserve.release()
        message = str(error).strip() or type(error).__name__
        if message != step.error:  # Each frame that an error passes through reports it.
            step.error, step.error_ns = message, time.time_ns()
            with shortage.limits_lifted():
                if not self._attempt(partial(window.fail, step, error), step) and not step.kept:
                    step.error = None

    def _look_back(self, step: Step, error: BaseException, call: Call | None) -> None:
        """Open a window on a step that ran without one, if this error is its first shortage."""
        is_fatal = error is getattr(sys, "last_value", None)
        has_room = is_fatal or self._late_failures < MOST_LATE_FAILURES
        if not (self._kind and has_room) or self._window or step.error or step.kept:
            return
        window = self._kind().for_looking_back(self._context)
        if not (window.is_out_of_memory(error) and window.look_back(step, error, call)):
            return
        self._window, self._late_failures = window, self._late_failures + 1
        window.steps.append(step)
        self.rss_before_bytes = None
        self._fail(window, step, error)
        if self._late_failures == MOST_LATE_FAILURES:
            self._end_listening()
        if call or self.plan.until_oom:
            self.flush(error)

    def _watch(self, kind: Callable[[], type[Window]], step: Step, call: Call | None) -> None:
        window_class = kind()
        is_new = type(self._window) is not window_class or not self._window.steps
        if is_new:
            self.flush()
            self._end_listening()
            resident.share.before_window()
            if self.plan.report_tensor_allocations_upon_oom:
                self._reserve.take()
            self._probes = Probes()
            self.rss_before_bytes = (before := resident.read()) and before.now_bytes
            if step.kept or not self._context.one_step:
                self._probes.take()
            self._window = window_class(self._context)
            try:
                self._window.open(step, call)
            except BaseException:
                self.flush()
                raise
        assert self._window is not None
        if not is_new and step.kept and self._window.is_on_host():
            self._probes.take_if_due()
        if not self.watching():
            self._window.begin(step, call)
            self._window.steps.append(step)
        if is_new:
            resident.share.after_opening()

    def _should_end_window(self) -> bool:
        return self._window is not None and (not self._window.steps or self._window.should_end())

    def _close_and_save(self, window: Window, error: BaseException | None) -> None:
        self._reserve.release()
        steps = _to_keep(window)
        with shortage.limits_lifted():
            window.close()
            if any(step.end_ns for step in steps):
                self._probes.take()
            for step in steps:
                if step.end_ns and step.probe_ns is None:
                    step.probe_ns = self._probes.around(step.start_ns, step.end_ns)
            if steps:
                self._latest, self._keeps_warm_up = None, False
                self._save(window, steps, error)
            elif self._keeps_warm_up and window.WRITES_WARM_UP:
                self._latest = window if any(s.end_ns for s in window.steps) else self._latest
        if window is not self._latest:
            window.let_go()
        next_is_kept = not self.finished and self.plan.keeps(self.seen)
        resident.share.after_window(was_written=bool(steps), may_give_back=not next_is_kept)

    def _attempt(self, work: Callable[[], object], *steps: Step) -> bool:
        if len(steps) > 1:
            consequence = f"steps {steps[0].number} to {steps[-1].number} are not recorded"
        elif steps:
            consequence = f"step {steps[0].number} is not recorded"
        else:
            consequence = "the profiler did not stop cleanly"
        was_busy, self.busy, self.has_worked = self.busy, True, True
        try:
            return attempt(work, consequence, self._warn)
        finally:
            self.busy = was_busy


def _to_keep(window: Window) -> list[Step]:
    return [step for step in window.steps if step.error or (step.kept and step.end_ns)]


_all_in_this_process: weakref.WeakSet[Steps] = weakref.WeakSet()


def _forget_all() -> None:
    for steps in list(_all_in_this_process):
        steps.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
