"""When to open a further window, and how the ranks of a job agree on its steps.

Steps are counted here without those of evaluation, which one rank may run alone.
"""

import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import identity
from .faults import ignoring, reraise_the_jobs
from .log_format import Reason

# In the recording's folder. The user makes the first, and a rank writes the second for the others.
RECORD_NOW_FILE = "record-now"
NEXT_WINDOW_FILE = ".next-window"
MAX_WINDOWS = 10
# From the step that decides to the first that is kept. One to get ready and a lead-in lie between.
LEAD_STEPS = 3

# The folder is looked at this often, unless it is so slow that looking would take over 0.1%.
_LOOK_INTERVAL_NS = 100_000_000
_TIME_PER_LOOK_TIME = 1000
# Other ranks get this many looks to learn of a window.
_LOOKS_TO_AGREE = 4
# Memory is judged by its lowest in this many readings, which leaves out what comes and goes.
_FLOOR_READINGS = 8
# Times are judged by the median of a block, which has the most steps only if they are short.
_LEAST_BLOCK_STEPS, _MOST_BLOCK_STEPS, _BLOCK_NS = 16, 48, 100_000_000
# The first blocks say what is usual. A slowdown has to last for some more.
_LEAST_USUAL_BLOCKS, _MOST_USUAL_BLOCKS, _SLOW_BLOCKS = 2, 5, 2


@dataclass(frozen=True)
class Wanted:
    """The user's options."""

    every: int | None = None
    slower_factor: float | None = None
    grown_bytes: int | None = None
    # For each trigger.
    max_windows: int = MAX_WINDOWS


class Growth:
    """How far one kind of memory has grown, leaving out whatever it did during work of ours."""

    def __init__(self) -> None:
        self.grown_bytes = 0
        self._floor_bytes: int | None = None
        self._block: list[int] = []

    def add(self, size_bytes: int) -> bool:
        """Whether `grown_bytes` is now up to date."""
        block = self._block
        block.append(size_bytes)
        if len(block) < _FLOOR_READINGS:
            return False
        before, self._floor_bytes = self._floor_bytes, min(block)
        self.grown_bytes += 0 if before is None else self._floor_bytes - before
        block.clear()
        return True

    def interrupt(self) -> None:
        self._floor_bytes = None
        self._block.clear()


class Doubling:
    """A threshold that doubles each time it is passed, so that a long leak passes it seldom."""

    def __init__(self, first_bytes: int) -> None:
        self._bytes = first_bytes

    def is_passed_by(self, size_bytes: int) -> bool:
        is_passed = size_bytes >= self._bytes
        while self._bytes <= size_bytes:
            self._bytes *= 2
        return is_passed


class Pace:
    """Whether one kind of step has become slower than it was at first."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._block: list[int] = []
        self._block_ns = 0
        self._usual: list[int] = []
        self._slow: list[int] = []
        # The time that was last reported, for as long as steps stay slow.
        self._reported_ns = 0

    def has_slowed(self, duration_ns: int) -> bool:
        block = self._block
        block.append(duration_ns)
        self._block_ns += duration_ns
        is_long = self._block_ns >= _BLOCK_NS
        if len(block) < (_LEAST_BLOCK_STEPS if is_long else _MOST_BLOCK_STEPS):
            return False
        self._block, self._block_ns = [], 0
        return self._judge(_median(block))

    def _judge(self, block_ns: int) -> bool:
        usual = self._usual
        if len(usual) < _LEAST_USUAL_BLOCKS or block_ns < self._factor * _median(usual):
            if len(usual) < _MOST_USUAL_BLOCKS:
                usual.append(block_ns)
            self._slow, self._reported_ns = [], 0
        elif block_ns < self._factor * self._reported_ns:
            self._slow = []
        else:
            self._slow.append(block_ns)
        if len(self._slow) < _SLOW_BLOCKS:
            return False
        self._slow, self._reported_ns = [], max(self._slow)
        return True


class Triggers:
    def __init__(
        self, wanted: Wanted, folder: Path, on_cap: Callable[[Reason], None], started_ns: int
    ) -> None:
        """`on_cap` is called once for each trigger that would open one window too many."""
        self._wanted, self._on_cap, self._started_ns = wanted, on_cap, started_ns
        self._record_now, self._shared = str(folder / RECORD_NOW_FILE), folder / NEXT_WINDOW_FILE
        self.has_siblings = False
        self.watches_time = bool(wanted.slower_factor)
        self.steps = 0
        # Why a window is to open, and the count of steps at which to get ready for it.
        self._next: tuple[Reason, int] | None = None
        # Those that were asked for in the meantime.
        self._waiting: list[Reason] = []
        self._opened: Counter[Reason] = Counter()
        self._paces: dict[str, Pace] = defaultdict(lambda: Pace(wanted.slower_factor or 0))
        self._growth = Doubling(wanted.grown_bytes) if wanted.grown_bytes else None
        self._look_due_ns = 0
        self._look_interval_ns = _LOOK_INTERVAL_NS
        self._last_look = (0, started_ns)
        self._steps_per_look = 1
        self._known_request: object = None

    def note_time(self, kind: str, duration_ns: int) -> None:
        if self._paces[kind].has_slowed(duration_ns):
            self.ask("slower")

    def note_growth(self, grown_bytes: int) -> None:
        if self._growth and self._growth.is_passed_by(grown_bytes):
            self.ask("grown")

    def ask(self, reason: Reason) -> None:
        if reason not in self._waiting and self._is_under_cap(reason):
            self._waiting.append(reason)

    def after_step(self, now_ns: int, is_idle: bool) -> Reason | None:
        """Why to get ready for a window now, if at all. It `is_idle` if none is open or coming."""
        number = self.steps
        self.steps += 1
        if now_ns >= self._look_due_ns:
            self._look(now_ns)
        if not is_idle:
            return None
        if self._waiting and not self._next:
            self._propose(self._waiting.pop(0))
        every = self._wanted.every
        if self._next and self._next[1] <= number:
            (reason, _), self._next = self._next, None
        elif every and (number + LEAD_STEPS) % every == 0 and self._is_under_cap("every"):
            reason = "every"
        else:
            return None
        self._opened[reason] += 1
        return reason

    def _is_under_cap(self, reason: Reason) -> bool:
        if self._opened[reason] == self._wanted.max_windows:
            self._opened[reason] += 1
            self._on_cap(reason)
        return self._opened[reason] < self._wanted.max_windows

    def _look(self, now_ns: int) -> None:
        start_ns = time.perf_counter_ns()
        is_asked = os.access(self._record_now, os.F_OK)
        if self.has_siblings:
            self._follow_others()
        # One look that is slow, as on a busy machine, does not put off the next for long.
        affordable_ns = (time.perf_counter_ns() - start_ns) * _TIME_PER_LOOK_TIME
        interval_ns = max(_LOOK_INTERVAL_NS, min(affordable_ns, self._look_interval_ns * 5 // 4))
        self._look_interval_ns, self._look_due_ns = interval_ns, now_ns + interval_ns
        (steps, at_ns), self._last_look = self._last_look, (self.steps, now_ns)
        self._steps_per_look = 1 + (self.steps - steps) * interval_ns // max(now_ns - at_ns, 1)
        if is_asked:
            # Of several ranks, only one succeeds.
            with ignoring(OSError):
                os.unlink(self._record_now)  # noqa: PTH108
                self.ask("asked")

    def _propose(self, reason: Reason) -> None:
        if not self.has_siblings:
            self._next = reason, 0
            return
        self._follow_others()
        if self._next or not self._is_under_cap(reason):
            return
        # If two ranks write at once, the later one wins, and the other finds that out in time.
        at_step = self.steps + _LOOKS_TO_AGREE * self._steps_per_look
        self._next, self._known_request = (reason, at_step), [time.time_ns(), reason, at_step]
        partial = self._shared.with_name(f"{NEXT_WINDOW_FILE}-{identity.new_id()}")
        with ignoring(OSError):  # This rank then takes its window alone.
            try:
                partial.write_text(json.dumps(self._known_request))
                partial.replace(self._shared)
            finally:
                partial.unlink(missing_ok=True)

    def _follow_others(self) -> None:
        try:
            request = json.loads(self._shared.read_bytes())
            at_ns, reason, at_step = request
        except (OSError, ValueError, TypeError) as error:
            reraise_the_jobs(error)
            return
        # An older one is from another run.
        if request != self._known_request and at_ns > self._started_ns:
            self._known_request = request
            self._next = (reason, at_step) if self._is_under_cap(reason) else self._next
            self._waiting = [waiting for waiting in self._waiting if waiting != reason]


def _median(values: list[int]) -> int:
    return sorted(values)[len(values) // 2]
