"""Recording tf.function and Keras steps, on the real TensorFlow."""

import inspect
import os
import subprocess
import sys
import weakref
from itertools import pairwise

import keras
import numpy as np
import polars as pl
import pytest
import tensorflow as tf
from windows import record_one_window

import stepstats
from stepstats.capture.tensorflow import internals
from stepstats.capture.tensorflow.function import FunctionWindow
from stepstats.capture.window import Call
from stepstats.formats.raw.read import build
from stepstats.formats.runmetadata import read

pytestmark = [
    pytest.mark.tensorflow,
    pytest.mark.filterwarnings("error::stepstats.errors.RecordingWarning"),
]

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(4, 16, 16, 3)).astype("float32")
LABELS = RANDOM.integers(10, size=4)

# Two FLOPs for each output element and each weight that it sums over.
FIRST_CONV = 2 * (4 * 14 * 14 * 8) * (3 * 3 * 3)
SECOND_CONV = 2 * (4 * 12 * 12 * 6) * (3 * 3 * 8)
DENSE = 2 * (4 * 10) * (12 * 12 * 6)
FLOPS = {
    "forward": FIRST_CONV + SECOND_CONV + DENSE,
    # The images need no gradient.
    "backward": FIRST_CONV + 2 * SECOND_CONV + 2 * DENSE,
}
WEIGHT_BYTES = 4 * (3 * 3 * 3 * 8 + 8 + 3 * 3 * 8 * 6 + 6 + 864 * 10 + 10)


def conv_net(**options):
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((16, 16, 3)),
        keras.layers.Conv2D(8, 3, activation="relu", name="first"),
        keras.layers.Conv2D(6, 3, activation="relu", name="second"),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.25, seed=1),
        keras.layers.Dense(10, name="head"),
    ]
    model = keras.Sequential(layers, name="net")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return model


def trace_of(recorder):
    return read.from_payload(recorder.run_metadata.SerializeToString())


def record(target, *args):
    recorder = stepstats.Recorder()
    result = recorder.run(target, *args)
    assert recorder.run_metadata is not None
    return result, trace_of(recorder)


def flops_by_phase(trace):
    return dict(trace.ops.drop_nulls("flops").group_by("phase").agg(pl.sum("flops")).iter_rows())


def assert_identical(left, right):
    tf.nest.assert_same_structure(left, right)
    for one, other in zip(tf.nest.flatten(left), tf.nest.flatten(right), strict=True):
        assert type(one) is type(other)
        assert np.asarray(one).tobytes() == np.asarray(other).tobytes()


def state(model):
    return [v.numpy() for v in (*model.variables, *model.optimizer.variables)]


@pytest.fixture(scope="module")
def trained():
    """A recorder after two steps of a function that had already run, and an unrecorded twin."""
    model, twin, recorder = conv_net(), conv_net(), stepstats.Recorder()
    losses = [model.train_on_batch(IMAGES, LABELS)]
    losses += [recorder.run(model.train_on_batch, IMAGES, LABELS) for _ in range(2)]
    expected = [twin.train_on_batch(IMAGES, LABELS) for _ in range(3)]
    return recorder, (losses, state(model)), (expected, state(twin))


def test_keras_trains_as_its_twin_does(trained):
    _, recorded, plain = trained
    assert_identical(recorded, plain)


def test_keras_ops_join_the_graph(trained):
    recorder = trained[0]
    trace, (graphs,) = trace_of(recorder), recorder.run_metadata.function_graphs
    names = [node.name for node in graphs.post_optimization_graph.node]
    ops = trace.ops
    assert ops.filter(pl.col("node").is_in(names))["self_ns"].sum() >= 0.95 * ops["self_ns"].sum()
    assert len(graphs.pre_optimization_graph.node) > len(names)
    assert {"forward", "backward", "optimizer"} <= set(ops["phase"])
    assert flops_by_phase(trace) == FLOPS
    counted = ops.drop_nulls("flops")
    assert set(counted["module"]) == {"net/first", "net/second", "net/head"}
    assert counted["line"].str.contains("test_function_recorder.py:").all()
    assert trace.warnings == ()


def test_keras_edges_follow_time_and_layers(trained):
    trace = trace_of(trained[0])
    ops, edges = trace.ops, trace.edges.drop_nulls("producer")
    ends = (ops["start_ns"] + ops["duration_ns"]).gather(edges["producer"])
    assert (ends <= ops["start_ns"].gather(edges["consumer"])).all()
    first, second = ops.filter(pl.col("op").str.contains("Conv2D$")).sort("start_ns")["id"]
    assert len(edges.filter(producer=first, consumer=second)) == 1
    assert trace.tensors.filter(op_id=second, slot=0)["shape"].to_list() == [[4, 12, 12, 6]]


def test_keras_state_is_held_before_the_step(trained):
    trace = trace_of(trained[0])
    held = trace.allocations.filter(pl.col("alloc_ns").is_null())
    weights = held.filter(pl.col("label").str.contains("^net/.*(kernel|bias)$"))
    assert set(weights["category"]) == {"parameter"}
    assert weights["bytes"].sum() == WEIGHT_BYTES
    # Two moments, the step count and the learning rate.
    assert held.filter(category="optimizer state")["bytes"].sum() == 2 * WEIGHT_BYTES + 8 + 4
    arguments = held.filter(label="argument", category="input")
    assert arguments["bytes"].sum() == IMAGES.nbytes + LABELS.nbytes
    assert trace.allocators["inferred"].all()


def test_an_eager_train_step():
    model, twin, recorder = conv_net(), conv_net(), stepstats.Recorder()
    batch = tf.constant(IMAGES), tf.constant(LABELS)
    for _ in range(2):
        assert_identical(recorder.run(model.train_step, batch), twin.train_step(batch))
    assert_identical(state(model), state(twin))
    trace = trace_of(recorder)
    # No graph optimiser removes the images' gradient.
    assert flops_by_phase(trace) == FLOPS | {"backward": FLOPS["backward"] + FIRST_CONV}
    assert "optimizer" in trace.ops["phase"]
    assert trace.ops["parent"].is_null().all()
    assert trace.allocations.filter(category="optimizer state")["bytes"].sum() >= 2 * WEIGHT_BYTES


@pytest.mark.parametrize("concrete", [False, True])
def test_state_advances_once(concrete):
    def make():
        count, generator = tf.Variable(0), tf.random.Generator.from_seed(3)
        numbers = iter(tf.data.Dataset.range(100).map(lambda n: n * 2).prefetch(2))

        @tf.function
        def step(x):
            noise = tf.random.uniform([3], seed=5), generator.normal([3])
            return {"noise": noise, "count": count.assign_add(1), "next": [next(numbers), x, None]}

        return step.get_concrete_function(tf.ones(2)) if concrete else step

    def results(run):
        tf.random.set_seed(1)
        step = make()
        return [run(step, tf.ones(2)) for _ in range(3)] + [step(tf.ones(2))]

    recorder = stepstats.Recorder(skip=1)
    recorded, plain = results(recorder.run), results(lambda step, x: step(x))
    for results_ in (recorded, plain):
        assert [result["next"].pop() for result in results_] == [None] * 4
    assert_identical(recorded, plain)
    assert trace_of(recorder).ops.filter(phase="data")["op"].to_list() == ["IteratorGetNext"]


def test_lifetimes_see_through_views():
    weight = tf.Variable(tf.ones((64, 32)), name="weight")

    @tf.function(input_signature=[tf.TensorSpec([None, 64])])
    def step(x):
        product = x @ weight
        return tf.sin(tf.reshape(product, [-1]))

    _, trace = record(step, tf.ones((10, 64)))
    (allocator,) = stepstats.memory(trace)["allocators"]
    # The weight, the argument and the constant [-1]; then the product and its sine.
    assert allocator["baseline_bytes"] == 4 * (64 * 32 + 10 * 64 + 1)
    assert allocator["peak_bytes"] - allocator["baseline_bytes"] == 2 * 4 * 10 * 32
    made = trace.allocations.drop_nulls("alloc_ns").sort("alloc_ns")
    assert made["free_ns"].is_null().to_list() == [False, True]
    lines, first = inspect.getsourcelines(step.python_function)
    number = first + next(i for i, line in enumerate(lines) if "x @ weight" in line)
    assert trace.ops.drop_nulls("flops")["line"].item().endswith(f".py:{number}")
    inputs = trace.inputs.filter(op_id=trace.ops.drop_nulls("flops")["id"].item())
    assert inputs["dtype", "shape"].rows() == [("float32", [10, 64]), ("float32", [64, 32])]


def test_loops_and_nested_calls_count_once():
    weight = tf.Variable(tf.eye(48))
    inlined = tf.function(lambda x: x @ weight)
    apart = tf.function(lambda x: tf.sin(x @ weight), experimental_attributes={"_noinline": True})

    @tf.function
    def step(x):
        for _ in tf.range(5):
            x = inlined(x)
        return apart(x)

    _, trace = record(step, tf.ones((48, 48)))
    ops = trace.ops
    *looped, last = ops.filter(pl.col("op").str.ends_with("MatMul")).sort("start_ns").to_dicts()
    assert [op["flops"] for op in looped] == [2 * 48**3] * 5
    call = ops.row(last["parent"], named=True)
    body_ns = ops.filter(parent=call["id"])["duration_ns"].sum()
    assert call["self_ns"] == call["duration_ns"] - body_ns
    chain = [*(op["id"] for op in looped), call["id"]]
    flows = set(trace.edges.filter(~pl.col("control")).select("producer", "consumer").iter_rows())
    assert set(pairwise(chain)) <= flows
    assert "not inlined" in trace.warnings[0]


def test_tracing_is_outside_the_step():
    made = []

    @tf.function
    def step(x):
        if not made:
            made.append(tf.Variable(tf.random.normal([4])))
        return x * made[0]

    _, trace = record(step, tf.ones(4))
    assert sorted(trace.ops["op"]) == ["Mul", "ReadVariableOp"]


def test_xla_runs_once_and_its_ops_join_its_program():
    count = tf.Variable(0.0)

    @tf.function(jit_compile=True)
    def step(x):
        with tf.name_scope("block"):
            return tf.tanh(x @ x) @ x + count.assign_add(1)

    _, first = record(step, tf.eye(128))
    _, trace = record(step, tf.eye(128))
    assert count.numpy() == 2
    assert any("XLA compiled" in warning for warning in first.warnings)
    assert first.steps["kind"].item() == "compile"
    assert trace.warnings == ()
    assert trace.ops.filter(pl.col("parent").is_null())["op"].to_list() == ["XlaLaunch"]
    products = trace.ops.drop_nulls("flops")
    assert products["flops", "module", "phase"].rows() == [(2 * 128**3, "block", "forward")] * 2
    assert products["line"].str.contains("test_function_recorder.py:").all()
    # The argument, the result, and at least one matrix between the two products.
    (allocator,) = stepstats.memory(trace)["allocators"]
    assert 3 <= allocator["peak_bytes"] / (4 * 128**2) < 4.1
    # Another shape has a program of its own, under the same name.
    _, smaller = record(step, tf.eye(32))
    assert smaller.ops["flops"].sum() == 2 * 2 * 32**3


def test_shapes_that_depend_on_values_are_not_guessed():
    _, trace = record(tf.function(lambda x: tf.where(x > 0)), tf.ones(5))
    assert "depend on values" in trace.warnings[0]
    assert not trace.allocators["baseline_known"].any()


def test_a_loop_variable_that_grows_has_no_shape():
    @tf.function
    def step(x):
        for _ in tf.range(3):
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[(x, tf.TensorShape([None]))]
            )
            x = tf.concat([x, tf.sin(x)], 0)
        return x

    _, trace = record(step, tf.ones(2))
    sines = trace.tensors.join(trace.ops.filter(op="Sin"), left_on="op_id", right_on="id")
    assert sines["shape"].to_list() == [None] * 3


def test_an_error_passes_through_and_recording_goes_on():
    step = tf.function(lambda x: tf.debugging.check_numerics(x, "bad") + 1)
    recorder = stepstats.Recorder()
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        recorder.run(step, tf.constant(np.nan))
    assert recorder.run(step, tf.constant(1.0)) == 2
    assert "CheckNumerics" in trace_of(recorder).ops["op"]


def test_steps_share_a_window_whose_files_hold_no_values_unless_graphs_are_wanted(tmp_path):
    secret = RANDOM.standard_normal((32, 32), np.float32)
    step = tf.function(lambda x: x @ secret, input_signature=[tf.TensorSpec([None, 32])])
    calls = [Call(step, [tf.ones((rows, 32))], {}) for rows in (8, 8, 24)]
    for graphs in (True, False):
        window = record_one_window(tmp_path, FunctionWindow, calls, record_partition_graphs=graphs)
        stored = b"".join(file.read_bytes() for file in window.folder.iterdir())
        assert (secret[0].tobytes() in stored) == graphs
    flops = [built.trace.ops["flops"].drop_nulls().to_list() for built in build(window)]
    assert flops == [[2 * 8 * 32 * 32], [2 * 24 * 32 * 32]]


def test_a_tensor_goes_when_the_step_drops_it():
    inner, gone = tf.function(lambda x: x + 1), []

    class Model(keras.Model):
        def step(self):
            x = tf.sin(tf.ones(4))
            reference = weakref.ref(x)
            x = inner(x) + tf.cos(x)
            gone.append(reference() is None)

    inner(tf.ones(4))
    _, trace = record(Model().step)
    assert gone == [True]
    assert trace.tensors["shape"].to_list().count([4]) >= 4


def test_arguments_of_any_type_have_a_stand_in():
    def numbers():
        return tf.data.Dataset.range(3)

    @tf.function
    def step(text, half, dataset, iterator):
        return tf.strings.length(text), tf.sin(half), dataset.cardinality(), next(iterator)

    class Model(keras.Model):
        def step(self):
            return step(tf.constant(["a"]), tf.ones(7, tf.bfloat16), numbers(), iter(numbers()))

    _, trace = record(Model().step)
    assert not [warning for warning in trace.warnings if "no edges" in warning]
    sines = trace.tensors.join(trace.ops.filter(op="Sin"), left_on="op_id", right_on="id")
    assert sines.select("dtype", "shape").rows() == [("bfloat16", [7])]


@pytest.mark.parametrize(
    ("private", "lost", "flops"),
    [("enable_graph_collection", "no edges", None), ("get_graph_debug_info", "source lines", 1024)],
)
def test_a_missing_private_call_costs_one_feature(monkeypatch, private, lost, flops):
    step = tf.function(lambda x: x @ x)
    step(tf.eye(8))
    monkeypatch.delattr(type(internals._context()), private)
    result, trace = record(step, tf.eye(8))
    assert_identical(result, tf.eye(8))
    assert lost in trace.warnings[0]
    assert trace.ops.filter(pl.col("op").str.ends_with("MatMul"))["flops"].to_list() == [flops]
    assert trace.allocators["baseline_known"].all() == (flops is not None)


def test_a_profiler_of_the_users_is_left_running(tmp_path):
    with tf.profiler.experimental.Profile(str(tmp_path)), pytest.warns(match="not recorded"):
        assert stepstats.Recorder().run(tf.function(lambda x: x + 1), tf.constant(1)) == 2
    assert list(tmp_path.rglob("*.xplane.pb"))


FAILING = """
import sys, stepstats, tensorflow as tf

weight = tf.Variable(tf.ones((1024, 1024)), name="weight")

@tf.function
def step(x):
    with tf.name_scope("block"):
        kept = tf.sin(x @ weight, name="kept")
        return tf.tile(kept, [64, 1], name="huge"), kept

for skip in (0, 1):
    try:
        stepstats.Recorder(f"{sys.argv[1]}/{skip}", skip=skip).run(step, tf.ones((512, 1024)))
    except tf.errors.ResourceExhaustedError as error:
        print(*error.__notes__)

# The first of these sets the allocator's peak, and the second stays below it.
repeat = tf.function(lambda x, times: tf.reduce_sum(tf.tile(x, [times, 1])))
recorder = stepstats.Recorder(f"{sys.argv[1]}/peaks")
for times in (24, 2):
    recorder.run(repeat, tf.ones((256, 1024)), times)
print(tf.config.experimental.get_memory_info("CPU:0")["peak"])
"""


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    """The folder and the output of a script whose allocator has a limit, and keeps a count."""
    tmp_path = tmp_path_factory.mktemp("counted")
    (tmp_path / "failing.py").write_text(FAILING)
    # The limit is on an allocator that oneDNN would replace.
    limit = {
        "TF_CPU_ALLOCATOR_USE_BFC": "true",
        "TF_CPU_BFC_MEM_LIMIT_IN_MB": "64",
        "TF_ENABLE_ONEDNN_OPTS": "0",
    }
    command = [sys.executable, tmp_path / "failing.py", tmp_path]
    done = subprocess.run(command, env=os.environ | limit, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return tmp_path, done.stdout


@pytest.mark.exhaustive
def test_the_allocators_peak_is_read_but_never_reset(counted):
    folder, printed = counted
    users_peak = int(printed.split()[-1])
    assert users_peak >= 24 << 20
    peaks = stepstats.load(folder / "peaks").allocators.sort("step")["counter_peak_bytes"]
    assert peaks[0] == users_peak
    # The second step sets no record, so its own events give its peak: the weight, 1 MiB in and 2
    # out, in blocks that the allocator may round up to twice that.
    assert (4 + 1 + 2) << 20 <= peaks[1] <= (4 + 2 * (1 + 2)) << 20


@pytest.mark.exhaustive
def test_out_of_memory(counted):
    tmp_path, printed = counted
    assert printed.count("Current usage from device") == 2
    for skip in (0, 1):
        trace = stepstats.load(tmp_path / str(skip))
        (failure,) = trace.failures.to_dicts()
        assert failure["requested_bytes"] == 64 * 512 * 1024 * 4
        op = trace.ops.row(failure["op_id"], named=True)
        assert (op["node"], op["op"]) == ("block/huge", "Tile")
        assert op["line"].endswith("failing.py:10")
        live = trace.allocations.filter(pl.col("free_ns").is_null(), pl.col("bytes") > 100)
        holders = {("parameter", 4 << 20), ("input", 2 << 20)}
        holders |= set() if skip else {("activation", 2 << 20)}
        assert set(live.select("category", "bytes").iter_rows()) == holders
        assert set(live["allocator"]) == {failure["allocator"]}
