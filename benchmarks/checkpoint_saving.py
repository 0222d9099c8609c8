"""The checkpoint finding against a rerun with that module under torch.utils.checkpoint."""

import functools
import gc
import re
import statistics
import tempfile
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepstats

ROUNDS = 9
torch.set_num_threads(1)


def transformer():
    layers = (nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(6))
    return nn.Sequential(*layers), torch.randn(96, 64, 64)


def conv_net():
    def block():
        layers = [nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU()]
        return nn.Sequential(*layers, nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU())

    return nn.Sequential(*(block() for _ in range(6))), torch.randn(64, 8, 64, 64)


def mlp():
    blocks = (nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(8))
    return nn.Sequential(*blocks), torch.randn(16384, 32)


def step_ns(model, x):
    start_ns = time.perf_counter_ns()
    model.zero_grad()
    model(x).square().mean().backward()
    return time.perf_counter_ns() - start_ns


def summary(model, x):
    with tempfile.TemporaryDirectory() as folder:
        recorder = stepstats.Recorder(folder, skip=2)
        for _ in range(3):
            recorder.run(step_ns, model, x)
        return stepstats.summary(stepstats.load(folder))


def add_checkpoints(model, pattern):
    for name, module in model.named_modules():
        if re.fullmatch(re.escape(pattern).replace(r"\*", r"\d+"), name):
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)


def compare(case):
    model, x = case()
    before = summary(model, x)
    (finding,) = (each for each in before["findings"] if each["kind"] == "checkpoint")
    add_checkpoints(model, finding["module"])
    peak_bytes = before["peaks"][0]["peak_bytes"]
    saved_bytes = peak_bytes - summary(model, x)["peaks"][0]["peak_bytes"]
    plain, _ = case()
    cost = statistics.median(step_ns(model, x) / step_ns(plain, x) - 1 for _ in range(ROUNDS))
    print(
        f"{case.__name__}, {finding['module']}: peak {peak_bytes / 2**20:.1f} MiB; saving "
        f"predicted {finding['saving_bytes'] / 2**20:.1f}, real {saved_bytes / 2**20:.1f} "
        f"({finding['saving_bytes'] / saved_bytes - 1:+.1%}); time cost predicted "
        f"{finding['cost_ns'] / before['elapsed_ns']:.0%} of the step, real {cost:.0%}",
        flush=True,
    )


for case in (mlp, conv_net, transformer):
    # The peak would count the last case's model.
    gc.collect()
    compare(case)
