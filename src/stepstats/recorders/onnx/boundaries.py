"""Under `stepstats record`, each InferenceSession.run call is a step."""

import functools
from types import MethodType
from typing import Any

import onnxruntime

from stepstats.recorders.hooks import Patches, Steps


def hook(steps: Steps) -> None:
    original = onnxruntime.InferenceSession.run

    @functools.wraps(original)
    def run(session: Any, /, *args: Any, **kwargs: Any) -> Any:
        target = MethodType(original, session)
        if not steps.on_script_thread():
            return target(*args, **kwargs)
        return steps.run(target, args, kwargs, unit="InferenceSession.run call")

    patches = Patches()
    patches.replace(onnxruntime.InferenceSession, "run", run)
    steps.on_finish(patches.undo)
