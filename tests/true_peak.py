"""`python true_peak.py SCRIPT [ARGS]` runs a script, then prints the most bytes its tensors held.

This is the truth that recordings are checked against, so it uses nothing of stepstats. The profile
begins before the script's first tensor, which makes the sum of its memory events all that is held.
Only the CPU's memory counts, and only after the second optimizer step, if the script takes two:
until then the optimizer's state is still being made.
"""

import json
import runpy
import sys
import tempfile
from decimal import Decimal
from itertools import accumulate
from pathlib import Path

import torch

CPU = 0


def profiled_events(script, *arguments):
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as ending:
            if ending.code:
                raise
    with tempfile.TemporaryDirectory() as folder:
        export = Path(folder, "trace.json")
        profile.export_chrome_trace(str(export))
        return json.loads(export.read_text(), parse_float=Decimal)["traceEvents"]


def peak_bytes(events):
    step_ends = sorted(
        event["ts"] + event["dur"]
        for event in events
        if event.get("cat") == "user_annotation" and event["name"].startswith("Optimizer.step#")
    )
    changes = [e for e in events if e.get("name") == "[memory]" and e["args"]["Device Type"] == CPU]
    changes.sort(key=lambda change: change["ts"])
    levels = list(accumulate((change["args"]["Bytes"] for change in changes), initial=0))
    warm_up_count = sum(change["ts"] < step_ends[1] for change in changes) if step_ends[1:] else 0
    return max(levels[warm_up_count:])


if __name__ == "__main__":
    print(peak_bytes(profiled_events(*sys.argv[1:])))
