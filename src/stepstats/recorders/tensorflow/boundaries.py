"""Finding the steps of a TensorFlow script that knows nothing of us: each Session.run is one."""

import functools
from typing import Any

from tensorflow.python.client.session import BaseSession

from stepstats.recorders.hooks import Patches, Steps

ADVICE = """\
A tf.function or Keras script needs these lines, and is then run with python:

    import stepstats

    recorder = stepstats.Recorder("runs/base", skip=2, steps=3)
    loss = recorder.run(train_step, batch)  # was: train_step(batch)

In place of model.fit, call recorder.run(model.train_on_batch, x, y) for a few batches."""


def hook(steps: Steps) -> None:
    original = BaseSession.run

    @functools.wraps(original)
    def run(session: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not steps.on_script_thread():
            return original(session, *args, **kwargs)
        return steps.run(original.__get__(session), args, kwargs, unit="Session.run call")

    patches = Patches()
    patches.replace(BaseSession, "run", run)
    steps.on_finish(patches.undo)
    steps.advice["tensorflow"] = ADVICE
