"""Whose time a device's work is, and whose fault its idle time."""

import pytest
from helpers import SHARED, needs_shared, output
from made_exports import US, Job

import stepstats

SEEDS = range(2)
GPU_TRACES = SHARED.parent / "gpu_traces"


def causes_us(summary):
    causes = summary["devices"][0]["idle_causes_ns"]
    return {cause: ns // US for cause, ns in causes.items() if ns}


def behind(seed, steps):
    """A job whose GPU begins with `earlier` kernels that were launched before the trace."""
    job = Job(seed)
    each, kernel_us, earlier = job.draw(4, 9), job.draw(200, 400), job.draw(10, 30)
    for _ in range(earlier):
        job.correlation += 1
        job.kernel("from_before", kernel_us)
    for step in range(steps):
        since_us = job.host_us
        job.op("aten::copy_", 5, stream=99)
        for name in job.names(each):
            job.op(name, kernel_us)
        job.host_us += kernel_us
        job.annotate(f"ProfilerStep#{step + 4}", since_us)
    return job, each * kernel_us * US, earlier, earlier * kernel_us * US


@pytest.mark.parametrize(("seed", "to"), [(0, None), (1, "pb"), (2, "chrome")])
def test_work_from_before_the_trace_belongs_to_no_step(tmp_path, seed, to):
    job, step_ns, earlier, earlier_ns = behind(seed, steps=3)
    trace = job.load(tmp_path)
    if to:
        stepstats.convert(trace, tmp_path / "out", to=to)
        trace = stepstats.load(tmp_path / "out")
    summary, own_ns = stepstats.summary(trace), step_ns + 5 * US
    assert (trace.ops["step"].null_count(), trace.steps["step"].to_list()) == (earlier, [4, 5, 6])
    assert (summary["step_ns"], summary["time_ns"]) == (step_ns, 3 * own_ns)
    gpu = summary["devices"][0]
    assert (gpu["busy_ns"], gpu["busy_share"]) == (earlier_ns + 3 * step_ns, 1)
    assert [f"({earlier} of" in warning for warning in summary["warnings"]] == [True]
    assert stepstats.top(trace.select(step=4))["total"]["device_ns"] == own_ns
    assert "from_before" not in [row["name"] for row in stepstats.top(trace, "kernel")["rows"]]
    assert stepstats.path(trace)["length_ns"] == 3 * step_ns
    assert stepstats.whatif(trace, {"aten::*": 2})["predicted_ns"] == 3 * step_ns // 2


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 2])
def test_every_command_copes_with_work_of_no_step(tmp_path, steps):
    path = behind(0, steps)[0].write(tmp_path / "trace.json")
    for command in (["summary"], ["path"], ["top", "--by", "module"], ["diff", path], ["ranks"]):
        assert "None" not in output(*command, path)
    output("report", path, "-o", tmp_path / "report.html")
    for to in ("pprof", "tensorboard", "parquet"):
        stepstats.convert(path, tmp_path / to, to=to)


def test_kernels_whose_launches_were_lost_stay_in_their_step(tmp_path):
    job = Job(0)
    job.call("cudaGetDevice")
    for _ in range(3):
        job.correlation += 1
        job.kernel("triton_kernel", 100)
        job.op("aten::mm", 100)
    assert not job.load(tmp_path).ops["step"].has_nulls()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_lone_step_behind_work_that_was_not_recorded(tmp_path, seed):
    job = Job(seed)
    wait_us = job.draw(3000, 9000)
    for name in job.names(5):
        job.op(name, 400, not_before_us=wait_us)
    trace = job.load(tmp_path)
    summary = stepstats.summary(trace)
    assert (causes_us(summary), summary["findings"]) == ({"other": wait_us}, [])
    assert "the other 2.00 ms" in summary["warnings"][0]
    assert stepstats.path(trace)["parts"][0]["name"] == "queued behind earlier work"


@pytest.mark.parametrize("seed", SEEDS)
def test_only_the_time_until_a_late_launch_is_the_hosts_fault(tmp_path, seed):
    job = Job(seed)
    late_us, held_us, rounds = job.draw(5, 20), job.draw(200, 450), job.draw(25, 40)
    job.op("aten::relu", 20)
    for _ in range(rounds):
        # The launch returns `late_us` after the stream ran dry, and the kernel then waits on.
        job.host_us = job.free_us[job.stream] + late_us - 5
        job.op("aten::mm", 20, not_before_us=job.host_us + 5 + held_us)
    summary = stepstats.summary(job.load(tmp_path))
    assert causes_us(summary) == {"launches": 5 + rounds * late_us, "other": rounds * held_us}
    assert summary["findings"] == []


def test_loading_is_not_blamed_while_work_is_queued(tmp_path):
    job = Job(0)
    job.op("aten::mm", 100)
    job.op("aten::add", 100, not_before_us=20_105)
    job.host_us = 20_000
    job.annotate("enumerate(DataLoader)#_Iter.__next__", 20)
    summary = stepstats.summary(job.load(tmp_path))
    assert (causes_us(summary), summary["findings"]) == ({"launches": 5, "other": 20_000}, [])


def test_a_wait_for_input_in_a_few_steps_says_so(tmp_path):
    job = Job(0)
    for step in range(12):
        since_us, job.host_us = job.host_us, job.host_us + (300_000 if step % 6 == 1 else 10)
        job.annotate("enumerate(DataLoader)#_Iter.__next__", since_us)
        job.op("aten::mm", 1000)
        job.host_us += 1000
        job.annotate(f"ProfilerStep#{step}", since_us)
    summary = stepstats.summary(job.load(tmp_path))
    assert summary["findings"][0]["title"].endswith("nearly all of it in 2 of 12 steps")
    assert "uneven" in summary["warnings"][0]


def test_only_the_rank_that_sets_the_pace_is_told_to_launch_less(tmp_path):
    """Rank 1 loses less between its launches, and far more in a pause, so rank 0 waits for it."""
    for rank, (gap_us, pause_us) in enumerate([(200, 0), (150, 6000)]):
        job = Job(0)
        job.host_us += pause_us
        for _ in range(40):
            job.op("aten::mm", 5)
            job.host_us += gap_us
        job.call("cudaLaunchKernel")
        job.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 13_000 - job.host_us)
        job.annotate("ProfilerStep#1", 0)
        job.write(tmp_path / f"{rank}.json", distributedInfo={"rank": rank, "world_size": 2})
    findings = stepstats.summary(stepstats.load(tmp_path))["findings"]
    (finding,) = (finding for finding in findings if finding["kind"] == "launches")
    assert finding["evidence"]["rank"] == 1 and "of rank 1 waits" in finding["title"]


@pytest.mark.parametrize("kernels", ["missing", "recorded", "unlinked", "cut off"])
def test_a_graph_without_its_kernels_is_a_warning(tmp_path, kernels):
    job = Job(len(kernels))
    rounds = job.draw(25, 40)
    for _ in range(rounds):
        job.op("aten::argmax", 5)
        job.call(job.random.choice(["cudaGraphLaunch", "hipGraphLaunch"]))
        kernel = job.kernel("in_graph", 300)
        if kernels == "missing":
            job.events.remove(kernel)
        elif kernels == "unlinked":
            del kernel["args"]["correlation"]
        job.host_us += 300
    if kernels == "cut off":
        job.events.remove(kernel)
    summary = stepstats.summary(job.load(tmp_path))
    assert summary["findings"] == []
    if kernels == "missing":
        assert summary["devices"][0]["idle_ns"] is None
        assert [f"({rounds} times)" in warning for warning in summary["warnings"]] == [True]
    else:
        assert summary["warnings"] == [] and summary["devices"][0]["busy_share"] > 0.9


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_that_overlap_or_overrun_count_once(tmp_path, seed):
    job = Job(seed)
    durations_us = [job.draw(100, 300) for _ in range(20)]
    kernels = [job.op("aten::mm", duration_us) for duration_us in durations_us]
    job.op("aten::add", 50, stream=99)
    faulty = job.random.sample(kernels[:-1], job.draw(2, 6))
    for kernel in faulty:
        kernel["dur"] += job.random.choice([20, 10**6])
    summary = stepstats.summary(job.load(tmp_path))
    total_ns = sum(durations_us) * US
    assert (summary["devices"][0]["busy_ns"], summary["time_ns"]) == (total_ns, total_ns + 50 * US)
    assert summary["step_ns"] == total_ns + 5 * US
    assert summary["warnings"][0].startswith(f"{len(faulty)} kernels overlapped")


def test_the_branches_of_a_graph_keep_the_device_busy(tmp_path):
    job = Job(0)
    job.call("hipGraphLaunch")
    job.kernel("long", 1000)
    for start_us in (100, 400, 900):
        job.add("kernel", "beside", start_us, 200, job.stream, correlation=job.correlation)
    summary = stepstats.summary(job.load(tmp_path))
    assert summary["devices"][0]["busy_ns"] == summary["time_ns"] == (1100 - 4) * US


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "earlier", "busy_ns"),
    [
        ("cases/gpu-behind.json", 10, 5_000_000),
        ("cases/queued-before-first-kernel.json", 0, 1_600_000),
        ("real/resnet-ddp-mi300.json.gz", 968, 84_002_056),
        ("real/vllm-piecewise.json.gz", 0, 156_085_793),
    ],
)
def test_real_devices_that_were_behind(name, earlier, busy_ns):
    trace = stepstats.load(GPU_TRACES / name)
    gpu = stepstats.summary(trace)["devices"][0]
    assert trace.ops["step"].null_count() == earlier
    assert gpu["busy_ns"] == pytest.approx(busy_ns, rel=0.001)
    assert gpu["idle_causes_ns"]["launches"] < 0.01 * busy_ns


@needs_shared
@pytest.mark.slow
def test_the_shared_graph_without_kernels():
    summary = stepstats.summary(GPU_TRACES / "cases/graph-kernels-not-recorded.json")
    assert summary["findings"] == [] and "a graph was launched" in summary["warnings"][0]
