"""Choosing which of a script's compiled functions marks its steps, in whichever runtime.

A step runs from one return of the chosen function to the next. So it is a whole turn of the user's
loop, with the wait for input and every other call in it. The choice is made as the script runs. A
better one starts the recording again, and its steps replace those that were saved.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from .faults import attempt, reraise_the_jobs
from .job import Job
from .plan import MAX_EVALUATION_STEPS
from .window import Call, Step, Window

# Between functions that do not train, a lead smaller than this could be noise in their times.
_CLEAR_LEAD = 2
_MOST_LISTED = 5
# After the window, so many new functions have their first call watched, in case it evaluates.
_MOST_TRIALS = 5
_MOST_FIRST_CALLS = 100
_TRAINS_EAGERLY = (
    "The script computes gradients outside any compiled function, so nothing shows where one step "
    "ends."
)


@dataclass(eq=False)
class Function:
    """One compiled function. Its runtime sets the three flags as soon as it can tell."""

    name: str
    # It computes gradients.
    differentiates: bool = False
    # It changes the weights that gradients are computed for.
    updates: bool = False
    # It runs a model, on the weights that another function trains.
    runs_weights: bool = False
    calls: int = 0
    # The time of one call that compiled nothing, if one has been timed.
    call_ns: int | None = None
    # Its latest call's position among the calls of all functions.
    called_at: int = 0
    # The count of steps when it last ran, and whether a whole step had then passed without it.
    steps_when_called: int = 0
    is_occasional: bool = False
    # Its first calls, as the steps that they are if it is chosen after them.
    first_calls: list[Step] = field(default_factory=list)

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
        self,
        job: Job,
        runtime: str,
        window: type[Window],
        wait: Callable[[], object],
        advice: str,
        *,
        finds_evaluation: bool = False,
        wait_for: Callable[[Any], object] | None = None,
    ) -> None:
        """`wait` returns once the devices have done all that they were given. `advice` says how to
        mark a step by hand. A runtime that `finds_evaluation` sets `Function.runs_weights`.
        One that raises a call's errors only later gives `wait_for`, which takes its result."""
        self._job, self._runtime, self._window = job, runtime, window
        self._wait, self._wait_for, self._advice = wait, wait_for, advice
        self._chosen: Function | None = None
        self._unit: str | None = None
        self._advised_unit = ""
        # The first few functions that ran, to tell the user if none marks a step.
        self._listed: list[Function] = []
        self._calls = self._compiles = self._evaluations = 0
        self._trials = 0 if finds_evaluation else _MOST_TRIALS
        self._trains_eagerly = self._step_has_trained = False

    def call(self, function: Function, call: Call) -> Any:
        """Have the effect of `call`, exactly once, and return or raise what it would."""
        job, is_timed, window = self._job, False, None
        if not self._is_routine(function):
            job.guarded(self._before, function)
            # Calls return before their work is done. So each function is timed once, by waiting.
            is_timed = function.calls > 0 and function.call_ns is None and self._goes_by_time()
            is_timed = is_timed and self._has_waited()
            window = job.steps.watching() if self._has_steps else None
        compiles, start_ns = self._compiles, time.time_ns()
        try:
            result = call() if window is None else window.run(call)
        except BaseException as error:
            job.steps.note_error(error, call if self._has_steps else None)
            if window and job.steps.finished:  # No later step would close this window.
                job.flush()
            raise
        if window is None and job.plan.until_oom and compiles != self._compiles:
            self._check_result(call, result)
        if is_timed and compiles == self._compiles and self._has_waited():
            function.call_ns = time.time_ns() - start_ns
        if function.calls < _MOST_FIRST_CALLS and function is not self._chosen:
            _note_first_call(function, start_ns, compiles != self._compiles)
        job.guarded(self._after, function)
        return result

    def note_compile(self) -> None:
        """The runtime traced or compiled something, which sets the running step apart."""
        self._compiles += 1
        # Until now there was no advice, since TensorFlow imports JAX without using it.
        if self._compiles == 1:
            self._describe()
        if self._has_steps and (step := self._job.steps.running) and not _is_passing(step):
            step.kind = "compile"

    def note_eager_gradients(self) -> None:
        """The script trains op by op, so a function that does not train is only its helper."""
        if self._trains_eagerly:
            return
        job, self._trains_eagerly = self._job, True
        if self._chosen and self._goes_by_time():
            if job.has_finished:
                job.warn(
                    f"the recorded steps are calls of {self._chosen.name}, not training: the "
                    "script computes gradients outside any compiled function"
                )
                return
            job.give_up_unit()
            self._chosen = None
        self._describe()
        job.write_status()

    @property
    def _has_steps(self) -> bool:
        """False before a choice, in a forked child, and if another runtime's steps came first."""
        return self._unit is not None and self._job.unit == self._unit

    @property
    def _trains(self) -> bool:
        return self._has_steps and self._chosen is not None and self._chosen.standing > 0

    def _is_routine(self, function: Function) -> bool:
        """Whether its call needs nothing done first, and only ends a step that nothing watches."""
        if function is not self._chosen or not (function.standing or function.call_ns):
            return False
        job, step = self._job, self._job.steps.running
        return job.unit == self._unit and step is not None and not step.is_extra and job.is_light

    def _goes_by_time(self) -> bool:
        return self._has_steps and not self._trains

    def _has_waited(self) -> bool:
        return attempt(self._wait, "functions are not timed", self._job.warn)

    def _check_result(self, call: Call, result: Any) -> None:
        """A new program that does not fit fails in its first call, which had to compile anyway.
        The job still meets the error where it would have."""
        try:
            if self._wait_for and self._has_steps:
                self._wait_for(result)
        except Exception as error:
            reraise_the_jobs(error)
            self._job.steps.note_error(error, replace(call, result=result))

    def _before(self, function: Function) -> None:
        job = self._job
        if job.unit is None and (function.standing or not self._trains_eagerly):
            function.calls, function.first_calls = 0, []  # A forked child counts afresh.
            self._choose(function)
        if not (self._trains and self._chosen):
            return
        if (passed := self._chosen.calls - function.steps_when_called) > 0:
            function.steps_when_called, function.is_occasional = self._chosen.calls, passed > 1
        step = job.steps.running
        if function.standing:
            if step and _is_passing(step):
                job.end(step.reached_ns)
            if job.steps.running is None:
                # The step began unwatched, somewhere in a long evaluation.
                job.begin(self._window, kept=False, is_extra=not job.steps.finished)
            return
        is_trial = not function.calls and self._trials < _MOST_TRIALS
        evaluates = _evaluates(function)
        if step and _is_passing(step):
            return
        wants_more = self._evaluations < MAX_EVALUATION_STEPS
        if job.steps.finished and wants_more and (is_trial or evaluates):
            self._trials += is_trial
            job.begin(self._window, is_extra=True)
        elif evaluates and not job.steps.has_window and (job.steps.finished or step is None):
            job.steps.begin_unwatched(kind="eval", is_extra=True)

    def _after(self, function: Function) -> None:
        job = self._job
        before_at, self._calls = function.called_at, self._calls + 1
        function.calls, function.called_at = function.calls + 1, self._calls
        if function.calls == 1 and len(self._listed) < _MOST_LISTED:
            self._listed.append(function)
        is_chosen = function is self._chosen and job.unit == self._unit
        self._step_has_trained = not is_chosen and (self._step_has_trained or function.standing > 0)
        if is_chosen:
            if step := job.steps.running:
                step.kind = step.kind or ("train" if function.standing else None)
            if job.is_light:
                job.steps.pass_on()
                return
            if step:
                step.boundary = _boundary(function)
            job.next(self._window)
        elif self._is_better(function, before_at):
            self._choose(function)
        elif self._trains and (step := job.steps.running) and step.kept:
            self._after_other(function, step)
        elif (step := job.steps.running) and _is_passing(step) and _evaluates(function):
            job.reach()
        if job.steps.seen <= job.plan.skip + 1:
            self._describe()

    def _after_other(self, function: Function, step: Step) -> None:
        """Evaluation is a step of its own. Any other call is a part of the training step."""
        job, is_after_window = self._job, self._job.steps.finished
        if _evaluates(function) and (is_after_window or not self._step_has_trained):
            step.is_extra, step.kind = True, step.kind or "eval"
            step.boundary = f"return of {function.name}, which runs the model between updates"
            self._evaluations += 1
            if not is_after_window and self._evaluations < MAX_EVALUATION_STEPS:
                job.next(self._window)
                return
            job.end()
        elif not is_after_window:
            return
        job.flush()
        job.steps.running = None

    def _is_better(self, function: Function, before_at: int) -> bool:
        """`before_at` is where the function's call before this one came."""
        chosen = self._chosen
        if chosen is None or not self._has_steps:
            # The steps are another runtime's, or nobody's. Only training is a reason to take them.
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
        self._step_has_trained, self._evaluations = False, 0
        plan = replace(job.plan, skip=max(job.plan.skip, function.calls))
        is_complete = len(function.first_calls) == function.calls
        earlier = function.first_calls if is_complete else []
        for step in earlier:
            step.kind = step.kind or ("train" if function.standing else None)
        kept = plan.keeps(function.calls)
        job.restart(self._unit, self._window, function.calls, earlier, kept=kept)
        job.steps.plan = plan

    def _describe(self) -> None:
        counts = ", ".join(f"{each.name} {_times(each.calls)}" for each in self._listed)
        saw = [f"The script called these compiled functions: {counts}."] if counts else []
        saw += [_TRAINS_EAGERLY] if self._trains_eagerly else []
        advice = self._job.advice
        advice[self._runtime] = "\n\n".join([*saw, self._advice])
        # Under the unit, it is also given if the chosen function ran only once.
        advice.pop(self._advised_unit, None)
        if self._unit:
            self._advised_unit, advice[self._unit] = self._unit, advice[self._runtime]


def _note_first_call(function: Function, start_ns: int, has_compiled: bool) -> None:
    earlier = function.first_calls
    start_ns = (earlier[-1].end_ns if earlier else None) or start_ns
    kind = "compile" if has_compiled else None
    earlier.append(Step(function.calls, False, start_ns, time.time_ns(), kind=kind))


def _is_passing(step: Step) -> bool:
    """Whether it is an evaluation that nothing watches, which is one step however long it is."""
    return step.is_extra and not step.kept and step.kind == "eval"


def _evaluates(function: Function) -> bool:
    """A model that runs in every step, as a teacher does, is a part of training."""
    return function.runs_weights and function.is_occasional and not function.standing


def _boundary(function: Function) -> str:
    if function.updates:
        reason = "updates the weights"
    elif function.differentiates:
        reason = "computes gradients"
    else:
        reason = "took the most time (none was seen to train)"
    return f"return of {function.name}, the compiled function that {reason}"


def _times(calls: int) -> str:
    return "once" if calls == 1 else f"{calls} times"
