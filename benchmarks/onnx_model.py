"""The figures in docs/benchmarks.md: all-MiniLM-L6-v2 at batch 4, 128 tokens."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import polars as pl
from huggingface_hub import hf_hub_download

import stepstats
from stepstats.recording.onnx_model import make_feeds

MIB = 1 << 20
# With one thread, processor time is the time that a machine with nothing else to do would take.
JOB = """
import json, statistics, sys, time, numpy, onnxruntime
def timed(function, *args):
    start = time.thread_time()
    return function(*args), time.thread_time() - start
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, loading_s = timed(onnxruntime.InferenceSession, sys.argv[1], options)
feeds = {value.name: numpy.ones((4, 128), "int64") for value in session.get_inputs()}
steps_s = [timed(session.run, None, feeds)[1] for _ in range(7)]
peak_kib = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
print(json.dumps({
    "making the session, s": loading_s,
    "a kept step, ms": 1000 * statistics.median(steps_s[2:]),
    "the job's peak RSS, MiB": peak_kib / 1024,
}), flush=True)
"""


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def main():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options)
    feeds = make_feeds(session, {"batch_size": 4, "sequence_length": 128}, {})
    for _ in range(2):
        session.run(None, feeds)
    with tempfile.TemporaryDirectory() as folder:
        recorder = stepstats.Recorder(folder)
        pairs = [
            (seconds(session.run, None, feeds), seconds(recorder.run, session.run, None, feeds))
            for _ in range(5)
        ]
        trace = stepstats.load(folder)
    plain_s, recording_s = (statistics.median(times) for times in zip(*pairs, strict=True))
    timed_s = (trace.steps["end_ns"] - trace.steps["start_ns"]).median() / 1e9

    (graphs,) = recorder.run_metadata.function_graphs
    nodes = [node.name for node in graphs.post_optimization_graph.node]
    own = pl.col("self_ns")
    joined, counted = trace.ops.select(
        joined=own.filter(pl.col("node").is_in(nodes)).sum() / own.sum(),
        counted=own.filter(pl.col("flops").is_not_null()).sum() / own.sum(),
    ).row(0)
    (memory,) = stepstats.memory(trace)["allocators"]
    print(f"op time joined to a graph node  {joined:.1%}")
    print(f"op time with FLOPs              {counted:.1%}")
    print(f"inferred peak                   {memory['peak_bytes'] / MIB:.1f} MiB")
    print(f"  of which held before the step {memory['baseline_bytes'] / MIB:.1f} MiB")
    print(f"arena's peak                    {memory['counter_peak_bytes'] / MIB:.1f} MiB")
    print(f"  of which held before any run  {arena_at_rest(path, feeds) / MIB:.1f} MiB")
    print(f"timed run / plain run           {timed_s / plain_s:.2f}")
    print(f"Recorder's step / plain run     {recording_s / plain_s:.1f}")
    compare_jobs(path)


def compare_jobs(path):
    """The same script alone and under `stepstats record`, in turns."""
    with tempfile.TemporaryDirectory() as folder:
        plain = [sys.executable, "-c", JOB, path]
        recorded = [sys.executable, "-m", "stepstats", "record", "--force", "-o", folder, "--"]
        rounds = [(figures(plain), figures([*recorded, *plain])) for _ in range(3)]
    for name in rounds[0][0]:
        alone, under = (statistics.median(pair[n][name] for pair in rounds) for n in (0, 1))
        print(f"{name:<31} {alone:.3g} alone, {under:.3g} under record")


def figures(command):
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[0])


def arena_at_rest(path, feeds):
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(path, options)
        session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    first = next(event["args"] for event in events if event["cat"] == "Node")
    return int(first["mem_bytes_in_use"]) - int(first["mem_in_use_delta"])


if __name__ == "__main__":
    main()
