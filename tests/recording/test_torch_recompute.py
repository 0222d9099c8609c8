"""Checkpointing in its several forms, recorded and as PyTorch's own export."""

import warnings
from collections import Counter
from types import SimpleNamespace

import polars as pl
import pytest
import torch
from torch import nn
from torch.utils import checkpoint as ckpt

import stepstats
from stepstats import Recorder

pytestmark = pytest.mark.torch

WIDTH = 8


class Block(nn.Module):
    """Its own `sin` and `cos` lie in no submodule."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.reentrant = reentrant

    def inner(self, x):
        return self.down(self.up(x).sin()).cos()

    def forward(self, x):
        if self.reentrant is None:
            return self.inner(x)
        return ckpt.checkpoint(self.inner, x, use_reentrant=self.reentrant)


class Net(nn.Module):
    def __init__(self, run_body, reentrant_blocks=None):
        super().__init__()
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.body = nn.Sequential(*(Block(reentrant_blocks) for _ in range(3)))
        self.run_body = run_body

    def forward(self, x):
        return self.head(self.run_body(self.body, self.stem(x))).sum()


def whole(reentrant):
    return lambda body, x: ckpt.checkpoint(body, x, use_reentrant=reentrant)


def segments(reentrant):
    return lambda body, x: ckpt.checkpoint_sequential(body, 3, x, use_reentrant=reentrant)


def plain(body, x):
    return body(x)


FORMS = {
    "whole": lambda reentrant: Net(whole(reentrant)),
    "segments": lambda reentrant: Net(segments(reentrant)),
    "methods": lambda reentrant: Net(plain, reentrant),
    "nested": lambda reentrant: Net(whole(reentrant), reentrant),
}
CASES = ["none", *(f"{form}_{reentrant}" for form in FORMS for reentrant in (False, True))]


def recorded(folder, step):
    Recorder(folder).run(step)
    return stepstats.load(folder)


def exported(path, step, **options):
    with torch.profiler.profile(**options) as profile:
        step()
    profile.export_chrome_trace(str(path))
    return stepstats.load(path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One step of all the cases, and how often the models' own hooks saw each Linear again."""
    folder, x = tmp_path_factory.mktemp("recompute"), torch.ones(4, WIDTH, requires_grad=True)
    models = nn.ModuleDict({"none": Net(plain)})
    for form, make in FORMS.items():
        models.update({f"{form}_{reentrant}": make(reentrant) for reentrant in (False, True)})
    reruns = Counter()
    for name, module in models.named_modules():
        if isinstance(module, nn.Linear):
            reruns[name] = -1
            module.register_forward_pre_hook(lambda *_, name=name: reruns.update([name]))

    def step():
        for case, model in models.items():
            with torch.profiler.record_function(case):
                model(x).backward()

    def with_penalty():
        step()
        with torch.profiler.record_function("penalty"):
            (gradient,) = torch.autograd.grad(Net(plain)(x), x, create_graph=True)
            gradient.square().sum().backward()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        bare = exported(folder / "bare.json", with_penalty)
        expected = +reruns
        stacks = exported(folder / "stacks.json", step, with_stack=True)
        recording = recorded(folder / "run", step)
    return SimpleNamespace(reruns=expected, bare=bare, stacks=stacks, recording=recording)


def ops_of(trace, case):
    start_ns, length_ns = trace.ops.filter(op=case).select("start_ns", "duration_ns").row(0)
    return trace.ops.filter(pl.col("start_ns").is_between(start_ns, start_ns + length_ns))


def modules_of(ops, op, phase):
    return Counter(ops.filter(op=op, phase=phase)["module"])


@pytest.mark.parametrize("case", CASES)
def test_recomputed_work_has_its_phase_and_its_own_module(case, run):
    linears = Counter({name: n for name, n in run.reruns.items() if name.startswith(case)})
    blocks = Counter({name[:-3]: n for name, n in linears.items() if name.endswith(".up")})
    assert bool(linears) == (case != "none")

    ops = ops_of(run.recording, case)
    assert modules_of(ops, "aten::addmm", "recompute") == linears
    assert modules_of(ops, "aten::sin", "recompute") == blocks
    assert modules_of(ops, "SinBackward0", "backward") == {f"{case}.body.{i}": 1 for i in range(3)}
    assert set(ops.filter(op="aten::mm")["phase"]) == {"backward"}
    assert len(ops.filter(op="aten::addmm", phase="forward")) == 8
    assert ops.filter(phase="recompute")["node"].str.starts_with(f"recompute/{case}/body").all()
    sines = ops.filter(op="aten::sin", phase="recompute")["id"].implode()
    made = run.recording.allocations.filter(pl.col("op_id").is_in(sines))
    assert made["category"].to_list() == ["activation"] * blocks.total()

    ops = ops_of(run.stacks, case)
    for op, expected in (("aten::addmm", linears), ("aten::sin", blocks)):
        again = modules_of(ops, op, "recompute")
        assert sorted(again.values()) == sorted(expected.values())
        assert set(again) <= set(modules_of(ops, op, "forward"))

    phases = Counter(ops_of(run.bare, case).filter(op="aten::addmm")["phase"])
    assert phases == Counter(forward=8, recompute=linears.total())


def test_a_gradient_penalty_recomputes_nothing(run):
    assert set(ops_of(run.bare, "penalty")["phase"]) == {"forward", "backward"}


@pytest.mark.parametrize(
    ("pattern", "own"),
    [
        # The last block's backward op holds all that is recomputed.
        ("whole_False.body.2", pl.col("module").str.starts_with("whole_False.body.2")),
        ("whole_False.body.0", pl.col("module").str.starts_with("whole_False.body.0")),
        ("backward", pl.col("phase") == "backward"),
        ("recompute", pl.col("phase") == "recompute"),
    ],
)
def test_whatif_speeds_up_recomputed_work_with_its_own_module_only(pattern, own, run):
    (speedup,) = stepstats.whatif(run.recording, {pattern: 2})["speedups"]
    assert speedup["time_ns"] == run.recording.ops.filter(own)["self_ns"].sum() > 0


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_hugging_face_gradient_checkpointing(reentrant, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=32, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens = torch.ones(2, 8, dtype=torch.long)
    ops = recorded(tmp_path, lambda: model(tokens, labels=tokens).loss.backward()).ops
    assert modules_of(ops, "aten::addmm", "recompute") == modules_of(ops, "aten::addmm", "forward")
    assert ops.filter(phase="recompute")["module"].str.starts_with("transformer.h.").all()


class Wide(nn.Module):
    """Saves four times its input for the backward pass."""

    def __init__(self, checkpointed):
        super().__init__()
        self.checkpointed = checkpointed

    def inner(self, x):
        return x.relu().abs().relu().abs().square()

    def forward(self, x):
        if self.checkpointed:
            return ckpt.checkpoint(self.inner, x, use_reentrant=False)
        return self.inner(x)


@pytest.mark.slow
def test_only_what_is_not_checkpointed_yet_is_advised(tmp_path, monkeypatch):
    monkeypatch.setattr("stepstats.analysis.findings.checkpoint.MIN_BYTES", 1)
    monkeypatch.setattr("stepstats.analysis.findings.kept.MIN_BYTES", 1)
    x = torch.ones(512, 512, requires_grad=True)

    def advice(name, flags, run=plain):
        model = nn.ModuleDict({"blocks": nn.Sequential(*map(Wide, flags))})
        trace = recorded(tmp_path / name, lambda: run(model.blocks, x).sum().backward())
        x.grad = None
        answer = stepstats.summary(trace)
        found = [one for one in answer["findings"] if one["kind"] == "checkpoint"]
        return found, answer["peaks"][0]["peak_bytes"]

    (half,), half_bytes = advice("half", [True, False] * 4)
    none_left, all_bytes = advice("all", [True] * 8)
    assert "each of blocks.* that is not checkpointed yet" in half["change"]
    assert half["saving_bytes"] == pytest.approx(half_bytes - all_bytes, rel=0.15)
    assert none_left == []
    assert advice("whole", [False] * 8, whole(reentrant=False))[0] == []
