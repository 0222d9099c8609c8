"""How often `diff --fail-over` is right, on real recordings of a small PyTorch model.

python benchmarks/diff_gate.py [FOLDER]

Each run is a forked process that builds the model and records the default 5 steps. Recordings
that are already in FOLDER are used again.
"""

import gc
import multiprocessing
import statistics
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

import stepstats

PAIRS = 20
WIDTH, ROWS, BLOCKS = 256, 256, 2
MODULES = [f"{block}.{part}" for block in range(BLOCKS) for part in ("norm", "up", "act", "down")]
# Slowdowns of all ops together, which look most like a slower machine.
SHARED = {
    "batch x1.25": {"rows": ROWS * 5 // 4},
    "batch x1.5": {"rows": ROWS * 3 // 2},
    "float64": {"dtype": torch.float64},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.act, self.down = nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def planted_in(pair):
    return MODULES[pair * 7 % len(MODULES)]


def record(folder, module=None, extra=None, rows=ROWS, dtype=torch.float32):
    torch.set_num_threads(1)
    torch.set_default_dtype(dtype)
    model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    batch, kept = torch.randn(rows, WIDTH), []
    if module:
        model.get_submodule(module).register_forward_pre_hook(lambda *_: kept.append(extra()))
    recorder = stepstats.Recorder(folder, skip=2, steps=5)
    for _ in range(7):
        with recorder.step():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            kept.clear()


def record_pair(folder, pair):
    """A base run, then one unchanged, one 25% slower, one with a peak 10% higher, and SHARED."""
    forked(record, folder / "base")
    forked(record, folder / "same")
    forked(record_planted, folder, pair, "time")
    forked(record_planted, folder, pair, "memory")
    for what, change in SHARED.items():
        forked(record, folder / what, **change)


def record_planted(folder, pair, what):
    base = stepstats.load(folder / "base")
    extra_s = 0.25 * stepstats.diff(base, base)["time"]["base_ns"] / 1e9
    peak_bytes = stepstats.memory(base)["allocators"][0]["peak_bytes"]
    torch.set_num_threads(1)
    square = torch.ones(WIDTH, WIDTH)

    def compute():
        until = time.perf_counter() + extra_s
        while time.perf_counter() < until:
            square.mm(square)

    if what == "memory":
        del square
        record(folder / what, planted_in(pair), lambda: torch.empty(peak_bytes // 40))
    else:
        record(
            folder / what, planted_in(pair), compute if pair % 2 else lambda: time.sleep(extra_s)
        )


def forked(target, *args, **kwargs):
    process = multiprocessing.get_context("fork").Process(target=target, args=args, kwargs=kwargs)
    process.start()
    process.join()
    assert process.exitcode == 0


def score(folder):
    for what in ("same", "time", "memory", *SHARED):
        budget = {"memory": 0.05} if what == "memory" else {"time": 0.1}
        alarms, right, changes = 0, 0, []
        for pair in range(PAIRS):
            base, new = (stepstats.load(folder / str(pair) / run) for run in ("base", what))
            answer = stepstats.diff(base, new, fail_over=budget)
            exceeded, first = answer["budgets"][0]["exceeded"], answer["rows"][0]["name"]
            caught = exceeded and (what in SHARED or first == planted_in(pair))
            alarms, right = alarms + exceeded, right + caught
            changes.append(answer["budgets"][0]["change"])
            if exceeded if what == "same" else not caught:
                print(f"  wrong: {what} {pair}, first {first}: {answer['budgets'][0]['reason']}")
        outcome = "false alarms" if what == "same" else "caught"
        if what in ("time", "memory"):
            outcome += f", {right} with the right module first"
        print(
            f"{what}: {alarms} of {PAIRS} {outcome}; measured change {min(changes):+.0%} to "
            f"{max(changes):+.0%}, median {statistics.median(changes):+.0%}"
        )


def main(folder):
    # Import once what each run needs, and spare each step's census from walking through it.
    # Polars must not have started its threads before a fork, so the scoring comes last.
    torch.optim.SGD([torch.zeros(1)], 1.0)
    for name in (
        "capture.pytorch.window",
        "formats.raw.pytorch.build",
        "formats.runmetadata.write",
        "analysis.diff",
    ):
        import_module(f"stepstats.{name}")
    gc.freeze()
    for pair in range(PAIRS):
        if not (folder / str(pair)).exists():
            record_pair(folder / str(pair), pair)
    score(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
