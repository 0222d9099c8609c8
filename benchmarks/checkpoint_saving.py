"""The checkpoint finding against a rerun with that module under torch.utils.checkpoint."""

import functools
import re
import statistics
import tempfile
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepstats

ROUNDS = 3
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


def measure(model, x):
    """A recorded step's summary, and the median processor time of plain steps."""

    def step():
        start_ns = time.process_time_ns()
        model.zero_grad()
        model(x).square().mean().backward()
        return time.process_time_ns() - start_ns

    step()
    with tempfile.TemporaryDirectory() as folder:
        stepstats.Recorder(folder).run(step)
        summary = stepstats.summary(stepstats.load(folder))
    return summary, statistics.median(step() for _ in range(ROUNDS))


for case in (mlp, conv_net, transformer):
    model, x = case()
    before, before_ns = measure(model, x)
    (finding,) = (each for each in before["findings"] if each["kind"] == "checkpoint")
    for name, module in model.named_modules():
        if re.fullmatch(re.escape(finding["module"]).replace(r"\*", r"\d+"), name):
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    after, after_ns = measure(model, x)
    peak_bytes = before["peaks"][0]["peak_bytes"]
    saved_bytes = peak_bytes - after["peaks"][0]["peak_bytes"]
    print(
        f"{case.__name__}, {finding['module']}: peak {peak_bytes / 2**20:.1f} MiB; saving "
        f"predicted {finding['saving_bytes'] / 2**20:.1f}, real {saved_bytes / 2**20:.1f} "
        f"({finding['saving_bytes'] / saved_bytes - 1:+.1%}); time cost predicted "
        f"{finding['cost_ns'] / before['elapsed_ns']:.0%} of the step, "
        f"real {after_ns / before_ns - 1:.0%}",
        flush=True,
    )
