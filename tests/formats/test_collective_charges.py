"""Exports built so that what communication and each module cost is known."""

import json
import random

import polars as pl
import pytest

import stepstats

MAIN, AUTOGRAD, GLOO = 11, 12, 13
WRAPPER = "autograd::engine::evaluate_function: "


class Export:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.events, self.now_us, self.free_us = [], self.random.randrange(10**9), 0

    def add(self, category, name, start_us, length_us, thread, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread, "args": args}
        self.events.append(event | {"ts": start_us, "dur": length_us})

    def op(self, name, thread, *inside, category="cpu_op", **args):
        """A function that runs the op when it is called, with the functions `inside` it."""

        def run():
            start_us = self.now_us
            for each in [*inside, None]:
                self.now_us += 2
                if each:
                    each()
            self.add(category, name, start_us, self.now_us - start_us, thread, **args)
            self.now_us += 1

        return run

    def kernel(self, name, thread, length_us):
        def run():
            args = {"correlation": len(self.events) + 1}
            self.op("cudaLaunchKernel", thread, category="cuda_runtime", **args)()
            start_us = max(self.now_us, self.free_us)
            self.add("kernel", name, start_us, length_us, 7, device=0, **args)
            self.free_us = start_us + length_us

        return run

    def pause(self, length_us, collective_us=None):
        """With a collective that starts as the pause does, on a thread of its own."""

        def run():
            if collective_us:
                self.add("user_annotation", "gloo:all_reduce", self.now_us, collective_us, GLOO)
            self.now_us += length_us

        return run

    def loaded(self, folder):
        self.random.shuffle(self.events)
        (folder / "t.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": self.events}))
        return stepstats.load(folder / "t.json")


def numbered(sequence, forward_thread):
    return {"Sequence number": sequence, "Fwd thread id": forward_thread}


@pytest.mark.parametrize("seed", range(4))
def test_a_collective_is_not_charged_to_the_module_whose_hook_launched_it(seed, tmp_path):
    export = Export(seed)
    op, kernel, choose = export.op, export.kernel, export.random
    kind = choose.choice(["Conv2d", "Linear", "Embedding"])
    costs_us = {f"{kind}_{n}": choose.randrange(200, 900) for n in range(choose.randrange(2, 6))}
    collective_us = choose.randrange(5_000, 20_000)
    name = choose.choice(["ncclDevKernel_AllReduce_Sum_f32", "rcclGenericKernel"])
    launch = op("c10d::allreduce_", AUTOGRAD, kernel(name, AUTOGRAD, collective_us))
    if seed % 2:
        launch = op("FSDP::post_backward_reduce (0)", AUTOGRAD, launch, category="user_annotation")
    for number, (module, cost_us) in enumerate(costs_us.items()):
        work = op("aten::mm", MAIN, kernel("gemm", MAIN, cost_us), **numbered(number, 0))
        op(f"nn.Module: {module}", MAIN, work, category="python_function")()
    for number, cost_us in reversed(list(enumerate(costs_us.values()))):
        work = op("aten::mm", AUTOGRAD, kernel("gemm", AUTOGRAD, 2 * cost_us))
        node = op("MmBackward0", AUTOGRAD, work, **numbered(number, 1))
        op(f"{WRAPPER}MmBackward0", AUTOGRAD, node, **numbered(number, 1))()
        op(f"{WRAPPER}torch::autograd::AccumulateGrad", AUTOGRAD, *[launch] * (number == 0))()
    op("aten::copy_", AUTOGRAD, kernel("copy", AUTOGRAD, 50))()
    trace = export.loaded(tmp_path)

    expected_ns = {module: 3_000 * cost_us for module, cost_us in costs_us.items()}
    expected_ns |= {"(communication)": 1_000 * collective_us, "(no module)": 50_000}
    rows = stepstats.top(trace, "module")["rows"]
    assert {row["name"]: row["device_ns"] for row in rows} == expected_ns
    largest = stepstats.summary(trace)["modules"][0]
    assert (largest["name"], largest["time_ns"]) == ("(communication)", 1_000 * collective_us)
    largest = stepstats.path(trace)["modules"][0]
    assert (largest["name"], largest["work_ns"]) == ("(communication)", 1_000 * collective_us)
    on_autograd = trace.ops.filter(lane=f"thread {AUTOGRAD}")
    assert set(on_autograd["phase"]) == {"backward", "communication"}

    def gain_ns(pattern):
        answer = stepstats.whatif(trace, {pattern: 2})
        return answer["replayed_ns"] - answer["predicted_ns"]

    # The host's own few microseconds get shorter too.
    first = f"{kind}_0"
    assert gain_ns(first) == pytest.approx(expected_ns[first] / 2, abs=20_000)
    assert gain_ns("communication") == pytest.approx(500 * collective_us, abs=20_000)
    assert gain_ns("backward") == pytest.approx(1_000 * sum(costs_us.values()), abs=50_000)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("is_async", "between", "pause", "waited"),
    [
        # In parts of the collective's length: how long the thread pauses, and waits of that.
        pytest.param(False, None, 1, 1, id="blocking"),
        pytest.param(False, None, 4, 1, id="blocking, and then Python"),
        pytest.param(True, None, 1, 1, id="waited for later"),
        pytest.param(True, None, 0.9, 0.9, id="woken before the range closes"),
        pytest.param(True, None, 4, 0, id="hidden behind Python"),
        pytest.param(True, "aten::mm", 1, 0, id="hidden behind an op"),
    ],
)
def test_only_the_wait_for_a_collective_on_gloo_costs_the_step(
    is_async, between, pause, waited, seed, tmp_path
):
    export = Export(seed)
    op, length_us = export.op, export.random.randrange(2_000, 90_000)
    call = op("c10d::allreduce_", MAIN, **{"Concrete Inputs": ["", "", str(is_async), "-1"]})
    stop = export.pause(int(pause * length_us), length_us)
    body = op("Average", MAIN, call, op(between, MAIN, stop) if between else stop)
    op("nn.Module: Mix_0", MAIN, body, category="python_function")()
    op("aten::relu", MAIN, export.pause(length_us))()
    trace = export.loaded(tmp_path)

    self_ns = {row["name"]: row["self_ns"] for row in stepstats.top(trace, "module")["rows"]}
    assert self_ns["(communication)"] == pytest.approx(1_000 * waited * length_us, abs=20_000)
    assert self_ns["Mix_0"] == pytest.approx(1_000 * (pause - waited) * length_us, abs=20_000)
    assert trace.ops.filter(pl.col("op").str.contains("inferred wait")).height == bool(waited)
