"""Finding the steps of a TensorFlow script that knows nothing of us: each Session.run is one."""

import functools
from typing import Any

from tensorflow.python.client.session import BaseSession

from ..job import Job
from ..patches import Patches
from ..window import Call
from .session import SessionWindow

ADVICE = """\
For a tf.function or Keras script, install stepstats in the script's own environment, add these
lines, and run the script with python:

    import stepstats

    recorder = stepstats.Recorder("runs/base", skip=2, steps=3)
    loss = recorder.run(train_step, batch)  # was: train_step(batch)

In place of model.fit, call recorder.run(model.train_on_batch, x, y) for a few batches.

For op times alone, with nothing installed, put a few steps under
`with tf.profiler.experimental.Profile("logs"):` and give stepstats the .xplane.pb file in logs."""


def hook(job: Job) -> None:
    job.advice["tensorflow"] = ADVICE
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
