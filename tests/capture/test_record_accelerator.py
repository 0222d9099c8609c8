"""Recording on a simulated accelerator, whose counters do not depend on the profiler."""

import json

import pytest
from recorded_jobs import Job

import stepstats

pytestmark = [pytest.mark.torch, pytest.mark.slow]

SETUP = """\
import json, sys, time, torch, simulated_device
from torch import nn
device = torch.get_device_module("sim")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(33, 70), nn.Tanh(), nn.Linear(70, 50), nn.Tanh(), nn.Linear(50, 3))
model.to("sim")
def batch(rows=200):
    return torch.empty(rows, 33, device="sim").fill_(1)
"""
TRAIN = """
optimizer = torch.optim.Adam(model.parameters())
def step(x):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
"""
INFER = """
@torch.no_grad()
def step(x):
    return model(x).repeat(1, 100)
"""
LOOP = """
for _ in range(9):
    x = batch()
    result = step(x)
print(json.dumps(device.max_memory_allocated()))
"""


def printed(result):
    return json.loads(result.stdout.splitlines()[0])


def allocator(trace, name="sim:0"):
    return {row["name"]: row for row in stepstats.memory(trace)["allocators"]}[name]


@pytest.mark.parametrize("step", [TRAIN, INFER], ids=["train", "infer"])
def test_the_peak_is_the_devices_own(tmp_path, step):
    job = Job(tmp_path, SETUP, step, LOOP)
    peak_bytes = printed(job.unharmed())
    trace = job.trace()
    assert allocator(trace)["peak_bytes"] == peak_bytes
    assert stepstats.summary(trace)["warnings"] == []
    kernels = trace.ops.filter(kind="kernel")
    assert set(kernels["device"]) == {"SIM:0"}
    assert kernels["step"].value_counts()["count"].n_unique() == 1


@pytest.mark.parametrize("step", [TRAIN, INFER], ids=["train", "infer"])
def test_holders_add_up_to_what_the_device_held_when_it_ran_out(tmp_path, step):
    job = Job(
        tmp_path,
        SETUP,
        step,
        """
        for _ in range(3):
            step(batch())
        x = batch(50_000)
        device.reset_peak_memory_stats()
        simulated_device.set_limit_bytes(device.memory_allocated() + 20_000_000)
        try:
            step(x)
        finally:
            print(device.max_memory_allocated())
        """,
    )
    result = job.unharmed()
    assert "Step 3 ran out of memory" in result.stderr
    (failure,) = stepstats.memory(job.trace())["out_of_memory"]
    assert sum(holder["bytes"] for holder in failure["holders"]) == printed(result)
    assert (failure["allocator"], failure["op"]["module"]) == ("sim:0", "1")
    assert failure["requested_bytes"] == pytest.approx(50_000 * 70 * 4, abs=511)
    assert job.steps() == [2, 3]


def test_a_late_failure_has_what_a_checkpoint_recomputed_on_the_devices_own_thread(tmp_path):
    job = Job(
        tmp_path,
        SETUP,
        """
        from torch.utils.checkpoint import checkpoint
        model[3] = nn.GELU()
        optimizer = torch.optim.SGD(model.parameters())
        for rows in 6 * [2] + [50_000]:
            loss = checkpoint(model, batch(rows), use_reentrant=False).sum()
            if rows > 2:
                # The last layer's node fails, and it alone has saved the result of GELU.
                refuse = lambda *_: simulated_device.set_limit_bytes(device.memory_allocated())
                model[4].register_forward_pre_hook(refuse)
            loss.backward()
            optimizer.step()
        """,
    )
    job.recorded("--until-oom", "--steps", "1")
    (failure,) = stepstats.memory(job.trace())["out_of_memory"]
    large = [(one["bytes"], one["category"]) for one in failure["holders"] if one["bytes"] > 2**23]
    assert failure["op"]["phase"] == "backward"
    assert large == [(50_000 * width * 4, "activation") for width in (70, 50, 50)]


@pytest.mark.parametrize("step", [TRAIN, INFER], ids=["train", "infer"])
def test_loading_that_hides_behind_kernels_costs_nothing(tmp_path, step):
    """The stream's clock sets the period, so it does not depend on this machine's speed."""
    job = Job(
        tmp_path,
        SETUP,
        step.replace(".repeat(1, 100)", "").replace("Adam", "SGD"),
        f"""
        simulated_device.set_kernel_ns({15_000_000 if step is TRAIN else 80_000_000})
        x = batch()
        for number in range(8):
            if number == 1:
                device.synchronize()
                start_ns = time.time_ns()
            time.sleep(0.1 * (number > 1))
            step(x)
            if number == 5:
                waits = simulated_device.synchronise_count()
        device.synchronize()
        print(json.dumps([(time.time_ns() - start_ns) / 7, waits]))
        """,
    )
    (period_ns, plain_waits), (_, waits) = printed(job.plain()), printed(job.recorded())
    summary = stepstats.summary(job.trace())
    assert summary["step_ns"] == pytest.approx(period_ns, rel=0.05)
    assert not {"input", "python"} & {finding["kind"] for finding in summary["findings"]}
    assert waits == plain_waits


def test_without_kernels_the_times_are_said_to_be_the_hosts(tmp_path):
    sleepy = LOOP.replace("x = batch()", "x = batch(); time.sleep(0.05)")
    job = Job(tmp_path, SETUP, "simulated_device.report_kernels(False)", TRAIN, sleepy)
    peak_bytes = printed(job.recorded())
    summary = stepstats.summary(job.trace())
    assert any("host's" in warning for warning in summary["warnings"])
    assert not {"input", "python", "launches"} & {
        finding["kind"] for finding in summary["findings"]
    }
    assert allocator(job.trace())["peak_bytes"] == peak_bytes


@pytest.mark.exhaustive
def test_without_memory_events_the_peak_is_the_counters_and_says_so(tmp_path):
    job = Job(tmp_path, SETUP, "simulated_device.report_memory(False)", TRAIN, LOOP)
    peak_bytes = printed(job.recorded())
    found = allocator(job.trace())
    assert (found["peak_bytes"], "peak_bytes" in found["inferred"]) == (peak_bytes, True)
    assert any("reports no memory events" in warning for warning in job.trace().warnings)


@pytest.mark.exhaustive
def test_memory_that_another_thread_takes_is_a_warning(tmp_path):
    job = Job(
        tmp_path,
        SETUP,
        TRAIN,
        """
        from concurrent.futures import ThreadPoolExecutor
        thread, kept = ThreadPoolExecutor(1), []
        for number in range(8):
            if number == 4:
                kept.append(thread.submit(batch, 100_000).result())
            step(batch())
        """,
    )
    job.recorded()
    assert not job.trace().select(step=3).allocations.is_empty()
    assert stepstats.load(job.out / "step-000003-rank-0000.pb").warnings == ()
    assert "SIM:0's own counter says" in job.trace().warnings[0]


@pytest.mark.exhaustive
def test_a_second_device_has_its_kernels_and_its_peak(tmp_path):
    job = Job(
        tmp_path,
        SETUP,
        """
        model[4].to("sim:1")
        model[4].register_forward_pre_hook(lambda _, inputs: inputs[0].to("sim:1"))
        """,
        TRAIN,
        LOOP.replace(
            "device.max_memory_allocated()", "list(map(device.max_memory_allocated, [0, 1]))"
        ),
    )
    peaks = printed(job.unharmed())
    trace = job.trace()
    assert [allocator(trace, f"sim:{index}")["peak_bytes"] for index in (0, 1)] == peaks
    last = trace.ops.filter(kind="kernel", module="4", phase="backward", step=6)
    assert "SIM:1" in last["device"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.exhaustive
def test_a_checkpoint_is_rerun_in_its_own_modules(tmp_path, reentrant):
    job = Job(
        tmp_path,
        SETUP,
        TRAIN.replace("model(x)", "forward(x)"),
        f"""
        from torch.utils.checkpoint import checkpoint
        def forward(x):
            options = dict(use_reentrant={reentrant}, preserve_rng_state=False)
            return checkpoint(model, x.requires_grad_(), **options)
        """,
        LOOP,
    )
    job.unharmed()
    ops = job.trace().ops.filter(step=4).sort("start_ns")
    for op, phase, modules in [
        ("aten::tanh", "recompute", ["1", "3"]),
        ("aten::tanh_backward", "backward", ["3", "1"]),
    ]:
        own = ops.filter(op=op, phase=phase)
        assert own["module"].unique(maintain_order=True).to_list() == modules
    assert not ops.filter(op="aten::mm", phase="backward")["module"].has_nulls()


@pytest.mark.exhaustive
def test_a_recorder_has_the_devices_peak_too(tmp_path):
    job = Job(
        tmp_path,
        SETUP,
        TRAIN,
        """
        import stepstats
        recorder = stepstats.Recorder("run", skip=2, steps=1)
        for _ in range(3):
            device.reset_peak_memory_stats()
            recorder.run(step, batch())
        print(device.max_memory_allocated())
        """,
    )
    peak_bytes = printed(job.plain())
    assert (allocator(job.trace())["peak_bytes"], job.trace().warnings) == (peak_bytes, ())
    assert len(job.trace().ops.filter(kind="kernel", phase="backward"))
