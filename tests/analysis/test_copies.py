"""Copies between host and device that hold a step up, in built traces and a real one."""

import random

import pytest
from helpers import SHARED
from nsight_exports import Export, Process

import stepstats

REAL = SHARED.parent / "gpu_traces" / "real" / "nsys-h100-2gpu.sqlite"
MS = 10**6


def summary(path, copy_ns, kernel_ns, *, beside=False, idle_ns=0, pinned=True):
    """Each step fetches offloaded weights at 20 GB/s, and then, or meanwhile, runs a kernel."""
    export, start = Export(), MS
    process = Process(export, 40)
    for step in range(4):
        ran = start + 10_000 + (0 if beside else copy_ns)
        end = ran + kernel_ns + idle_ns
        process.range(f"step {step}", start, end)
        process.range("FSDP::pre_forward (block), op_id = 1", start + 1, start + 4_000)
        process.range("aten::copy_, op_id = 2", start + 2, start + 3_000)
        process.copy(start + 3, start + 10_000, copy_ns, 20 * copy_ns, pinned, stream=9)
        process.kernel("sm90_xmma_gemm", start + 5_000, ran, kernel_ns)
        start = end
    return stepstats.summary(export.save(path))


def found(answer):
    return next((each for each in answer["findings"] if each["kind"] == "copies"), None)


@pytest.mark.parametrize("seed", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_only_copies_with_nothing_beside_them_hold_a_busy_device_up(tmp_path, seed):
    rng = random.Random(seed)
    copy_ns, kernel_ns = rng.randrange(4 * MS, 8 * MS), rng.randrange(8 * MS, 12 * MS)
    answer = summary(tmp_path / "a", copy_ns, kernel_ns, pinned=bool(seed))
    finding = found(answer)
    assert (finding["saving_ns"], finding["evidence"]["moved_bytes"]) == (copy_ns, 20 * copy_ns)
    assert "20.0 GB/s, mostly from the host" in finding["title"]
    assert ("offloading" if seed else "Pin") in finding["change"]
    assert set(stepstats.load(tmp_path / "a").ops.filter(kind="copy")["phase"]) == {"other"}

    overlapped = summary(tmp_path / "b", copy_ns, kernel_ns, beside=True)
    assert found(overlapped) is None
    assert answer["step_ns"] - overlapped["step_ns"] == finding["saving_ns"]
    assert found(summary(tmp_path / "c", copy_ns, MS, idle_ns=2 * copy_ns)) is None


@pytest.mark.slow
@pytest.mark.skipif(not REAL.exists(), reason="../shared/gpu_traces is absent")
def test_a_real_job_with_offloaded_weights_is_held_up_by_its_copies():
    answer = stepstats.summary(REAL)
    assert answer["findings"][0] == found(answer)
    # The sum of its 225 copies from the host, by SQL.
    assert found(answer)["saving_ns"] == pytest.approx(920_872_841, rel=0.001)
    assert not [warning for warning in answer["warnings"] if "stop part way" in warning]
