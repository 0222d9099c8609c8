"""Record a JAX transformer's training step, and print its figures for docs/benchmarks.md."""

import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl

import stepstats

HEADS = 4


def make_inputs(layers, width, batch, length, words):
    random = np.random.default_rng(0)

    def weights(*shape):
        return jnp.asarray(random.normal(size=shape) * shape[0] ** -0.5, jnp.float32)

    def layer():
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        return {name: weights(a * width, b * width) for name, (a, b) in sizes.items()}

    params = {"embed": weights(words, width), "layers": [layer() for _ in range(layers)]}
    return params, jnp.asarray(random.integers(words, size=(batch, length)))


def attention(p, x):
    q, k, v = jnp.split((x @ p["qkv"]).reshape(*x.shape[:2], HEADS, -1), 3, axis=-1)
    scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5)
    return jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape) @ p["out"]


def block(p, x):
    with jax.named_scope("attention"):
        x += attention(p, jax.nn.standardize(x))
    with jax.named_scope("mlp"):
        return x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"]) @ p["down"]


def loss(params, tokens):
    x = params["embed"][tokens]
    for index, p in enumerate(params["layers"]):
        with jax.named_scope(f"layer{index}"):
            x = block(p, x)
    with jax.named_scope("head"):
        scores = jax.nn.log_softmax(x @ params["embed"].T)
        return -jnp.take_along_axis(scores, jnp.roll(tokens, -1, 1)[..., None], -1).mean()


def train_step(params, tokens):
    value, gradients = jax.value_and_grad(loss)(params, tokens)
    with jax.named_scope("optimizer"):
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients), value


def product_flops(layers, width, batch, length, words):
    """Per token, 12 width² of weights and two attention products a layer, then the head.

    Each product has two more of its size in the backward pass.
    """
    per_token = layers * (12 * width**2 + 2 * length * width) + width * words
    return 3 * 2 * batch * length * per_token


def seconds(function, *args):
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def main():
    sizes = {"layers": 4, "width": 256, "batch": 8, "length": 128, "words": 4096}
    inputs, step = make_inputs(**sizes), jax.jit(train_step)
    seconds(step, *inputs)
    with tempfile.TemporaryDirectory() as folder:
        recorder, warming = stepstats.Recorder(folder), stepstats.Recorder(skip=100)
        first = seconds(recorder.run, step, *inputs)
        rounds = [
            [
                seconds(*call, *inputs)
                for call in ([step], [warming.run, step], [recorder.run, step])
            ]
            for _ in range(15)
        ]
        trace = stepstats.load(folder).select(step=15)
    ops, memory = trace.ops, stepstats.memory(trace)["allocators"][0]
    # Only an op that was found in the compiled program has outputs.
    joined = ops.filter(pl.col("id").is_in(trace.tensors["op_id"].implode()))
    for name, rows in (
        ("joined to a graph node", joined),
        ("with a source line", ops.drop_nulls("line")),
        ("with FLOPs", ops.drop_nulls("flops")),
    ):
        print(f"op time {name}: {rows['self_ns'].sum() / ops['self_ns'].sum():.1%}")
    print(f"ops: {len(ops)}; FLOPs: {ops['flops'].sum():,}; by formula {product_flops(**sizes):,}")
    print(f"peak: {memory['peak_bytes']:,} B; XLA's figure: {memory['counter_peak_bytes']:,} B")
    unused = sum(h["bytes"] for h in memory["holders"] if not (h["node"] or h["category"]))
    print(f"share of the peak that no value holds: {unused / memory['peak_bytes']:.1%}")
    plain = statistics.median(times[0] for times in rounds)
    print(f"plain step: {plain * 1e3:.0f} ms; first recorded step: {first / plain:.2f}x")
    for column, name in ((1, "warm-up"), (2, "later recorded")):
        print(f"{name} step: {statistics.median(t[column] / t[0] for t in rounds):.2f}x")


if __name__ == "__main__":
    main()
