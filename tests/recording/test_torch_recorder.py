"""What a PyTorch recording says about ops, and that making it changes nothing."""

import inspect
import json
import sys
import time

import polars as pl
import pytest
import torch
import torch_models
from helpers import no_recording_warning
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepstats
from stepstats.capture.pytorch import tracer
from stepstats.formats.raw.pytorch import dataflow

pytestmark = pytest.mark.torch


def record(tmp_path, function, *args):
    with no_recording_warning():
        stepstats.Recorder(tmp_path).run(function, *args)
    return stepstats.load(tmp_path)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (offset,) = [i for i, line in enumerate(lines) if text in line]
    return f"test_torch_recorder.py:{first + offset}"


def edges(trace, control=False):
    rows = trace.edges.filter(control=control).drop_nulls("producer")
    return {
        (trace.ops["node"][a], trace.ops["node"][b]) for a, b in rows["producer", "consumer"].rows()
    }


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.rest = nn.Sequential(nn.Tanh(), nn.Linear(8, 2))
        self.mix = nn.Parameter(torch.ones(8, 8))

    def forward(self, x):
        hidden = self.first(x)
        mixed = hidden @ self.mix
        return self.rest(mixed)


def test_ops_have_module_phase_line_and_shapes(tmp_path):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

    def step(x):
        net(x).sum().backward()
        optimizer.step()

    trace = record(tmp_path, step, torch.ones(3, 4))

    def places(op, phase):
        rows = trace.ops.filter(op=op, phase=phase).select("module", "line").rows()
        return {(module, line.rsplit("/")[-1]) for module, line in rows}

    first = ("first", line_of(Net.forward, "self.first"))
    mix = ("Net (self)", line_of(Net.forward, "@"))
    last = ("rest.1", line_of(Net.forward, "self.rest"))
    assert places("aten::addmm", "forward") == {first, last}
    assert places("aten::mm", "forward") == {mix}
    assert places("aten::mm", "backward") == {first, mix, last}
    assert places("aten::add_", "optimizer") == {(None, line_of(step, "optimizer.step"))}

    parents = trace.ops["op"].gather(trace.ops.filter(op="aten::addmm")["parent"])
    assert parents.to_list() == ["aten::linear"] * 2
    linear = trace.tensors.join(trace.ops.filter(op="aten::linear"), left_on="op_id", right_on="id")
    assert sorted(linear["shape", "dtype"].rows()) == [([3, 2], "float32"), ([3, 8], "float32")]
    assert trace.ops["node"].is_unique().all()


def test_edges_follow_views_and_writes(tmp_path):
    def step(x):
        made = x.exp()
        before = made.sum()
        made.view(-1)[:2].neg_()
        after = made.t().cos()
        other = torch.sin(x)
        torch.tanh(after, out=other)
        return before + other

    trace = record(tmp_path, step, torch.ones(3, 3))
    views = {"view", "slice", "t"}
    assert {edge for edge in edges(trace) if edge[1] not in views} == {
        ("exp", "sum"),
        ("exp", "neg_"),
        ("neg_", "cos"),
        ("cos", "tanh"),
        ("sin", "tanh"),
        ("sum", "add"),
        ("tanh", "add"),
    }
    assert ("sum", "neg_") in edges(trace, control=True)


def test_a_reused_address_makes_no_edge(tmp_path):
    def step(x):
        for _ in range(20):
            x.exp().cos()

    trace = record(tmp_path, step, torch.ones(64))
    turns = ["", *(f"-{turn}" for turn in range(1, 20))]
    assert edges(trace) == {(f"exp{turn}", f"cos{turn}") for turn in turns}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_modules_are_rerun_in_backward(tmp_path, reentrant):
    net = Net()
    x = torch.ones(3, 4, requires_grad=True)
    trace = record(tmp_path, lambda: checkpoint(net, x, use_reentrant=reentrant).sum().backward())
    backward = trace.ops.filter(phase="backward")
    assert "first" in trace.ops.filter(op="aten::addmm", phase="recompute")["module"]
    assert set(backward.filter(op="aten::mm")["module"]) == {"first", "Net (self)", "rest.1"}


def test_a_second_model_is_named_by_its_class(tmp_path):
    large, small, loss = Net(), nn.Sequential(nn.Linear(2, 2)), nn.MSELoss()
    trace = record(tmp_path, lambda x: loss(small(large(x)), x[:, :2]), torch.ones(3, 4))
    assert {"first", "Sequential.0", "MSELoss"} <= set(trace.ops["module"])


def test_plain_python_stops_being_traced_and_gets_no_wrong_line(tmp_path):
    def spin(x):
        for _ in range(tracer.MAX_LINES_PER_FUNCTION):
            pass
        return x.exp()

    def step(x):
        return spin(x).sum()

    ops = record(tmp_path, step, torch.ones(3)).ops
    assert ops.filter(op="aten::exp")["line"].to_list() == [None]
    assert ops.filter(op="aten::sum")["line"][0].endswith(line_of(step, "return"))


@pytest.mark.parametrize("name", torch_models.MODELS)
def test_the_loss_is_bit_identical(name):
    recorder = stepstats.Recorder()
    assert torch_models.train(name, recorder.step) == torch_models.train(name)
    assert recorder.run_metadata.step_stats.dev_stats[0].node_stats


@pytest.mark.exhaustive
def test_a_compiled_model_stays_compiled(tmp_path):
    calls = {"compiled": 0, "ran": 0}

    def backend(graph, inputs):
        calls["compiled"] += 1

        def run(*args):
            calls["ran"] += 1
            return graph(*args)

        return run

    model, x = torch.compile(Net(), backend=backend), torch.ones(3, 4)
    recorder = stepstats.Recorder(tmp_path, skip=1, steps=2)
    for _ in range(5):
        recorder.run(lambda: model(x).sum().backward())
    assert calls == {"compiled": 1, "ran": 5}
    assert stepstats.load(tmp_path).steps["step"].to_list() == [1, 2]


def test_tensorflow_parses_and_renders_a_recording(tmp_path):
    from tensorflow.core.protobuf import config_pb2
    from tensorflow.python.client import timeline

    torch_models.train("conv", stepstats.Recorder(tmp_path).step, steps=1)
    (file,) = tmp_path.iterdir()
    parsed = config_pb2.RunMetadata.FromString(file.read_bytes())
    ops = stepstats.load(tmp_path).ops
    nodes = [node for device in parsed.step_stats.dev_stats for node in device.node_stats]
    times = {node.node_name: (node.all_start_nanos, node.all_end_rel_nanos) for node in nodes}
    times.pop("_SOURCE")
    assert times == {
        node: (start, ns) for node, start, ns in ops["node", "start_ns", "duration_ns"].rows()
    }

    page = timeline.Timeline(parsed.step_stats).generate_chrome_trace_format(show_memory=True)
    slices = [event for event in json.loads(page)["traceEvents"] if event["ph"] == "X"]
    assert {event["name"] for event in slices} == {*ops["op"], "NoOp"}


def test_text_export_keeps_self_time_and_growth(tmp_path):
    torch_models.train("conv", stepstats.Recorder(tmp_path / "run", skip=1).step, steps=2)
    stepstats.convert(tmp_path / "run", tmp_path / "step.pbtxt", to="pbtxt")
    whole, plain = stepstats.load(tmp_path / "run"), stepstats.load(tmp_path / "step.pbtxt")
    columns = ("node", "op", "self_ns")
    assert plain.ops.filter(pl.col("node") != "_SOURCE")[columns].equals(whole.ops[columns])
    ours, theirs = (stepstats.memory(trace)["allocators"][0] for trace in (whole, plain))
    assert theirs["peak_bytes"] == ours["peak_bytes"]


def test_a_fault_in_the_recorder_is_only_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(dataflow, "to_tables", lambda *_: 1 / 0)
    with pytest.warns(stepstats.RecordingWarning, match="step 0 is not recorded: ZeroDivision"):
        assert stepstats.Recorder(tmp_path).run(lambda: torch.ones(3).sum()) == 3
    assert not list(tmp_path.iterdir())


def test_python_time_before_the_first_op_is_part_of_the_step(tmp_path):
    trace = record(tmp_path, lambda: time.sleep(0.05) or torch.ones(3))
    summary = stepstats.summary(trace)
    assert summary["elapsed_ns"] - summary["wall_ns"] >= 49_000_000


def test_a_step_with_no_ops_says_so():
    with pytest.warns(stepstats.RecordingWarning, match="no PyTorch op ran") as caught:
        assert stepstats.Recorder().run(sum, [1, 2]) == 3
    assert len(caught) == 1


def test_an_error_in_the_step_goes_on_and_leaves_nothing_switched_on():
    recorder, tracer = stepstats.Recorder(), sys.gettrace()
    with pytest.raises(RuntimeError, match="must match"), recorder.step():
        torch.ones(2) + torch.ones(3)
    assert recorder.run_metadata is None
    assert sys.gettrace() is tracer
    assert not torch.autograd._profiler_enabled()


def test_the_users_own_profiler_keeps_its_events():
    with (
        torch.profiler.profile() as theirs,
        pytest.warns(stepstats.RecordingWarning, match="another PyTorch profiler"),
    ):
        stepstats.Recorder().run(torch.ones, 3)
    assert "aten::ones" in [event.name for event in theirs.events()]


def test_a_recording_is_replaced_only_on_request(tmp_path):
    torch_models.train("recurrent", stepstats.Recorder(tmp_path).step, steps=2)
    with pytest.raises(stepstats.StepstatsError, match="already holds a recording"):
        stepstats.Recorder(tmp_path)
    recorder = stepstats.Recorder(tmp_path, overwrite=True)
    assert len(list(tmp_path.iterdir())) == 2
    recorder.run(torch.ones, 3)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.exhaustive
def test_inductor_gives_graphs_before_and_after(tmp_path):
    model, x = torch.compile(nn.Sequential(nn.Linear(4, 8), nn.GELU())), torch.ones(3, 4)
    model(x).sum().backward()
    recorder = stepstats.Recorder(tmp_path)
    recorder.run(lambda: model(x).sum().backward())
    (graphs,) = recorder.run_metadata.function_graphs
    before = {node.op.rsplit(".")[-1]: node for node in graphs.pre_optimization_graph.node}
    assert before["gelu"].input == [before["linear"].name]
    after = {node.name: node.op for node in graphs.post_optimization_graph.node}
    assert after["erf"] == "aten.erf.default"
    assert after["gradients/mm"] == "aten.mm.default"

    ops = stepstats.load(tmp_path).ops
    assert ops.filter(op="CompiledFunctionBackward")["module"].to_list() == ["Sequential (self)"]
    assert ops["flops"].sum() == 2 * (2 * 3 * 4 * 8)
    (partition,) = recorder.run_metadata.partition_graphs
    assert {node.name for node in partition.node} == set(ops["node"])
