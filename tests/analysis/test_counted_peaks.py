"""Where lifetimes are inferred, a runtime's counter outranks them in every answer."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import output

import stepstats
from stepstats.errors import StepstatsError
from stepstats.trace.making import make_trace

MIB = 1 << 20


def inferred(buffer_bytes, counters, is_whole=True, name="the allocator"):
    """A step for each reading of the counter. It holds 1000 bytes, and makes one buffer."""
    key = {"allocator": "pool", "device": "CPU:0"}
    ops, buffers, allocators = [], [], []
    for step, counter_bytes in enumerate(counters):
        at = {"step": step, **key}
        ops.append({"step": step, "op": "A", "module": "m", "start_ns": 10 * step})
        made = {"op_id": step, "alloc_ns": 10 * step, "free_ns": 10 * step + 5}
        buffers += [at | {"bytes": 1000}, at | made | {"bytes": buffer_bytes}]
        allocators.append(at | {"counter_peak_bytes": counter_bytes})
    return make_trace(
        "made up",
        ops=pl.DataFrame(ops).with_columns(duration_ns=5, device=pl.lit("CPU:0")),
        allocations=pl.DataFrame(buffers),
        allocators=pl.DataFrame(allocators).with_columns(
            inferred=True, baseline_known=is_whole, counter=pl.lit(name)
        ),
    )


def gate(base, new):
    (budget,) = stepstats.diff(base, new, fail_over={"memory": 0.1})["budgets"]
    return budget


@pytest.mark.parametrize("counter_bytes", [5000, 2500])
def test_the_counter_is_the_peak_and_the_holders_add_up_to_it(counter_bytes):
    trace = inferred(2000, [None, counter_bytes, None])
    (peak,) = stepstats.memory(trace)["allocators"]
    assert (peak["step"], peak["peak_bytes"]) == (1, counter_bytes)
    held = {group["name"]: group["bytes"] for group in peak["by_category"]}
    assert held == {None: 3000, "unexplained": counter_bytes - 3000}
    assert "holders" in peak["inferred"] and "peak_bytes" not in peak["inferred"]
    assert stepstats.summary(trace)["peaks"][0]["peak_bytes"] == counter_bytes


@pytest.mark.parametrize(("counter_bytes", "peak_bytes"), [(5000, 5000), (2500, 3000)])
def test_a_counter_of_a_part_can_only_raise_the_peak(counter_bytes, peak_bytes):
    trace = inferred(2000, [counter_bytes], name="ONNX Runtime's arena")
    (peak,) = stepstats.memory(trace)["allocators"]
    assert peak["peak_bytes"] == peak_bytes and "peak_bytes" in peak["inferred"]


def test_fit_extends_what_only_the_counter_saw():
    got = stepstats.fit({n: inferred(100 * n, [1000 + 700 * n]) for n in (2, 4)}, at=32)
    assert (got["peak_bytes"], got["warnings"]) == (1000 + 700 * 32, [])
    got = stepstats.fit({n: inferred(100 * n, [None]) for n in (2, 4)}, at=32)
    assert got["peak_bytes"] == 4200 and "rests on an estimate" in got["warnings"][0]


def test_the_gate_compares_like_with_like():
    over = gate(inferred(2000, [4000]), inferred(2000, [8000]))
    assert (
        over["exceeded"] and over["cause"] == "(unexplained)" and "estimate" not in over["reason"]
    )
    # Inference that missed half the memory is no rise, if both counters agree.
    assert gate(inferred(500, [6000], is_whole=False), inferred(5000, [6000]))["change"] == 0
    one_sided = gate(inferred(2000, [None]), inferred(2000, [8000]))
    assert one_sided["change"] == 0 and "estimate" in one_sided["reason"]
    for counter_bytes in (None, 6000):
        with pytest.raises(StepstatsError, match="not alike"):
            gate(inferred(500, [None], is_whole=False), inferred(5000, [counter_bytes]))


@pytest.fixture(scope="module")
def scratchy(tmp_path_factory):
    """A model whose attention scores are scratch space, which no graph shows."""
    import onnx
    from onnx_models import model, ones

    folder = tmp_path_factory.mktemp("scratchy")
    built = model(
        """(float[n,250,32] x) => (float[n,250,32] y)
        { a = Sin(x) b = com.microsoft.Attention<num_heads=4>(a, w, c) y = Cos(b) }""",
        ["/before/Sin", "/attention/Attention", "/after/Cos"],
        w=ones(32, 96),
        c=ones(96),
    )
    onnx.save(built, folder / "m.onnx")
    for size in (4, 8):
        output("record", "-o", folder / str(size), "--dim", f"n={size}", folder / "m.onnx")
    return folder


def profiled(folder, *sizes):
    """The arena's peak by a plain profile, and that profile's file."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "plain")
    options.optimized_model_filepath, options.log_severity_level = str(folder / "ran.onnx"), 3
    session = onnxruntime.InferenceSession(str(folder / "m.onnx"), options)
    for size in sizes:
        session.run(None, {"x": np.ones((size, 250, 32), np.float32)})
    file = Path(session.end_profiling())
    nodes = [event["args"] for event in json.loads(file.read_text()) if event["cat"] == "Node"]
    return int(nodes[-1]["mem_in_use_peak"]), file


@pytest.mark.onnx
def test_onnx_runtimes_peak_is_its_arenas_and_the_feeds(scratchy):
    (peak,) = stepstats.memory(stepstats.load(scratchy / "8"))["allocators"]
    arena_bytes, _ = profiled(scratchy, 8, 8, 8)
    assert peak["peak_bytes"] == pytest.approx(arena_bytes + 4 * 8 * 250 * 32, rel=0.002)
    assert sum(holder["bytes"] for holder in peak["holders"]) == peak["peak_bytes"]
    assert peak["peak_op"]["module"] == "attention"
    assert peak["holders"][0]["category"] == "unexplained"
    assert peak["holders"][0]["bytes"] >= 4 * 8 * 4 * 250 * 250
    assert "The peak is by the runtime's counter" in output("summary", scratchy / "8")


@pytest.mark.onnx
def test_an_earlier_larger_run_is_not_this_steps_peak(scratchy):
    arena_bytes, file = profiled(scratchy, 8, 1, 1)
    trace = stepstats.load(file, model=scratchy / "ran.onnx", step=2)
    (peak,) = stepstats.memory(trace)["allocators"]
    assert peak["counter_peak_bytes"] == arena_bytes > 4 * peak["peak_bytes"]
    assert peak["counter_doubt"] == "hidden" and "peak_bytes" in peak["inferred"]
    with pytest.raises(StepstatsError, match="higher peak before the step"):
        stepstats.fit({1: trace, 8: stepstats.load(scratchy / "8")}, at=16)


@pytest.mark.onnx
def test_fit_on_onnx_runtime_holds_against_real_runs(scratchy):
    def real_bytes(size):
        return profiled(scratchy, size, size, size)[0] + 4 * size * 250 * 32

    traces = {size: stepstats.load(scratchy / str(size)) for size in (4, 8)}
    assert stepstats.fit(traces, at=32)["peak_bytes"] == pytest.approx(real_bytes(32), rel=0.1)
    largest = stepstats.fit(traces, memory_bytes=50 * MIB)["largest"]
    assert 25 * MIB < real_bytes(largest) <= 50 * MIB
    with pytest.raises(StepstatsError, match="at size 45 the peak can be anywhere from"):
        stepstats.fit(traces, at=45)
