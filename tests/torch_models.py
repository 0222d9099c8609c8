"""Small real models, and training loops over them.

As a script it prints each loop's peak, found either by `truth` or by `recorded`.
"""

import gc
import json
import sys
from contextlib import nullcontext

import torch
from torch import nn

import stepstats


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 96, num_layers=2, batch_first=True)
        self.head = nn.Linear(96, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.encoder(x).mean(1))


def conv_net():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, 3, stride=2, groups=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 256),
        nn.Linear(256, 10),
    )


MODELS = {
    "transformer": (Encoder, (24, 64)),
    "conv": (conv_net, (3, 32, 32)),
    "recurrent": (Recurrent, (20, 32)),
}


def train(name, around_step=nullcontext, zero_grad="first", steps=3, batch=8, device="cpu"):
    """Each step's loss."""
    torch.manual_seed(0)
    make, shape = MODELS[name]
    model = make().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    x, y = torch.randn(batch, *shape, device=device), torch.randint(10, (batch,), device=device)
    losses = []
    for _ in range(steps):
        with around_step():
            if zero_grad == "first":
                optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            if zero_grad == "last":
                optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def truth(name, **options):
    """The last step's peak, from PyTorch's profiler, started before any tensor exists."""
    with torch.profiler.profile(profile_memory=True) as profile:
        train(name, lambda: torch.profiler.record_function("step"), **options)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    step = [event for event in events if event.name() == "step"][-1]
    held = peak = 0
    for event in events:
        if event.name() == "[memory]" and event.start_ns() <= step.end_ns():
            held += event.nbytes()
            peak = max(peak, held) if event.start_ns() >= step.start_ns() else held
    return peak


def recorded(name, folder, **options):
    train(name, stepstats.Recorder(folder, skip=2).step, **options)
    return stepstats.memory(stepstats.load(folder))["allocators"][0]["peak_bytes"]


if __name__ == "__main__":
    peaks = {}
    for name in MODELS:
        for zero_grad in ("first", "last"):
            gc.collect()
            key = f"{name}-{zero_grad}"
            if sys.argv[1] == "truth":
                peaks[key] = truth(name, zero_grad=zero_grad)
            else:
                peaks[key] = recorded(name, f"{sys.argv[2]}/{key}", zero_grad=zero_grad)
    print(json.dumps(peaks))
