"""Following one process's whole run: each step goes to the log, and to the triggers."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import identity, resident
from .faults import Warn, attempt, cause_of, ignoring, reraise_the_jobs
from .log import Log
from .log_format import Note, Reason
from .meter import InputClock, Meter, Tensors
from .triggers import LEAD_STEPS, RECORD_NOW_FILE, Doubling, Growth, Triggers, Wanted
from .window import Step

# Tensors are first counted when resident memory has grown by this much.
_FIRST_COUNT_BYTES = 8 << 20
_OPTIONS = {
    "every": "--every",
    "slower": "--when-slower",
    "grown": "--when-grown",
    "asked": RECORD_NOW_FILE,
}


class History:
    """Of the steps of one unit. If the log fails, that is one warning, and all of this stops."""

    def __init__(
        self,
        folder: Path,
        run: dict[str, Any],
        meter: Meter,
        inputs: InputClock,
        wanted: Wanted,
        warn: Warn,
    ) -> None:
        meter.begin()
        self.log = Log(folder, run, meter, inputs)
        self.triggers = Triggers(wanted, folder, self._on_cap, run["started_ns"])
        self._meter, self._warn, self._max_windows = meter, warn, wanted.max_windows
        self.is_on = True
        # Why a window is about to open, and why the latest one did.
        self.due: Reason | None = None
        self.reason: Reason = "first"
        # The history of an earlier unit, whose log goes once this one has a row.
        self.replaces: History | None = None
        self._on_host, self._on_device = Growth(), Growth()
        self._counts = Doubling(_FIRST_COUNT_BYTES)
        self._tensors: Tensors | None = None
        self._has_counted = False
        self._number = self._due_at = 0

    def add(self, step: Step, is_disturbed: bool, is_idle: bool) -> None:
        """`step` has ended. The recorder `is_idle` if no window is open or coming."""
        if not self.is_on:
            return
        try:
            log, self._number = self.log, step.number
            if is_disturbed or self._has_counted or not log.add_short(step):
                self._add_in_full(step, is_disturbed)
            if step.is_extra and step.kind == "eval":
                return
            triggers = self.triggers
            if triggers.watches_time and not is_disturbed and log.kind != "compile":
                triggers.note_time(log.kind, log.own_ns)
            if reason := triggers.after_step(step.end_ns or 0, is_idle and not self.due):
                self.due, self._due_at = reason, triggers.steps
        except MemoryError as error:
            reraise_the_jobs(error)  # The job may yet free some, and its last steps matter most.
        except Exception as error:
            self._stop(error)

    def take_due(self) -> bool:
        """Whether the step that is about to begin is to lead a window in."""
        if not self.due or self.triggers.steps < self._due_at + LEAD_STEPS - 2:
            return False
        self.reason, self.due = self.due, None
        return True

    def note_place(self, place: identity.Place) -> None:
        self.triggers.has_siblings = place.world_size != 1
        self._guarded(self.log.note_place, place)

    def note_window(self, steps: list[Step], rss_before_bytes: int | None) -> None:
        after = resident.read()
        is_evaluation = all(step.is_extra and step.kind != "prefill" for step in steps)
        self._note(
            {
                "note": "window",
                "reason": "evaluation" if is_evaluation else self.reason,
                "first_step": steps[0].number,
                "last_step": steps[-1].number,
                "rss_before_bytes": rss_before_bytes,
                "rss_after_bytes": after.now_bytes if after else None,
            }
        )

    def note_exit(self, error: object, is_out_of_memory: bool, signal: int | None) -> None:
        if self.replaces:
            self.replaces.note_exit(error, is_out_of_memory, signal)
        self._note(
            {
                "note": "exit",
                "at_ns": time.time_ns(),
                "error": None if error is None else type(error).__name__,
                "out_of_memory": is_out_of_memory,
                "signal": signal,
            }
        )
        self.close()

    def close(self) -> None:
        self.is_on, self.due = False, None
        self.log.close()
        if self.replaces:
            self.replaces.close()

    def remove(self) -> None:
        self.close()
        with ignoring(OSError):
            self.log.path.unlink()

    def _add_in_full(self, step: Step, is_disturbed: bool) -> None:
        log, has_counted, self._has_counted = self.log, self._has_counted, False
        # A count took place at the start of this step.
        log.add(step, is_disturbed or has_counted, self._tensors if has_counted else None)
        if self.replaces:
            self.replaces.remove()
            self.replaces = None
        if is_disturbed or log.kind == "compile":
            self._on_host.interrupt()
            self._on_device.interrupt()
        elif not (step.is_extra and step.kind == "eval"):
            if log.counters[0] is not None:
                self._on_device.add(log.counters[0])
            if self._on_host.add(log.rss_bytes or 0):
                self._judge_growth()

    def _judge_growth(self) -> None:
        self.triggers.note_growth(max(self._on_host.grown_bytes, self._on_device.grown_bytes))
        if self._counts.is_passed_by(self._on_host.grown_bytes):
            attempt(self._count_tensors, "the log cannot say what holds memory", self._warn)

    def _count_tensors(self) -> None:
        self._tensors = self._meter.count_tensors()
        self._has_counted = self._tensors is not None

    def _on_cap(self, reason: Reason) -> None:
        limit = self._max_windows
        self._note({"note": "capped", "reason": reason, "step": self._number, "windows": limit})
        self._warn(
            f"{_OPTIONS[reason]} opens no more windows, since it has reached its limit of {limit}; "
            "--max-windows sets that"
        )

    def _note(self, note: Note) -> None:
        self._guarded(self.log.note, note)

    def _guarded(self, work: Callable[[Any], None], argument: Any) -> None:
        try:
            if self.is_on:
                work(argument)
        except Exception as error:
            self._stop(error)

    def _stop(self, error: Exception) -> None:
        reraise_the_jobs(error)
        self.is_on, self.due = False, None
        self._warn(f"the log of steps ends at step {self._number}: {cause_of(error)}")
        self.log.stop(cause_of(error))
