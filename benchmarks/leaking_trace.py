"""Ten times the steps of a run that leaks: the CPU time and peak memory of each command.

The Kineto files are generated. Each step makes temporary buffers, and a few that are never freed.
Every run is a process of its own, and is measured from after its imports, whose fixed cost would
otherwise hide how the rest grows.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FEW, MANY = 1_000, 10_000
OPS_PER_STEP, LEAKS_PER_STEP = 8, 2
BUFFER_BYTES = 2**20
COMMANDS = ["summary", "memory", "diff", "report"]
REPEATS = 3


def events_of(step):
    where = {"pid": 1, "tid": 1}
    start_micros = 1000 * step

    def memory(time_micros, address, delta_bytes):
        args = {"Addr": address, "Bytes": delta_bytes, "Device Type": 0, "Device Id": -1}
        return {"ph": "i", "name": "[memory]", "ts": time_micros, "args": args, **where}

    marker = {"cat": "user_annotation", "name": f"ProfilerStep#{step}"}
    yield {"ph": "X", **marker, "ts": start_micros, "dur": 999, **where}
    for index in range(OPS_PER_STEP):
        op_micros, address = start_micros + 100 * index + 10, 1 + step * OPS_PER_STEP + index
        yield {"ph": "X", "cat": "cpu_op", "name": "aten::mul", "ts": op_micros, "dur": 80, **where}
        yield memory(op_micros + 1, address, BUFFER_BYTES)
        if index >= LEAKS_PER_STEP:
            yield memory(op_micros + 90, address, -BUFFER_BYTES)


def write_trace(path, steps):
    # Event by event, since a child process starts with its parent's peak memory as its own.
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [\n')
        for step in range(steps):
            file.write((",\n" if step else "") + ",\n".join(map(json.dumps, events_of(step))))
        file.write("]}")
    return path


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def run_one(command, path):
    """Print the CPU seconds, the rise in peak memory, and the peak of the whole process."""
    import stepstats

    load, answer = stepstats.load, getattr(stepstats, command)
    start_s, start_bytes = time.process_time(), peak_bytes()
    trace = load(path)
    others = {"diff": [trace], "report": [Path(tempfile.mkdtemp(dir=path.parent), "report.html")]}
    found = answer(trace, *others.get(command, []))
    print(time.process_time() - start_s, peak_bytes() - start_bytes, peak_bytes())
    if command == "summary":
        leaked = len(trace.steps) * LEAKS_PER_STEP
        assert found["peaks"][0]["peak_bytes"] == (leaked + 1) * BUFFER_BYTES


def measure(command, path):
    """The least of each figure over a few runs."""
    runs = (
        subprocess.check_output([sys.executable, __file__, command, path]).split()
        for _ in range(REPEATS)
    )
    return [min(map(float, figures)) for figures in zip(*runs, strict=True)]


def main(folder):
    paths = [write_trace(folder / f"{steps}.json", steps) for steps in (FEW, MANY)]
    print(f"{FEW:,} and {MANY:,} steps, each of which leaks {LEAKS_PER_STEP} buffers")
    for command in COMMANDS:
        (few_s, few_rise, few_peak), (many_s, many_rise, many_peak) = (
            measure(command, path) for path in paths
        )
        print(
            f"{command}: {few_s:.2f} and {many_s:.2f} CPU s ({many_s / few_s:.1f}x), "
            f"{few_rise / 1e6:.0f} and {many_rise / 1e6:.0f} MB ({many_rise / few_rise:.1f}x); "
            f"with imports, {few_peak / 1e6:.0f} and {many_peak / 1e6:.0f} MB"
        )


if sys.argv[1:]:
    run_one(sys.argv[1], Path(sys.argv[2]))
else:
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
