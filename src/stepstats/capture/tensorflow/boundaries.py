"""Finding the steps of a TensorFlow script that knows nothing of us.

With sessions, each Session.run is one. Otherwise a step is a turn of the loop around a tf.function,
and Keras's `fit` is such a loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.client.session import BaseSession

from ..faults import attempt
from ..job import Job
from ..patches import Patches
from ..step_functions import Function, StepFunctions
from ..tracebacks import unseen
from ..window import Call
from . import common, internals
from .function import FunctionWindow
from .meter import FunctionMeter, SessionMeter
from .session import SessionWindow, asking_for_holders

ADVICE = """\
To mark a step by hand, install stepstats in the script's own environment, add these lines, and run
the script with python:

    recorder = stepstats.Recorder("runs/base", skip=2, steps=3)  # after `import stepstats`
    loss = recorder.run(train_step, batch)  # was: train_step(batch)

Here train_step must be a tf.function. In place of model.fit, call
recorder.run(model.train_on_batch, x, y) for a few batches, which also works under run_eagerly.

For op times alone, with nothing installed, put a few steps under
`with tf.profiler.experimental.Profile("logs"):` and give stepstats the .xplane.pb file in logs."""
# TensorFlow makes these functions for its own purposes.
_ITS_OWN = ("initialize_variables", "tf_function_save", "tf_function_restore")


def hook(job: Job) -> None:
    job.advice["tensorflow"] = ADVICE
    job.meters[FunctionWindow] = FunctionMeter()
    _hook_sessions(job)
    if job.stays:
        attempt(lambda: _time_input(job), "the log has no wait for input", job.warn)
    # TensorFlow 2.12 and earlier call functions another way, and their sessions still work.
    if reason := internals.why_functions_cannot_be_watched():
        job.advice["tensorflow"] = f"{reason}, so only sessions can be recorded."
    else:
        _Functions(job).hook()


def _time_input(job: Job) -> None:
    iterator = internals.iterator_class()
    original = iterator.__next__
    timed = job.inputs.timing(original)

    @unseen
    @functools.wraps(original)
    def take_next(self: Any) -> Any:
        # While a function is traced, nothing is loaded.
        return (timed if tf.executing_eagerly() else original)(self)

    # AutoGraph would rewrite it, as it does the job's own code.
    take_next.autograph_info__ = None  # type: ignore[attr-defined]
    iterator.__next__ = take_next


def _hook_sessions(job: Job) -> None:
    original = BaseSession.run
    meter = job.meters[SessionWindow] = SessionMeter()

    @unseen
    @functools.wraps(original)
    def run(session: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original.__get__(session), args, kwargs)
        if not job.on_script_thread():
            return call()
        if job.stays and not job.steps.running:
            job.guarded(meter.note_run, session, args[0] if args else kwargs.get("fetches"))
        if job.plan.until_oom and job.has_finished:
            call = asking_for_holders(call)
        return job.run("Session.run call", SessionWindow, call)

    patches = Patches()
    patches.replace(BaseSession, "run", run)
    if not job.stays:
        job.on_finish(patches.undo)


class _Functions:
    """Tells StepFunctions of each call of a traced function. The hooks stay to the job's end,
    since the function that trains may first run after another has been recorded."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._steps = StepFunctions(
            job, "tensorflow", FunctionWindow, common.wait, ADVICE, finds_evaluation=True
        )
        # A tf.function has a graph for each signature. Graphs that do alike are one function.
        self._by_graph: dict[bytes, Function] = {}
        self._by_effects: dict[internals.Effects, Function] = {}
        self._updaters: set[Function] = set()
        self._is_in_call, self._is_under_tape = False, internals.under_tape_check()

    def hook(self) -> None:
        patches = Patches()
        internals.watch_functions(patches, self._around, unseen)
        internals.watch_eager_gradients(patches, self._around_gradients, unseen)

    def _around(self, graph: Any, arguments: Sequence[Any], call: Callable[[], Any]) -> Any:
        if self._is_in_call or not self._job.on_script_thread() or not tf.executing_eagerly():
            return call()
        # Under an eager tape, a function is a part of the model, and may run many times a step.
        if self._is_under_tape():
            return call()
        if is_new := (name := graph.name) not in self._by_graph:
            self._by_graph[name] = Function("tf.function")
            self._job.guarded(self._learn, graph, arguments)
        function = self._by_graph[name]
        if function.name in _ITS_OWN:
            return call()
        # One that sets the weights just once, as on loading them, is no part of a loop.
        if function in self._updaters and (function.differentiates or function.calls):
            function.updates = True

        def run(*_: Any) -> Any:
            # A graph has just been traced when it is first called, and that call optimises it.
            if is_new:
                self._steps.note_compile()
            return call()

        self._is_in_call = True
        try:
            return self._steps.call(function, Call(run, (graph, *arguments), {}))
        finally:
            self._is_in_call = False

    def _learn(self, graph: Any, arguments: Sequence[Any]) -> None:
        effects = internals.effects(graph, arguments)
        new = Function(effects.name, differentiates=effects.differentiates)
        function = self._by_graph[graph.name] = self._by_effects.setdefault(effects, new)
        if effects.updated_ids:
            self._updaters.add(function)
        trains = (each for each in self._by_effects if each.differentiates or each.updated_ids)
        trained_ids = frozenset().union(*(each.weight_ids for each in trains))
        for each, known in self._by_effects.items():
            known.runs_weights = each.has_products and not trained_ids.isdisjoint(each.weight_ids)

    def _around_gradients(self, call: Callable[[], Any]) -> Any:
        if self._is_in_call or not self._job.on_script_thread():
            return call()
        self._job.guarded(self._steps.note_eager_gradients)
        self._is_in_call = True
        try:
            return call()
        finally:
            self._is_in_call = False
