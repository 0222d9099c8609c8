"""Analyses take a Trace. Their public functions also take whatever `load` does."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar

from stepstats.errors import StepstatsError
from stepstats.formats.load import load
from stepstats.trace.model import Trace
from stepstats.trace.run_log import ONLY_A_LOG

T = TypeVar("T")
# These have something to say of a run that left only its log.
_READ_LOGS = ("history", "summary", "report")


def loading(analysis: Callable[..., T]) -> Callable[..., T]:
    """`analysis`, with each argument that it declares as a Trace loaded first."""
    signature = inspect.signature(analysis)
    loaders = {
        name: _LOADERS[parameter.annotation]
        for name, parameter in signature.parameters.items()
        if parameter.annotation in _LOADERS
    }
    if analysis.__name__ in _READ_LOGS:
        loaders["trace"] = load

    @wraps(analysis)
    def loaded(*arguments: Any, **options: Any) -> T:
        bound = signature.bind(*arguments, **options)
        for name, loader in loaders.items():
            if name in bound.arguments:
                bound.arguments[name] = loader(bound.arguments[name])
        return analysis(*bound.args, **bound.kwargs)

    # Where pickle finds the function, to send it to another process.
    loaded.__module__ = "stepstats"
    return loaded


def _with_steps(given: Any) -> Trace:
    trace = load(given)
    if trace._logs and trace.steps.is_empty():
        raise StepstatsError(next(iter(trace.warnings), ONLY_A_LOG))
    return trace


def _by_size(given: Any) -> dict[int, Trace]:
    if not isinstance(given, Mapping):
        raise StepstatsError("expected a trace for each size, such as {8: 'runs/8', 16: 'runs/16'}")
    return {size: _with_steps(trace) for size, trace in given.items()}


def _one_or_by_size(given: Any) -> Trace | dict[int, Trace]:
    return _by_size(given) if isinstance(given, Mapping) else _with_steps(given)


_LOADERS: dict[Any, Callable[[Any], Any]] = {
    Trace: _with_steps,
    Trace | None: lambda given: None if given is None else _with_steps(given),
    Mapping[int, Trace]: _by_size,
    Trace | Mapping[int, Trace]: _one_or_by_size,
}
