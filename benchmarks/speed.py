"""CPU time and memory on large traces, against other tools, each as a whole process.

Holistic Trace Analysis goes into an environment of its own, under runs/bench.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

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
BARE_PARSE = """
import sys, stepstats.messages
stepstats.messages.RunMetadata.FromString(open(sys.argv[1], "rb").read())
"""
BARE_SCAN = """
import sys, msgspec
msgspec.json.decode(open(sys.argv[1], "rb").read(), type=msgspec.Raw)
"""
LIBRARIES = "import polars, numpy, pyarrow, ptars, msgspec, google.protobuf, typer, rich.console"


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


def hta_python():
    python = _inputs.FOLDER / "hta" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        install = [python, "-m", "pip", "install", "--quiet"]
        # Its declared dependencies include JupyterLab, which loading does not use.
        subprocess.run([*install, "--no-deps", "HolisticTraceAnalysis==0.5.0"], check=True)
        needs = ["pandas==2.3.3", "plotly", "networkx", "psutil", "pyyaml", "pydot"]
        subprocess.run([*install, "--no-warn-conflicts", *needs], check=True)
    return python


def compare(path, peer_name, peer, floor_name, floor):
    seconds, peak_bytes = cost(*OURS, "summary", path, repeats=3)
    size_bytes = path.stat().st_size
    print(
        f"summary of {path.name}, {size_bytes / MB:.0f} MB: {seconds:.2f} s, "
        f"{peak_bytes / MB:.0f} MB ({peak_bytes / size_bytes:.1f}x the file); {peer_name} "
        f"{peer[0]:.1f} s, {peer[1] / MB:.0f} MB: {peer[0] / seconds:.1f}x ours; {floor_name} "
        f"{floor[0]:.2f} s: ours is {seconds / floor[0]:.1f}x"
    )
    return seconds


def main(scratch):
    small, large = (made(_inputs.run_metadata, ops) for ops in (100_000, 1_000_000))
    summary_s = compare(
        large, "tfprof", python(TENSORFLOW + TFPROF, large), "bare parse", python(BARE_PARSE, large)
    )
    for command in (["path"], ["memory"], ["diff", large], ["report", "-o", scratch / "r.html"]):
        seconds, _ = cost(*OURS, *command, large)
        print(f"{command[0]}: {seconds:.2f} s, {seconds / summary_s:.1f}x summary")
    print(f"ten times the ops: {summary_s / cost(*OURS, 'summary', small, repeats=3)[0]:.1f}x")

    out = scratch / "chrome.json"
    ours_s, _ = cost(*OURS, "convert", small, "--to", "chrome", "-o", out, "--force", repeats=3)
    theirs_s, _ = python(TENSORFLOW + TIMELINE, small, out)
    print(f"to chrome: {ours_s:.2f} s; timeline.py {theirs_s:.1f} s: {theirs_s / ours_s:.1f}x ours")

    traces = [made(_inputs.kineto, 300), made(_inputs.kineto_gpu, 11)]
    times_s = [
        compare(
            path, "HTA", cost(hta_python(), "-c", HTA, path), "bare scan", python(BARE_SCAN, path)
        )
        for path in filter(None, traces)
    ]
    tenth_s, _ = cost(*OURS, "summary", made(_inputs.kineto, 30), repeats=3)
    print(f"ten times the steps: {times_s[0] / tenth_s:.1f}x")

    seconds, _ = cost(*OURS, "summary", _inputs.ROOT / "tests/fixtures/recording-v1", repeats=7)
    imports_s, _ = python(LIBRARIES, repeats=7)
    print(f"a small trace: {seconds:.2f} s, {seconds / imports_s:.2f}x importing the libraries")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
