"""Building tf.function steps from real profiles, and from those with a simulated GPU added."""

import time

import numpy as np
import polars as pl
import pytest
import tensorflow as tf
from windows import record_one_window

import stepstats
from stepstats.capture.tensorflow.function import FunctionWindow
from stepstats.capture.tensorflow.observed import PROFILE_FILE
from stepstats.capture.window import Call
from stepstats.formats.raw.read import build
from stepstats.formats.raw.tensorflow import caveats
from stepstats.formats.xspace import planes
from stepstats.messages._schema.xspace_pb2 import XSpace

pytestmark = pytest.mark.tensorflow


def recorded(folder, step, count, *args, **switches):
    calls = [Call(step, args, {})] * (count + 1)
    return record_one_window(folder, FunctionWindow, calls, **switches)


def add_event(plane, line, name, offset_ps, duration_ps, **stats):
    key = 1 + max((entry.key for entry in plane.event_metadata), default=0)
    plane.event_metadata.add(key=key, value={"name": name})
    event = line.events.add(metadata_id=key, offset_ps=offset_ps, duration_ps=duration_ps)
    for stat, value in stats.items():
        key = 1 + max((entry.key for entry in plane.stat_metadata), default=0)
        plane.stat_metadata.add(key=key, value={"name": stat})
        event.stats.add(metadata_id=key, int64_value=value)


def host_events(space, wanted):
    """The host's plane, and each line and event whose name has `wanted` in it."""
    (host,) = (plane for plane in space.planes if plane.name == "/host:CPU")
    keys = {entry.key for entry in host.event_metadata if wanted in entry.value.name}
    return host, [(line, e) for line in host.lines for e in line.events if e.metadata_id in keys]


def test_kernels_belong_to_the_op_and_the_step_that_launched_them(tmp_path):
    @tf.function
    def step(x):
        with tf.name_scope("block"):
            return tf.sin(x, name="wave")

    window = recorded(tmp_path, step, 2, tf.ones(4096))
    file = window.folder / PROFILE_FILE
    space = XSpace.FromString(file.read_bytes())
    host, found = host_events(space, "block/wave")
    gpu = space.planes.add(name="/device:GPU:0")
    # The device runs a minute behind the host, and takes a millisecond for each kernel.
    start_ns = max(line.timestamp_ns for line in host.lines) + 60 * 10**9
    stream = gpu.lines.add(id=7, name="Stream #7(Compute)", timestamp_ns=start_ns)
    found.sort(key=lambda pair: 1000 * pair[0].timestamp_ns + pair[1].offset_ps)
    for number, (line, op) in enumerate(found):
        add_event(host, line, "sine_kernel", op.offset_ps + 1000, 1000, correlation_id=number)
        add_event(gpu, stream, "sine_kernel", number * 10**9, 10**9, correlation_id=number)
    file.write_bytes(space.SerializeToString())

    starts_ns = []
    for built in build(window):
        ops = built.trace.ops
        assert ops.select("kind", "device", "module", "phase", "parent").rows() == [
            ("op", "CPU:0", "block", "forward", None),
            ("launch", "CPU:0", "block", "forward", 0),
            ("kernel", "GPU:0", "block", "forward", 1),
        ]
        assert ops["line"].n_unique() == 1
        starts_ns.append(ops["start_ns"][2])
    assert np.diff(starts_ns).tolist() == [10**6]
    devices = stepstats.summary(stepstats.load(tmp_path))["devices"]
    assert (devices[0]["name"], devices[0]["busy_ns"]) == ("GPU:0", 2 * 10**6)


def test_a_last_kernel_whose_end_the_profile_missed_is_kept(tmp_path):
    apart = tf.function(lambda x: tf.sin(x @ x), experimental_attributes={"_noinline": True})
    window = recorded(tmp_path, tf.function(lambda x: apart(x)), 1, tf.ones((8, 8)))
    file = window.folder / PROFILE_FILE
    space = XSpace.FromString(file.read_bytes())
    for line, event in host_events(space, "ProcessAsync::Done")[1]:
        line.events.remove(event)
    file.write_bytes(space.SerializeToString())
    (built,) = build(window)
    ops = built.trace.ops
    assert ops.filter(op="Sin")["parent"].item() == ops.filter(op="PartitionedCall")["id"].item()


def test_xla_programs_hold_no_values_unless_graphs_are_wanted(tmp_path):
    secret = np.random.default_rng(1).standard_normal((16, 16), np.float32)
    step = tf.function(lambda x: x @ secret, jit_compile=True)
    for graphs in (True, False):
        window = recorded(tmp_path, step, 1, tf.ones((4, 16)), record_partition_graphs=graphs)
        assert (secret[0].tobytes() in (window.folder / PROFILE_FILE).read_bytes()) == graphs
    (built,) = build(window)
    assert built.trace.ops["flops"].sum() == 2 * 4 * 16 * 16


def slow_batches():
    def slowly(number):
        time.sleep(0.03)
        return number

    return tf.data.Dataset.range(100).map(lambda n: tf.numpy_function(slowly, [n], tf.int64))


@pytest.mark.parametrize(
    ("pipeline", "is_inside"),
    [("plain", False), ("prefetched", True), ("on the model's threads", False)],
)
def test_an_input_bound_xspace_gets_the_finding(tmp_path, pipeline, is_inside):
    dataset = slow_batches() if pipeline == "plain" else slow_batches().prefetch(1)
    if pipeline == "on the model's threads":
        options = tf.data.Options()
        options.autotune.enabled = False
        dataset = dataset.with_options(options)
    batches, double = iter(dataset), tf.function(lambda n: 2 * n)
    step = lambda: double(next(batches))  # noqa: E731
    step = tf.function(step) if is_inside else step
    step()
    with tf.profiler.experimental.Profile(str(tmp_path)):
        for number in range(6):
            with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                step()
    (file,) = tmp_path.rglob("*.xplane.pb")
    (finding,) = stepstats.summary(stepstats.load(file))["findings"]
    assert finding["kind"] == "input"
    events = planes.decode(file.read_bytes()).events
    asked = events.filter(pl.col("name") == "IteratorGetNextOp::DoCompute")["duration_ns"]
    assert 0.9 * asked.mean() <= finding["saving_ns"] <= 1.1 * asked.max()


def test_a_recorder_says_that_its_pauses_can_hide_a_wait(tmp_path):
    batches = iter(slow_batches().prefetch(1))
    step = tf.function(lambda: 2 * next(batches))
    stepstats.Recorder(tmp_path).run(step)
    assert any("can hide a wait" in warning for warning in stepstats.load(tmp_path).warnings)


@pytest.mark.parametrize(
    ("ready", "warns"),
    [([11, 10, 9, 8, 7], True), ([2, 1, 0, 0, 0], False), ([8, 7, 8, 8, 6], False), ([], False)],
)
def test_a_store_of_batches_that_is_still_running_down_is_pointed_out(ready, warns):
    assert bool(caveats.of_prefetching([ready], is_paused=False)) == warns
