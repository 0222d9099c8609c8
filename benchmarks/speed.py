"""CPU time and memory on large traces, against other tools, each as a whole process.

Usage: python benchmarks/speed.py [--scale FRACTION] [--repeats N] [--no-peers] [PART ...]

Holistic Trace Analysis and XProf go into an environment of their own, under runs/bench.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import _inputs

OURS = [sys.executable, "-m", "stepstats"]
MB = 1e6
TENSORFLOW = """
import sys, tensorflow.compat.v1 as tf
message = tf.RunMetadata.FromString(open(sys.argv[1], "rb").read())
"""
TFPROF = """
from tensorflow.python.util import _pywrap_tfprof as tfprof
from tensorflow.python.profiler import model_analyzer, option_builder
options = option_builder.ProfileOptionBuilder.time_and_memory()
graph = open(sys.argv[1].replace(".pb", ".graph"), "rb").read()
tfprof.PrintModelAnalysis(
    graph, message.SerializeToString(), b"", b"op",
    model_analyzer._build_options(options).SerializeToString(),
)
"""
TIMELINE = """
from tensorflow.python.client import timeline
text = timeline.Timeline(message.step_stats).generate_chrome_trace_format(show_memory=True)
open(sys.argv[2], "w").write(text)
"""
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="/")
"""
XPROF = """
import sys
from xprof.convert import raw_to_tool_data
page, _ = raw_to_tool_data.xspace_to_tool_data(
    [sys.argv[1]], "overview_page", {"use_saved_result": False}
)
assert page
"""
BARE_PARSE = """
import sys, stepstats.messages
stepstats.messages.RunMetadata.FromString(open(sys.argv[1], "rb").read())
"""
BARE_SCAN = """
import sys, msgspec
msgspec.json.decode(open(sys.argv[1], "rb").read(), type=msgspec.Raw)
"""
BARE_XSPACE = """
import sys
from stepstats.messages._schema.xspace_pb2 import XSpace
XSpace.FromString(open(sys.argv[1], "rb").read())
"""
BARE_SELECT = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
for table in ("CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME", "NVTX_EVENTS"):
    for row in database.execute(f"SELECT * FROM {table}"):
        pass
"""
BARE_PICKLE = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
LIBRARIES = "import polars, numpy, pyarrow, ptars, msgspec, google.protobuf, click, rich.console"


class Input(NamedTuple):
    make: Callable
    size: int
    # The least that any reader of it must do.
    floor: str
    peer: str | None = None
    command: str = "summary"


INPUTS = {
    "tensorflow": Input(_inputs.run_metadata, 1_000_000, BARE_PARSE, "tfprof"),
    "tensorflow-loop": Input(_inputs.run_metadata_loop, 1840, BARE_PARSE, "tfprof"),
    "pytorch": Input(_inputs.kineto, 300, BARE_SCAN, "HTA"),
    "pytorch-memory": Input(_inputs.kineto_memory, 120, BARE_SCAN, "HTA"),
    "gpu": Input(_inputs.kineto_gpu, 11, BARE_SCAN, "HTA"),
    "serving": Input(_inputs.kineto_serving, 2360, BARE_SCAN, "HTA"),
    "xspace": Input(_inputs.xspace, 1000, BARE_XSPACE, "XProf"),
    "nsight": Input(_inputs.nsight, 40, BARE_SELECT),
    "snapshot": Input(_inputs.snapshot, 1_000_000, BARE_PICKLE, command="memory"),
}


def cost(*command, repeats=1):
    """CPU seconds over all threads and children, and peak resident bytes: the best of `repeats`."""
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            log.seek(0)
            assert status == 0, log.read()[-2000:].decode()
        runs.append((usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024))
    return min(runs)


def python(code, *arguments, **options):
    return cost(sys.executable, "-c", code, *arguments, **options)


def made(maker, size):
    """In another process: a child's peak memory starts from that of its parent."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(maker, size).result()


def peers_python():
    python = _inputs.FOLDER / "peers" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        install = [python, "-m", "pip", "install", "--quiet"]
        # Its declared dependencies include JupyterLab, which loading does not use.
        subprocess.run([*install, "--no-deps", "HolisticTraceAnalysis==0.5.0"], check=True)
        needs = ["pandas==2.3.3", "plotly", "networkx", "psutil", "pyyaml", "pydot"]
        subprocess.run([*install, "--no-warn-conflicts", *needs, "xprof==2.24.2"], check=True)
    return python


def peer_cost(peer, path):
    if peer == "tfprof":
        return python(TENSORFLOW + TFPROF, path)
    # XProf saves what it has worked out beside the file.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        os.link(path, alone := Path(folder, path.name))
        return cost(peers_python(), "-c", {"HTA": HTA, "XProf": XPROF}[peer], alone)


class Run:
    def __init__(self, options, scratch):
        self.options, self.scratch = options, scratch

    def file(self, make, size):
        return made(make, max(round(size * self.options.scale), 1))

    def ours(self, *arguments):
        return cost(*OURS, *arguments, repeats=self.options.repeats)

    def reading(self, name):
        make, size, floor, peer, command = INPUTS[name]
        if not (path := self.file(make, size)):
            return print(f"{name}: the public trace that it repeats is not at hand")
        (seconds, peak_bytes), size_bytes = self.ours(command, path), path.stat().st_size
        floor_s, _ = python(floor, path, repeats=self.options.repeats)
        tenth_s, _ = self.ours(command, self.file(make, size / 10))
        print(
            f"{name}, {size_bytes / MB:.0f} MB: {command} {seconds:.2f} s, {peak_bytes / MB:.0f} "
            f"MB; {peak_bytes / size_bytes:.1f}x the file; {seconds / floor_s:.1f}x the floor of "
            f"{floor_s:.2f} s; {seconds / tenth_s:.1f}x the time of a tenth of it"
        )
        if peer and not self.options.no_peers:
            peer_s, peer_bytes = peer_cost(peer, path)
            print(
                f"  {peer}: {peer_s:.1f} s, {peer_bytes / MB:.0f} MB; {peer_s / seconds:.1f}x our "
                f"time, {peer_bytes / peak_bytes:.1f}x our memory"
            )

    def commands(self):
        for name in ("tensorflow", "pytorch-memory", "gpu"):
            if not (path := self.file(*INPUTS[name][:2])):
                continue
            summary_s, _ = self.ours("summary", path)
            out = self.scratch / name
            others = {
                **{command: [path] for command in ("top", "memory", "path", "roofline", "plan")},
                "whatif": [path, "--speedup", "*=2"],
                "diff": [path, path],
                # What `fit` costs does not depend on whether the two differ.
                "fit": [f"1={path}", f"2={path}", "--at", "4"],
                "query": [path, "SELECT op, sum(self_ns) FROM ops GROUP BY op"],
                "report": [path, "-o", out.with_suffix(".html")],
                "convert": [path, "--to", "chrome", "-o", out.with_suffix(".json")],
            }
            # That trace has no memory records.
            skipped = ("memory", "plan", "fit") if name == "gpu" else ()
            times = {one: cost(*OURS, one, *others[one])[0] for one in others if one not in skipped}
            listed = ", ".join(f"{one} {times[one] / summary_s:.1f}x" for one in times)
            print(f"{name}, against summary's {summary_s:.1f} s: {listed}")

    def files(self):
        folder = self.file(_inputs.step_files, 2000)
        apart_s, _ = self.ours("summary", folder)
        together_s, _ = self.ours("summary", self.file(_inputs.steps_in_one_file, 2000))
        print(
            f"{len(list(folder.iterdir()))} step files: {apart_s:.2f} s, "
            f"{apart_s / together_s:.1f}x the same steps in one file"
        )

    def convert(self):
        path, out = self.file(_inputs.run_metadata, 100_000), self.scratch / "chrome.json"
        ours_s, _ = self.ours("convert", path, "--to", "chrome", "-o", out, "--force")
        theirs_s, _ = python(TENSORFLOW + TIMELINE, path, out)
        print(f"to chrome: {ours_s:.2f} s; timeline.py {theirs_s:.1f} s: {theirs_s / ours_s:.1f}x")

    def small(self):
        seconds, _ = cost(*OURS, "summary", _inputs.ROOT / "tests/fixtures/recording-v1", repeats=7)
        imports_s, _ = python(LIBRARIES, repeats=7)
        print(f"a small trace: {seconds:.2f} s, {seconds / imports_s:.2f}x importing the libraries")

    def huge(self):
        path = self.file(_inputs.kineto_gpu, 80)
        if path:
            seconds, peak_bytes = cost(*OURS, "summary", path)
            print(f"{path.stat().st_size / MB:.0f} MB: {seconds:.1f} s, {peak_bytes / MB:.0f} MB")


def main():
    parts = [*INPUTS, "commands", "files", "convert", "small", "huge"]
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=float, default=1, help="of every input's size")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    options = parser.parse_args()
    # As pip does when it installs a package.
    compileall.compile_dir(_inputs.ROOT / "src", quiet=1)
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        run = Run(options, Path(folder))
        for part in options.parts:
            run.reading(part) if part in INPUTS else getattr(run, part)()


if __name__ == "__main__":
    main()
