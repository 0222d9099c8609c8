"""The simulated accelerator, seen through plain `torch.profiler`. Other tests rest on it."""

import json
import subprocess
import sys
from itertools import accumulate, pairwise

import pytest
from helpers import ROOT, require_program

pytestmark = pytest.mark.torch

SCRIPT = """
import copy, json, sys
import simulated_device as sim, torch
from torch.utils.checkpoint import checkpoint

seen = {}

def profiled(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        answer = work()
    profile.export_chrome_trace(sys.argv[1])
    seen[work.__name__] = {"answer": answer, "events": json.load(open(sys.argv[1]))["traceEvents"]}

def losses(first, second):
    torch.manual_seed(0)
    lower = torch.nn.Sequential(torch.nn.Linear(64, 300), torch.nn.GELU()).to(first)
    upper = copy.deepcopy(torch.nn.Linear(300, 10).to(second))
    optimizer = torch.optim.AdamW([*lower.parameters(), *upper.parameters()])
    inputs, labels = torch.randn(32, 64).to(first), torch.randint(10, (32,)).to(second)
    for _ in range(3):
        hidden = checkpoint(lower, inputs, use_reentrant=False).to(second)
        loss = torch.nn.functional.cross_entropy(upper(hidden), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()

@profiled
def training():
    return {
        "losses": list(losses("sim:0", "sim:1")),
        "peaks": [torch.sim.max_memory_allocated(index) for index in (0, 1)],
    }

seen["cpu_losses"] = list(losses("cpu", "cpu"))
first, second = torch.ones(3, device="sim:0"), torch.ones(3, device="sim:1")

@profiled
def queued():
    sim.set_kernel_ns(200_000_000)
    before = sim.synchronise_count()
    for _ in range(3):
        first.neg_()
    torch.sim.synchronize()
    sim.set_kernel_ns(1000)
    torch.accelerator.synchronize(1)
    first.sum().item()
    return sim.synchronise_count() - before

@profiled
def full():
    sim.set_limit_bytes(torch.sim.memory_allocated() + 1024)
    fits = torch.empty(513, dtype=torch.uint8, device="sim")
    try:
        first.neg()
    except torch.OutOfMemoryError:
        return torch.sim.memory_allocated()
    finally:
        sim.set_limit_bytes(2**40)

@profiled
def unfinished():
    first.neg_()
    sim.set_kernel_ns(3600 * 10**9)
    second.neg_()
    sim.set_kernel_ns(1000)

sim.report_kernels(False)
sim.report_memory(False)

@profiled
def silent():
    torch.sim.reset_peak_memory_stats()
    first.neg()
    return torch.sim.max_memory_allocated() - torch.sim.memory_allocated()

print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    require_program("g++")
    command = [sys.executable, "-c", SCRIPT, tmp_path_factory.mktemp("sim") / "trace.json"]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def events(profile, **fields):
    chosen = [event for event in profile["events"] if fields.items() <= event.items()]
    return sorted(chosen, key=lambda event: event["ts"])


def test_training_over_two_devices_computes_what_the_cpu_does(seen):
    assert seen["training"]["answer"]["losses"] == pytest.approx(seen["cpu_losses"])


@pytest.mark.parametrize("index", [0, 1])
def test_memory_events_add_up_to_the_devices_peak(seen, index):
    reports = [event["args"] for event in events(seen["training"], name="[memory]")]
    changes = [report["Bytes"] for report in reports if report["Device Id"] == index]
    assert all(change % 512 == 0 for change in changes)
    assert max(accumulate(changes)) == seen["training"]["answer"]["peaks"][index]


def test_kernels_run_in_order_behind_the_host_and_link_to_their_ops(seen):
    ops = events(seen["queued"], name="aten::neg")  # `neg_` calls it.
    launches = events(seen["queued"], name="cudaLaunchKernel")[:3]
    kernels = events(seen["queued"], cat="kernel")[:3]
    assert [kernel["dur"] for kernel in kernels] == [200_000] * 3
    assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in pairwise(kernels))
    assert launches[-1]["ts"] < kernels[-1]["ts"] - 100_000
    for op, launch, kernel in zip(ops, launches, kernels, strict=True):
        assert launch["args"]["correlation"] == kernel["args"]["correlation"]
        assert launch["args"]["External id"] == op["args"]["External id"]
        assert launch["tid"] == op["tid"]


def test_a_synchronise_waits_and_is_counted(seen):
    wait = events(seen["queued"], name="cudaDeviceSynchronize")[0]
    last = events(seen["queued"], cat="kernel")[2]
    assert wait["ts"] + wait["dur"] >= last["ts"] + last["dur"]
    assert seen["queued"]["answer"] == 2


def test_the_cpu_work_that_stands_in_for_a_kernel_is_hidden(seen):
    assert not events(seen["queued"], name="aten::_to_copy")
    assert {event["args"]["Device Id"] for event in events(seen["queued"], name="[memory]")} == {0}


def test_the_limit_raises_and_is_reported(seen):
    (event,) = events(seen["full"], name="[OutOfMemory]")
    assert event["args"]["Bytes"] == 512
    assert event["args"]["Total Allocated"] == seen["full"]["answer"]


def test_a_kernel_that_outlasts_the_profile_is_lost(seen):
    assert len(events(seen["unfinished"], name="cudaLaunchKernel")) == 2
    assert [kernel["pid"] for kernel in events(seen["unfinished"], cat="kernel")] == [0]


def test_the_switches_silence_the_profile_and_not_the_counters(seen):
    assert events(seen["silent"], name="cudaLaunchKernel")
    assert not events(seen["silent"], cat="kernel")
    assert not events(seen["silent"], name="[memory]")
    assert seen["silent"]["answer"] == 512
