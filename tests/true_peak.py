"""`python true_peak.py SCRIPT [ARGS]` runs a script, then prints the most bytes its tensors held.

This is the truth that recordings are checked against, so it uses nothing of stepstats. The profile
begins before the script's first tensor, which makes the sum of its memory events all that is held.
Only the CPU's memory counts, and only after the second optimizer step, if the script takes two:
until then the optimizer's state is still being made.
"""

import runpy
import sys
from itertools import accumulate
from pathlib import Path

import torch

CPU = torch.autograd.DeviceType.CPU


def profiled_events(script, *arguments):
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as ending:
            if ending.code:
                raise
    return profile.profiler.kineto_results.events()


def peak_bytes(events):
    step_ends = sorted(
        event.start_ns() + event.duration_ns()
        for event in events
        if event.name().startswith("Optimizer.step#")
    )
    changes = [e for e in events if e.name() == "[memory]" and e.device_type() == CPU]
    changes.sort(key=lambda change: change.start_ns())
    levels = list(accumulate((change.nbytes() for change in changes), initial=0))
    warm_up_count = sum(c.start_ns() < step_ends[1] for c in changes) if step_ends[1:] else 0
    return max(levels[warm_up_count:])


if __name__ == "__main__":
    print(peak_bytes(profiled_events(*sys.argv[1:])))
