"""The graph that TensorFlow runs for a call of a function, with its shapes and source lines."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from ..faults import attempt
from ..plan import Plan
from . import common, internals
from .calls import Called, users_line
from .observed import Dispatch, Line, Output, Value


class Optimised(NamedTuple):
    """`payload` is TensorFlow's own FunctionGraphs. The dictionaries are by node name."""

    payload: bytes | None
    outputs: dict[str, list[Output]]
    lines: dict[str, Line | None]
    metrics: list[str]
    warnings: list[str]


class _Origin(NamedTuple):
    line: Line | None = None
    is_metric: bool = False


def optimised(dispatch: Dispatch, called: Called, plan: Plan) -> Optimised:
    if dispatch.is_compiled:
        return _with_origins(None, {}, lambda: internals.traced_stacks(dispatch.name, _origin))
    arguments = [
        _stand_in(value, called.handles[position]() if value.is_handle else None)
        for position, value in enumerate(dispatch.inputs)
    ]
    graphs = internals.function_graphs(called.function, arguments)
    graph = graphs.post_optimization_graph
    _rename_repeats(graph)
    outputs = _outputs(graph, dispatch.inputs)
    if not plan.record_partition_graphs:
        graphs = type(graphs)(post_optimization_graph=graph)
        common.drop_values(graphs.post_optimization_graph)
    payload = graphs.SerializeToString()
    return _with_origins(payload, outputs, lambda: _origins(graph, dispatch.name))


def _with_origins(
    payload: bytes | None,
    outputs: dict[str, list[Output]],
    find: Callable[[], dict[str, _Origin]],
) -> Optimised:
    origins: dict[str, _Origin] = {}
    warnings: list[str] = []
    consequence = "the function's ops have no source lines"
    attempt(lambda: origins.update(find()), consequence, warnings.append)
    lines = {name: origin.line for name, origin in origins.items()}
    metrics = [name for name, origin in origins.items() if origin.is_metric]
    return Optimised(payload, outputs, lines, metrics, warnings)


def _rename_repeats(graph: Any) -> None:
    """Inlining can leave two nodes with one name. No control edge can then say which it means."""
    counts = Counter(node.name for node in graph.node)
    repeated = {name for name, count in counts.items() if count > 1}
    for node in reversed(graph.node) if repeated else ():
        node.input[:] = [name for name in node.input if name[0] != "^" or name[1:] not in repeated]
        if counts[name := node.name] > 1:
            counts[name] -= 1
            node.name = f"{name}_repeat_{counts[name]}"


def _stand_in(value: Value, handle: Any) -> Any:
    """The step's tensors are gone. The optimiser looks only at an argument's type and device, and
    at what a handle points to."""
    if handle is not None:
        return handle
    with tf.device(value.device):
        if value.is_handle:
            return tf.raw_ops.DummyMemoryCache()
        if value.dtype == tf.variant.as_datatype_enum:
            return tf.raw_ops.OptionalNone()
        return tf.identity(tf.constant([], tf.as_dtype(value.dtype)))


def _outputs(graph: Any, inputs: list[Value]) -> dict[str, list[Output]]:
    """Shape inference, from the shapes that this call's arguments really had.

    Grappler's own inference is no use here: it ignores those shapes, and can abort the process.
    """
    copy = tf.compat.v1.GraphDef()
    copy.CopyFrom(graph)
    ends = {node.name for node in copy.node if node.op.endswith("NextIteration")}
    loops = {}
    for node in copy.node:
        node.attr.pop("_class", None)  # It can name a node that was optimised away.
        if node.op == "_Arg" and not (value := inputs[node.attr["index"].i]).is_handle:
            node.attr["_output_shapes"].Clear()
            node.attr["_output_shapes"].list.shape.append(tf.TensorShape(value.shape).as_proto())
        elif node.op == "Enter":
            node.attr["is_constant"].b = True  # Only then does it keep its input's shape.
        elif node.op == "Merge" and node.input[1:2] and node.input[1] in ends:
            if node.attr["T"].type == tf.resource.as_datatype_enum:
                # A Merge forgets what a handle points to.
                node.op = "Identity"
                del node.attr["N"], node.input[1]
            else:
                loops[node.input[1]] = node
                node.input[1] = node.input[0]
    # Suppose that loop variables keep their first shapes, and take that back where they do not.
    while True:
        with tf.Graph().as_default() as imported:
            tf.graph_util.import_graph_def(copy, name="")
        outputs = {
            op.name: [
                (tensor.dtype.as_datatype_enum, internals.known_shape(tensor.shape.as_proto()))
                for tensor in op.outputs
            ]
            for op in imported.get_operations()
        }
        changing = [
            end for end, merge in loops.items() if outputs[end][0] != outputs[merge.name][0]
        ]
        if not changing:
            return outputs
        for end in changing:
            loops.pop(end).input[1] = end


def _origins(graph: Any, function: str) -> dict[str, _Origin]:
    by_function: dict[str, dict[str, _Origin]] = {}
    origins = {}
    for node in graph.node:
        # A node of an inlined function remembers where it came from.
        info = node.experimental_debug_info
        home = info.original_func_names[0] if info.original_func_names else function
        name = info.original_node_names[0] if info.original_node_names else node.name
        if home not in by_function:
            by_function[home] = internals.traced_stacks(home, _origin)
        origins[node.name] = by_function[home].get(name, _Origin())
    return origins


def _origin(stack: list[Line]) -> _Origin:
    return _Origin(users_line(stack), any("keras/src/metrics/" in file for file, _ in stack))
