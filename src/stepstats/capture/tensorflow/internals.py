"""Every private call of TensorFlow that watching a function needs.

Each is imported where it is used, so that a version which lacks one loses only that feature.
"""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import tensorflow as tf

from ..faults import CaptureError
from ..patches import Patches
from .observed import Line, Value

# Is given a function, its arguments, and the real call, which it must make.
Around = Callable[[Any, Sequence[Any], Callable[[], Any]], Any]


def check_functions_can_be_watched() -> None:
    try:
        assert callable(_function_class().call_flat)
        value_of(tf.constant(0))
        scope_name(), _context().is_async()
    except (ImportError, AttributeError) as error:
        message = f"TensorFlow {tf.__version__} cannot show the calls of a function ({error})"
        raise CaptureError(message) from error


def is_eager_and_synchronous() -> bool:
    return bool(tf.executing_eagerly() and not _context().is_async())


def watch_functions(patches: Patches, around: Around) -> None:
    call_flat = _function_class().call_flat

    def watched(function: Any, *arguments: Any) -> Any:
        return around(function, arguments, lambda: call_flat(function, *arguments))

    patches.replace(_function_class(), "call_flat", watched)


def watch_eager_ops(patches: Patches, on_op: Callable[..., None]) -> None:
    try:
        from tensorflow.python.framework.op_callbacks import add_op_callback, remove_op_callback
    except ImportError as error:
        raise CaptureError(f"TensorFlow {tf.__version__} cannot show eager ops") from error
    add_op_callback(on_op)
    patches.on_undo(lambda: remove_op_callback(on_op))


def scope_name() -> str:
    return str(_context().scope_name)


def value_of(tensor: Any) -> Value:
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


def is_compiled(function: Any, inputs: Sequence[Value]) -> bool:
    """Whether XLA runs the function in place of TensorFlow's executor."""
    attrs = function.cached_definition.attr
    devices = [_context().device_name, *(value.device for value in inputs)]
    if any("XLA_" in device or "TPU" in device for device in devices):
        return True
    return "_XlaMustCompile" in attrs and bool(attrs["_XlaMustCompile"].b)


def function_graphs(function: Any, arguments: list[Any]) -> Any:
    """Have TensorFlow optimise a function again, without running it. XLA would run it.

    It hands over graphs only while it prepares a function, which it does once for each kind of
    executor. Asked for a kind that does not exist, it does all that and then refuses to run.
    """
    from tensorflow.python.eager import context, execute, executor

    runtime = _context()
    attrs = runtime.function_call_options.as_attrs() | {"executor_type": uuid.uuid4().hex}
    results = len(function.function_type.flat_outputs)
    runtime.enable_graph_collection()
    try:
        # In an executor of its own, the refusal cannot reach the user's later ops.
        with context.executor_scope(executor.new_executor(enable_async=False)):
            with suppress(tf.errors.NotFoundError):
                flat_attrs = tuple(chain(*attrs.items()))
                execute.quick_execute(function.name, results, arguments, flat_attrs, runtime)
            tf.raw_ops.NoOp()  # Graphs are handed over when an op ends.
        return runtime.export_run_metadata().function_graphs[0]
    finally:
        runtime.disable_graph_collection()


def traced_lines(function: str, choose: Callable[[Any], Line | None]) -> dict[str, Line | None]:
    """By node name, what `choose` takes from the stack that made the node, innermost first."""
    if not _context().has_function(function):
        return {}
    info = _context().get_graph_debug_info(function)
    lines = {}
    for key, trace in info.traces_by_id.items():
        frames = (info.frames_by_id[frame] for frame in reversed(trace.frame_id))
        lines[key] = choose((info.files[frame.file_index], frame.line) for frame in frames)
    return {name.partition("@")[0]: lines[key] for name, key in info.name_to_trace_id.items()}


def variable_names(model: Any, functions: Sequence[Any]) -> dict[int, str]:
    """By the id of each variable's handle."""
    # A graph's public list raises if one of them has gone, though its handle still works.
    variables = [reference() for each in functions for reference in each.graph._weak_variables]
    for owner in (model, getattr(model, "optimizer", None), *getattr(model, "metrics", ())):
        variables += [getattr(v, "value", v) for v in getattr(owner, "variables", ())]
    handles = ((getattr(v, "_handle", None), v) for v in variables)
    return {handle._id: v.name.partition(":")[0] for handle, v in handles if handle is not None}


def _context() -> Any:
    from tensorflow.python.eager import context

    return context.context()


def _function_class() -> Any:
    from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

    return AtomicFunction
