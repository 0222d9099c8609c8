"""Recording TensorFlow's Session.run."""

import numpy as np
import pytest
import tensorflow as tf

import stepstats

tf1 = tf.compat.v1


@pytest.fixture
def counting():
    """A session, its feed, and a product that counts how often it has run."""
    with tf.Graph().as_default():
        x = tf1.placeholder(tf.float32, [64, 32], name="x")
        runs, weights = tf1.Variable(0), tf1.Variable(tf.ones([32, 16]))
        with tf1.name_scope("dense"), tf1.control_dependencies([runs.assign_add(1)]):
            product = tf.matmul(x, weights, name="product")
        with tf1.Session() as session:
            session.run(tf1.global_variables_initializer())
            yield session, {x: np.ones((64, 32), np.float32)}, product, runs


def test_the_call_runs_once_and_is_recorded(counting, tmp_path):
    session, feed, product, runs = counting
    recorder = stepstats.Recorder(tmp_path, skip=1)
    for _ in range(3):
        assert (recorder.run(session.run, product, feed_dict=feed) == 32).all()
    assert session.run(runs) == 3
    trace = stepstats.load(tmp_path)
    assert trace.steps["step"].to_list() == [1, 2]
    assert trace.ops.filter(node="dense/product")["module"].to_list() == ["dense"] * 2
    largest = stepstats.memory(trace)["allocators"][0]["holders"][0]
    assert (largest["node"], largest["bytes"]) == ("dense/product", 64 * 16 * 4)


def test_the_callers_own_options_and_metadata_still_work(counting):
    session, feed, product, _ = counting
    theirs, options = tf1.RunMetadata(), tf1.RunOptions(output_partition_graphs=True)
    recorder = stepstats.Recorder(opts=stepstats.ExecutorOpts(record_timeline=True))
    recorder.run(session.run, product, feed, options, theirs)
    assert theirs.partition_graphs
    assert options.trace_level == tf1.RunOptions.NO_TRACE
    assert [field.name for field, _ in recorder.run_metadata.ListFields()] == ["step_stats"]
