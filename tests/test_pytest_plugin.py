"""The pytest plugin, in a user's suite whose earlier tests leave tensors alive."""

import os
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import pytest

import stepstats

SUITE = """\
import os, unittest, pytest, torch
MIB = 2**20
left = []

def mebibytes(count):
    return torch.ones(count * MIB, dtype=torch.uint8)

def trainer(rows):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh())
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.ones(rows, 256)
    def step():
        loss = model(batch).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    step()
    return step

def test_leaves_tensors_alive():
    left.extend([mebibytes(64), trainer(8)])

@pytest.fixture
def given():
    return mebibytes(4)

@pytest.mark.peak_memory(8 * MIB)
def test_at_the_limit(given):
    given.clone()

@pytest.mark.peak_memory(8 * MIB - 1)
def test_a_byte_over(given):
    given.clone()

@pytest.mark.peak_memory("a lot")
def test_bad_size():
    pass

@pytest.mark.peak_memory("1GiB")
def test_no_tensors():
    pass

@pytest.mark.peak_memory("1GiB")
def test_own_failure(given):
    assert given.sum() == 3, "its own message"

@pytest.mark.peak_memory("1MiB")
class TestUnit(unittest.TestCase):
    def test_in_a_class(self):
        mebibytes(2)

def test_same(step_baseline):
    step = trainer(512)
    with step_baseline(memory="0%"):
        step()

@pytest.mark.parametrize("name", ["a/b"])
def test_grown(step_baseline, name):
    step_baseline(skip=0, steps=1).run(trainer(int(os.environ["ROWS"])))

@pytest.mark.peak_memory("1MiB")
def test_both(step_baseline):
    with step_baseline():
        mebibytes(2)
"""
TWO_RUNS = """\
import os, pytest
os.environ["ROWS"] = "4096"
assert pytest.main(["-k", "same or grown", "--stepstats-update"]) == 0
os.environ["ROWS"] = "8192"
pytest.main(["--junitxml=results.xml"])
"""
# The other plugins of this environment are slow to load. This one is found by its entry point.
ONLY_OURS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p stepstats"}


def run_python(folder, code):
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | ONLY_OURS, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def failures_in(folder):
    """By test, the text of its failure, or None if it passed."""
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return {case.get("name"): next((part.text for part in case), None) for case in cases}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    (folder / "test_model.py").write_text(SUITE)
    run_python(folder, TWO_RUNS)
    return folder


@pytest.mark.torch
def test_the_marker_counts_what_the_test_uses_to_the_byte(suite):
    failures = failures_in(suite)
    assert failures["test_at_the_limit"] is None
    assert "over the limit of 8.0 MiB, by 1 B" in failures["test_a_byte_over"]
    assert "4.00MiB from clone" in failures["test_a_byte_over"]
    assert "test_model.py:32" in failures["test_a_byte_over"]
    for name in ("test_in_a_class", "test_both"):
        assert "Peak memory of 2.0 MiB on CPU:0 is over the limit of 1.0 MiB" in failures[name]


@pytest.mark.torch
def test_a_limit_that_cannot_be_checked_fails(suite):
    failures = failures_in(suite)
    assert "takes one size, such as '512MiB'" in failures["test_bad_size"]
    assert "the budget cannot be checked" in failures["test_no_tensors"]
    assert "its own message" in failures["test_own_failure"]


@pytest.mark.torch
def test_a_baseline_ignores_other_tests_and_catches_growth(suite):
    failures = failures_in(suite)
    assert failures["test_same"] is None
    assert "over the budget of 5%: " in failures["test_grown[a/b]"]
    folder = suite / "stepstats_baselines" / "test_model"
    (peak,) = stepstats.summary(folder / "test_same.delimited")["peaks"]
    # Parameters, gradients and two moments, Adam's two counts, and the batch.
    assert peak["baseline_bytes"] == 4 * (4 * 257 * 256 + 2 + 512 * 256)
    assert len(list(folder.iterdir())) == 2


@pytest.mark.jax
@pytest.mark.exhaustive
def test_another_runtime_and_a_missing_baseline(tmp_path):
    (tmp_path / "test_model.py").write_text(
        "import os, jax\n"
        "def check(step_baseline):\n"
        "    rows = jax.numpy.ones((int(os.environ['ROWS']), 64))\n"
        "    step_baseline(steps=1).run(jax.jit(lambda x: x @ x.T), rows)\n"
        "test_grown = test_new = check\n"
    )
    run_python(tmp_path, TWO_RUNS.replace("4096", "64").replace("8192", "128"))
    failures = failures_in(tmp_path)
    assert "over the budget of 5%" in failures["test_grown"]
    assert "store one with pytest --stepstats-update" in failures["test_new"]


def test_loading_the_plugin_imports_nothing_heavy(tmp_path):
    (tmp_path / "test_plain.py").write_text("def test_nothing(): pass")
    code = "import pytest, sys; assert pytest.main(['-q']) == 0; print(*sys.modules)"
    modules = set(run_python(tmp_path, code).split())
    ours = {name for name in modules if name.startswith("stepstats")}
    assert ours == {"stepstats", "stepstats.testing", "stepstats.testing.plugin"}
    assert not modules & {"polars", "numpy", "google.protobuf", "rich", "click", "torch"}
