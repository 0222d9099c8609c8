"""What `stepstats record` costs a job, beside a plain run and a plain torch.profiler with shapes
and memory on. Name some of the parts to run only those. Run on a quiet machine."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import polars as pl

import stepstats

JOB = Path(__file__).with_name("_recorded_job.py")
WATCHERS = ("plain", "profiler", "stepstats")
ROUNDS = 3
MIB = 2**20
# By default glibc hands large blocks back to the system, or not, as the heap happens to lie. The
# page faults that follow swing a step's time by a fifth, whoever watches. These stop that.
STEADY_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def run(work, watcher, out, *, kept, after=0, flags=()):
    command = [sys.executable, JOB, work, watcher, str(kept), str(after)]
    if watcher == "stepstats":
        record = ["record", "--force", "-o", out, "--steps", str(kept), *flags, "--"]
        command = [sys.executable, "-m", "stepstats", *record, *command]
    environment = os.environ | (STEADY_HEAP if work == "distilgpt2" else {})
    printed = subprocess.check_output(command, stderr=subprocess.DEVNULL, env=environment)
    return json.loads(printed.splitlines()[0])


def interleaved(work, out, watchers=WATCHERS, rounds=ROUNDS, **options):
    """By watcher, each round's figures. Drift in the machine's speed falls on all alike."""
    results = [{one: run(work, one, out, **options) for one in watchers} for _ in range(rounds)]
    return {watcher: [figures[watcher] for figures in results] for watcher in watchers}


def distilgpt2(out):
    """A job's steps after the window are its own plain ones, which cancels most of the noise."""
    for watcher, rounds in interleaved("distilgpt2", out, kept=3, after=3).items():
        ratios = sorted(median(one["kept_s"]) / median(one["after_s"]) for one in rounds)
        print(
            f"  {watcher}: a kept step {median(s for one in rounds for s in one['kept_s']):.2f} s, "
            f"{median(ratios):.3f}x a later one (from {ratios[0]:.3f} to {ratios[-1]:.3f}); "
            f"saving {median(one['saving_s'] for one in rounds):.2f} s"
        )
    trace = stepstats.load(out)
    (peak,) = stepstats.memory(trace)["allocators"]
    model_ops = trace.ops.filter(pl.col("phase").is_in(["forward", "backward"]))
    named = model_ops.drop_nulls("module")["self_ns"].sum() / model_ops["self_ns"].sum()
    print(
        f"  peak {peak['peak_bytes'] / MIB:.1f} MiB, {peak['baseline_bytes'] / MIB:.1f} MiB held "
        f"before, in {peak['peak_op']['op']}; forward and backward time with a module {named:.2%}"
    )


def small_ops(out):
    results = interleaved("small-ops", out, kept=3)

    def middle(watcher, figure):
        return median(map(figure, results[watcher]))

    plain_bytes = middle("plain", lambda one: one["peak_bytes"])
    figures = {
        "kept steps, s": lambda one: sum(one["kept_s"]),
        "saving, s": lambda one: one["saving_s"],
        "kept steps and saving, s": lambda one: sum(one["kept_s"]) + one["saving_s"],
        "the same with warm-up, s": lambda one: one["whole_s"],
        "added memory, MiB": lambda one: (one["peak_bytes"] - plain_bytes) / MIB,
    }
    for name, figure in figures.items():
        plain, theirs, ours = (middle(watcher, figure) for watcher in WATCHERS)
        print(
            f"  {name}: plain {plain:.2f}, profiler {theirs:.2f}, ours {ours:.2f}: "
            f"{ours / theirs:.2f}x"
        )


def live_tensors(out):
    """Without the out-of-memory report, the window opens as step 0 ends."""
    for watcher, rounds in interleaved(
        "live-tensors", out, kept=5, flags=["--no-oom-report"]
    ).items():
        opening_s = median(sum(one["pauses_s"][:2]) for one in rounds)
        between_s = median(max(one["pauses_s"][2:-1]) for one in rounds)
        print(
            f"  {watcher}: opening {opening_s:.2f} s, longest pause between kept steps "
            f"{between_s * 1000:.1f} ms, saving {median(one['saving_s'] for one in rounds):.2f} s"
        )


def depth(out):
    for levels in (250, 500, 1000):
        figures = {one: run(f"depth{levels}", one, out, kept=1) for one in WATCHERS}
        times = ", ".join(f"{one} {figures[one]['whole_s']:.2f} s" for one in WATCHERS)
        size = sum(file.stat().st_size for file in Path(out).iterdir())
        print(f"  {levels} deep: a step's file is {size / 1e6:.1f} MB; three steps take {times}")


for part in (distilgpt2, small_ops, live_tensors, depth):
    if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
        print(part.__name__, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            part(folder)
