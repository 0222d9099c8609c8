"""PyTorch's own trace files, and what they say about accelerators."""

import json

import polars as pl
import pytest
import torch
import torch_models
from helpers import SHARED, answer, needs_shared, output

import stepstats
from stepstats.dialects.gpu.short_names import short_kernel_name


def event(category, name, ts, dur, tid=1, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 0,
        "tid": tid,
        "ts": ts,
        "dur": dur,
        "args": args,
    }


def launched(name, launch_us, start_us, duration_us, stream=7, category="kernel"):
    return [
        event("cuda_runtime", "cudaLaunchKernel", launch_us, 1, correlation=launch_us),
        event(category, name, start_us, duration_us, stream, device=0, correlation=launch_us),
    ]


def written(tmp_path, events):
    (tmp_path / "t.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    return tmp_path / "t.json"


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """One step of one model, as PyTorch exports it and as we record it."""
    folder = tmp_path_factory.mktemp("both")
    model, x = torch_models.Encoder(), torch.ones(2, 24, 64)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with torch.profiler.profile(record_shapes=True, profile_memory=True, with_stack=True) as theirs:
        step()
    theirs.export_chrome_trace(str(folder / "theirs.json"))
    stepstats.Recorder(folder / "ours").run(step)
    return folder / "theirs.json", folder / "ours"


@pytest.mark.torch
def test_an_export_and_a_recording_give_the_same_op_table(both):
    theirs, ours = (stepstats.load(path) for path in both)
    columns = ["op", "kind", "parent", "phase", "input_shapes", "flops", "moved_bytes"]
    assert theirs.ops[columns].rows() == ours.ops[columns].rows()
    tables = [
        {row["name"]: (row["count"], row["allocated_bytes"]) for row in stepstats.top(t)["rows"]}
        for t in (theirs, ours)
    ]
    assert tables[0] == tables[1]


@pytest.mark.torch
def test_stacks_give_modules_and_lines_to_backward_too(both):
    products = stepstats.load(both[0]).ops.filter(pl.col("flops").is_not_null())
    head = products.filter(pl.col("module").str.contains(r"^Encoder_0\.Linear_\d+$"))
    assert head["op", "phase"].rows() == [
        ("aten::addmm", "forward"),
        *[("aten::mm", "backward")] * 2,
    ]
    assert head["line"].str.contains(r"torch_models\.py:\d+ \(forward\)$").all()


def test_idle_time_is_split_by_cause(tmp_path):
    path = written(
        tmp_path,
        [
            *launched("first", 1000, 1002, 98),
            *launched("ncclKernel_AllReduce", 1010, 1050, 60, stream=8),
            *launched("queued", 1020, 1113, 7),
            *launched("late", 1140, 1150, 50),
            event("cuda_runtime", "cudaStreamSynchronize", 1160, 41, correlation=1),
            *launched("Memcpy HtoD", 1210, 1220, 10, category="gpu_memcpy"),
            event("user_annotation", "enumerate(DataLoader)#x.__next__", 1225, 505),
            *launched("fed", 1735, 1740, 10),
        ],
    )
    gpu, cpu = answer("summary", path)["devices"]
    assert (gpu["kind"], cpu["kind"], cpu["idle_ns"]) == ("gpu", "cpu", None)
    parts_us = [
        gpu[f"{part}_ns"] // 1000 for part in ("compute", "copy", "communication", "busy", "idle")
    ]
    assert parts_us == [165, 10, 60, 185, 563]
    causes_us = {cause: ns // 1000 for cause, ns in gpu["idle_causes_ns"].items()}
    assert causes_us == {"data_loader": 500, "sync": 20, "launches": 2 + 30 + 10, "other": 3}
    assert "data loader 67%" in output("summary", path)


def test_one_graph_launch_owns_many_kernels_and_strays_still_count(tmp_path):
    path = written(
        tmp_path,
        [
            event("cpu_op", "replay", 1000, 10),
            event("cuda_driver", "cuGraphLaunch", 1001, 5, correlation=9),
            *(event("kernel", "k", 1020 + 10 * i, 5, 7, correlation=9) for i in range(3)),
            event("kernel", "stray", 1100, 4, 7, correlation=99),
            event("made_up", "unknown", 1100, 4),
        ],
    )
    top = answer("top", path)
    assert {row["name"]: row["device_ns"] for row in top["rows"]} == {
        "k": 15000,
        "replay": 0,
        "stray": 4000,
        "cuGraphLaunch": 0,
    }
    assert top["warnings"] == ["set aside 1 event of unknown category: made_up"]


def test_bytes_that_are_not_text_in_an_input_cost_nothing(tmp_path):
    inputs = {"Input Dims": [[2, 3]], "Input type": ["float"], "Concrete Inputs": ["odd"]}
    path = tmp_path / "odd.json"
    text = json.dumps({"traceEvents": [event("cpu_op", "aten::relu", 10, 5, **inputs)]})
    path.write_bytes(text.encode().replace(b"odd", b"\xff"))
    assert stepstats.load(path).ops.select("op", "input_shapes").rows() == [
        ("aten::relu", "[[2, 3]]")
    ]


def test_another_vendors_accelerator_is_named(tmp_path):
    events = [
        event("mtia_runtime", "runFunction", 1000, 5, correlation=1),
        event("mtia_ccp_events", "runFunction - job", 1010, 50, 1, device=2, correlation=1),
    ]
    device = answer("summary", written(tmp_path, events))["devices"][0]
    assert (device["name"], device["kind"], device["busy_ns"]) == ("MTIA:2", "mtia", 50_000)


def test_memory_carries_over_steps_and_a_failure_is_reported(tmp_path):
    def memory(ts, size, address, total, name="[memory]"):
        args = {
            "Bytes": size,
            "Addr": address,
            "Total Allocated": total,
            "Device Type": 1,
            "Device Id": 0,
        }
        return {"ph": "i", "name": name, "tid": 1, "ts": ts, "args": args}

    events = [
        event("user_annotation", "ProfilerStep#3", 1000, 100),
        event("user_annotation", "ProfilerStep#4", 1100, 100),
        event("cpu_op", "aten::exp", 1010, 10),
        event("cpu_op", "aten::mm", 1110, 30),
        memory(1011, 512, 1, 1512),
        memory(1111, 2048, 2, 3560),
        memory(1112, 2**30, 0, 3560, "[OutOfMemory]"),
        memory(1150, -512, 1, 3048),
    ]
    held = answer("memory", written(tmp_path, events))
    (gpu,), (failure,) = held["allocators"], held["out_of_memory"]
    assert (gpu["step"], gpu["baseline_bytes"], gpu["peak_bytes"]) == (4, 1512, 3560)
    assert [(h["bytes"], h["op"]) for h in gpu["holders"]] == [
        (2048, "aten::mm"),
        (1000, None),
        (512, "aten::exp"),
    ]
    assert (failure["requested_bytes"], failure["held_bytes"], failure["op"]["op"]) == (
        2**30,
        3560,
        "aten::mm",
    )


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<float, "
            "float, float, at::native::binary_internal::MulFunctor<float> > >(int, Array<char*>)",
            "vectorized_elementwise_kernel<MulFunctor>",
        ),
        ("void at::native::(anonymous namespace)::softmax_warp<float, 7>(float*)", "softmax_warp"),
        ("_ZN7cutlass6KernelINS_4gemm9SplitGemmILi64EEEEEvNT_6ParamsE", "Kernel<SplitGemm>"),
        ("ncclKernel_AllReduce_RING(ncclDevComm*, unsigned long)", "ncclKernel_AllReduce_RING"),
        ("ampere_sgemm_128x64_nn", "ampere_sgemm_128x64_nn"),
        ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pageable -> Device)"),
    ],
)
def test_kernel_names_are_shortened(name, short):
    assert short_kernel_name(name) == short


@needs_shared
@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.exhaustive
def test_figures_that_other_tools_give(tmp_path, converted):
    def load(name):
        path = SHARED / "kineto" / f"{name}.pt.trace.json.gz"
        if converted:
            stepstats.convert(path, tmp_path / name, to="pb")
        return stepstats.load(tmp_path / name if converted else path)

    # TraceLens reads times as floats, which costs it some nanoseconds.
    for name, busy_ns, idle_ns in [
        ("tracelens-h100-bert-small", 309_438, 3_598_387),
        ("tracelens-vllm-decode-graph", 10_717_697, 25_484),
    ]:
        gpu = stepstats.summary(load(name))["devices"][0]
        assert (gpu["busy_ns"], gpu["idle_ns"]) == pytest.approx((busy_ns, idle_ns), abs=15)

    summary = stepstats.summary(load("resnet50-workers0-2021"))
    gpu = summary["devices"][0]
    assert summary["steps"] == 6
    assert summary["elapsed_ns"] / 6000 == pytest.approx(177_592, rel=0.001)
    assert round(gpu["compute_ns"] / 6000) == 98_589
    assert round(gpu["idle_causes_ns"]["data_loader"] / 6000) == 59_262
    assert len(load("hta-nccl-metadata").ops.filter(kind="collective")) == 21


@needs_shared
@pytest.mark.parametrize(
    ("name", "warning"),
    [
        *(
            (name, "1 event could not be read")
            for name in ("windows-path", "quote-in-name", "control-byte", "not-utf8")
        ),
        *(
            (name, "1 event with impossible times")
            for name in ("kernel-at-zero", "negative-duration")
        ),
        ("cut-short", "ends early"),
    ],
)
def test_damaged_files_keep_what_can_be_read(name, warning):
    trace = stepstats.load(SHARED / "damaged" / f"{name}.json")
    work = trace.ops.filter(pl.col("kind") != "launch")["op", "duration_ns"].rows()
    assert work == [("aten::mm", 100_000), ("gemm", 200_000), ("aten::relu", 40_000)]
    assert stepstats.summary(trace)["wall_ns"] <= 340_000
    (given,) = trace.warnings
    assert warning in given
