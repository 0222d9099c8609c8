"""Which runtime a target belongs to. None is imported unless the user's program already has."""

import sys
from importlib import import_module
from typing import Any, cast

from .faults import CaptureError
from .window import Window

_TF_FUNCTION = "tensorflow.python.types.core"


def window_class(target: Any) -> type[Window]:
    module, _, name = _home(target).partition(":")
    return cast(type[Window], getattr(import_module(f".{module}", __package__), name))


def _home(target: Any) -> str:
    owner = getattr(target, "__self__", None)
    if _is_a(owner, "tensorflow.python.client.session", "BaseSession"):
        return "tensorflow.session:SessionWindow"
    if _is_a(target, _TF_FUNCTION, "PolymorphicFunction", "ConcreteFunction"):
        return "tensorflow.function:FunctionWindow"
    if _is_a(owner, "keras", "Model") and sys.modules["keras"].backend.backend() == "tensorflow":
        return "tensorflow.function:FunctionWindow"
    if _is_a(owner, "onnxruntime", "InferenceSession"):
        return "onnx.window:OnnxWindow"
    if _is_a(target, "jax.stages", "Wrapped", "Compiled"):
        return "jax.window:JaxWindow"
    if "torch" in sys.modules:
        return "pytorch.window:TorchWindow"
    raise CaptureError(
        "the target is not a tf.function, Session.run, InferenceSession.run or jitted JAX "
        "function, and PyTorch has not been imported"
    )


def _is_a(value: Any, module: str, *type_names: str) -> bool:
    if module not in sys.modules:
        return False
    return isinstance(value, tuple(getattr(sys.modules[module], name, ()) for name in type_names))
