"""Recording a job in its own environment, which has an old PyTorch and no stepstats."""

import json
import subprocess
import sys

import pytest
import recorded_jobs
from environments import OLDEST_PYTORCH, PYTORCH_RANGE, interpreter, succeed
from helpers import ROOT, answer, stepstats_process
from recorded_jobs import Job

import stepstats

pytestmark = pytest.mark.slow

# It clears its gradients first, so each step frees tensors that are older than the step.
TRAINING = [ROOT / "examples" / "train_transformer.py", "--layers=2", "--width=128"]
FAILING = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
raise KeyError("the data ran out")
"""


def pytest_generate_tests(metafunc):
    if "python" in metafunc.fixturenames:
        chosen = PYTORCH_RANGE if metafunc.config.getoption("all_versions") else [OLDEST_PYTORCH]
        metafunc.parametrize("python", chosen, ids=str, indirect=True, scope="module")


@pytest.fixture(scope="module")
def python(request):
    path = request.param.interpreter()
    facts = "import importlib.util as u, torch; print(torch.__version__, u.find_spec('stepstats'))"
    version, ours = succeed(path, "-c", facts).split(maxsplit=1)
    assert version.startswith(request.param.version) and ours.strip() == "None"
    return path


@pytest.fixture(scope="module")
def recorded(python, tmp_path_factory):
    out = tmp_path_factory.mktemp("old") / "run"
    return out, stepstats_process("record", "-o", out, "--", python, *TRAINING)


def plain_run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_job_prints_and_exits_as_it_does_alone(python, recorded):
    (out, watched), plain = recorded, plain_run(python, *TRAINING)
    assert watched.returncode == plain.returncode == 0, watched.stderr
    assert "loss after 10 steps" in plain.stdout
    assert watched.stdout.startswith(plain.stdout)  # Our summary follows.
    assert watched.stderr == f"{plain.stderr}stepstats: recorded 5 steps in {out}\n"


def test_modules_are_named_forward_and_backward(recorded):
    trace = stepstats.load(recorded[0])
    assert (len(trace.steps), list(trace.warnings)) == (5, [])
    layers = ["attention.qkv", "attention.out", "up", "down"]
    linear = {"head", *(f"blocks.{block}.{layer}" for block in (0, 1) for layer in layers)}
    for step in trace.steps["step"]:
        ops = trace.ops.filter(step=step)
        assert set(ops.filter(op="aten::addmm", phase="forward")["module"]) == linear
        assert set(ops.filter(op="aten::mm", phase="backward")["module"]) == linear


def test_the_peak_is_true(python, recorded):
    true_bytes = int(succeed(python, ROOT / "tests" / "true_peak.py", *TRAINING).split()[-1])
    (allocator,) = answer("memory", recorded[0])["allocators"]
    assert allocator["peak_bytes"] == pytest.approx(true_bytes, rel=0.01)


@pytest.mark.exhaustive
def test_an_exception_ends_the_job_as_it_would_have_and_keeps_its_steps(python, tmp_path):
    plain = plain_run(python, "-c", FAILING)
    watched = stepstats_process("record", "-o", tmp_path / "run", "--", python, "-c", FAILING)
    assert watched.returncode == plain.returncode == 1
    assert plain.stderr in watched.stderr
    assert answer("summary", tmp_path / "run")["steps"] == 3


def test_no_batch_outlives_its_turn(python, tmp_path):
    """Tracing makes Python 3.10 copy a function's variables, also those of a generator."""
    use = "use = lambda batch: train(optimizer, batch)"
    job = Job(tmp_path, recorded_jobs.TRAINING, use, recorded_jobs.BATCHES_DIE, python=python)
    assert job.recorded().stdout.split()[:10] == ["True"] * 10
    assert len(job.steps()) == 5


def would_install(python, package):
    pip = [sys.executable, "-m", "pip", "--python", python]
    report = succeed(*pip, "install", "--quiet", "--dry-run", "--report=-", package)
    return {added["metadata"]["name"] for added in json.loads(report)["install"]}


@pytest.mark.exhaustive
def test_the_extra_leaves_an_installed_pytorch_alone():
    added = would_install(OLDEST_PYTORCH.interpreter(), f"{ROOT}[torch]")
    assert "stepstats" in added and not added & {"torch", "numpy"}


@pytest.mark.exhaustive
def test_installing_leaves_polars_1_and_what_tensorflow_2_19_needs_alone():
    versions = {"protobuf": "5.29.6", "numpy": "2.1.3", "polars": "1.44.2"}
    pins = [f"{name}=={version}" for name, version in versions.items()]
    added = would_install(interpreter("libraries", ["python=3.10", "pip"], pins), ROOT)
    assert "stepstats" in added and not added & set(versions)
