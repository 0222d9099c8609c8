"""How close `fit` comes to a real run of an ONNX model, and how often it declines.

    python benchmarks/fit_accuracy_onnx.py [MODEL.onnx ...]

The real peak is the arena's, read straight from ONNX Runtime's own profile, with the feeds and
the weights that lie outside the arena. A model that you name must take token ids.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import stepstats
from stepstats.errors import StepstatsError

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from onnx_models import model, ones

# The sizes to record, and those to predict from them.
PLANS = [((1, 2), (8, 16)), ((2, 4), (16, 32, 21)), ((3, 6), (24, 48, 37))]
TOKENS = 48

MODELS = {
    "language head": lambda: model(
        """(float[n,40,96] x) => (float[n,40,5000] y)
        { a = MatMul(x, w) b = Tanh(a) c = Add(b, x) y = MatMul(c, v) }""",
        w=ones(96, 96),
        v=ones(96, 5000),
    ),
    "U-net": lambda: model(
        """(float[n,4,72,72] x) => (float[n,2,72,72] y) {
        a = Conv<pads=[1,1,1,1]>(x, w) b = Relu(a)
        c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b) d = Conv<pads=[1,1,1,1]>(c, v)
        e = ConvTranspose<strides=[2,2]>(d, u) f = Concat<axis=1>(e, b) y = Conv(f, t) }""",
        w=ones(20, 4, 3, 3),
        v=ones(40, 20, 3, 3),
        u=ones(40, 20, 2, 2),
        t=ones(2, 40, 1, 1),
    ),
    "GRU": lambda: model(
        """(float[300,n,64] x) => (float[1,n,160] y) { a, y = GRU<hidden_size=160>(x, w, r) }""",
        w=ones(1, 480, 64),
        r=ones(1, 480, 160),
    ),
    "fused attention": lambda: model(
        """(float[n,310,48] x) => (float[n,310,48] y)
        { a = com.microsoft.MultiHeadAttention<num_heads=3>(x, x, x) y = MatMul(a, w) }""",
        w=ones(48, 48),
    ),
    "plain attention": lambda: model(
        """(float[n,420,32] x) => (float[n,420,32] y) { t = Transpose<perm=[0,2,1]>(x)
        s = MatMul(x, t) p = Softmax(s) o = MatMul(p, x) y = Add(o, x) }"""
    ),
    "quantised": lambda: model(
        """(float[n,500,200] x) => (float[n,500,1] y) { q, s, z = DynamicQuantizeLinear(x)
        i = MatMulInteger(q, w, z) f = Cast<to=1>(i) g = Mul(f, s) y = ReduceMax<axes=[2]>(g) }""",
        w=ones(200, 300, dtype="int8"),
    ),
    "elementwise": lambda: model(
        """(float[n,90000] x) => (float[n,90000] y)
        { a = Sin(x) b = Relu(a) c = Mul(b, a) d = Sigmoid(c) y = Add(d, x) }"""
    ),
}


def feeds_for(session, size):
    def made(value):
        if "int64" in value.type:
            return np.ones((size, TOKENS), np.int64)
        return np.ones([size if dim == "n" else dim for dim in value.shape], np.float32)

    return {value.name: made(value) for value in session.get_inputs()}


def open_session(path, profile_prefix=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, profile_prefix
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def recorded(path, size):
    session = open_session(path)
    with tempfile.TemporaryDirectory() as folder:
        stepstats.Recorder(folder).run(session.run, None, feeds_for(session, size))
        return stepstats.load(folder)


def real_bytes(path, size):
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(path, f"{folder}/profile")
        feeds = feeds_for(session, size)
        for _ in range(3):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if event["cat"] == "Node"]
    first, last = nodes[0], nodes[-1]
    idle_bytes = int(first["mem_bytes_in_use"]) - int(first["mem_in_use_delta"])
    weights = onnx.load(path).graph.initializer
    weight_bytes = sum(onnx.numpy_helper.to_array(weight).nbytes for weight in weights)
    feed_bytes = sum(feed.nbytes for feed in feeds.values())
    return int(last["mem_in_use_peak"]) + max(weight_bytes - idle_bytes, 0) + feed_bytes


def errors(path, sizes, targets):
    traces = {size: recorded(path, size) for size in sizes}
    for at in targets:
        real = real_bytes(path, at)
        try:
            yield f"{at}: {stepstats.fit(traces, at=at)['peak_bytes'] / real - 1:+.1%}"
        except StepstatsError:
            yield f"{at}: declined"
    # The room that the last target really needs.
    largest = stepstats.fit(traces, memory_bytes=real)["largest"]
    yield f"room for {at}: {largest}, using {real_bytes(path, largest) / real:.0%}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        paths = {Path(path).name: path for path in sys.argv[1:]}
        for name, make in ({} if paths else MODELS).items():
            paths[name] = f"{folder}/{len(paths)}.onnx"
            onnx.save(make(), paths[name])
        for name, path in paths.items():
            for sizes, targets in PLANS:
                print(name, sizes, *errors(path, sizes, targets), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
