"""Plans against reruns. The truth is a plain profiler's, which sees only the job's own tensors, so
a recording's peak is compared by how far a change moves it."""

import ast
import dataclasses
import itertools
import json
import random
from functools import partial

import polars as pl
import pytest
from click.testing import CliRunner
from helpers import FIXTURES, answer, output

import stepstats
from stepstats.analysis.plan import subject
from stepstats.cli.main import app
from stepstats.errors import StepstatsError

torch = pytest.importorskip("torch")
from planned_jobs import Job, Stack, apply_of, nn, normalised, run  # noqa: E402

pytestmark = pytest.mark.torch


@dataclasses.dataclass
class Case:
    make_job: object
    folder: object

    def __post_init__(self):
        self.trace = self.make_job().recorded(self.folder)
        self.true_bytes, self.results = run(self.make_job)
        self.peak_bytes = stepstats.summary(self.trace)["peaks"][0]["peak_bytes"]
        # What other tests have left alive in this process.
        self.foreign_bytes = self.peak_bytes - self.true_bytes

    def budget(self, share):
        return int(self.true_bytes * share) + self.foreign_bytes

    def check(self, share):
        plan = stepstats.plan(self.trace, memory_bytes=self.budget(share))["plan"]
        true_bytes, results = run(partial(self.make_job, code=plan["code"]))
        assert true_bytes <= share * self.true_bytes
        assert plan["peak_bytes"] - self.foreign_bytes == pytest.approx(true_bytes, abs=64)
        assert results == self.results
        return plan


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    return Case(Job, tmp_path_factory.mktemp("stack"))


def invoked(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("share", [0.9, 0.67])
def test_a_plan_fits_as_predicted_and_changes_no_result(stack, share):
    stack.check(share)


def test_a_job_that_follows_a_plan_is_told_what_is_left_alone(stack, tmp_path):
    first = stepstats.plan(stack.trace, memory_bytes=stack.budget(0.8))["plan"]
    again = stepstats.plan(Job(code=first["code"]).recorded(tmp_path))
    assert not {one["module"] for one in first["options"]} & {o["module"] for o in again["options"]}
    assert any("checkpointed already" in warning for warning in again["warnings"])


def test_running_statistics_are_updated_once(tmp_path):
    plan = Case(partial(Job, normalised, 2048), tmp_path).check(0.65)
    assert all(option["module"].startswith("Sequential[") for option in plan["options"])


def test_in_a_long_sequence_a_short_run_can_begin_at_any_layer(tmp_path):
    def layers():
        return nn.Sequential(*(layer for _ in range(3) for layer in normalised()))

    options = stepstats.plan(Job(layers, 2048).recorded(tmp_path), memory_bytes=2**40)["options"]
    assert {"Sequential[1:5]", "Sequential[5:9]"} <= {option["module"] for option in options}


def test_an_optimizer_that_holds_the_peak_goes_tensor_by_tensor(tmp_path):
    job = partial(Job, partial(Stack, [512] * 4), batch=2, foreach=True)
    plan = Case(job, tmp_path).check(0.95)
    assert [option["kind"] for option in plan["options"]] == ["per_tensor_optimizer"]


def test_an_argument_that_nothing_reads_is_held_by_its_checkpoint(stack):
    (option,) = (o for o in stepstats.plan(stack.trace)["options"] if o["module"] == "blocks.1")
    true_bytes, _ = run(partial(Job, code=option["code"]))
    assert option["saving_bytes"] == stack.true_bytes - true_bytes


def test_the_cost_is_the_least_of_all_subsets(tmp_path):
    def layers():
        widths = [(32, inner) for inner in (64, 200, 96, 256, 128)]
        return nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.Linear(b, a)) for a, b in widths))

    trace = Job(layers).recorded(tmp_path)
    planner = subject.recorded(trace, [])
    replay, count = planner.replay, planner.replay.changes
    assert 7 <= count <= 12
    subsets = (list(s) for n in range(count + 1) for s in itertools.combinations(range(count), n))
    allowed = [
        (replay.peak_bytes(replay.only(made)), planner.cost_ns(replay.only(made)))
        for made in subsets
        if all(len({*made} & {*rivals}) <= 1 for rivals in planner.changes.rivals)
    ]
    peaks = sorted({peak_bytes for peak_bytes, _ in allowed})
    for memory_bytes in [peaks[0], *random.Random(0).sample(peaks, 12)]:
        least_ns = min(cost_ns for peak_bytes, cost_ns in allowed if peak_bytes <= memory_bytes)
        assert planner.cost_ns(planner.cheapest(memory_bytes)) == pytest.approx(least_ns, abs=100)
    assert planner.cheapest(peaks[0] - 1) is None


def test_the_frontier_trades_time_for_memory(stack):
    found = answer("plan", stack.folder)
    peaks, costs = (
        [point[key] for point in found["frontier"]] for key in ("peak_bytes", "cost_ns")
    )
    assert (peaks[0], costs[0], found["plan"]) == (stack.peak_bytes, 0, None)
    assert len(peaks) >= 4
    assert peaks == sorted(set(peaks), reverse=True)
    assert costs == sorted(costs)
    assert f"1. {found['frontier'][1]['summary']}" in output("plan", stack.folder)


def test_the_command_writes_a_program_that_needs_only_pytorch(stack, tmp_path):
    arguments = ["plan", stack.folder, "--memory", stack.budget(0.7), "-o", tmp_path / "plan.py"]
    assert "To fit in" in output(*arguments)
    code = (tmp_path / "plan.py").read_text()
    imported = {
        getattr(node, "module", None) or node.names[0].name
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert imported <= {"functools", "torch", "torch.utils.checkpoint"}
    with pytest.raises(StepstatsError, match="--force"):
        invoked(*arguments)

    other = Stack()
    del other.blocks[1:]
    with pytest.raises(AttributeError):
        apply_of(code)(other, None)
    assert not any("forward" in vars(module) for module in other.modules())


def test_when_nothing_fits_it_says_what_would(stack, tmp_path):
    lowest_bytes = stepstats.plan(stack.trace)["frontier"][-1]["peak_bytes"]
    arguments = ["plan", stack.folder, "--memory", lowest_bytes - 1, "-o", tmp_path / "plan.py"]
    done = invoked(*arguments, "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["plan"]) == (1, None)
    assert not (tmp_path / "plan.py").exists()
    lowest = found["lowest"]
    assert lowest["peak_bytes"] == lowest_bytes
    assert sum(group["bytes"] for group in lowest["by_category"]) == pytest.approx(
        lowest_bytes, abs=64_000
    )
    assert ["micro_batches"] in lowest["closing"]
    assert "No plan fits" in invoked(*arguments).stdout


def test_a_size_that_was_never_recorded(stack, tmp_path):
    traces = {n: Job(batch=n).recorded(tmp_path / str(n)) for n in (16, 32)}
    foreign_bytes = stepstats.fit(traces, at=512)["peak_bytes"] - stack.true_bytes
    memory_bytes = int(0.7 * stack.true_bytes) + foreign_bytes
    sized = [f"{n}={tmp_path / str(n)}" for n in traces]
    plan = answer("plan", *sized, "--at", 512, "--memory", memory_bytes)["plan"]
    true_bytes, _ = run(partial(Job, code=plan["code"]))
    assert plan["peak_bytes"] - foreign_bytes == pytest.approx(true_bytes, abs=64)

    fit = stepstats.fit(traces, memory_bytes=memory_bytes)
    size = fit["largest_with_plan"]
    assert fit["largest"] < 512 < size
    plan = stepstats.plan(traces, at=size, memory_bytes=memory_bytes)["plan"]
    assert run(partial(Job, batch=size, code=plan["code"]))[0] + foreign_bytes <= memory_bytes
    assert stepstats.plan(traces, at=size + 1, memory_bytes=memory_bytes)["plan"] is None


class Effectful(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.calls, self.seen = effect, 0, []
        self.register_buffer("total", torch.zeros(1))
        self.inner = nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 32))
        if effect == "hook":
            self.inner[0].register_forward_hook(lambda *_: None)

    def forward(self, x, cache=None):
        self.calls += self.effect == "counter"
        if self.effect == "list":
            self.seen.append(1)
        if self.effect == "buffer":
            self.total += 1
        if self.effect == "input":
            x.mul_(2)
        return self.inner(x) * (random.random() if self.effect == "random" else 1)


class WithEffects(nn.Module):
    EFFECTS = ("none", "counter", "list", "buffer", "hook", "random", "cache", "input")

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({effect: Effectful(effect) for effect in self.EFFECTS})

    def forward(self, x):
        for effect, part in self.parts.items():
            x = part(x, cache={} if effect == "cache" else None)
        return x


def test_a_module_with_a_side_effect_is_not_checkpointed(tmp_path):
    found = stepstats.plan(Job(WithEffects).recorded(tmp_path))
    offered = {option["module"] for option in found["options"]}
    assert {effect for effect in WithEffects.EFFECTS if f"parts.{effect}" in offered} == {"none"}
    assert "parts.counter.inner" in offered
    assert any("cannot be checkpointed" in warning for warning in found["warnings"])


def test_a_name_stays_a_string(tmp_path):
    name = "a'\"\\\n]); raise SystemExit #é"

    def model():
        inner = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 32))
        outer = nn.Sequential(inner, nn.Linear(32, 512))
        outer.add_module(name, nn.Sequential(nn.Linear(512, 32)))
        outer._modules = {name: inner, "1": outer[1], "2": outer[2]}
        return outer

    options = stepstats.plan(Job(model).recorded(tmp_path))["options"]
    (code,) = (option["code"] for option in options if option["module"] == name)
    assert "forward" in vars(Job(model, code=code).model[0])


class LateZeroing(Job):
    def step(self):
        loss = self.loss_of(self.batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def following(option, base):
    """The job with an option's own code in its loop."""

    class Changed(base):
        def step(self):
            names = {"torch": torch, **vars(self), "loss_of": self.loss_of}
            if option["kind"] == "free_gradients":
                self.loss_of(self.batch).backward()
            elif option["kind"] == "optimizer_in_backward":
                if not vars(self).get("is_hooked"):
                    exec(option["code"], names | {"make_optimizer": torch.optim.AdamW})
                self.is_hooked = True
                return self.loss_of(self.batch).backward()
            elif option["kind"] == "chunked_loss":
                head, self.model.head = self.model.head, nn.Identity()
                labels = torch.zeros(len(self.batch), dtype=torch.int64)
                names |= {"head": head, "hidden": self.model(self.batch), "labels": labels}
                self.model.head = head
            exec(option["code"], names)
            if "loss" in names:
                names.pop("loss").backward()
                names.clear()
                self.optimizer.step()
                self.optimizer.zero_grad()

    return Changed


WIDE, WORDY = partial(Stack, [2048] * 4), partial(Stack, words=2048)


@pytest.mark.parametrize(
    ("kind", "base", "make_model", "batch", "error"),
    [
        ("free_gradients", LateZeroing, WIDE, 64, 0.001),
        ("micro_batches", Job, Stack, 512, 0.05),
        ("optimizer_in_backward", Job, WIDE, 2, 0.05),
        ("chunked_loss", Job, WORDY, 512, 0.1),
        ("lower_precision", Job, Stack, 512, 0.1),
    ],
)
def test_a_listed_option_against_its_own_code(tmp_path, kind, base, make_model, batch, error):
    trace = base(make_model, batch).recorded(tmp_path)
    (option,) = (one for one in stepstats.plan(trace)["options"] if one["kind"] == kind)
    assert not option["is_safe"]
    jobs = (base, following(option, base))
    before_bytes, after_bytes = (run(partial(job, make_model, batch))[0] for job in jobs)
    assert option["saving_bytes"] == pytest.approx(
        before_bytes - after_bytes, abs=error * before_bytes
    )


def test_a_job_under_autocast(tmp_path):
    class Casting(Job):
        def loss_of(self, batch):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                return super().loss_of(batch)

    case = Case(Casting, tmp_path)
    case.check(0.75)
    assert "lower_precision" not in [one["kind"] for one in stepstats.plan(case.trace)["options"]]


@pytest.mark.parametrize("lacking", [["calls"], ["calls", "edges"]])
def test_a_trace_that_says_less_gets_estimates_and_no_code(stack, lacking):
    exact = {one["module"]: one["saving_bytes"] for one in stepstats.plan(stack.trace)["options"]}
    ops = stack.trace.ops.with_columns(forward_op=pl.lit(None, pl.Int64))
    emptied = {name: getattr(stack.trace, name).clear() for name in lacking}
    trace = dataclasses.replace(stack.trace, ops=ops, **emptied)
    found = stepstats.plan(trace, memory_bytes=stack.budget(0.7))
    assert found["plan"]["code"] is None
    assert any("no code is written" in warning for warning in found["warnings"])
    options = {one["module"]: one for one in found["options"]}
    for module in ("blocks.0", "blocks.1", "blocks.1.mlp"):
        assert options[module]["basis"] == "estimated"
        assert options[module]["saving_bytes"] == pytest.approx(exact[module], rel=0.05)


def test_a_plan_for_cuda_fits_what_the_allocator_would_reserve(stack):
    trace = stack.trace
    named = {
        name: getattr(trace, name).with_columns(allocator=pl.lit("cuda:0"))
        for name in ("allocations", "allocators")
    }
    trace = dataclasses.replace(trace, runs=trace.runs.with_columns(versions=pl.lit("{}")), **named)
    found = stepstats.plan(trace)
    memory_bytes = found["needed_bytes"] - 1
    # The bytes in use would fit as they are.
    assert found["peak_bytes"] + found["context_bytes"] < memory_bytes
    plan = stepstats.plan(trace, memory_bytes=memory_bytes)["plan"]
    assert plan["options"]
    assert plan["peak_bytes"] + found["context_bytes"] < plan["needed_bytes"] <= memory_bytes


def test_what_cannot_be_planned_says_what_to_record(stack, tmp_path):
    job = Job()
    with torch.no_grad():
        stepstats.Recorder(tmp_path).run(job.model, job.batch)
    inferred = stack.trace.allocators.with_columns(inferred=pl.lit(True))
    for trace, cause in [
        (tmp_path, "no step has a backward pass"),
        (dataclasses.replace(stack.trace, allocators=inferred), "memory is inferred"),
        (FIXTURES / "jobs" / "synthetic-nccl", "when tensors are made and freed"),
    ]:
        with pytest.raises(StepstatsError, match=f"{cause}.*stepstats record"):
            stepstats.plan(trace)
