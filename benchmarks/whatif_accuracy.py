"""What-if predictions against reruns with the module really made cheaper. Run on a quiet machine.

The slow module does its work four times over, and the cheaper one once, so it is four times faster.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
import torch
from torch import nn

import stepstats

ROUNDS, STEPS = 40, 3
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
        return stepstats.load(folder)


def error(predicted_ns, real_ns):
    """The geometric mean of the rounds' ratios, with two standard errors."""
    logs = np.log(np.divide(predicted_ns, real_ns))
    return f"{np.expm1(logs.mean()):+.1%} ±{2 * logs.std(ddof=1) / len(logs) ** 0.5:.1%}"


for case in (transformer, conv_net, parallel_branches):
    pattern, slow, cheap = case()
    replays, step_errors, recorded_ns, plain_ns = [], [], [], []
    for _ in range(ROUNDS):
        trace = recorded(slow)
        recorded_ns.append(stepstats.summary(recorded(cheap))["wall_ns"])
        plain_ns.append(1e9 * sum(seconds(*cheap) for _ in range(STEPS)))
        replays.append(stepstats.whatif(trace, {pattern: 4}))
        steps = (trace.select(step=step) for step in trace.steps["step"])
        step_errors += [stepstats.whatif(step, {})["replay_error"] for step in steps]
    predicted_ns = [replay["predicted_ns"] for replay in replays]
    subtracted_ns = [r["measured_ns"] - 0.75 * r["speedups"][0]["time_ns"] for r in replays]
    print(
        f"{case.__name__}: {error(predicted_ns, recorded_ns)} against a recorded rerun, "
        f"{error(predicted_ns, plain_ns)} against a plain one; subtraction "
        f"{error(subtracted_ns, recorded_ns)}; unchanged replay at worst "
        f"{min(replay['replay_error'] for replay in replays):+.1%} for a recording, "
        f"{min(step_errors):+.1%} for one step",
        flush=True,
    )

for path in sorted(SHARED.glob("[krtx]*/*")):
    replay_error = stepstats.whatif(stepstats.load(path), {})["replay_error"]
    print(f"{path.name}: unchanged replay {replay_error:+.2%}")
