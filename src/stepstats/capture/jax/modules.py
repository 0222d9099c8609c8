"""Scopes for the modules of Flax NNX and Equinox, which do not tell XLA their names.

Their classes are changed only while JAX traces. A scope is a note on an op, and changes no result.
"""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any

import jax

from .. import frames
from ..faults import OUR_FOLDER, Warn, attempt
from ..tracebacks import unseen
from .observed import MODEL_MARK

_BASES = (("flax.nnx", "Module"), ("equinox", "Module"))
_CONSEQUENCE = "some ops have no module"
_LIBRARIES = ("flax", "equinox")


def base_classes() -> tuple[type, ...]:
    """Of the libraries that the script has imported."""
    found = (getattr(sys.modules.get(library), name, None) for library, name in _BASES)
    return tuple(base for base in found if isinstance(base, type))


def library_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


class Modules:
    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._thread: int | None = None
        self._replaced: list[tuple[type, str, Any]] = []
        # JAX's caches can have a method in their keys, so each gets the same wrapper every time.
        self._wrappers: dict[Any, Any] = {}
        # The modules whose methods are running, outermost first.
        self._running: list[Any] = []

    @contextmanager
    def named(self, now: bool = True) -> Iterator[None]:
        """Around whatever may trace. Unless `now`, nothing changes until `start` is called."""
        try:
            if now:
                self.start()
            yield
        finally:
            self._thread = None
            while self._replaced:
                type.__setattr__(*self._replaced.pop())

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.get_ident()
            attempt(self._wrap_all, _CONSEQUENCE, self._warn)

    def _wrap_all(self) -> None:
        for base in base_classes():
            for kind in _subclasses(base):
                is_the_scripts = library_of(kind) not in _LIBRARIES
                for name in list(vars(kind)):
                    if name == "__call__" or (is_the_scripts and not name.startswith("_")):
                        self._wrap(kind, name)

    def _wrap(self, kind: type, name: str) -> None:
        method: Any = vars(kind).get(name)
        # Some versions of Equinox keep each method in a descriptor.
        inner = getattr(method, "method", method)
        if not isinstance(inner, FunctionType) or frames.is_ours(inner):
            return
        if method not in self._wrappers:
            wrapper = self._scoped(inner)
            descriptor: Any = type(method)
            self._wrappers[method] = wrapper if inner is method else descriptor(wrapper)
        self._replaced.append((kind, name, method))
        type.__setattr__(kind, name, self._wrappers[method])

    def _scoped(self, method: Any) -> Any:
        @unseen
        @functools.wraps(method)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            scopes: list[str | None] = []
            is_inside = bool(self._running) and self._running[-1] is module
            if self._thread == threading.get_ident() and not is_inside:
                attempt(lambda: scopes.append(self._scope_of(module)), _CONSEQUENCE, self._warn)
            if not any(scopes):
                return method(module, *args, **kwargs)
            self._running.append(module)
            try:
                with jax.named_scope(str(scopes[0])):
                    return method(module, *args, **kwargs)
            finally:
                self._running.pop()

        return call

    def _scope_of(self, module: Any) -> str | None:
        kind = type(module)
        if kind.__module__.startswith("equinox._"):
            return None  # Equinox makes modules of its transformations too.
        if not self._running:
            return f"{MODEL_MARK}{kind.__name__}{MODEL_MARK}{_variable_holding(module)}"
        parts = list(_parts(self._running[-1]))
        paths = [path for path, part in parts if part is module][:1]
        # Under a scan or a checkpoint, the module that runs is a copy.
        alike = {id(part): path for path, part in parts if type(part) is kind}
        paths = paths or _given_to_transformation(alike) or list(alike.values())
        return paths[0] if len(paths) == 1 else kind.__name__


def _given_to_transformation(paths: dict[int, str]) -> list[str]:
    """Of these modules, by id, those that the nearest call of a library was given."""
    for frame in _tracing_frames():
        if "args" in frame.f_code.co_varnames:
            args = frame.f_locals.get("args")
            frames.drop_copy_of_variables(frame)
            given = args if isinstance(args, tuple) else ()
            if found := [paths[id(arg)] for arg in given if id(arg) in paths]:
                return found
    return []


def _subclasses(base: type) -> set[type]:
    found, pending = set(), [base]
    while pending:
        found.add(kind := pending.pop())
        children: list[type] = type.__subclasses__(kind)
        pending += [child for child in children if child not in found]
    return found


def _parts(module: Any) -> Iterator[tuple[str, Any]]:
    """The modules inside one, nearest first, each with a path such as 'blocks/0'."""
    bases, pending, seen = base_classes(), [("", module)], {id(module)}
    for path, holder in pending:
        if isinstance(holder, bases):
            items: Any = vars(holder).items()
        else:
            items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        for key, value in items:
            if isinstance(value, (*bases, dict, list, tuple)) and id(value) not in seen:
                seen.add(id(value))
                pending.append((f"{path}/{key}".lstrip("/"), value))
                if isinstance(value, bases):
                    yield pending[-1]


def _variable_holding(model: Any) -> str:
    """What the traced code calls a model. It tells two of one class apart."""
    for frame in _tracing_frames():
        if "-packages" not in frame.f_code.co_filename:
            found = [name for name, value in frame.f_locals.items() if value is model]
            frames.drop_copy_of_variables(frame)
            if found:
                return found[0]
    return ""


def _tracing_frames() -> Iterator[FrameType]:
    """From the innermost, up to the script's loop, whose variables are not ours to look at."""
    for frame in frames.stack():
        if not frame.f_code.co_filename.startswith(OUR_FOLDER):
            yield frame
        elif frame.f_code.co_name in ("_call", "describe", "trace"):
            return
