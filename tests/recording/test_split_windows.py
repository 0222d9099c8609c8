"""A window that is split after each step, as for a job that swells under the profiler."""

import shutil

import pytest

import stepstats
from stepstats.capture import identity, raw
from stepstats.capture.plan import Plan
from stepstats.capture.steps import Steps
from stepstats.capture.window import Call

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

LOGITS_BYTES = 4 * 1000 * 64


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The raw files of four steps, each of which leaks its logits."""
    from stepstats.capture.pytorch import window

    folder, process = tmp_path_factory.mktemp("split"), identity.describe_process(0)
    model, kept = torch.nn.Sequential(torch.nn.Linear(8, 64)), []

    def train():
        logits = model(torch.ones(1000, 8))
        logits.sum().backward()
        kept.append(logits.detach())

    def save(written, steps, _):
        raw.write(folder, written, steps, process, identity.ALONE)

    steps = Steps(Plan(0, 4), save, pytest.fail, one_step=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(window, "MAX_STEPS", 1)
        for _ in range(4):
            steps.run(lambda: window.TorchWindow, Call(train, (), {}))
    assert len(list(folder.iterdir())) == 4
    return folder


def origins_of_logits(run, **options):
    rows = stepstats.load(run, **options).allocations.filter(step=3, bytes=LOGITS_BYTES)
    return rows.filter(rows["alloc_ns"].is_null()).select("module", "line", "category").rows()


@pytest.mark.parametrize("step", [None, 3])
def test_leaked_tensors_keep_their_module_line_and_category(run, step):
    origins = origins_of_logits(run, step=step)
    assert [(module, category) for module, _, category in origins] == [("0", "activation")] * 3
    assert all("test_split_windows.py:" in line for _, line, _ in origins)


def test_nothing_is_handed_over_a_window_that_is_lost(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(sorted(copy.iterdir())[1])
    assert sorted(str(module) for module, *_ in origins_of_logits(copy)) == ["0", "None", "None"]
