"""Choosing which of a script's compiled functions marks its steps, in whichever runtime.

A step runs from one return of the chosen function to the next. So it is a whole turn of the user's
loop, with the wait for input and every other call in it. The choice is made as the script runs. A
better one starts the recording again, and its steps replace those that were saved.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .faults import attempt
from .job import Job
from .window import Call, Window

# Between functions that do not train, a lead smaller than this could be noise in their times.
_CLEAR_LEAD = 2
_MOST_LISTED = 5


@dataclass(eq=False)
class Function:
    """One compiled function. Its runtime sets the two flags as soon as it can tell."""

    name: str
    # It computes gradients.
    differentiates: bool = False
    # It changes the weights that gradients are computed for.
    updates: bool = False
    calls: int = 0
    # The time of one call that compiled nothing, if one has been timed.
    call_ns: int | None = None
    # Its latest call's position among the calls of all functions.
    called_at: int = 0

    @property
    def standing(self) -> int:
        """A whole training step outranks an update, which outranks gradients alone."""
        return 2 * self.updates + self.differentiates

    @property
    def total_ns(self) -> int:
        return self.calls * (self.call_ns or 0)


class StepFunctions:
    """A runtime passes it each outermost call that the script's thread makes.

    The window gets `begin(step, None)`, and then `run` for every call within the step.
    """

    def __init__(
        self, job: Job, runtime: str, window: type[Window], wait: Callable[[], object], advice: str
    ) -> None:
        """`wait` returns once the devices have done all that they were given. `advice` says how to
        mark a step by hand."""
        self._job, self._runtime, self._window = job, runtime, window
        self._wait, self._advice = wait, advice
        self._chosen: Function | None = None
        self._unit: str | None = None
        # The first few functions that ran, to tell the user if none marks a step.
        self._listed: list[Function] = []
        self._calls = self._compiles = 0
        self._describe()

    def call(self, function: Function, call: Call) -> Any:
        """Have the effect of `call`, exactly once, and return or raise what it would."""
        job = self._job
        if job.unit is None:  # This is the first call, or the first in a forked child.
            function.calls = 0
            self._choose(function)
        # Calls return before their work is done. So each function is timed once, by waiting.
        is_timed = function.calls > 0 and function.call_ns is None and self._goes_by_time()
        is_timed = is_timed and self._has_waited()
        compiles, start_ns = self._compiles, time.perf_counter_ns()
        window = job.steps._watching() if job.unit == self._unit else None
        try:
            result = call() if window is None else window.run(call)
        except BaseException as error:
            job.steps.note_error(error)
            raise
        if is_timed and compiles == self._compiles and self._has_waited():
            function.call_ns = time.perf_counter_ns() - start_ns
        self._after(function)
        return result

    def note_compile(self) -> None:
        """The runtime traced or compiled something, which sets the running step apart."""
        self._compiles += 1
        if self._job.unit == self._unit and (step := self._job.steps.running):
            step.kind = "compile"

    def _goes_by_time(self) -> bool:
        chosen = self._chosen
        return self._job.unit == self._unit and chosen is not None and not chosen.standing

    def _has_waited(self) -> bool:
        return attempt(self._wait, "functions are not timed", self._job.warn)

    def _after(self, function: Function) -> None:
        job = self._job
        before_at, self._calls = function.called_at, self._calls + 1
        function.calls, function.called_at = function.calls + 1, self._calls
        if function.calls == 1 and len(self._listed) < _MOST_LISTED:
            self._listed.append(function)
        if function is self._chosen and job.unit == self._unit:
            if step := job.steps.running:
                step.boundary = _boundary(function)
                job.next(self._window)
        elif self._is_better(function, before_at):
            self._choose(function)
        if job.steps.seen <= job.plan.skip + 1:
            self._describe()

    def _is_better(self, function: Function, before_at: int) -> bool:
        """`before_at` is where the function's call before this one came."""
        chosen = self._chosen
        if chosen is None or self._job.unit != self._unit:
            # Another runtime has the steps. Only training is a reason to take them from it.
            return chosen is None and function.differentiates
        if function.standing != chosen.standing:
            return function.standing > chosen.standing
        if function.calls < 2:
            return False
        if not function.standing:
            return function.total_ns > _CLEAR_LEAD * chosen.total_ns
        # Of two that train in one loop, as in a GAN, the later one ends each turn of it. One that
        # first ran after the window was saved belongs to another stage of the job.
        shares_loop = chosen.called_at > before_at and self._ran_early(function, chosen)
        return function.calls == 2 and (chosen.calls < 2 or shares_loop)

    def _ran_early(self, function: Function, chosen: Function) -> bool:
        plan = self._job.plan
        return chosen.calls <= function.calls * (plan.skip + (plan.steps or 1))

    def _choose(self, function: Function) -> None:
        """Steps take their numbers from the function's calls, some of which may be over."""
        job = self._job
        self._chosen, self._unit = function, f"{function.name} call"
        job.restart(self._unit, self._window)
        if function.calls:
            job.steps.discard()
            job.steps.plan = replace(job.plan, skip=max(job.plan.skip, function.calls))
            job.steps.seen = function.calls
            job.steps.begin(lambda: self._window)

    def _describe(self) -> None:
        counts = ", ".join(f"{each.name} {_times(each.calls)}" for each in self._listed)
        saw = f"The script called these compiled functions: {counts}.\n\n" if counts else ""
        self._job.advice[self._runtime] = saw + self._advice


def _boundary(function: Function) -> str:
    if function.updates:
        reason = "updates the weights"
    elif function.differentiates:
        reason = "computes gradients"
    else:
        reason = "took the most time"
    return f"return of {function.name}, the compiled function that {reason}"


def _times(calls: int) -> str:
    return "once" if calls == 1 else f"{calls} times"
