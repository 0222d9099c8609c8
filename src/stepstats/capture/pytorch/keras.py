"""Keras on the torch backend, whose layers are modules but whose optimizers are not PyTorch's."""

import functools
import sys
import weakref
from typing import Any

import torch

from .. import keras_slots
from ..faults import attempt
from ..job import Job
from ..patches import Patches
from . import internals
from .window import TorchWindow


def optimizer_class() -> Any:
    """The class that defines `apply` for all of Keras's optimizers, if Keras runs on PyTorch."""
    keras: Any = sys.modules.get("keras")
    if not hasattr(keras, "optimizers") or keras.backend.backend() != "torch":
        return None
    return next(base for base in keras.optimizers.Optimizer.__mro__ if "apply" in vars(base))


def mark_updates(patches: Patches, owner: Any, job: Job) -> None:
    """Have each update seen as those of PyTorch's optimizers are."""
    original = owner.apply
    views: weakref.WeakKeyDictionary[Any, _AsTorchOptimizer] = weakref.WeakKeyDictionary()

    @internals.not_compiled_itself
    @functools.wraps(original)
    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not patches or not job.on_script_thread():
            return original(self, *args, **kwargs)
        if not isinstance(window := job.steps.watching(), TorchWindow):
            return original(self, *args, **kwargs)
        attempt(
            lambda: window.before_update(views.setdefault(self, _AsTorchOptimizer(self))),
            "the optimizer's state counts as input",
            job.warn,
        )
        with torch.autograd.profiler.record_function(f"Optimizer.step#{type(self).__name__}.apply"):
            return original(self, *args, **kwargs)

    patches.replace(owner, "apply", apply)


class _AsTorchOptimizer:
    """What the census asks of an optimizer. It holds no tensor."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [{"params": [variable.value for variable in self._trained()]}]

    @functools.cached_property
    def state(self) -> "_State":
        return _State(self._optimizer)

    def _trained(self) -> list[Any]:
        return list(getattr(self._optimizer(), "_trainable_variables", ()))


class _State:
    def __init__(self, optimizer: weakref.ref[Any]) -> None:
        self._optimizer = optimizer
        # By a parameter's id: the name of each of its state's variables, and their places.
        self._places: dict[int, dict[str, int]] = {}

    def get(self, parameter: torch.Tensor) -> dict[str, Any]:
        optimizer: Any = self._optimizer()
        if not self._places:
            self._find_places(optimizer)
        own = self._places.get(id(parameter), {})
        return {name: optimizer._variables[place].value for name, place in own.items()}

    def _find_places(self, optimizer: Any) -> None:
        owners = {
            keras_slots.flat_name(variable.path): id(variable.value)
            for variable in optimizer._trainable_variables
        }
        for place, variable in enumerate(optimizer._variables):
            if owner := keras_slots.owner(variable.name, owners):
                slot = variable.name.removeprefix(f"{owner}_")
                self._places.setdefault(owners[owner], {})[slot] = place
