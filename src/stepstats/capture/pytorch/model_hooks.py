"""Seeing the calls of a script's models for the whole run, at no cost to the modules inside them.

A forward hook would be pickled and copied with its model, and would switch off PyTorch's fast
paths. So the hook is on the model's class. It stays there for good, since torch.compile compiles
again whatever ran through a function that has been replaced.
"""

import builtins
import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from .. import frames
from ..tracebacks import skip_our_frames
from . import internals

# A script may make a new class in each iteration, as torch.fx does.
_MOST_CLASSES = 32


class ModelHooks:
    def __init__(
        self,
        enter: Callable[..., bool],
        leave: Callable[..., None],
        fail: Callable[[BaseException], None],
    ) -> None:
        """`enter` gets a module, `args`, `kwargs` and the caller. If it returns true, either
        `leave` gets the first three and the result, or `fail` gets the error."""
        self._enter, self._leave, self._fail = enter, leave, fail
        self._classes: weakref.WeakSet[type] = weakref.WeakSet()
        self._hooked: weakref.WeakSet[type] = weakref.WeakSet()
        # By id, the modules that are known to have weights.
        self._models: dict[int, weakref.ref[Any]] = {}
        self.is_on = self._is_in_call = False

    def __reduce__(self) -> Any:
        """cloudpickle and dill store a script's own class with all that its methods refer to."""
        return type(None), ()

    def has(self, module: torch.nn.Module) -> bool:
        reference = self._models.get(id(module))
        return reference is not None and reference() is module

    def add(self, module: torch.nn.Module, is_model: bool) -> None:
        if len(self._classes) < _MOST_CLASSES:
            self._classes.add(type(module))
        if len(self._models) >= _MOST_CLASSES:
            self._models.clear()
        if is_model:
            self._models[id(module)] = weakref.ref(module)

    def start(self) -> None:
        self.is_on = True
        for kind in list(self._classes):
            if kind not in self._hooked:
                self._hooked.add(kind)
                kind.__call__ = _hook(kind, self)  # type: ignore[method-assign]

    def stop(self) -> None:
        self.is_on = False

    @internals.never_compiled
    def enter(self, module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
        # A model may have modules of its own class in it.
        if self._is_in_call or not self._enter(module, args, kwargs, frames.caller(1)):
            return False
        self._is_in_call = True
        return True

    @internals.never_compiled
    def leave(self, module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self._is_in_call = False
        self._leave(module, args, kwargs, result)

    @internals.never_compiled
    def fail(self, error: BaseException, has_entered: bool) -> None:
        if has_entered:
            self._is_in_call = False
            self._fail(error)
        skip_our_frames(error)


def _hook(kind: Any, hooks: ModelHooks | None) -> Any:
    own, is_compiling = vars(kind).get("__call__"), torch.compiler.is_compiling

    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # What the class inherits is looked up each time, since torch.fx replaces it for a while.
        original = super(kind, self).__call__ if own is None else own.__get__(self)
        if is_compiling() or hooks is None or not hooks.is_on:
            return original(*args, **kwargs)
        has_entered = hooks.enter(self, args, kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hooks.fail(error, has_entered)
            raise
        if has_entered:
            hooks.leave(self, args, kwargs, result)
        return result

    # With none of this module's variables, a pickle of it loads where there is no stepstats.
    variables = {"__name__": kind.__module__, "__builtins__": vars(builtins)}
    bare = FunctionType(call.__code__, variables, closure=call.__closure__)
    return internals.not_compiled_itself(functools.wraps(kind.__call__)(bare))
