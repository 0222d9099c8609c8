"""The PyTorch recorder's peak and holders. Each run has a process, so the census is its own."""

import json
import subprocess
import sys

import polars as pl
import pytest
import torch
import torch_models
from helpers import answer

import stepstats
from stepstats.messages import RunMetadata

pytestmark = pytest.mark.torch

CASES = [f"{name}-{when}" for name in torch_models.MODELS for when in ("first", "last")]


def peaks(*arguments):
    command = [sys.executable, torch_models.__file__, *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.fixture(scope="module")
def truth():
    return peaks("truth")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peaks")
    peaks("recorded", folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_the_true_one_and_holders_add_up(case, truth, runs):
    (allocator,) = answer("memory", runs / case)["allocators"]
    assert allocator["peak_bytes"] == pytest.approx(truth[case], rel=0.01)
    for listing in ("holders", "by_category", "by_module", "by_line"):
        assert sum(row["bytes"] for row in allocator[listing]) == allocator["peak_bytes"]


@pytest.mark.parametrize("case", CASES)
def test_standard_fields_alone_give_the_same_growth(case, runs):
    (allocator,) = answer("memory", runs / case)["allocators"]
    (file,) = (runs / case).iterdir()
    records = [
        record
        for device in RunMetadata.FromString(file.read_bytes()).step_stats.dev_stats
        for node in device.node_stats
        for used in node.memory
        for record in used.allocation_records
    ]
    held = growth = 0
    for record in sorted(records, key=lambda record: record.alloc_micros):
        held += record.alloc_bytes
        growth = max(growth, held)
    assert growth == allocator["peak_bytes"] - allocator["baseline_bytes"]


@pytest.mark.parametrize("when", ["first", "last"])
def test_categories_match_the_model(when, runs):
    buffers = stepstats.load(runs / f"transformer-{when}").allocations
    parameters = list(torch_models.Encoder().parameters())
    parameter_bytes = sum(parameter.nbytes for parameter in parameters)

    def total(category, *conditions):
        return buffers.filter(pl.col("category") == category, *conditions)["bytes"].sum()

    assert not buffers["category"].has_nulls()
    assert total("parameter") == parameter_bytes
    assert total("gradient", pl.col("alloc_ns").is_not_null()) == parameter_bytes
    # Adam keeps two moments and a four-byte step count.
    assert total("optimizer state") == 2 * parameter_bytes + 4 * len(parameters)
    assert total("input") == 8 * 24 * 64 * 4 + 8 * 8
    assert total("activation") > total("input")
    head = buffers.filter(label="head.weight.exp_avg")
    assert head.select("module", "bytes").rows() == [("head", 10 * 64 * 4)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", torch_models.MODELS)
def test_cuda_peak_and_kernels(name, tmp_path):
    recorder = stepstats.Recorder(tmp_path, skip=2)

    def step():
        torch.cuda.reset_peak_memory_stats()
        return recorder.step()

    torch_models.train(name, step, device="cuda")
    trace = stepstats.load(tmp_path)
    allocators = {row["name"]: row for row in stepstats.memory(trace)["allocators"]}
    expected_bytes = torch.cuda.max_memory_allocated()
    assert allocators["cuda:0"]["peak_bytes"] == pytest.approx(expected_bytes, rel=0.01)
    kernels = trace.ops.filter(kind="kernel")
    assert {"forward", "backward", "optimizer"} <= set(kernels["phase"])
    assert not kernels["parent"].has_nulls()
