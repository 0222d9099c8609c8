"""One contract for every kind of target: the same small MLP, under every set of switches."""

import itertools
import re
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import no_recording_warning

import stepstats

BATCH, WIDTHS = 16, (32, 64, 8)
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((BATCH, WIDTHS[0]), np.float32)
W1, W2 = (RANDOM.standard_normal(shape, np.float32) for shape in itertools.pairwise(WIDTHS))
Y = np.tanh(X @ W1) @ W2
FLOPS = 2 * BATCH * (W1.size + W2.size)
SWITCHES = list(stepstats.ExecutorOpts.DESCRIPTOR.fields_by_name)


@contextmanager
def pytorch():
    import torch

    w1, w2 = torch.tensor(W1), torch.tensor(W2)
    yield (lambda x: torch.tanh(x @ w1) @ w2), [torch.tensor(X)]


@contextmanager
def session():
    import tensorflow as tf

    tf1 = tf.compat.v1
    with tf.Graph().as_default():
        x = tf1.placeholder(tf.float32, X.shape)
        y = tf.tanh(x @ tf1.Variable(W1)) @ tf1.Variable(W2)
        running = tf1.Session()
        running.run(tf1.global_variables_initializer())
    yield running.run, [y, {x: X}]
    running.close()


@contextmanager
def function():
    import tensorflow as tf

    w1, w2 = tf.Variable(W1), tf.Variable(W2)
    yield tf.function(lambda x: tf.tanh(x @ w1) @ w2, autograph=False), [tf.constant(X)]


@contextmanager
def onnx_runtime():
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w1"], ["h"]),
            helper.make_node("Tanh", ["h"], ["a"]),
            helper.make_node("MatMul", ["a", "w2"], ["y"]),
        ],
        "mlp",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, X.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, Y.shape)],
        [numpy_helper.from_array(W1, "w1"), numpy_helper.from_array(W2, "w2")],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    yield onnxruntime.InferenceSession(model.SerializeToString()).run, [None, {"x": X}]


@contextmanager
def jax():
    import jax

    yield (
        jax.jit(lambda x, w1, w2: jax.numpy.tanh(x @ w1) @ w2),
        [*map(jax.numpy.array, (X, W1, W2))],
    )


COMPILING = (function, onnx_runtime, jax)


MARKERS = {
    pytorch: "torch",
    session: "tensorflow",
    function: "tensorflow",
    onnx_runtime: "onnx",
    jax: "jax",
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(make, marks=getattr(pytest.mark, name)) for make, name in MARKERS.items()],
)
def target(request):
    with request.param() as (call, arguments):
        yield call, arguments, request.param in COMPILING


def record(target, out=None, opts=None):
    call, arguments, _ = target
    recorder = stepstats.Recorder(out, opts)
    with no_recording_warning():
        result = recorder.run(call, *arguments)
    np.testing.assert_array_equal(np.asarray(result), np.asarray(call(*arguments)))
    np.testing.assert_allclose(np.asarray(result).reshape(Y.shape), Y, atol=1e-3)
    return recorder.run_metadata


@pytest.mark.parametrize("values", list(itertools.product([False, True], repeat=4)), ids=str)
def test_each_switch_fills_its_own_part_and_no_other(target, values):
    opts = stepstats.ExecutorOpts(**dict(zip(SWITCHES, values, strict=True)))
    filled = {field.name for field, _ in record(target, opts=opts).ListFields()}
    wanted = {
        "step_stats": opts.record_timeline,
        "cost_graph": opts.record_costs,
        "partition_graphs": opts.record_partition_graphs,
        "function_graphs": opts.record_partition_graphs and target[2],
    }
    assert filled == {part for part, is_on in wanted.items() if is_on}


def test_the_parts_agree_with_each_other(target):
    message = record(target)
    ran = {node.node_name for device in message.step_stats.dev_stats for node in device.node_stats}
    nodes = [node for graph in message.partition_graphs for node in graph.node]
    names = {node.name for node in nodes}
    assert len(names) == len(nodes)
    assert all(re.fullmatch(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*|_\w+", name) for name in names)
    assert ran - {"_SOURCE"} <= names
    assert {name.lstrip("^").split(":")[0] for node in nodes for name in node.input} <= names

    costs = {node.id: node for node in message.cost_graph.node}
    assert len(costs) == len(message.cost_graph.node)
    sources = [source for node in costs.values() for source in node.input_info]
    read_bytes = [costs[s.preceding_node].output_info[s.preceding_port].size for s in sources]
    assert BATCH * WIDTHS[1] * 4 in read_bytes
    for graphs in message.function_graphs:
        assert graphs.pre_optimization_graph.node
        assert graphs.post_optimization_graph.node


def test_every_runtime_gives_the_same_answers(target, tmp_path):
    record(target, tmp_path)
    trace = stepstats.load(tmp_path)
    assert stepstats.top(trace)["total"]["flops"] == FLOPS
    assert [BATCH, WIDTHS[1]] in trace.tensors["shape"].to_list()
    assert trace.edges["producer"].count() >= 1
    (allocator,) = stepstats.memory(trace)["allocators"]
    assert sum(holder["bytes"] for holder in allocator["holders"]) == allocator["peak_bytes"]
    assert allocator["peak_bytes"] - (allocator["baseline_bytes"] or 0) >= BATCH * WIDTHS[1] * 4
    assert stepstats.summary(trace)["wall_ns"] > 0
    assert trace.steps["probe_ns"].item() > 0
