"""Real jobs of two ranks on gloo, held to what they count themselves and to their allocator."""

import json
import os
import subprocess
import sys

import polars as pl
import pytest
from helpers import ROOT, allocator_counter, without_rewrites

import stepstats

pytestmark = [pytest.mark.torch, pytest.mark.slow]

# parallel_job.py says what each is, and has these figures.
BUCKETED = ["ddp", "compressed"]
SHARDED = ["fsdp", "fsdp1"]
# FSDP1 never lets go of its gradients, so it comes last.
CASES = [*BUCKETED, "views", "split", *SHARDED]
DELAY_NS = 500_000_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    counter = allocator_counter(folder)
    shared = {"LD_PRELOAD": str(counter), "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    command = [sys.executable, ROOT / "tests" / "parallel_job.py", folder, *CASES]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": str(rank)}) for rank in (0, 1)
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("case", CASES)
def test_memory_is_what_the_job_and_its_allocator_count(case, folder):
    whole = stepstats.load(folder / case)
    assert not whole.warnings
    for rank in (0, 1):
        counted = json.loads((folder / f"{case}-{rank}.json").read_text())
        trace = whole.select(rank=rank)
        (allocator,) = stepstats.memory(trace)["allocators"]
        assert allocator["peak_bytes"] == pytest.approx(counted["peak"], rel=0.01)

        at_end = trace.allocations.filter(pl.col("free_ns").is_null())
        held = dict(at_end.group_by("category").agg(pl.col("bytes").sum()).rows())
        for category in ("parameter", "gradient", "optimizer state"):
            assert held[category] == counted[category], category
        assert held.get("input", 0) < 10_000
        if case in BUCKETED:
            buckets = at_end.filter(category="communication", label="gradient bucket")
            assert buckets["bytes"].sum() == counted["parameter"]
            assert not any(
                h["shape"] for h in allocator["holders"] if h["label"] == "gradient bucket"
            )
        if case in SHARDED:
            # A third of the model is gathered at a time, from two shards, in 16 bits at least.
            gathered = trace.allocations.filter(category="communication")
            assert gathered["bytes"].max() >= counted["parameter"] / 3
            assert trace.allocations.filter(category="parameter")["alloc_ns"].is_null().all()
        assert not trace.ops.filter(op="aten::mm")["module"].has_nulls()
        assert set(at_end.filter(category="parameter")["module"].str.head(1)) == {"0", "1", "2"}


@pytest.mark.parametrize("case", ["ddp", "fsdp", "split"])
def test_waiting_for_a_late_rank_is_communication(case, folder):
    early, late = (stepstats.load(folder / case, rank=rank) for rank in (0, 1))
    summary = stepstats.summary(early)
    phases = {phase["name"]: phase["time_ns"] for phase in summary["phases"]}
    assert DELAY_NS / 2 < phases["communication"] <= summary["time_ns"] <= summary["wall_ns"]
    first, *others = summary["modules"]
    assert first["name"] == "(communication)"
    assert max(module["time_ns"] for module in others if module["name"][0] != "(") < DELAY_NS / 2
    assert without_rewrites(summary) == []
    path = stepstats.path(early)
    assert (path["parts"][0]["name"], path["modules"][0]["name"]) == (
        "communication",
        "(communication)",
    )
    # The rank that sleeps is the one that has code to mend.
    assert [finding["kind"] for finding in without_rewrites(stepstats.summary(late))] == ["python"]


def test_ops_on_dtensors_have_their_dataflow(folder):
    trace = stepstats.load(folder / "split", rank=0)
    weights = trace.allocations.filter(pl.col("label").str.ends_with(".weight"))
    readers = trace.edges.join(weights, left_on="allocation", right_on="id")
    in_forward = readers.filter(trace.ops["phase"].gather(readers["consumer"]) == "forward")
    assert in_forward["label"].n_unique() == len(weights) == 6
