"""Driving a window as `stepstats record` does, for runtimes whose steps it cannot yet find."""

import pytest

from stepstats.capture import identity, raw
from stepstats.capture.plan import Plan
from stepstats.capture.steps import Steps
from stepstats.formats.raw.sidecar import RawWindow


def record_one_window(folder, window_class, calls, **switches):
    """The raw files of all `calls` but the first, which is warm-up."""
    sidecars = []

    def save(window, steps, _):
        run = identity.describe_process(0)
        sidecars.append(raw.write(folder, window, steps, run, identity.ALONE))

    steps = Steps(Plan(1, len(calls) - 1, **switches), save, pytest.fail, one_step=False)
    for call in calls:
        steps.run(lambda: window_class, call)
    (sidecar,) = sidecars
    return RawWindow(sidecar)
