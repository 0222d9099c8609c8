"""How close `fit` comes to a real run at 8 times the smallest recorded size.

    python benchmarks/fit_accuracy.py

The real peak is from PyTorch's own profiler, started before any tensor exists.
"""

import gc
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import stepstats
from stepstats.errors import StepstatsError

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import torch_models


class Unrolled(nn.Module):
    """A recurrent net whose number of ops grows with the sequence length."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(32, 96, batch_first=True)
        self.head = nn.Linear(96, 10)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


def by_batch(name):
    return lambda size: (name, {"batch": size})


def by_length(make, width):
    def case(size):
        torch_models.MODELS["by length"] = (make, (size, width))
        return "by length", {}

    return case


CASES = [
    *(
        (f"{name}, batch", by_batch(name), sizes)
        for sizes in ((8, 16), (2, 4))
        for name in torch_models.MODELS
    ),
    ("conv, batch", by_batch("conv"), (1, 2)),
    ("transformer, length", by_length(torch_models.Encoder, 64), (32, 64, 96)),
    ("transformer, length", by_length(torch_models.Encoder, 64), (32, 64)),
    ("recurrent, length", by_length(torch_models.Recurrent, 32), (16, 32, 48)),
    ("unrolled GRU, length", by_length(Unrolled, 32), (8, 16)),
]


def record(case, size):
    name, options = case(size)
    gc.collect()  # Tensors of an earlier run would count as held before the step.
    with tempfile.TemporaryDirectory() as folder:
        torch_models.train(name, stepstats.Recorder(folder, skip=2).step, **options)
        return stepstats.load(folder)


def main():
    torch.set_num_threads(1)
    print("| Model, size | Recorded | At | Real bytes | Error | Peak extended | Unpaired |")
    print("|---|---|---|---|---|---|---|")
    for title, case, sizes in CASES:
        at = 8 * sizes[0]
        start = f"| {title} | {', '.join(map(str, sizes))} | {at} |"
        try:
            answer = stepstats.fit({size: record(case, size) for size in sizes}, at=at)
        except StepstatsError as error:
            print(f"{start} refused: {error} | | | |", flush=True)
            continue
        name, options = case(at)
        gc.collect()
        real = torch_models.truth(name, **options)
        low, high = (row["peak_bytes"] for row in answer["recorded"][-2:])
        extended = high + (high - low) * (at - sizes[-1]) / (sizes[-1] - sizes[-2])
        print(
            f"{start} {real:,} | {answer['peak_bytes'] / real - 1:+.2%} | "
            f"{extended / real - 1:+.1%} | {answer['unpaired_share']:.1%} |",
            *answer["warnings"],
            flush=True,
        )


if __name__ == "__main__":
    main()
