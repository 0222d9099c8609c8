"""What a script gets from jax.jit or jax.pmap. Their own type is built in, and cannot be hooked."""

import functools
import operator
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from ..tracebacks import unseen

# The methods of a jitted function that trace it. JAX keeps that trace for a later call.
_TRACING = ("lower", "trace", "eval_shape")


class StandIn:
    """It passes for the function in every way but `type`, and hands its calls to `call`."""

    __slots__ = ("__call", "__dict__", "__function", "__trace", "__weakref__")

    def __init__(
        self,
        function: Any,
        call: Callable[[Any, Any], Any],
        trace: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self.__function, self.__call, self.__trace = function, call, trace
        # One dictionary serves both, so an attribute that the script sets is the function's too.
        self.__dict__ = vars(function)
        for name in ("__doc__", "__module__"):  # Else those of this class would show.
            self.__dict__.setdefault(name, getattr(function, name, None))

    @unseen
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__function, name)
        if name not in _TRACING:
            return found

        @unseen
        @functools.wraps(found)
        def trace(*args: Any, **kwargs: Any) -> Any:
            return self.__trace(functools.partial(found, *args, **kwargs))

        return trace

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.__function)

    def __repr__(self) -> str:
        return repr(self.__function)

    def __dir__(self) -> list[str]:
        return dir(self.__function)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is pickled and copied as the function itself, so loading needs no stepstats."""
        function = self.__function
        if isinstance(function, FunctionType):
            # Such a one is pickled by its name, and that name now leads here.
            home = sys.modules.get(function.__module__)
            if getattr(home, function.__qualname__, None) is self:
                return function.__qualname__
        return operator.getitem, ((function,), 0)
