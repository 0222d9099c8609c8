"""Event files that TensorFlow wrote, and their record framing."""

import gzip
import random

import pytest

import stepstats
from stepstats.errors import StepstatsError
from stepstats.formats import tensorboard
from stepstats.formats.codecs import tfrecord
from stepstats.formats.source import Source

pytestmark = pytest.mark.tensorflow

tensorflow = pytest.importorskip("tensorflow")
tf = tensorflow.compat.v1


@pytest.fixture(scope="module")
def runs():
    runs = [tf.RunMetadata() for _ in range(3)]
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [1, 2])
        y = tf.matmul(x, x, transpose_a=True, name="product")
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
        for run in runs:
            session.run(y, {x: [[1, 2]]}, options=options, run_metadata=run)
    return runs


def event_file(folder, runs, steps):
    with tf.Graph().as_default(), tf.summary.FileWriter(str(folder)) as writer:
        writer.add_summary(tf.Summary(value=[tf.Summary.Value(tag="loss", simple_value=1)]), 1)
        for index, (run, step) in enumerate(zip(runs, steps, strict=True)):
            writer.add_run_metadata(run, f"run{index}", step)
    (path,) = folder.iterdir()
    return path


def products(trace):
    return trace.ops.filter(node="product").select("step", "start_ns").rows()


def starts_ns(runs):
    nodes = (node for run in runs for node in run.step_stats.dev_stats[0].node_stats)
    return [node.all_start_nanos for node in nodes if node.node_name == "product"]


@pytest.mark.parametrize(
    ("given", "numbers"), [([5, 99, 20], [5, 99, 20]), ([None] * 3, [0, 1, 2])]
)
def test_each_tagged_run_is_a_step(runs, tmp_path, given, numbers):
    path = event_file(tmp_path / "logs", runs, given)
    trace = stepstats.load(tmp_path)
    assert (trace.format, trace.warnings) == ("TensorBoard", ())
    assert products(trace) == list(zip(numbers, starts_ns(runs), strict=True))
    payloads = tensorboard.payloads(Source(path), [])
    assert [tf.RunMetadata.FromString(payload) for _, payload in payloads] == runs


def test_summary_plugins_are_read_and_graphs_alone_are_no_step(runs, tmp_path):
    from tensorflow.python.ops import summary_ops_v2

    graphs = tf.RunMetadata()
    graphs.function_graphs.add().pre_optimization_graph.node.add(name="x")
    writer = tensorflow.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        summary_ops_v2.run_metadata("timed", runs[0], step=7)
        summary_ops_v2.run_metadata_graphs("graph", graphs, step=8)
    writer.close()
    trace = stepstats.load(tmp_path)
    assert products(trace) == [(7, starts_ns(runs)[0])]
    assert trace.warnings == ("set aside 1 run with no timeline",)


def test_scalars_alone_are_nothing_recorded(tmp_path):
    with pytest.raises(StepstatsError, match="nothing recorded"):
        stepstats.load(event_file(tmp_path, [], []))


@pytest.mark.parametrize(
    ("fault", "kept", "warning"),
    [
        ("content", [1, 3], "1 record could not be read"),
        ("length", [1, 3], "1 record could not be read"),
        ("cut", [1], "ends early"),
        ("cut gzip", [1, 2, 3], "ends early"),
    ],
)
def test_damage_costs_only_its_own_record(runs, tmp_path, fault, kept, warning):
    path = event_file(tmp_path, runs, [1, 2, 3])
    content = bytearray(path.read_bytes())
    second = list(tfrecord.Records([bytes(content)]))[-2]
    at = content.index(second)
    if fault == "cut":
        del content[at + 50 :]
    elif fault == "cut gzip":
        content = gzip.compress(content)[:-4]
    else:
        content[at + (50 if fault == "content" else -10)] ^= 1
    path.write_bytes(content)
    trace = stepstats.load(path)
    assert trace.steps["step"].to_list() == kept
    assert [warning in text for text in trace.warnings] == [True]


def test_a_file_cut_before_its_first_run_is_damaged(runs, tmp_path):
    path = event_file(tmp_path, runs, [1, 2, 3])
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(StepstatsError, match="damaged"):
        stepstats.load(path)


def test_framing_is_tensorflows_to_the_byte(tmp_path):
    rng = random.Random(0)
    contents = [rng.randbytes(size) for size in (0, 1, 16383, 16384, 70_001, 2_200_000)]
    with tf.io.TFRecordWriter(str(tmp_path / "data")) as writer:
        for content in contents:
            writer.write(content)
    assert b"".join(map(tfrecord.record, contents)) == (tmp_path / "data").read_bytes()
    assert list(tfrecord.Records(Source(tmp_path / "data").chunks())) == contents


def test_a_data_set_is_not_an_event_file(tmp_path):
    example = tf.train.Example()
    example.features.feature["x"].int64_list.value.append(1)
    with tf.io.TFRecordWriter(str(tmp_path / "data")) as writer:
        writer.write(example.SerializeToString())
    with pytest.raises(StepstatsError, match="not a trace"):
        stepstats.load(tmp_path / "data")
