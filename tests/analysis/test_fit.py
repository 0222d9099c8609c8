"""`fit`, against real runs at the predicted size, and steps whose peak is plain arithmetic."""

import gc
import random
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch_models
from helpers import answer, output, stepstats_process

import stepstats
from stepstats.errors import StepstatsError
from stepstats.trace.making import make_trace


def step(buffers, held=(), device="CPU:0", known=True):
    """Ops that each make one buffer (node, bytes), all freed at the end."""
    ops = [
        {"node": node, "op": node.split("_")[0], "start_ns": 10 * i, "duration_ns": 5}
        for i, (node, _) in enumerate(buffers)
    ]
    rows = [
        {"bytes": size, "op_id": i, "alloc_ns": 10 * i, "free_ns": 10 * len(buffers)}
        for i, (_, size) in enumerate(buffers)
    ]
    rows += [{"bytes": size} for size in held]
    key = {"allocator": device.lower(), "device": device}
    return make_trace(
        "test",
        ops=pl.DataFrame(ops),
        allocations=pl.DataFrame([row | key for row in rows], infer_schema_length=None),
        allocators=pl.DataFrame([key | {"baseline_known": known}]),
    )


def linear(n, **options):
    return step([("mm_0", 1000 * n), ("add_1", 501)], held=[7000, 10 * n], **options)


def peak_of(trace):
    return stepstats.memory(trace)["allocators"][0]["peak_bytes"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    for name in torch_models.MODELS:
        for batch in (2, 4):
            gc.collect()
            recorder = stepstats.Recorder(folder / f"{name}{batch}", skip=2)
            torch_models.train(name, recorder.step, batch=batch)
    return folder


def arguments(runs, name):
    return "fit", f"2={runs}/{name}2", f"4={runs}/{name}4"


@pytest.mark.torch
@pytest.mark.parametrize("name", torch_models.MODELS)
def test_pytorch_grows_as_a_real_run_does(runs, name):
    got = answer(*arguments(runs, name), "--at", 16)
    # As growth, since tensors that other tests left in this process count as held.
    real = torch_models.truth(name, batch=16) - torch_models.truth(name, batch=4)
    assert got["peak_bytes"] - got["recorded"][1]["peak_bytes"] == pytest.approx(real, rel=0.05)
    assert (got["largest"], got["inferred"]) == (None, [])


@pytest.mark.torch
def test_the_peak_moves_out_of_the_optimizer(runs):
    got = answer(*arguments(runs, "conv"), "--at", 512)
    assert got["peak_moved"]
    assert got["recorded"][1]["peak_op"]["phase"] == "optimizer"
    assert got["peak_op"]["phase"] == "backward"
    text = output(*arguments(runs, "conv"), "--at", 512, "--memory", "1GiB")
    assert "The peak moves from" in text and "Largest size that fits in 1.00 GiB" in text


@pytest.mark.torch
def test_different_models_are_refused(runs):
    with pytest.raises(StepstatsError, match="different models"):
        stepstats.fit(
            {2: stepstats.load(runs / "conv2"), 4: stepstats.load(runs / "recurrent4")}, at=9
        )


@pytest.mark.torch
@pytest.mark.parametrize(
    ("extra", "message"),
    [(["2=again"], "given twice"), (["run"], "SIZE=TRACE"), (["--memory", "lots"], "16GiB")],
)
def test_bad_usage_is_one_line(runs, extra, message):
    done = stepstats_process(*arguments(runs, "conv"), *extra)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


@pytest.mark.onnx
def test_onnx_runtime_is_marked_inferred(tmp_path):
    import onnx
    import onnxruntime

    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18]> g (float[n,16] x) => (float[n,16] y)
        { t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x) }"""
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for n in (8, 16, 24, 64):
        feeds = {"x": np.ones((n, 16), np.float32)}
        stepstats.Recorder(tmp_path / str(n)).run(session.run, None, feeds)
    given = [f"{n}={tmp_path}/{n}" for n in (8, 16, 24)]
    got = answer("fit", *given, "--at", 64)
    assert got["peak_bytes"] == peak_of(stepstats.load(tmp_path / "64")) > 4 * 64 * 64
    assert "peak_bytes" in got["inferred"]
    assert "(inferred)" in output("fit", *given, "--at", 64)
    assert "third recording" in answer("fit", *given[:2], "--at", 64)["warnings"][-1]


@pytest.mark.tensorflow
def test_tensorflow_with_shifted_names(tmp_path):
    import tensorflow as tf

    tf1 = tf.compat.v1
    traces = {}
    with tf.Graph().as_default(), tf1.Session() as session:
        for batch in (8, 16, 64):  # One graph, so each copy's nodes get higher numbers.
            x = y = tf1.placeholder(tf.float32, [batch, 32])
            feed = {x: np.ones((batch, 32), np.float32)}
            for width in (256, 64, 128):
                weights = tf1.placeholder(tf.float32, [y.shape[1], width])
                feed[weights] = np.ones(weights.shape, np.float32)
                y = tf.sin(tf.matmul(y, weights))
            stepstats.Recorder(tmp_path / str(batch)).run(session.run, y, feed)
            traces[batch] = stepstats.load(tmp_path / str(batch))
    real = peak_of(traces.pop(64))
    got = stepstats.fit(traces, at=64)
    assert got["unpaired_share"] == 0
    assert got["peak_bytes"] == pytest.approx(real, rel=0.05)


def test_the_largest_size_is_the_last_that_fits():
    traces = {2: linear(2), 4: linear(4)}
    for memory_bytes, largest in ((108_501, 100), (108_500, 99), (8511, 1)):
        got = stepstats.fit(traces, memory_bytes=memory_bytes)
        assert (got["largest"], got["peak_bytes"]) == (largest, 7501 + 1010 * largest)
        assert got["warnings"] == []
    got = stepstats.fit(traces, memory_bytes=8510)
    assert (got["largest"], got["size"]) == (0, 1)
    assert "not even size 1" in got["warnings"][0]


def test_swapped_sizes_are_refused():
    with pytest.raises(stepstats.StepstatsError, match="swapped"):
        stepstats.fit({2: linear(4), 4: linear(2)}, at=8)


def test_nothing_grows():
    got = stepstats.fit({2: linear(2), 4: linear(2)}, memory_bytes=10**6)
    assert got["largest"] is None
    assert "nothing grows" in got["warnings"][0]


@pytest.mark.parametrize("seed", range(10))
def test_order_numbering_and_an_extra_op_do_not_matter(seed):
    rng = random.Random(seed)
    laws = [(rng.randrange(10_000, 99_999), rng.randrange(2)) for _ in range(40)]

    def run(n, shift, extra):
        sizes = [size * n**power for size, power in laws]
        buffers, held = sizes[:30], sizes[30:]
        buffers[12:12] = extra
        named = [(f"mm_{i + shift}", size) for i, size in enumerate(buffers)]
        return step(rng.sample(named, len(named)), rng.sample(held, len(held)))

    got = stepstats.fit({2: run(2, 0, [77_777]), 4: run(4, 95, [])}, at=16)
    assert got["peak_bytes"] == sum(size * 16**power for size, power in laws)
    assert got["unpaired_share"] == pytest.approx(77_777 / peak_of(run(2, 0, [77_777])))
    assert "have no partner" in got["warnings"][0]


@pytest.mark.parametrize("sizes", [(2, 3), (2, 3, 4)])
def test_rounding_is_not_magnified(sizes):
    def run(n):
        return step([(f"mm_{i}", -(-(3000 + 37 * i) * n // 512) * 512) for i in range(5)])

    got = stepstats.fit({n: run(n) for n in sizes}, at=200)
    assert got["peak_bytes"] == pytest.approx(peak_of(run(200)), rel=0.04)


def test_a_loop_over_the_size_is_refused():
    with pytest.raises(StepstatsError, match=r"50% .* rises from 8 to 16"):
        stepstats.fit({n: step([("cell", 100)] * n) for n in (8, 16)}, at=64)


def test_an_accelerator_comes_before_a_fuller_host():
    def both(n):
        gpu, host = linear(n, device="GPU:0"), step([("mm_0", 10**9)])
        tables = ("allocations", "allocators")
        return replace(gpu, **{t: pl.concat([getattr(gpu, t), getattr(host, t)]) for t in tables})

    got = stepstats.fit({2: both(2), 4: both(4)}, at=10)
    assert (got["device"], got["peak_bytes"]) == ("GPU:0", 17_601)


def test_what_is_missing_is_said():
    got = stepstats.fit({2: linear(2, known=False), 4: linear(4, known=False)}, at=8)
    assert "lower bound" in got["warnings"][0]
    with pytest.raises(StepstatsError, match="at size 4, the trace has no memory records"):
        stepstats.fit({2: linear(2), 4: make_trace("test")}, at=8)
    with pytest.raises(StepstatsError, match="--at"):
        stepstats.fit({2: linear(2), 4: linear(4)})
    with pytest.raises(StepstatsError, match="two or three"):
        stepstats.fit({2: linear(2)}, at=8)
