"""Every private call of TensorFlow that watching a function needs.

Each is imported where it is used, so that a version which lacks one loses only that feature.
"""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar, cast

import tensorflow as tf

from ..faults import CaptureError, ignoring
from ..patches import Patches
from .observed import Line, Value

# Is given a function, its arguments, and the real call, which it must make.
Around = Callable[[Any, Sequence[Any], Callable[[], Any]], Any]
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
T = TypeVar("T")

_GRADIENT = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")
_UPDATE = re.compile("(Resource)?(Sparse)?Apply")
_PRODUCT = re.compile("MatMul|Conv|Einsum|RNN")


class Effects(NamedTuple):
    """What a traced function does to the model."""

    name: str
    differentiates: bool
    has_products: bool
    # The handles of the trainable variables that it uses, and of those that it writes.
    weight_ids: frozenset[int]
    updated_ids: frozenset[int]


def why_functions_cannot_be_watched() -> str | None:
    """It runs no op, so the job can still configure its devices afterwards."""
    try:
        assert callable(_function_class().call_flat)
    except (ImportError, AttributeError) as error:
        return _cannot_show_calls(error)
    return None


def check_functions_can_be_watched() -> None:
    try:
        assert callable(_function_class().call_flat)
        value_of(tf.constant(0))
        scope_name(), _context().is_async()
    except (ImportError, AttributeError) as error:
        raise CaptureError(_cannot_show_calls(error)) from error


def _cannot_show_calls(error: Exception) -> str:
    return f"TensorFlow {tf.__version__} cannot show the calls of a function ({error})"


def is_eager_and_synchronous() -> bool:
    return bool(tf.executing_eagerly() and not _context().is_async())


def watch_functions(patches: Patches, around: Around, wrap: Wrap = lambda hook: hook) -> None:
    call_flat = _function_class().call_flat

    def watched(function: Any, *arguments: Any) -> Any:
        return around(function, arguments, partial(call_flat, function, *arguments))

    patches.replace(_function_class(), "call_flat", wrap(watched))


def watch_eager_gradients(
    patches: Patches, around: Callable[[Callable[[], Any]], Any], wrap: Wrap
) -> None:
    from tensorflow.python.eager import imperative_grad

    original = imperative_grad.imperative_grad

    def watched(*args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return original(*args, **kwargs)
        return around(lambda: original(*args, **kwargs))

    patches.replace(imperative_grad, "imperative_grad", wrap(watched))


def under_tape_check() -> Callable[[], bool]:
    from tensorflow.python.eager import record

    return cast(Callable[[], bool], record.could_possibly_record)


def effects(function: Any, arguments: Sequence[Any]) -> Effects:
    from tensorflow.python.framework import auto_control_deps_utils as resources

    read_only = set(resources.get_read_only_resource_input_indices_graph(function.graph))
    written = {
        argument._id
        for position, argument in enumerate(arguments)
        if argument.dtype == tf.resource and position not in read_only
    }
    weights = (v for v in variables(None, [function]) if v.trainable and v.dtype.is_floating)
    ids = frozenset(weight.handle._id for weight in weights)
    nodes = list(_nodes(function))
    return Effects(
        function.graph.name,
        differentiates=any(_GRADIENT.search(node.name) for node in nodes),
        has_products=any(_PRODUCT.search(node.type) for node in nodes),
        weight_ids=ids,
        updated_ids=ids & written,
    )


def trains(fetched: Iterable[Any]) -> bool:
    """Whether these ops or tensors of a session's graph need a gradient or an update."""
    pending = [getattr(each, "op", each) for each in fetched]
    seen = set(pending)
    while pending:
        op = pending.pop()
        if _GRADIENT.search(op.name) or _UPDATE.match(op.type):
            return True
        before = {*op.control_inputs, *(tensor.op for tensor in op.inputs)} - seen
        seen |= before
        pending += before
    return False


def iterator_class() -> Any:
    """The one whose `__next__` gives an eager loop its batches."""
    from tensorflow.python.data.ops.iterator_ops import OwnedIterator

    return OwnedIterator


def _nodes(function: Any) -> Iterator[Any]:
    """With those of its loops, branches and calls."""
    seen, todo = set(), [function]
    while todo:
        if (each := todo.pop()).name not in seen:
            seen.add(each.name)
            todo += each.children
            yield from each.graph.get_operations()


def start_profiler(folder: str, patches: Patches, give_way: Callable[[], None]) -> Any:
    """A session, which `export_to_tb` stops and saves.

    A process can have only one. So `give_way` is called before the job starts its own, and this
    one is not the session that the job's `stop` would end.
    """
    from tensorflow.python.profiler import profiler_v2

    if profiler_v2._profiler is not None:
        raise CaptureError("the job's own profiler is running")
    library = profiler_v2._pywrap_profiler
    session_class = library.ProfilerSession
    session = session_class()
    session.start(folder, {})

    def new_session() -> Any:
        give_way()
        return session_class()

    patches.replace(library, "ProfilerSession", new_session)
    return session


def parsed_profile(profile: bytes) -> Any:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    return XSpace.FromString(profile)


def program_without_constants(program: bytes) -> bytes:
    from tensorflow.compiler.xla.service.hlo_pb2 import HloProto

    message = HloProto.FromString(program)
    for computation in message.hlo_module.computations:
        for instruction in computation.instructions:
            instruction.ClearField("literal")
    return bytes(message.SerializeToString())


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
            with ignoring(tf.errors.NotFoundError):
                flat_attrs = tuple(chain(*attrs.items()))
                execute.quick_execute(function.name, results, arguments, flat_attrs, runtime)
            tf.raw_ops.NoOp()  # Graphs are handed over when an op ends.
        return runtime.export_run_metadata().function_graphs[0]
    finally:
        runtime.disable_graph_collection()


def traced_stacks(function: str, choose: Callable[[list[Line]], T]) -> dict[str, T]:
    """By node name, what `choose` takes from the stack that made the node, innermost first."""
    if not _context().has_function(function):
        return {}
    info = _context().get_graph_debug_info(function)
    chosen = {}
    for key, trace in info.traces_by_id.items():
        frames = (info.frames_by_id[frame] for frame in reversed(trace.frame_id))
        chosen[key] = choose([(info.files[frame.file_index], frame.line) for frame in frames])
    return {name.partition("@")[0]: chosen[key] for name, key in info.name_to_trace_id.items()}


def variables(model: Any, functions: Sequence[Any]) -> list[Any]:
    """Those that the functions use or the model owns. A distributed one gives each of its parts."""
    # A graph's public list raises if one of them has gone, though its handle still works.
    found = [reference() for each in functions for reference in each.graph._weak_variables]
    for owner in (model, getattr(model, "optimizer", None), *getattr(model, "metrics", ())):
        found += [getattr(v, "_value", v) for v in getattr(owner, "variables", ())]
    parts = (part for v in found for part in getattr(v, "_values", [v]))
    return [part for part in parts if getattr(part, "_handle", None) is not None]


def _context() -> Any:
    from tensorflow.python.eager import context

    return context.context()


def _function_class() -> Any:
    from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

    return AtomicFunction
