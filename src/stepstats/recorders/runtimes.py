"""Which runtime a target belongs to. None is imported unless the user's program already has."""

import sys
from importlib import import_module
from typing import Any

from stepstats.errors import StepstatsError
from stepstats.messages import ExecutorOpts
from stepstats.recorders.capture import Call, Capture

_TF_FUNCTION = "tensorflow.python.types.core"


class Captures:
    """A Capture per runtime, kept from step to step."""

    def __init__(self, opts: ExecutorOpts) -> None:
        self._opts = opts
        self._captures: dict[str, Capture] = {}

    def for_call(self, call: Call | None) -> Capture:
        home = _home(call.target if call else None)
        if home not in self._captures:
            module, _, name = home.partition(":")
            capture_type = getattr(import_module(f"stepstats.recorders.{module}"), name)
            self._captures[home] = capture_type(self._opts)
        return self._captures[home]


def _home(target: Any) -> str:
    owner = getattr(target, "__self__", None)
    if _is_a(owner, "tensorflow.python.client.session", "BaseSession"):
        return "tensorflow.session:SessionCapture"
    if _is_a(target, _TF_FUNCTION, "PolymorphicFunction", "ConcreteFunction"):
        return "tensorflow.function:FunctionCapture"
    if _is_a(owner, "keras", "Model") and sys.modules["keras"].backend.backend() == "tensorflow":
        return "tensorflow.function:FunctionCapture"
    if _is_a(owner, "onnxruntime", "InferenceSession"):
        return "onnx.capture:OnnxCapture"
    if _is_a(target, "jax.stages", "Wrapped", "Compiled"):
        return "jax.capture:JaxCapture"
    if "torch" in sys.modules:
        return "pytorch.capture:TorchCapture"
    raise StepstatsError(
        "the target is not a tf.function, Session.run, InferenceSession.run or jitted JAX "
        "function, and PyTorch has not been imported"
    )


def _is_a(value: Any, module: str, *type_names: str) -> bool:
    if module not in sys.modules:
        return False
    return isinstance(value, tuple(getattr(sys.modules[module], name) for name in type_names))
