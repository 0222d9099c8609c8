"""Made-up ONNX Runtime profiles of the CUDA and ROCm providers, laid out as it writes them."""

import json
import random
from collections import Counter

import polars as pl
import pytest

import stepstats

KERNELS = {
    "MatMul": ("ampere_sgemm_128x64_nn", "Cijk_Ailk_Bljk_SB_MT64x64x16"),
    "Softmax": ("softmax_warp_forward", "softmax_warp_forward"),
}


def event(category, name, ts, dur, tid=-1, **args):
    return {"cat": category, "pid": 1, "tid": tid, "dur": dur, "ts": ts, "ph": "X"} | {
        "name": name,
        "args": args,
    }


def profile(rng, is_rocm, names_parents):
    """Events, and by step and module the kernels' time. The GPU falls ever further behind."""
    provider = "ROCMExecutionProvider" if is_rocm else "CUDAExecutionProvider"
    stream = {"stream": hex(rng.getrandbits(40)) if is_rocm else str(rng.randrange(99))}
    ops = [rng.choice(list(KERNELS)) for _ in range(rng.randrange(3, 7))]
    now = free = rng.randrange(10**6)
    events, times = [event("Session", "model_loading_uri", 0, 0, 7)], Counter()
    for step in range(rng.randrange(2, 5)):
        began, now = now, now + 5
        if step == 0:
            copy = "hipMemcpyWithStream" if is_rocm else "MemcpyHostToDevice"
            events.append(event("Kernel", copy, began + 1, 3, op_name="", **stream))
            times[0, None] = 3000
        for number, op in enumerate(ops):
            name = f"/layer{number}/{op}_kernel_time"
            events.append(event("Node", name, now, 10, 7, op_name=op, provider=provider))
            parent = {"parent_name": name} if names_parents else {}
            for _ in range(rng.randrange(1, 3)):
                start, length = max(free, now + 5), rng.randrange(50, 300)
                kernel = KERNELS[op][is_rocm]
                events.append(
                    event("Kernel", kernel, start, length, op_name=op, **stream, **parent)
                )
                free = start + length
                times[step, f"layer{number}"] += 1000 * length
            now += 12
        events.append(event("Session", "model_run", began, now - began, 7))
        now += 3
    return events, times


def loaded(folder, events):
    (folder / "profile.json").write_text(json.dumps(events))
    return stepstats.load(folder / "profile.json")


def device_times(trace):
    work = trace.ops.filter(device="GPU:0").group_by("step", "module")
    return {(step, module): ns for step, module, ns in work.agg(pl.sum("duration_ns")).rows()}


@pytest.mark.parametrize("seed", range(4))
def test_a_kernel_belongs_to_the_node_that_launched_it(tmp_path, seed):
    events, times = profile(random.Random(seed), is_rocm=seed % 2, names_parents=seed % 4 < 2)
    trace = loaded(tmp_path, events)
    assert trace.format == "onnxruntime" and device_times(trace) == times
    assert set(trace.ops.filter(pl.col("module").is_null(), device="GPU:0")["kind"]) == {"copy"}
    answer = stepstats.summary(trace)
    assert answer["time_ns"] == sum(times.values()) and not answer["kernels_missing"]
    assert {row["name"] for row in answer["top_ops"]} >= set(trace.ops.filter(kind="op")["op"])
    assert not any("without their kernels" in warning for warning in answer["warnings"])


def test_kernels_that_are_listed_apart_go_by_their_parents_name(tmp_path):
    events, times = [], {}
    for step, began in enumerate((0, 1000)):
        name = "/fc/MatMul_kernel_time"
        args = {"op_name": "MatMul", "provider": "CUDAExecutionProvider"}
        events += [event("Node", name, began + 1, 9, 7, **args)]
        events += [event("Session", "model_run", began, 500, 7)]
        events += [event("Kernel", "gemm", began + 20, 100 + step, parent_name=name)]
        times[step, "fc"] = 1000 * (100 + step)
    events.sort(key=lambda one: one["cat"] == "Kernel")
    assert device_times(loaded(tmp_path, events)) == times


def test_a_profile_without_kernels_says_so(tmp_path):
    events, _ = profile(random.Random(0), is_rocm=False, names_parents=True)
    trace = loaded(tmp_path, [one for one in events if one["cat"] != "Kernel"])
    assert stepstats.summary(trace)["kernels_missing"]
