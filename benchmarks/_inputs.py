"""Large traces for the benchmarks, made from real runs and kept in runs/bench."""

import gzip
import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "runs" / "bench"
GPU_TRACE = ROOT.parent / "shared/traces/kineto/hta-diff-control.pt.trace.json.gz"


def run_metadata(ops):
    """A real TensorFlow training step, repeated end to end under new scopes until it has `ops`.

    Every node has a name of its own. The graph, which tfprof needs, is in a .graph file beside it.
    """
    path = FOLDER / f"tensorflow-{ops}.pb"
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    step, graph = _tensorflow_step()
    (device,) = step.step_stats.dev_stats
    nodes = list(device.node_stats)
    starts = [node.all_start_micros for node in nodes]
    period_micros = max(starts) - min(starts) + 1000
    whole = type(step)()
    repeated = whole.step_stats.dev_stats.add(device=device.device)
    whole_graph = type(graph)()
    for copy in range(ops // len(nodes)):
        scope, shift_micros = f"part{copy}/", copy * period_micros
        for original in nodes:
            repeated.node_stats.append(original)
            node = repeated.node_stats[-1]
            node.node_name = scope + node.node_name
            node.timeline_label = re.sub(
                r"[\w/-]+(?= = |(:\d+)?[,)])", rf"{scope}\g<0>", node.timeline_label
            )
            node.all_start_micros += shift_micros
            node.all_start_nanos += shift_micros * 1000
            for used in node.memory:
                for record in used.allocation_records:
                    record.alloc_micros += shift_micros
        for node in graph.node:
            inputs = [re.sub(r"^\^?", rf"\g<0>{scope}", name) for name in node.input]
            whole_graph.node.add(name=scope + node.name, op=node.op, input=inputs)
    path.with_suffix(".graph").write_bytes(whole_graph.SerializeToString())
    path.write_bytes(whole.SerializeToString())
    return path


def _tensorflow_step():
    import numpy as np
    import tensorflow as tf

    tf1 = tf.compat.v1
    with tf.Graph().as_default():
        y = x = tf1.placeholder(tf.float32, [32, 64])
        for layer in range(8):
            with tf1.name_scope(f"layer{layer}"):
                y = tf.tanh(y @ tf1.Variable(tf.eye(64)) + tf1.Variable(tf.zeros(64)))
        train = tf1.train.MomentumOptimizer(0.01, 0.9).minimize(tf.reduce_mean(y * y))
        options = tf1.RunOptions(
            trace_level=tf1.RunOptions.FULL_TRACE, output_partition_graphs=True
        )
        with tf1.Session() as session:
            session.run(tf1.global_variables_initializer())
            for _ in range(3):
                step = tf1.RunMetadata()
                session.run(train, {x: np.ones((32, 64))}, options, step)
    return step, step.partition_graphs[0]


def kineto(steps):
    """PyTorch's own export of this many real training steps on the CPU, with shapes."""
    path = FOLDER / f"pytorch-{steps}.json"
    if path.exists():
        return path
    import torch

    sys.path.append(str(ROOT / "examples"))
    from train_transformer import Transformer

    FOLDER.mkdir(parents=True, exist_ok=True)
    model, tokens = Transformer(length=8, width=16, layers=4), torch.zeros(2, 8, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.profiler.profile(record_shapes=True) as profile:
        for step in range(steps):
            with torch.profiler.record_function(f"ProfilerStep#{step}"):
                model(tokens).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    profile.export_chrome_trace(str(path))
    return path


def kineto_gpu(copies):
    """A public GPU trace of six steps, repeated end to end. None if it is not at hand."""
    path = FOLDER / f"gpu-{copies}.json"
    if path.exists() or not GPU_TRACE.exists():
        return path if path.exists() else None
    FOLDER.mkdir(parents=True, exist_ok=True)
    trace = json.loads(gzip.decompress(GPU_TRACE.read_bytes()))
    events = trace.pop("traceEvents")
    times = [event["ts"] for event in events if event["ph"] == "X"]
    period_micros = max(times) - min(times) + 100_000
    numbered = ("External id", "external id", "correlation", "Sequence number")
    with path.open("w") as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [\n')
        for copy in range(copies):
            for index, original in enumerate(events):
                event = original | {"ts": original["ts"] + copy * period_micros}
                if step := re.fullmatch(r"ProfilerStep#(\d+)", event["name"]):
                    event["name"] = f"ProfilerStep#{int(step[1]) + 6 * copy}"
                if args := event.get("args"):
                    event["args"] = args | {
                        k: args[k] + copy * 10**7 for k in numbered if args.get(k)
                    }
                file.write((",\n" if copy or index else "") + json.dumps(event, indent=2))
        file.write("]}")
    return path
