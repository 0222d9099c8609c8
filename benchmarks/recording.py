"""What recording costs on distilgpt2, and what it finds there. Run on a quiet machine."""

import statistics
import tempfile
import time

import polars as pl
import torch
from transformers import AutoModelForCausalLM

import stepstats

ROUNDS = 7
MIB = 2**20

torch.set_num_threads(1)
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(model.config.vocab_size, (4, 128))


def step():
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def plain_s():
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def recorded_s(recorder):
    """The step with all that the recorder does before it, and the time from its end to saved."""
    start = time.perf_counter()
    with recorder.step():
        step()
        stop = time.perf_counter()
    return stop - start, time.perf_counter() - stop


def pytorch_analysis_s():
    # _memory_profile() refuses a profile without these three.
    with torch.profiler.profile(
        record_shapes=True, profile_memory=True, with_stack=True
    ) as profile:
        step()
    start = time.perf_counter()
    profile.events()
    profile._memory_profile()
    return time.perf_counter() - start


def describe(trace):
    (peak,) = stepstats.memory(trace)["allocators"]
    print(
        f"peak {peak['peak_bytes'] / MIB:.1f} MiB, {peak['baseline_bytes'] / MIB:.1f} MiB held "
        f"before, in {peak['peak_op']['op']}"
    )
    fresh = [holder for holder in peak["holders"] if holder["alloc_ns"] is not None]
    print("largest new holders, MiB:", [round(holder["bytes"] / MIB, 1) for holder in fresh[:4]])
    phases = stepstats.top(trace, "phase")
    whole_ns = phases["total"]["self_ns"]
    print("phases:", {row["name"]: f"{row['self_ns'] / whole_ns:.0%}" for row in phases["rows"]})
    modules = {row["name"]: row for row in stepstats.top(trace, "module")["rows"]}
    print(f"lm_head: {modules['lm_head']['total_ns'] / whole_ns:.0%}")
    model_ops = trace.ops.filter(pl.col("phase").is_in(["forward", "backward"]))
    named = model_ops.drop_nulls("module")["self_ns"].sum() / model_ops["self_ns"].sum()
    print(f"forward and backward time with a module: {named:.2%}")


with tempfile.TemporaryDirectory() as folder:
    recorder = stepstats.Recorder(folder)
    step()
    recorded_s(recorder)
    describe(stepstats.load(folder))
    # Interleaved, so that drift in the machine's speed falls on all alike.
    rounds = [(plain_s(), *recorded_s(recorder), pytorch_analysis_s()) for _ in range(ROUNDS)]
plain, recorded, saving, pytorch = map(statistics.median, zip(*rounds, strict=True))
ratios = sorted(times[1] / times[0] for times in rounds)
print(
    f"step: {recorded:.2f} s recorded, {plain:.2f} s plain; median ratio "
    f"{statistics.median(ratios):.3f} (from {ratios[0]:.2f} to {ratios[-1]:.2f})"
)
print(f"stop to saved: {saving:.2f} s, PyTorch's analysis {pytorch:.2f} s: {saving / pytorch:.2f}x")
