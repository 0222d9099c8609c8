"""`fit` and `diff` on steps with several micro-batches, and on several kinds of step."""

import gc

import polars as pl
import pytest

import stepstats
from stepstats.errors import StepstatsError
from stepstats.trace.making import make_trace
from stepstats.trace.steps import back_to_back

MS = 10**6


def accumulated(folder, batch, micro_batch, keeps_outputs):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gc.collect()
    recorder = stepstats.Recorder(folder, skip=1)
    for _ in range(2):
        with recorder.step():
            outputs = []
            for part in torch.ones(batch, 32, 64).split(micro_batch):
                output = model(part)
                output.square().mean().backward()
                outputs += [output.detach()] * keeps_outputs
            optimizer.step()
            optimizer.zero_grad()
            del outputs, output, part
    return stepstats.load(folder)


def growth(trace):
    """Tensors that other tests left in this process count as held before the step."""
    (peak,) = stepstats.memory(trace)["allocators"]
    return peak["peak_bytes"] - peak["baseline_bytes"], peak["baseline_bytes"]


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(lambda n: (3 * n, n, False), id="larger micro-batches"),
        pytest.param(lambda n: (n, 1, True), id="more micro-batches, whose outputs are kept"),
        pytest.param(lambda n: (n, 2, False), id="one micro-batch, then more"),
        pytest.param(lambda n: (32, n, False), id="fewer and larger micro-batches"),
    ],
)
def test_gradient_accumulation_grows_as_a_real_run_does(tmp_path, shape):
    traces = {n: accumulated(tmp_path / str(n), *shape(n)) for n in (2, 4, 16)}
    real_bytes, _ = growth(traces.pop(16))
    got = stepstats.fit(traces, at=16)
    assert got["peak_bytes"] - growth(traces[4])[1] == pytest.approx(real_bytes, rel=0.03)
    assert got["warnings"] == []


def run(*steps):
    """Each step is a kind, one op's time, the pause before it, and the size of its one buffer."""
    rows, now = [], 0
    for number, (kind, op_ns, pause_ns, size) in enumerate(steps):
        start_ns, now = now + pause_ns, now + pause_ns + op_ns
        rows.append((number, kind, start_ns, now, size))
    table = pl.DataFrame(rows, ["step", "kind", "start_ns", "end_ns", "bytes"], orient="row")
    ops = table.select(
        "step",
        "start_ns",
        duration_ns=pl.col("end_ns") - pl.col("start_ns"),
        op=pl.lit("A"),
        module="kind",
        device=pl.lit("CPU:0"),
    )
    key = {"allocator": pl.lit("cpu"), "device": pl.lit("CPU:0")}
    buffers = table.select(
        "step", "bytes", op_id="step", alloc_ns="start_ns", free_ns="end_ns", **key
    )
    allocators = table.select("step", baseline_known=True, **key)
    return back_to_back(
        make_trace("made up", steps=table, ops=ops, allocations=buffers, allocators=allocators)
    )


def sized(n, *more):
    """Training has the higher peak up to size 10, and evaluation from there on."""
    steps = [("compile", 1, 0, 10**9), ("train", 1, 0, 9000 + 100 * n), ("eval", 1, 0, 1000 * n)]
    return run(*steps, *more)


def test_fit_answers_for_the_kind_that_needs_most():
    traces = {2: sized(2), 4: sized(4)}
    for at, kinds in ((5, {"train": 9500, "eval": 5000}), (50, {"eval": 50_000, "train": 14_000})):
        got = stepstats.fit(traces, at=at)
        assert [(one["kind"], one["peak_bytes"]) for one in got["kinds"]] == list(kinds.items())
        assert (got["kind"], got["peak_bytes"]) == next(iter(kinds.items()))
    assert stepstats.fit(traces, memory_bytes=9700)["largest"] == 7
    assert stepstats.fit(traces, memory_bytes=20_000)["largest"] == 20


def test_fit_says_which_kinds_it_cannot_pair():
    got = stepstats.fit({2: sized(2), 4: sized(4, ("prefill", 1, 0, 10**6))}, at=8)
    assert got["kind"] == "train" and "not every recording has prefill steps" in got["warnings"][0]
    with pytest.raises(StepstatsError, match="share no kind of step"):
        stepstats.fit({2: run(("train", 1, 0, 10)), 4: run(("eval", 1, 0, 20))}, at=8)


def test_diff_times_the_bases_main_kind_and_takes_the_peak_of_all():
    train = [("train", 10 * MS, 0, 100)] * 5
    base, new = (
        run(*train, *[("eval", MS, 0, 200)] * 6),
        run(*train, *[("eval", 50 * MS, 0, 300)] * 6),
    )
    got = stepstats.diff(base, new, fail_over={"time": 0.1, "memory": 0.1})
    assert (got["time"]["base_ns"], got["time"]["new_ns"]) == (10 * MS, 10 * MS)
    verdicts = [(budget["exceeded"], budget["cause"]) for budget in got["budgets"]]
    assert verdicts == [(False, None), (True, "eval")]
    assert "those of the train steps" in got["warnings"][0]


def test_diff_counts_the_time_between_steps_and_blames_no_module_for_it():
    base, new = (run(*[("train", 10 * MS, pause_ns, 100)] * 6) for pause_ns in (0, 5 * MS))
    got = stepstats.diff(base, new, fail_over={"time": 0.1})
    assert got["time"]["new_ns"] == stepstats.summary(new)["step_ns"] == 15 * MS
    assert (got["budgets"][0]["exceeded"], got["budgets"][0]["cause"]) == (True, "(between steps)")
