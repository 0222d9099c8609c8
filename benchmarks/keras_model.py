"""What recording costs on a Keras conv net, and what it finds there. Run on a quiet machine.

With TF_CPU_ALLOCATOR_USE_BFC=true and TF_ENABLE_ONEDNN_OPTS=0, the allocator keeps a count to set
beside the inferred peak.
"""

import statistics
import tempfile
import time
from contextlib import suppress

import keras
import numpy as np
import polars as pl
import tensorflow as tf
from keras import layers

import stepstats

ROUNDS = 15
BATCH = 64
MIB = 2**20

keras.utils.set_random_seed(0)
blocks = [
    layer
    for filters in (32, 64, 128)
    for layer in (
        layers.Conv2D(filters, 3, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.MaxPooling2D(),
    )
]
head = [layers.Flatten(), layers.Dropout(0.25), layers.Dense(10)]
model = keras.Sequential([keras.Input((32, 32, 3)), *blocks, *head])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
random = np.random.default_rng(0)
batch = random.normal(size=(BATCH, 32, 32, 3)).astype("float32"), random.integers(10, size=BATCH)

# Each layer's product is done forward and for both gradients, but the images need no gradient.
products = [32 * 32 * 32 * 27, 16 * 16 * 64 * 288, 8 * 8 * 128 * 576, 10 * 2048]
expected_flops = 2 * BATCH * (3 * sum(products) - products[0])


def seconds(run):
    # The allocator's peak counts as a step's only if the step raises it.
    with suppress(ValueError):
        tf.config.experimental.reset_memory_stats("CPU:0")
    start = time.perf_counter()
    run(model.train_on_batch, *batch)
    return time.perf_counter() - start


def plain(step, *args):
    step(*args)


def describe(trace, graph):
    ops = trace.ops
    whole_ns = ops["self_ns"].sum()
    joined = ops.filter(pl.col("node").is_in([node.name for node in graph.node]))
    print(f"{len(ops)} ops; time joined to a graph node: {joined['self_ns'].sum() / whole_ns:.1%}")
    phases = ops.group_by("phase").agg(pl.sum("self_ns")).sort("phase")
    print("phases:", {phase: f"{ns / whole_ns:.1%}" for phase, ns in phases.iter_rows()})
    print(f"FLOPs: {ops['flops'].sum():,}; by formula {expected_flops:,}")
    (peak,) = stepstats.memory(trace)["allocators"]
    counted = trace.allocators["counter_peak_bytes"].item()
    counter = "none" if counted is None else f"{counted / MIB:.1f} MiB"
    print(f"inferred peak {peak['peak_bytes'] / MIB:.1f} MiB; allocator's count: {counter}")
    print("warnings:", trace.warnings)


with tempfile.TemporaryDirectory() as folder:
    recorder, warm_up = stepstats.Recorder(folder), stepstats.Recorder(skip=ROUNDS + 1)
    seconds(plain), seconds(warm_up.run)
    print(f"first recorded step, with its graph: {seconds(recorder.run):.2f} s")
    # Interleaved, so that drift in the machine's speed falls on all alike.
    rounds = [[seconds(run) for run in (plain, warm_up.run, recorder.run)] for _ in range(ROUNDS)]
    trace = stepstats.load(folder)
    graph = recorder.run_metadata.function_graphs[0].post_optimization_graph
    describe(trace.select(step=ROUNDS), graph)
spans = (trace.steps["end_ns"] - trace.steps["start_ns"]).to_list()[1:]
print(f"plain step: {statistics.median(times[0] for times in rounds) * 1000:.0f} ms")
for name, taken in (
    ("warm-up step", [times[1] for times in rounds]),
    ("recorded step, first op to last", [span / 1e9 for span in spans]),
    ("recorded step, until saved", [times[2] for times in rounds]),
):
    ratios = sorted(time_s / times[0] for time_s, times in zip(taken, rounds, strict=True))
    print(f"{name}: {statistics.median(ratios):.2f}x (from {ratios[0]:.2f} to {ratios[-1]:.2f})")
