"""timeline.py's JSON, against the RunMetadata that TensorFlow made it from."""

import json

import polars as pl
import pytest
from helpers import SHARED, expected

import stepstats
from stepstats.errors import StepstatsError

pytestmark = pytest.mark.tensorflow

tf = pytest.importorskip("tensorflow").compat.v1


def both(metadata, folder, **options):
    from tensorflow.python.client.timeline import Timeline

    (folder / "pb").write_bytes(metadata.SerializeToString())
    drawn = Timeline(tf.RunMetadata.FromString(metadata.SerializeToString()).step_stats)
    (folder / "json").write_text(drawn.generate_chrome_trace_format(**options))
    return stepstats.load(folder / "json"), stepstats.load(folder / "pb")


@pytest.fixture(scope="module")
def metadata():
    metadata = tf.RunMetadata()
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [64, 32])
        square = tf.matmul(x, x, transpose_b=True, name="block/square")
        top, bottom = tf.split(square, 2, name="halves")
        _, y = tf.while_loop(
            lambda i, _: i < 3, lambda i, y: (i + 1, tf.tanh(y, name="turn")), [0, top + bottom]
        )
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
        session.run(y, {x: [[1.0] * 32] * 64}, options=options, run_metadata=metadata)
    return metadata


def test_ops_and_outputs_are_those_of_the_run_metadata(metadata, tmp_path):
    drawn, original = both(metadata, tmp_path, show_memory=True)
    columns = ["node", "op", "kind", "device", "lane", "module", "phase", "flops"]
    assert drawn.ops[columns].equals(original.ops[columns])
    assert (drawn.ops["start_ns"] - original.ops["start_ns"]).abs().max() < 1000

    def outputs(trace):
        return sorted(trace.tensors.select("op_id", "dtype", "shape", "bytes").rows())

    assert outputs(drawn) == outputs(original)
    halves = drawn.ops.filter(node="halves")["id"].item()
    assert drawn.edges.filter(producer=halves)["slot"].sort().to_list() == [0, 1]
    assert drawn.ops.filter(op="Tanh").height == 3
    peak = stepstats.memory(drawn)["allocators"][0]
    assert "peak_bytes" in peak["inferred"]
    assert peak["peak_bytes"] >= 64 * 64 * 4


def test_without_show_memory_there_is_no_peak(metadata, tmp_path):
    drawn, _ = both(metadata, tmp_path)
    assert len(drawn.ops)
    assert drawn.allocations.is_empty()


def test_gpu_lanes_are_counted_as_in_the_run_metadata(tmp_path):
    metadata = tf.RunMetadata()
    for device, name, label, start_us, duration_us in [
        ("/job:localhost/replica:0/task:0/device:GPU:0", "a/mm", "a/mm = MatMul(x, w)", 0, 5),
        ("/device:GPU:0/stream:all", "a/mm:MatMul", "", 10, 100),
        ("/device:GPU:0/stream:7", "a/mm:MatMul#id=3#", "", 10, 100),
        ("/device:GPU:0/stream:9", "edge_1:MEMCPYHtoD", "", 200, 20),
        ("/device:GPU:0/memcpy", "edge_1:MEMCPYHtoD", "", 200, 20),
        ("/gpu:0 (Quadro P5000)/context#0/stream#1:Kernel", "a/mm:MatMul", "", 300, 7),
    ]:
        metadata.step_stats.dev_stats.add(device=device).node_stats.add(
            node_name=name,
            timeline_label=label,
            all_start_micros=10**15 + start_us,
            all_end_rel_micros=duration_us,
        )
    drawn, original = both(metadata, tmp_path)
    assert drawn.ops.equals(original.ops)
    assert drawn.ops.filter(device="GPU:0")["duration_ns"].sum() == 127_000


def test_minified_cut_short_or_with_an_impossible_time(metadata, tmp_path):
    whole, _ = both(metadata, tmp_path)
    events = json.loads((tmp_path / "json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    spans[0]["ts"] = 0
    text = json.dumps({"traceEvents": events}, separators=(",", ":"))
    (tmp_path / "cut").write_text(text[: text.rindex('"ph":"X"')])
    cut = stepstats.load(tmp_path / "cut")
    assert cut.ops["node"].equals(whole.ops["node"][1:-1])
    assert "ends early" in cut.warnings[0]
    assert "1 event with impossible times" in cut.warnings[1]


def test_an_untraced_run_has_nothing_recorded(tmp_path):
    with pytest.raises(StepstatsError, match=r"json: .*nothing recorded"):
        both(tf.RunMetadata(), tmp_path)


@pytest.mark.parametrize(("name", "entry"), expected("timeline/").items())
def test_real_timelines_before_and_after_convert(name, entry, tmp_path):
    stepstats.convert(SHARED / name, tmp_path / "out.pb", to="pb")
    traces = [stepstats.load(path) for path in (SHARED / name, tmp_path / "out.pb")]
    for trace in traces:
        devices = stepstats.summary(trace)["devices"]
        busy_ns = sum(device["busy_ns"] for device in devices if device["kind"] != "cpu")
        assert busy_ns == entry["accelerator_busy_ns"]
        assert trace.ops.filter(pl.col("lane").str.starts_with("thread")).is_empty()
    assert stepstats.memory(traces[0]) == stepstats.memory(traces[1])
