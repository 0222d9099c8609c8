"""One browser and one recording, shared by the tests of every view."""

import asyncio
import os

import pytest
from browser import CHROMIUM, chromium
from made_up_logs import EXIT, write_log

import stepstats
from stepstats.trace.model import changed


@pytest.fixture(scope="session")
def _chromium():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    assert CHROMIUM
    with chromium() as running:
        loop = asyncio.get_running_loop()
        yield running, loop
        asyncio._set_running_loop(loop)


@pytest.fixture
def browser(_chromium):
    """Playwright leaves its event loop marked as running, which would stop other tests' loops."""
    running, loop = _chromium
    asyncio._set_running_loop(loop)
    yield running
    asyncio._set_running_loop(None)


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Two steps of a transformer. Beside it are `base`, at half the batch, and `run.html`.

    So that the page has every view, it also gets the made-up `log` that lies beside them.
    """
    import torch_models

    folder = tmp_path_factory.mktemp("report")
    for name, batch in (("base", 4), ("run", 8)):
        torch_models.train(
            "transformer", stepstats.Recorder(folder / name, skip=1).step, batch=batch
        )
    window = {"note": "window", "reason": "first", "first_step": 1, "last_step": 2}
    write_log(folder / "log", 40, notes=[window, EXIT])
    trace, base, log = (stepstats.load(folder / name) for name in ("run", "base", "log"))
    stepstats.report(changed(trace, _logs=log._logs), folder / "run.html", base=base)
    return folder / "run"
