"""The graph that TensorFlow runs for a call of a function, with its shapes and source lines."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute, executor

from stepstats.recorders.tensorflow.calls import Dispatch, known_shape, users_line

Output = tuple[int, tuple[int, ...] | None]


@dataclass
class Optimised:
    """`graphs` is TensorFlow's own FunctionGraphs. The rest is by node name."""

    graphs: Any
    outputs: dict[str, list[Output]]
    lines: dict[str, str | None]


def is_compiled(call: Dispatch) -> bool:
    """Whether XLA runs the function in place of TensorFlow's executor."""
    attrs = call.function.cached_definition.attr
    devices = [context.context().device_name, *(value.device for value in call.inputs)]
    if any("XLA_" in device or "TPU" in device for device in devices):
        return True
    return "_XlaMustCompile" in attrs and bool(attrs["_XlaMustCompile"].b)


def optimised(call: Dispatch) -> Optimised:
    """Have TensorFlow optimise the function again, without running it.

    It hands over graphs only while it prepares a function, which it does once for each kind of
    executor. Asked for a kind that does not exist, it does all that and then refuses to run.
    """
    if is_compiled(call):
        raise ValueError("XLA needs no executor, and would run the function a second time")
    runtime = context.context()
    attrs = runtime.function_call_options.as_attrs() | {"executor_type": uuid.uuid4().hex}
    runtime.enable_graph_collection()
    try:
        # In an executor of its own, the refusal cannot reach the user's later ops.
        with context.executor_scope(executor.new_executor(enable_async=False)):
            with suppress(tf.errors.NotFoundError):
                execute.quick_execute(
                    call.name,
                    len(call.function.function_type.flat_outputs),
                    list(call.arguments),
                    tuple(chain(*attrs.items())),
                    runtime,
                )
            tf.raw_ops.NoOp()  # Graphs are handed over when an op ends.
        graphs = runtime.export_run_metadata().function_graphs[0]
    finally:
        runtime.disable_graph_collection()
    graph = graphs.post_optimization_graph
    return Optimised(graphs, _outputs(graph, call), _lines(graph, call.name))


def _outputs(graph: Any, call: Dispatch) -> dict[str, list[Output]]:
    """Shape inference, from the shapes that this call's arguments really had.

    Grappler's own inference is no use here: it ignores those shapes, and can abort the process.
    """
    copy = tf.compat.v1.GraphDef()
    copy.CopyFrom(graph)
    ends = {node.name for node in copy.node if node.op.endswith("NextIteration")}
    loops = {}
    for node in copy.node:
        node.attr.pop("_class", None)  # It can name a node that was optimised away.
        if node.op == "_Arg" and not (value := call.inputs[node.attr["index"].i]).is_handle:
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
                (tensor.dtype.as_datatype_enum, known_shape(tensor.shape.as_proto()))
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


def _lines(graph: Any, function: str) -> dict[str, str | None]:
    by_function: dict[str, dict[str, str | None]] = {}
    lines = {}
    for node in graph.node:
        # A node of an inlined function remembers where it came from.
        origin = node.experimental_debug_info
        home = origin.original_func_names[0] if origin.original_func_names else function
        name = origin.original_node_names[0] if origin.original_node_names else node.name
        if home not in by_function:
            by_function[home] = _traced_lines(home)
        lines[node.name] = by_function[home].get(name)
    return lines


def _traced_lines(function: str) -> dict[str, str | None]:
    if not context.context().has_function(function):
        return {}
    info = context.context().get_graph_debug_info(function)
    lines = {}
    for key, trace in info.traces_by_id.items():
        frames = (info.frames_by_id[frame] for frame in reversed(trace.frame_id))
        lines[key] = users_line((info.files[frame.file_index], frame.line) for frame in frames)
    return {name.partition("@")[0]: lines[key] for name, key in info.name_to_trace_id.items()}
