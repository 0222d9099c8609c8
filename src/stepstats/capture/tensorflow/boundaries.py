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
from .session import SessionWindow

ADVICE = """\
To mark a step by hand, install stepstats in the script's own environment, add these lines, and run
the script with python:

    recorder = stepstats.Recorder("runs/base", skip=2, steps=3)  # after `import stepstats`
    loss = recorder.run(train_step, batch)  # was: train_step(batch)

Here train_step is a tf.function. In place of model.fit, call recorder.run(model.train_on_batch, x,
y) for a few batches, which also works under run_eagerly.

For op times alone, with nothing installed, put a few steps under
`with tf.profiler.experimental.Profile("logs"):` and give stepstats the .xplane.pb file in logs."""
_TRAINS_EAGERLY = """\
The script computes gradients eagerly, and no tf.function updates the weights, so nothing shows
where one step ends. Put the step under @tf.function, or turn run_eagerly off.

"""
# Of the functions that mark no step, TensorFlow makes these for its own purposes.
_ITS_OWN = ("initialize_variables", "tf_function_save", "tf_function_restore")


def hook(job: Job) -> None:
    job.advice["tensorflow"] = ADVICE
    _hook_sessions(job)
    # TensorFlow 2.12 and earlier call functions another way, and their sessions still work.
    if reason := internals.why_functions_cannot_be_watched():
        job.advice["tensorflow"] = f"{reason}, so only sessions can be recorded."
    else:
        _Functions(job).hook()


def _hook_sessions(job: Job) -> None:
    original = BaseSession.run

    @functools.wraps(original)
    def run(session: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(original.__get__(session), args, kwargs)
        if not job.on_script_thread():
            return call()
        return job.run("Session.run call", SessionWindow, call)

    patches = Patches()
    patches.replace(BaseSession, "run", run)
    job.on_finish(patches.undo)


class _Functions:
    """Tells StepFunctions of each call of a traced function. The hooks stay to the job's end,
    since the function that trains may first run after another has been recorded."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._steps = StepFunctions(job, "tensorflow", FunctionWindow, common.wait, ADVICE)
        # A tf.function has a graph for each signature. Graphs that do alike are one function.
        self._by_graph: dict[bytes, Function] = {}
        self._by_effects: dict[internals.Effects, Function] = {}
        self._updaters: set[Function] = set()
        self._is_in_call = self._trains_eagerly = False

    def hook(self) -> None:
        patches = Patches()
        internals.watch_functions(patches, self._around, unseen)
        internals.watch_eager_gradients(patches, self._around_gradients, unseen)

    def _around(self, graph: Any, arguments: Sequence[Any], call: Callable[[], Any]) -> Any:
        if self._is_in_call or not self._job.on_script_thread() or not tf.executing_eagerly():
            return call()
        self._is_in_call = True
        try:
            is_new = graph.name not in self._by_graph
            if is_new:
                learn = functools.partial(self._learn, graph, arguments)
                attempt(learn, "a tf.function is not taken for training", self._job.warn)
            function = self._by_graph.setdefault(graph.name, Function("tf.function"))
            # One that sets the weights just once, as on loading them, is no part of a loop.
            if function in self._updaters and (function.differentiates or function.calls):
                function.updates = True
            if not self._could_mark_steps(function):
                return call()
            if is_new:
                self._steps.note_compile()
            return self._steps.call(function, Call(lambda *_: call(), (graph, *arguments), {}))
        finally:
            self._is_in_call = False

    def _learn(self, graph: Any, arguments: Sequence[Any]) -> None:
        effects = internals.effects(graph, arguments)
        new = Function(effects.name, differentiates=effects.differentiates)
        function = self._by_graph[graph.name] = self._by_effects.setdefault(effects, new)
        if effects.updated_ids:
            self._updaters.add(function)

    def _could_mark_steps(self, function: Function) -> bool:
        """Under an eager tape, a function is a part of the model, which may run many times."""
        if function.name in _ITS_OWN or internals.is_under_tape():
            return False
        return function.differentiates or function in self._updaters or not self._trains_eagerly

    def _around_gradients(self, call: Callable[[], Any]) -> Any:
        if self._is_in_call or not self._job.on_script_thread():
            return call()
        if not self._trains_eagerly:
            self._trains_eagerly = True
            attempt(self._drop_the_guess, "steps may not be those of training", self._job.warn)
        self._is_in_call = True
        try:
            return call()
        finally:
            self._is_in_call = False

    def _drop_the_guess(self) -> None:
        """A function that only helps, as with a metric, does not show where a step ends."""
        job, functions = self._job, self._by_effects.values()
        if job.steps.finished or any(function.standing for function in functions):
            return
        if job.unit in (f"{function.name} call" for function in functions):
            job.steps.discard()
            job.unit, job.steps.seen = None, 0
        job.advice["tensorflow"] = _TRAINS_EAGERLY + ADVICE
        job._write_status()
