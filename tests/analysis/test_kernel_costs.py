"""What `top` and `summary` make of kernels, communication and repeated layers."""

from random import Random

import polars as pl
import pytest
from helpers import SHARED, output
from made_up_ranks import NCCL, Process

import stepstats
from stepstats.trace.making import make_trace

CASES = SHARED.parent / "gpu_traces" / "cases"
KERNELS = {
    "matrix product": ["nvjet_tst_64x8_TNT", "Cijk_Ailk_Bljk_SB_MT64x16x16"],
    "attention": ["flash_fwd_kernel", "kernel_paged_attention_2d"],
    "communication": ["void sglang::cross_device_reduce_1stage<half, 4>(int)", NCCL.format("X")],
    "other": ["my_own_kernel"],
}


def times_us(rows, key):
    return {row["name"]: row[key] // 1000 for row in rows if row[key]}


@pytest.mark.parametrize("seed", range(2))
def test_kernels_of_a_graph_or_an_annotation_keep_their_names_and_have_classes(tmp_path, seed):
    random = Random(seed)
    process = Process(clock_us=random.randrange(10**9))
    names = {kind: random.choice(spellings) for kind, spellings in KERNELS.items()}
    lengths_us = {kind: random.randrange(100, 900) for kind in KERNELS}
    process.host(random.choice(["execute_model", "forward"]), 0, 50, "user_annotation")
    process.host("engine::run_piece", 1, 5)
    process.launch(2, random.choice(["cudaGraphLaunch", "hipGraphLaunch", "cuGraphLaunch"]))
    for at, kind in enumerate(random.sample(list(KERNELS), len(KERNELS))):
        if at == 3:
            process.launch(10)
        process.on_device(names[kind], 1000 * (at + 1), lengths_us[kind])
    process.host("aten::sum", 20, 5)
    process.launch(21)
    process.on_device("reduce_kernel", 6000, 70)
    path = process.save(tmp_path / "trace.json")

    by_op = {names[kind]: length for kind, length in lengths_us.items()} | {"aten::sum": 70}
    by_class = lengths_us | {"reduction": 70}
    found = stepstats.summary(trace := stepstats.load(path))
    assert times_us(stepstats.top(trace)["rows"], "device_ns") == by_op
    assert times_us(found["top_ops"], "time_ns") == by_op
    assert times_us(stepstats.top(trace, "class")["rows"], "device_ns") == by_class
    assert times_us(found["classes"], "time_ns") == by_class
    assert "matrix product" in output("top", path, "--by", "class")


@pytest.mark.parametrize("seed", range(2))
def test_communication_is_exposed_where_no_kernel_runs_beside_it(tmp_path, seed):
    random = Random(seed)
    process = Process(clock_us=random.randrange(10**9))
    hidden_us, exposed_us = random.randrange(100, 900), random.randrange(100, 900)
    process.kernel("gemm", 1000)
    # Two collectives at once take the time of one.
    for stream in (20, 21):
        process.launch(stream)
        process.on_device(
            NCCL.format("AllReduce"), 1000 - hidden_us, hidden_us + exposed_us, stream
        )
    path = process.save(tmp_path / "trace.json")
    found = stepstats.summary(path)["communication"]
    assert (found["exposed_ns"], found["overlapped_ns"]) == (exposed_us * 1000, hidden_us * 1000)
    assert f"{exposed_us} µs exposed, {hidden_us} µs beside compute" in output("summary", path)


def test_an_op_that_waits_for_a_collective_does_not_hide_it(tmp_path):
    process = Process()
    process.host("MyLayerFunction", 0, 1000)
    process.host("aten::mm", 0, 100)
    process.host("c10d::allreduce_", 100, 10)
    process.host("gloo:all_reduce", 110, 880, "user_annotation", tid=2)
    found = stepstats.summary(process.save(tmp_path / "trace.json"))["communication"]
    assert (found["exposed_ns"], found["overlapped_ns"]) == (880_000, 0)


def module_rows(layers):
    """`layers` has each module's one op, which takes 1 µs, and the shapes that it meets."""
    ops = pl.DataFrame(layers, ["module", "op", "input_shapes"], orient="row").with_columns(
        device=pl.lit("CPU:0"),
        phase=pl.lit("forward"),
        start_ns=pl.int_range(pl.len()) * 2000,
        duration_ns=1000,
    )
    return times_us(stepstats.summary(make_trace("made up", ops=ops))["modules"], "time_ns")


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["{n}.0", "{n}.2"], ["*.0", "*.2"]),
        (["blocks.{n}.fc1", "blocks.{n}.fc2"], ["blocks.*.fc1", "blocks.*.fc2"]),
        (["net/layer{n}/dense"], ["net/layer*/dense"]),
        (["h.{n} (self)", "h.{n}.mlp"], ["h.* (self)", "h.*.mlp"]),
        (["Net_0.Conv2d_{n}"], ["Net_0.Conv2d_*"]),
        (["Net_0.Block_{n}.Conv2d_{n}7"], ["Net_0.Block_*.Conv2d_*"]),
        (["layer{n}"], ["layer*"]),
    ],
)
def test_layers_that_repeat_make_one_row_however_they_are_numbered(names, rows):
    random = Random(names[0])
    first, count = random.randrange(12), random.randrange(3, 14)
    numbers = range(first, first + count)
    layers = [(name.format(n=n), "matmul", "[[8, 8]]") for n in numbers for name in names]
    assert module_rows(layers) == dict.fromkeys(rows, count)


@pytest.mark.parametrize(
    "layers",
    [
        [("0", "conv", None), ("1", "relu", None), ("2", "matmul", None)],
        [("0.0", "conv", None), ("1.0", "matmul", None)],
        [("fc1", "matmul", None), ("fc2", "matmul", None)],
        [(f"fc{n}", "matmul", f"[[8, {2**n}]]") for n in range(4)],
    ],
)
def test_unlike_layers_keep_their_rows(layers):
    assert module_rows(layers) == {name: 1 for name, _, _ in layers}


@pytest.mark.skipif(not CASES.is_dir(), reason="../shared/gpu_traces is absent")
def test_the_shared_cases():
    gpu = stepstats.summary(CASES / "custom-allreduce.json")["devices"][0]
    assert (gpu["communication_ns"], gpu["compute_ns"]) == (300_000, 250_000)
    rows = stepstats.top(CASES / "graph-replay.json", limit=2)["rows"]
    assert times_us(rows, "device_ns") == {"nvjet_gemm": 2400, "flash_fwd_kernel": 2400}
