"""The figures in docs/onnxruntime.md: all-MiniLM-L6-v2 at batch 4, 128 tokens."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import onnxruntime
import polars as pl
from huggingface_hub import hf_hub_download

import stepstats
from stepstats.recording.onnx_model import make_feeds

MIB = 1 << 20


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
    print(f"recording a step / plain run    {recording_s / plain_s:.1f}")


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
