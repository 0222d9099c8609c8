"""What a step asks of TensorFlow's runtime: calls of traced functions, and single eager ops."""

import sys
import sysconfig
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from traceback import walk_stack
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import op_callbacks

import stepstats
from stepstats.recorders.hooks import Patches
from stepstats.trace import paths

_LIBRARIES = ("/tensorflow/", "/keras/src/", "/optree/", f"{Path(stepstats.__file__).parent}/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(frozen=True)
class Value:
    """A tensor without its data. A variable's handle has the type and shape of the variable."""

    id: int
    dtype: int
    shape: tuple[int, ...] | None
    device: str
    is_handle: bool = False


@dataclass
class Dispatch:
    """One call of a function, or one eager op. `name` is the function's, or the op's type."""

    name: str
    start_ns: int
    end_ns: int
    inputs: list[Value]
    outputs: list[Value]
    # For a function: it, and the tensors that it was given.
    function: Any = None
    arguments: Sequence[Any] = ()
    # For an eager op.
    scope: str = ""
    line: str | None = None
    attrs: dict[str, Any] = field(default_factory=dict)


class Calls:
    """Watches the thread that starts it, and changes nothing that it sees."""

    def __init__(self, *, eager_ops: bool, only_failures: bool) -> None:
        self.dispatches: list[Dispatch] = []
        self.traced = False
        self._thread = threading.get_ident()
        self._patches = Patches()
        call_flat = AtomicFunction.call_flat

        def watched(function: Any, *arguments: Any) -> Any:
            start_ns, outputs = time.time_ns(), None
            try:
                outputs = call_flat(function, *arguments)
                return outputs
            finally:
                if outputs is None or not only_failures:
                    self._on_function(function, arguments, outputs or (), start_ns)

        self._patches.replace(AtomicFunction, "call_flat", watched)
        if eager_ops:
            on_op = self._on_op
            op_callbacks.add_op_callback(on_op)
            self._patches.on_undo(lambda: op_callbacks.remove_op_callback(on_op))

    def stop(self) -> None:
        self._patches.undo()

    def _on_function(self, function: Any, arguments: Any, outputs: Any, start_ns: int) -> None:
        if threading.get_ident() != self._thread or not tf.executing_eagerly():
            return
        end_ns, name = time.time_ns(), function.name.decode()
        # TensorFlow reports the call as an op too.
        if (
            self.dispatches
            and not self.dispatches[-1].function
            and self.dispatches[-1].name == name
        ):
            self.dispatches.pop()
        values = _values(arguments), _values(outputs)
        self.dispatches.append(Dispatch(name, start_ns, end_ns, *values, function, arguments))

    def _on_op(
        self, op: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is not None:
            self.traced = True
            return
        now_ns, frames = time.time_ns(), list(walk_stack(sys._getframe()))
        # Only a graph's gradient ops get a scope of their own.
        backward = any(frame.f_code.co_name == "imperative_grad" for frame, _ in frames)
        self.dispatches.append(
            Dispatch(
                tf.compat.as_str(op),
                now_ns,
                now_ns,
                _values(inputs),
                _values(outputs or ()),
                scope="gradient_tape/" if backward else context.context().scope_name,
                line=users_line((frame.f_code.co_filename, number) for frame, number in frames),
                attrs=dict(zip(attrs[::2], attrs[1::2], strict=True)) if op == "Einsum" else {},
            )
        )


def users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """The first of these files and line numbers that is not inside a library of the runtime's."""
    return next((f"{name}:{number}" for file, number in frames if (name := _shown(file))), None)


@cache
def _shown(file: str) -> str | None:
    _, installed, inside = file.rpartition("-packages/")
    if file.startswith(_LIBRARIES[-1]) or "__autograph_generated" in file or "<frozen" in file:
        return None
    if installed:
        return None if f"/{inside}".startswith(_LIBRARIES) else inside
    if file.startswith(_STANDARD_LIBRARY):
        return None
    return paths.shortened(file)


def _values(tensors: Iterable[Any]) -> list[Value]:
    return [_value(tensor) for tensor in tensors]


def _value(tensor: Any) -> Value:
    if isinstance(tensor, tf.Variable):
        tensor = tensor.handle
    if not isinstance(tensor, tf.__internal__.EagerTensor):
        return Value(-1, 0, None, "")
    dtype = tensor._datatype_enum()
    if dtype != tf.resource.as_datatype_enum:
        return Value(tensor._id, dtype, tensor._shape_tuple(), tensor.device)
    held: Any = getattr(tensor._handle_data, "shape_and_type", ())
    if len(held) != 1:  # An iterator or a table.
        return Value(tensor._id, dtype, None, tensor.device, True)
    return Value(tensor._id, held[0].dtype, known_shape(held[0].shape), tensor.device, True)


def known_shape(shape: Any) -> tuple[int, ...] | None:
    """A TensorShapeProto's sizes, if it has them all."""
    sizes = tuple(dim.size for dim in shape.dim)
    return None if shape.unknown_rank or any(size < 0 for size in sizes) else sizes
