"""One process under `stepstats record`: it hooks each runtime, and saves the steps they find."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from . import identity
from .endings import Endings
from .faults import attempt, cause_of, ignoring, reraise_the_jobs
from .history import History
from .launch_folder import LaunchFolder
from .meter import InputClock, Meter
from .plan import Plan
from .saved import Saved
from .steps import Steps
from .triggers import Wanted
from .window import Call, Step, Window

# By a runtime's module, the package that hooks it.
RUNTIMES = {"torch": "pytorch", "tensorflow": "tensorflow", "onnxruntime": "onnx", "jax": "jax"}


# The time, and the CPU time of the thread that a step is on, if that is known.
Clocks = tuple[int, int | None]


def clocks() -> Clocks:
    return time.time_ns(), time.thread_time_ns()


class Finished(SystemExit):
    """Ends the script, under --exit."""


class Job:
    # What a step is in this script, once that is known.
    unit: str | None
    history: History | None

    def __init__(self, launch_folder: str) -> None:
        self._launch_folder = LaunchFolder(launch_folder)
        self._settings, self.warn = self._launch_folder.settings, self._launch_folder.warn
        # The launcher removes it however the job ends, so it also serves for temporary files.
        self.scratch = self._launch_folder.path
        self._out = Path(self._settings["out"])
        self.plan = Plan(**self._settings["plan"])
        # None under --no-history.
        self._wanted = (given := self._settings["triggers"]) and Wanted(**given)
        # Whether steps are followed for the whole run, so that light hooks have to stay.
        self.stays: bool = bool(self._wanted) or self.plan.until_oom
        self.meters: dict[type[Window], Meter] = {}
        self.inputs = InputClock()
        # By runtime, what to tell the user if no step is found.
        self.advice: dict[str, str] = {}
        # By the name of a module, a context for its first import.
        self.import_contexts: dict[str, Callable[[], AbstractContextManager[None]]] = {}
        self._unhooks: list[Callable[[], None]] = []
        self._endings = Endings(self._on_exit, lambda: self.steps.busy)
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    @contextmanager
    def importing(self, module: str) -> Iterator[None]:
        """Around the first import of a runtime, or of a module in `import_contexts`."""
        with self.import_contexts.pop(module, nullcontext)():
            yield
        if module in RUNTIMES:
            attempt(partial(self._hook, module), f"{module} steps are not recorded", self.warn)

    @property
    def is_light(self) -> bool:
        """Whether no window is open or about to, so that `pass_on` can end the running step."""
        return self.steps.is_idle and not (self.history and self.history.due)

    def on_script_thread(self) -> bool:
        return threading.get_ident() == self.script_thread

    def on_finish(self, unhook: Callable[[], None]) -> None:
        """Call `unhook` when the first window's steps are saved."""
        self._unhooks.append(unhook)

    def claim(self, unit: str) -> bool:
        """Whether this script's steps go by `unit`, which they do unless another came first."""
        running = self.steps.running
        # A few module calls may have been only a check.
        has_little_to_lose = (
            self.unit == identity.MODULE_CALL
            and self.steps.seen + bool(running) <= self.plan.skip
            and not (running and running.reached_ns is None)
        )
        if self.unit is None or (self.unit != unit and has_little_to_lose):
            self._change_unit(unit)
        return self.unit == unit

    def run(self, unit: str, kind: type[Window], call: Call, began: Clocks | None = None) -> Any:
        """Make one call a step, if this script's steps are calls of that `unit`."""
        if not self.claim(unit) or self.steps.running or (self.steps.finished and not self.stays):
            return call()
        self._prepare(kind)
        self.leave_out_gap(began)
        try:
            result = self.steps.run(lambda: kind, call)
        finally:
            self._after_step()
        self._exit_if_asked()
        return result

    def note_ended(self, unit: str, kind: type[Window], call: Call, began: Clocks) -> None:
        """As `run`, on any thread, for a call that is over. Calls that overlap take turns here."""
        with self._turn:
            # Only the script's thread may end another runtime's window.
            if self.on_script_thread() or self.unit in (None, unit):
                self.run(unit, kind, call, began)

    def pass_call(self, unit: str, began: Clocks) -> bool:
        """A quick `note_ended` for a call that succeeded. False if that has to be used instead."""
        end_ns = time.time_ns()
        with self._turn:
            if self.unit != unit or not self.is_light:
                return False
            self.steps.seen += 1
            if history := self.history:
                history.log.begin_at(*began)
                self.steps.tell_of(Step(self.steps.seen - 1, False, began[0], end_ns))
        return True

    def leave_out_gap(self, began: Clocks | None = None) -> None:
        """The next step begins now, or `began` earlier, and not where the last one ended."""
        if self.history:
            self.history.log.begin_at(*(began or clocks()))

    def watch_signals(self) -> None:
        """Only the script's thread can. So call this early if steps may end on other threads."""
        if self.on_script_thread() and not self._endings.watches_signals:
            attempt(self._endings.watch_signals, "SIGTERM would lose the steps", self.warn)

    def restart(
        self,
        unit: str,
        kind: type[Window],
        number: int = 0,
        earlier: Sequence[Step] = (),
        /,
        **facts: Any,
    ) -> None:
        """Begin step `number` now. Any steps so far were of a lesser kind, and will be replaced.

        `earlier` are steps of the new unit that are already over, for the log.
        """
        self._change_unit(unit)
        self.steps.seen = number
        if earlier:
            self._run["started_ns"] = earlier[0].start_ns
        self._prepare(kind)
        for step in earlier:
            self.leave_out_gap((step.start_ns, None))
            self.steps.has_worked = True
            self.steps.tell_of(step)
        self.begin(kind, **facts)

    def give_up_unit(self) -> None:
        """What was taken for steps turns out to be none, and nothing takes its place."""
        self.steps.discard()
        self.unit, self.steps.seen = None, 0
        if self.history:
            self.history.remove()
        self.history = None

    def begin(self, kind: type[Window], /, **facts: Any) -> None:
        """Begin a step, in place of any that is running. `facts` are fields of the Step.

        With `is_extra` it does not count toward the plan, and is kept even once that is done. The
        caller then has to `flush` after the last such step.
        """
        try:
            self._prepare(kind, may_open=not facts.get("is_extra"))
            self.steps.begin(lambda: kind, **facts)
        finally:
            self._endings.resume()

    def end(self, at_ns: int | None = None) -> None:
        """End the step that is running, now or at `at_ns`."""
        try:
            self.steps.end(at_ns)
        finally:
            self._after_step()
        self._exit_if_asked()

    def reach(self) -> None:
        """Unless more turns out to belong to the step that is running, it ends now."""
        if step := self.steps.running:
            step.reached_ns = self.possible_end_ns()
            if not self.steps.is_idle:
                self._guard_unsaved_steps()

    def possible_end_ns(self) -> int:
        """The time now, at which the running step may later be ended."""
        now_ns = time.time_ns()
        if self.history:
            self.history.log.reach(now_ns)
        return now_ns

    def next(self, kind: type[Window], at_ns: int | None = None) -> None:
        """End the step that is running, now or at `at_ns`, and begin another at that moment."""
        try:
            self.steps.end(at_ns, next_has_begun=at_ns is not None)
        finally:
            self._after_step()
            self.begin(kind)
            if at_ns and self.steps.running:
                self.steps.running.start_ns = at_ns
        self._exit_if_asked()

    def flush(self) -> None:
        """Close the window between two steps, and save it."""
        try:
            self.steps.flush()
        finally:
            self._after_step()

    def guarded(self, work: Callable[..., object], *args: Any) -> None:
        """For the work of finding steps, which runs in the middle of the job's own calls."""
        try:
            work(*args)
        except Exception as error:
            self.note_fault(error)

    def note_fault(self, error: Exception) -> None:
        """What `guarded` does with an error."""
        reraise_the_jobs(error)
        self.warn(f"steps may be missing or cut in the wrong place: {cause_of(error)}")

    def _hook(self, module: str) -> None:
        import_module(f".{RUNTIMES[module]}.boundaries", __package__).hook(self)
        self.write_status()

    def _start_afresh(self) -> None:
        self.unit = None
        self._start_steps()
        self.history = None
        self.script_thread = threading.main_thread().ident
        self._turn = threading.RLock()
        self._exits_when_done: bool = self._settings["exit_when_done"]
        self._name = identity.new_id()
        self._run: dict[str, Any] = {}
        self._place = identity.ALONE
        self._ran_out = self._has_told_of_unsaved = False
        self._saved = Saved(self._out)

    def _start_steps(self) -> None:
        self.steps = Steps(self.plan, self._save, self.warn, one_step=False)
        # What watches these steps, once one has begun.
        self.window_class: type[Window] | None = None
        # Whether the first window's steps are saved.
        self.has_finished = False

    def _prepare(self, kind: type[Window], may_open: bool = True) -> None:
        """Before a step begins."""
        if self.window_class is None:
            self.window_class = kind
            if self._wanted:
                attempt(partial(self._start_history, kind), "there is no log of steps", self.warn)
        elif may_open and self.history and self.steps.is_idle and self.history.take_due():
            self.steps.keep_again()

    def _start_history(self, kind: type[Window]) -> None:
        earlier, self.history = self.history, None
        out, meter = self._out, self.meters[kind]
        self.history = History(out, self._run, meter, self.inputs, self._wanted, self.warn)
        self.history.replaces, self.steps.on_end = earlier, self.history.add
        self._note_place()

    def _change_unit(self, unit: str) -> None:
        with self._turn:
            self.steps.discard()
            self.unit = unit
            self._start_steps()
        self._run = identity.describe_process(self._settings["launched_ns"])
        self._run |= {"unit": unit, "launch": self._settings["launch"]}
        self._saved.replace_with_next()
        self._endings.watch_exits()

    def _after_step(self) -> None:
        if not self.has_finished:
            self._note_place()
            # A signal handler's exception may have come just before the last step was saved.
            if self.steps.finished:
                self.steps.flush()
        elif self.steps.is_idle and not self.steps.has_worked:
            return
        self._endings.resume()
        # On another thread our handler has to stay. A signal still ends the job.
        if self.steps.finished and not self.steps.has_unsaved_steps and self.on_script_thread():
            self._endings.stand_back()
        self._guard_unsaved_steps()
        if self.steps.finished and not self.has_finished:
            self.has_finished = True
            for unhook in self._unhooks:
                unhook()
            self.write_status()
        elif self._has_told_of_unsaved and self.steps.is_idle:
            self.write_status()

    def _guard_unsaved_steps(self) -> None:
        can_watch = not self._endings.watches_signals and self.on_script_thread()
        if (can_watch or not self._has_told_of_unsaved) and self.steps.has_unsaved_steps:
            self._endings.watch_exits()
            self.watch_signals()
            self.write_status()

    def _exit_if_asked(self) -> None:
        if self.steps.finished and self._exits_when_done:
            self._exits_when_done = False
            if self.on_script_thread():
                raise Finished(0)
            # An exception would end only this thread.
            with ignoring(OSError, ValueError):
                sys.stdout.flush()
            self._end_history()
            os._exit(0)

    def _note_place(self) -> None:
        # By the time that steps are saved, the job may have left its process group.
        place = identity.place_among_siblings()
        if place.world_size >= self._place.world_size or self._place == identity.ALONE:
            self._place = place
        if self.history:
            self.history.note_place(self._place)

    def _save(self, window: Window, steps: list[Step], _: BaseException | None) -> None:
        self._note_place()
        self._saved.add(window, steps, self._run, self._place)
        if self.history:
            self.history.note_window(steps, self.steps.rss_before_bytes)
        self._ran_out |= any(step.error for step in steps)
        if steps[-1].error and not steps[-1].end_ns:
            self.steps.seen = steps[-1].number + 1  # A retry must not take its number.

    def _on_exit(self) -> None:
        # Python keeps the exception that ended the script.
        if (error := getattr(sys, "last_value", None)) is not None:
            self.steps.note_error(error)
        with self._turn:
            self.steps.close()
        self._saved.add_ending(self.warn)
        self._end_history()
        self.write_status()

    def _end_history(self) -> None:
        error = getattr(sys, "last_value", None)
        with self._turn:
            if self.history and (kind := self.window_class):
                is_shortage = error is not None and self.steps.is_out_of_memory(kind, error)
                self.history.note_exit(error, is_shortage, self._endings.received)

    def _after_fork(self) -> None:
        attempt(self._endings.forget, "a forked child keeps our signal handler", self.warn)
        if self.history:
            attempt(self.history.close, "a forked child keeps its parent's log open", self.warn)
        self.inputs.forget()
        self._start_afresh()

    def write_status(self) -> None:
        self._has_told_of_unsaved = self.steps.has_unsaved_steps
        status = {
            "unit": self.unit,
            "seen": self.steps.seen,
            "finished": self.has_finished or self.steps.finished,
            "ran_out": self._ran_out,
            "has_unsaved_steps": self.steps.has_unsaved_steps,
            "pid": os.getpid(),
            "advice": self.advice,
        }
        self._launch_folder.write_status(self._name, status)
