"""Finding the steps of an export that does not mark them."""

import polars as pl
import pytest
from helpers import SHARED, needs_shared
from made_exports import US, Job

import stepstats
from stepstats.formats import step_finding

SEEDS = range(2)
ENGINES = {
    "vLLM": lambda p, d: f"execute_context_{p}({64 * p})_generation_{d}({d})",
    "vLLM's ann": lambda p, d: f"execute_{p + d}_context_{p}(sq{p}sk9)_generation_{d}(sq{d}sk70)",
    "later chunks": lambda p, d: f"execute_new_{p}_cached_{d}",
    "SGLang": lambda p, d: f"step[{'MIXED' if p and d else 'EXTEND' if p else 'DECODE'} bs=4]",
    "TensorRT": lambda p, d: f"[Executor] _forward_step 7: {p} ctx reqs, {d} gen reqs",
}


def kernels_by_step(trace):
    counts = trace.ops.filter(kind="kernel").group_by("step").len().sort("step")
    return counts["len"].to_list()


def serve(job, name, kernel_us):
    """As in vLLM, sampling comes after the annotation."""
    since_us = job.host_us
    job.op("aten::mm", kernel_us - 20)
    job.annotate(name, since_us)
    job.op("aten::argmax", 20)


@pytest.mark.parametrize(("seed", "engine"), list(enumerate(ENGINES)))
def test_a_serving_engines_batches(tmp_path, seed, engine):
    job, name = Job(seed), ENGINES[engine]
    decodes, decode_us, mixed_us = job.draw(6, 12), job.draw(900, 1100), job.draw(1500, 2500)
    serve(job, name(job.draw(1, 20), 0), 3000)
    for _ in range(decodes):
        serve(job, name(0, 10), decode_us)
        job.annotate("step[DRAFT_EXTEND bs=4]", job.host_us - 10)
    serve(job, name(10, job.draw(1, 20)), mixed_us)
    trace = job.load(tmp_path)
    summary = stepstats.summary(trace)
    assert kernels_by_step(trace) == [2] * (decodes + 2)
    assert [tuple(kind.values()) for kind in summary["step_kinds"]] == [
        ("decode", decodes, decode_us * US),
        ("prefill", 1, 3005 * US),
        ("mixed", 1, mixed_us * US),
    ]
    assert [engine in boundary for boundary in summary["boundaries"]] == [True]


def test_the_wait_for_a_request_is_no_part_of_its_prefill(tmp_path):
    job = Job(0)
    for _ in range(3):
        serve(job, "step[EXTEND bs=1 toks=9]", 3000)
        serve(job, "step[DECODE bs=1]", 500)
        job.host_us += 10**6
    summary = stepstats.summary(job.load(tmp_path))
    assert [kind["step_ns"] for kind in summary["step_kinds"]] == [3005 * US, 500 * US]


@pytest.mark.parametrize("batches_per_marker", [1, 2])
def test_markers_around_batches(tmp_path, batches_per_marker):
    job = Job(0)
    for number in (5, 6):
        since_us = job.host_us
        for _ in range(batches_per_marker):
            serve(job, "step[DECODE bs=1]", 500)
        job.annotate(f"ProfilerStep#{number}", since_us)
    numbers = [5, 6] if batches_per_marker == 1 else [0, 1, 2, 3]
    assert job.load(tmp_path).steps["step", "kind"].rows() == [(n, "decode") for n in numbers]


def train(job, layers, optimizers=("SGD",), passes=1):
    for _ in range(passes):
        for name in layers:
            job.op(name, 100)
        for _ in layers:
            job.op("autograd::engine::evaluate_function: MmBackward0", 100)
    for optimizer in optimizers:
        since_us = job.host_us
        job.op("aten::add_", 100)
        job.annotate(f"Optimizer.step#{optimizer}.step", since_us)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("loop", ["plain", "accumulating", "two optimizers", "GAN"])
def test_an_optimizers_iterations(tmp_path, seed, loop):
    job = Job(seed)
    steps, layers = job.draw(4, 9), job.names(job.draw(3, 7))
    for step in range(steps):
        if loop == "GAN":
            for _ in range(1 + seed):
                train(job, layers[:2])
        optimizers = ("Adam", "SparseAdam") if loop == "two optimizers" else ("SGD",)
        train(job, layers, optimizers, passes=3 if loop == "accumulating" else 1)
        if step % 2:
            job.op("aten::item")
    each = sum(event["cat"] == "kernel" for event in job.events) // steps
    job.host_us += 10**6
    job.call("cudaDeviceSynchronize")
    trace = job.load(tmp_path)
    summary = stepstats.summary(trace)
    assert kernels_by_step(trace) == [each] * steps
    assert summary["step_kinds"] == [{"kind": "train", "count": steps, "step_ns": each * 100 * US}]
    assert summary["boundaries"] == [step_finding.OPTIMIZER]
    assert summary["devices"][0]["busy_share"] > 0.99


def test_what_follows_the_last_update_is_kept_apart(tmp_path):
    job = Job(0)
    layers = job.names(4)
    for optimizers in [("SGD",)] * 3 + [()]:
        train(job, layers, optimizers)
    trace = job.load(tmp_path)
    assert trace.steps["kind"].to_list() == ["train"] * 3 + ["other"]
    assert kernels_by_step(trace) == [9, 9, 9, 8]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("recorded", ["ops", "annotations", "only kernels"])
def test_a_loop_that_repeats(tmp_path, seed, recorded):
    job = Job(seed)
    steps, (first, last, *layer) = job.draw(3, 9), job.names(5)
    model = [first, *layer * job.draw(3, 6), last]
    job.op("aten::randn")
    for step in range(steps):
        since_us, job.host_us = job.host_us, job.host_us + 3
        for name in model:
            job.op(name, 50)
        if recorded == "annotations":
            job.annotate(f"request {step}", since_us)
        if step % 2:
            job.op("aten::item")
    if recorded == "only kernels":
        job.events = [event for event in job.events if event["cat"] != "cpu_op"]
    trace = job.load(tmp_path)
    summary = stepstats.summary(trace)
    assert kernels_by_step(trace) == [len(model)] * steps
    assert summary["step_ns"] == len(model) * 50 * US
    assert "guess" in summary["boundaries"][0]
    if recorded == "annotations":
        ranges = trace.ops.filter(kind="range")["step", "op"].rows()
        assert ranges == [(step, f"request {step}") for step in range(steps)]


@pytest.mark.parametrize("model", ["embedding first", "head last", "perceptron", "one graph"])
def test_layers_are_not_steps(tmp_path, model):
    job = Job(0)
    other, *layer = job.names(4)
    names = {
        "embedding first": [other, *layer * 6],
        "head last": [*layer * 6, layer[0]],
        "perceptron": layer[:2] * 6,
    }
    for name in names.get(model, ()):
        job.op(name, 50)
    if model == "one graph":
        job.call("cudaGraphLaunch")
        for name in layer * 6:
            job.kernel(name, 50)
    assert job.load(tmp_path).steps["boundary"].to_list() == [step_finding.WHOLE]


def test_a_long_cycle_may_be_cut_short(tmp_path):
    job = Job(0)
    first, *layer = job.names(5)
    for name in ([first, *layer * 6] * 5)[7:]:
        job.op(name, 50)
    trace = job.load(tmp_path)
    assert kernels_by_step(trace) == [25] * 4 + [18]
    assert trace.steps["boundary"][-1] == step_finding.REST


def test_workers_side_by_side_are_ranks_though_their_steps_have_a_boundary(tmp_path):
    for worker, number in enumerate((3, 8)):
        job = Job(0)
        job.op("aten::mm", 100 + worker)
        job.annotate(f"ProfilerStep#{number}", 0)
        job.write(tmp_path / f"{worker}.json")
    assert stepstats.load(tmp_path).steps["rank", "step"].rows() == [(0, 3), (1, 8)]


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("gpu_traces/cases/serving-steps.json", {"prefill": 1, "decode": 4}),
        ("gpu_traces/real/vllm-piecewise.json.gz", {"mixed": 1}),
        ("gpu_traces/real/resnet-unmarked.json.gz", {"train": 30}),
        ("traces/kineto/tracelens-vllm-decode-graph.pt.trace.json.gz", {"decode": 1}),
        ("traces/kineto/tracelens-h100-bert-small.pt.trace.json.gz", {None: 1}),
    ],
)
def test_real_traces(name, kinds):
    steps = stepstats.load(SHARED.parent / name).steps
    assert dict(steps.group_by("kind").agg(pl.len()).rows()) == kinds
