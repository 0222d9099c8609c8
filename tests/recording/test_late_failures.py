"""Steps that run out of memory long after the window, when no profiler is on."""

import json
import sys

import pytest
from environments import OLDEST_PYTORCH
from helpers import allocator_counter, output
from recorded_jobs import Job

import stepstats

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD"),
]

# Each `fail` lets one request of a large step be refused, and prints what the allocator then held.
PYTORCH = """\
import ctypes, json, pickle, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.is_checkpointed = nn.Linear(64, 256), nn.Linear(256, 64), False
    def inner(self, x):
        return self.down(self.up(x).sin()) + x
    def forward(self, x):
        if self.is_checkpointed:
            return checkpoint(self.inner, x, use_reentrant=False)
        return self.inner(x)

allocator = ctypes.CDLL(None)
allocator.take_peak_bytes.restype = allocator.held_at_refusal_bytes.restype = ctypes.c_size_t
def limit(room_bytes):
    allocator.take_peak_bytes()
    allocator.set_limit_bytes(ctypes.c_size_t(allocator.take_peak_bytes() + room_bytes))

def main():
    torch.manual_seed(0)
    model, kept = nn.Sequential(Block(), Block(), Block()), []
    optimizer = torch.optim.Adam(model.parameters())
    def step(rows, before_backward=lambda: None):
        optimizer.zero_grad()
        loss = model(torch.ones(rows, 64)).sum()
        before_backward()
        loss.backward()
        optimizer.step()
        return loss.item()
    def fail(*args):
        try:
            step(1024, *args)
        except RuntimeError as error:
            print(json.dumps([allocator.held_at_refusal_bytes(), str(error)]))
        allocator.set_limit_bytes(ctypes.c_size_t(0))
        print(step(2))
    for number in range(9):
        step(2)
        if number == 6:  # It traces twice and compares, and then evaluates, which is a step.
            traced = torch.jit.trace(model[0], torch.ones(2, 64))
    limit(int(3.6 * 2**20))
    fail()
    fail(lambda: limit(3 * 2**19))
    for block in model:
        block.is_checkpointed = True
    fail(lambda: limit(5 * 2**19))
    print(pickle.loads(pickle.dumps(torch.Tensor.__add__))(torch.ones(()), other=1))
    limit(2**22)
    while True:
        kept.append(torch.ones(2**18))
main()
"""
MIB = 2**20


def pytorch_job(folder, **options):
    job = Job(folder, PYTORCH, **options)
    job.command[:0] = ["env", f"LD_PRELOAD={allocator_counter(folder)}"]
    job.done = job.recorded("--until-oom", "--steps", "1")
    job.failures = stepstats.memory(job.trace())["out_of_memory"]
    lines = job.done.stdout.splitlines()
    job.refusals = [json.loads(line) for line in lines if line.startswith("[")]
    return job


@pytest.fixture(scope="module")
def pytorch(tmp_path_factory):
    return pytorch_job(tmp_path_factory.mktemp("late"))


def large(failure):
    holders = [one for one in failure["holders"] if one["bytes"] >= MIB // 4]
    return sorted((one["bytes"] / MIB, one["category"], one["module"] or "") for one in holders)


@pytest.mark.torch
def test_holders_add_up_to_what_the_allocator_held_at_the_refusal(pytorch):
    assert pytorch.steps() == [10, 11, 12, 13]
    assert len(pytorch.refusals) == 3
    for failure, (held_bytes, message) in zip(pytorch.failures, pytorch.refusals, strict=False):
        assert failure["held_bytes"] == pytest.approx(held_bytes, rel=0.01)
        assert (failure["requested_bytes"], failure["message"]) == (MIB, message.strip())
        assert failure["inferred"] == ["held_bytes", "holders"]
        assert failure["baseline_bytes"] is None


@pytest.mark.torch
def test_a_result_that_only_the_failing_call_held_has_its_op_module_and_line(pytorch):
    failure = pytorch.failures[0]
    place = {"op": "aten::sin", "module": "1", "line": "job.py:10", "phase": "forward"}
    assert failure["op"].items() >= place.items()
    assert large(failure) == [
        (0.25, "activation", "0"),
        (0.25, "input", ""),
        (1, "activation", "0"),
        (1, "activation", "0.up"),
        (1, "activation", "1.up"),
    ]
    (newest,) = (
        one for one in failure["holders"] if (one["module"], one["bytes"]) == ("1.up", MIB)
    )
    assert (newest["op"], newest["line"], newest["shape"]) == (
        "aten::addmm",
        "job.py:10",
        [1024, 256],
    )
    parameter_bytes = 3 * 4 * (2 * 64 * 256 + 256 + 64)
    by_category = {group["name"]: group["bytes"] for group in failure["by_category"]}
    assert by_category["parameter"] == parameter_bytes
    # Adam has two moments, and a count of steps, for each of 12 parameters.
    assert by_category["optimizer state"] == 2 * parameter_bytes + 12 * 4


@pytest.mark.torch
def test_a_backward_pass_has_the_gradients_and_recomputed_tensors_that_it_dropped(pytorch):
    plain, checkpointed = pytorch.failures[1:3]
    assert (plain["op"]["phase"], plain["op"]["module"]) == ("backward", "2")
    assert (1, "temporary", "2.down") in large(plain)
    assert checkpointed["op"]["phase"] == "backward"
    assert [category for size, category, _ in large(checkpointed) if size == 1] == 2 * [
        "activation"
    ]


@pytest.mark.torch
def test_the_failure_that_ends_the_job_is_reported_with_the_variable_that_holds_memory(pytorch):
    assert pytorch.done.returncode == 1
    assert "  1.00MiB from kept[…] (input)" in pytorch.done.stderr
    assert (
        "Step 13 ran out of memory on a request for 1.0 MiB, in aten::ones" in pytorch.done.stderr
    )
    assert "stepstats plan 2=runs/b2 4=runs/b4 --at 32 --memory 24GiB" in pytorch.done.stderr
    assert "This is what was alive when the step failed" in output("memory", pytorch.out)
    released = {"rank", "step", "device", "full_device", "allocator", "requested_bytes", "op"}
    released |= {"message", "held_bytes", "baseline_bytes", "inferred", "holders", "by_category"}
    assert released <= pytorch.failures[-1].keys()


@pytest.mark.torch
def test_other_commands_read_a_census(pytorch, tmp_path):
    assert "Step 10 ran out of memory" in output("summary", pytorch.out)
    (host,) = stepstats.summary(stepstats.load(pytorch.out, step=10))["devices"]
    assert host["busy_share"] is None
    assert len(stepstats.history(pytorch.out)["steps"]) == 13
    output("report", "-o", tmp_path / "report.html", pytorch.out)


@pytest.mark.exhaustive
def test_the_oldest_pytorch_has_the_failure_that_ends_the_job(tmp_path):
    job = pytorch_job(tmp_path, python=OLDEST_PYTORCH.interpreter())
    plain = job.plain()
    assert (job.done.returncode, job.done.stdout) == (1, plain.stdout)
    assert job.failures[-1]["step"] == 13
    assert [one["label"] for one in job.failures[-1]["holders"][:3]] == 3 * ["kept[…]"]
    assert job.failures[-1]["op"]["line"] == f"job.py:{len(PYTORCH.splitlines()) - 1}"
    assert any(
        "gradients that it was passing on are missing" in one for one in job.trace().warnings
    )


@pytest.mark.torch
def test_the_job_prints_raises_and_exits_as_it_does_alone(pytorch):
    plain = pytorch.plain()
    assert (pytorch.done.returncode, pytorch.done.stdout) == (plain.returncode, plain.stdout)
    assert "Traceback" in plain.stderr and pytorch.done.stderr.startswith(plain.stderr)


TENSORFLOW = """\
import os, sys, tensorflow as tf
def function():
    weight = tf.Variable(tf.ones((256, 256)), name="weight")
    @tf.function(autograph=False)
    def train(x, times):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tile(tf.sin(x @ weight), [times, times], name="huge"))
        weight.assign_sub(1e-6 * tape.gradient(loss, weight))
    return lambda times: train(tf.ones((128, 256)), tf.constant(times))
def session():
    with tf.Graph().as_default() as graph:
        times = tf.compat.v1.placeholder(tf.int32, ())
        kept = tf.fill((128, 256), tf.cast(times, tf.float32), name="kept")
        huge = tf.tile(kept, [times, times], name="huge")
    run = tf.compat.v1.Session(graph=graph).run
    return lambda value: run([kept, huge], {times: value})
step = globals()[os.environ["CASE"]]()
for _ in range(12):
    step(1)
try:
    step(2**14)
except tf.errors.ResourceExhaustedError as error:
    print(type(error).__name__)
"""


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("case", "held_bytes"),
    [
        ("function", {4 * 256 * 256, 4 * 128 * 256}),
        pytest.param("session", {4 * 128 * 256}, marks=pytest.mark.exhaustive),
    ],
)
def test_tensorflow(tmp_path, case, held_bytes):
    job = Job(tmp_path, TENSORFLOW)
    done = job.recorded("--until-oom", "--steps", "1", env={"CASE": case})
    assert (done.returncode, done.stdout) == (0, "ResourceExhaustedError\n"), done.stderr
    (failure,) = stepstats.memory(job.trace())["out_of_memory"]
    assert (failure["step"], failure["op"]["op"]) == (12, "Tile")
    assert failure["requested_bytes"] == 4 * 128 * 256 * 2**28
    assert {one["bytes"] for one in failure["holders"] if one["bytes"] > 100} == held_bytes
    assert not failure["can_be_planned"]
