"""What-if predictions against reruns with the module really made cheaper. Run on a quiet machine.

The slow module does its work four times over, and the cheaper one once, so it is four times faster.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
import torch
from torch import nn

import stepstats

ROUNDS, STEPS = 10, 3
SHARED = Path(__file__).resolve().parents[2] / "shared" / "traces"
tf1 = tf.compat.v1
torch.set_num_threads(1)


class Repeated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.times = inner, 4

    def forward(self, x):
        for _ in range(self.times):
            x = self.inner(x)
        return x


def pytorch_case(before, inner, after, shape):
    model, x = nn.Sequential(before, Repeated(inner), after), torch.randn(shape)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step(times):
        model[1].times = times
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()

    return "1", (step, 4), (step, 1)


def transformer():
    def layer():
        return nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)

    return pytorch_case(layer(), layer(), layer(), (8, 64, 256))


def conv_net():
    def block(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 48, 3, padding=1), nn.ReLU())

    return pytorch_case(block(3), block(48), block(48), (16, 3, 32, 32))


def parallel_branches():
    """Branches of eight and five products on two threads. At two, the other one sets the pace."""
    feed = np.eye(768, dtype=np.float32)

    def call(products):
        with tf.Graph().as_default():
            x = tf1.placeholder(tf.float32, feed.shape)
            ends = []
            for name, count in (("long", products), ("short", 5)):
                with tf1.name_scope(name):
                    weights, y = tf1.Variable(feed), x
                    for _ in range(count):
                        y = y @ weights
                ends.append(y)
            threads = {"inter_op_parallelism_threads": 2, "intra_op_parallelism_threads": 1}
            session = tf1.Session(config=tf1.ConfigProto(**threads))
            session.run(tf1.global_variables_initializer())
            return session.run, tf.reduce_sum(ends[0] + ends[1]), {x: feed}

    return "long", call(8), call(2)


def seconds(target, *arguments):
    start = time.perf_counter()
    target(*arguments)
    return time.perf_counter() - start


def recorded(call):
    with tempfile.TemporaryDirectory() as folder:
        recorder = stepstats.Recorder(folder, skip=1)
        for _ in range(1 + STEPS):
            recorder.run(*call)
        return [stepstats.load(file) for file in Path(folder).iterdir()]


for case in (transformer, conv_net, parallel_branches):
    pattern, slow, cheap = case()
    replays, recorded_ns, plain_ns = [], [], []
    for _ in range(ROUNDS):
        replays += [stepstats.whatif(step, {pattern: 4}) for step in recorded(slow)]
        recorded_ns += [stepstats.summary(step)["wall_ns"] for step in recorded(cheap)]
        plain_ns += [1e9 * seconds(*cheap) for _ in range(STEPS)]
    median = statistics.median
    predicted_ns = median(replay["predicted_ns"] for replay in replays)
    subtracted_ns = median(r["measured_ns"] - 0.75 * r["speedups"][0]["time_ns"] for r in replays)
    errors = [replay["replay_error"] for replay in replays]
    print(
        f"{case.__name__}: {predicted_ns / median(recorded_ns) - 1:+.1%} against a recorded rerun, "
        f"{predicted_ns / median(plain_ns) - 1:+.1%} against a plain one; subtraction "
        f"{subtracted_ns / median(recorded_ns) - 1:+.1%}; unchanged replay {median(errors):+.1%}, "
        f"at worst {min(errors):+.1%}"
    )

for path in sorted(SHARED.glob("[ktx]*/*")):
    error = stepstats.whatif(stepstats.load(path), {})["replay_error"]
    print(f"{path.name}: unchanged replay {error:+.2%}")
