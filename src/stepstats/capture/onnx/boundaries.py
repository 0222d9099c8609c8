"""Under `stepstats record`, each InferenceSession.run call is a step."""

import functools
from types import MethodType
from typing import Any

import onnxruntime

from .. import identity
from ..job import Job
from ..patches import Patches
from ..tracebacks import unseen
from ..window import Call
from . import profiles
from .window import OnnxWindow

UNIT = "InferenceSession.run call"


def hook(job: Job) -> None:
    def may_be_a_step() -> bool:
        return job.unit in (None, UNIT, identity.MODULE_CALL)

    patches = Patches()
    job.on_finish(patches.undo)
    profiles.install(patches, job.scratch, job.warn, may_be_a_step)
    original = onnxruntime.InferenceSession.run

    @functools.wraps(original)
    def run(session: Any, /, *args: Any, **kwargs: Any) -> Any:
        target = MethodType(original, session)
        if not job.on_script_thread():
            return target(*args, **kwargs)
        return job.run(UNIT, OnnxWindow, Call(target, args, kwargs))

    patches.replace(onnxruntime.InferenceSession, "run", unseen(run))
