"""Exports of PyTorch's profiler from a simulated host and GPU, whose answers are known."""

import json
import random

import stepstats

US = 1000
LAUNCH_US = 4


class Job:
    """Times are in microseconds. The seed chooses the clock, the ids and the order of events."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.draw = self.random.randrange
        self.clock_us = self.random.choice([10**3, 10**9, 17 * 10**14]) + self.draw(10**6)
        self.stream, self.thread = self.draw(1, 40), self.draw(100, 10**5)
        self.gpu, self.correlation = self.draw(8), self.draw(1, 10**6)
        self.host_us, self.free_us, self.events = 0, {}, []

    def names(self, count):
        ops = ["mm", "relu", "add", "softmax", "layer_norm", "gelu", "bmm", "mul", "conv2d"]
        return [f"aten::{op}" for op in self.random.sample(ops, count)]

    def add(self, category, name, start_us, duration_us, stream=None, **args):
        place = {"pid": 9999, "tid": self.thread}
        if stream is not None:
            place, args = {"pid": self.gpu, "tid": stream}, args | {"device": self.gpu}
        times = {"ts": self.clock_us + start_us, "dur": duration_us}
        event = {"ph": "X", "cat": category, "name": name, **place, **times, "args": args}
        self.events.append(event)
        return event

    def call(self, name):
        self.correlation += 1
        self.add("cuda_runtime", name, self.host_us, LAUNCH_US, correlation=self.correlation)
        self.host_us += LAUNCH_US

    def kernel(self, name, duration_us, stream=None, not_before_us=0):
        """It runs as soon as its stream is free, and belongs to the last call."""
        stream = stream or self.stream
        start_us = max(self.host_us, self.free_us.get(stream, 0), not_before_us)
        self.free_us[stream] = start_us + duration_us
        return self.add("kernel", name, start_us, duration_us, stream, correlation=self.correlation)

    def op(self, name, kernel_us=None, **options):
        """It takes the host 10 µs, and its launch returns after 5."""
        start_us, kernel = self.host_us, None
        self.add("cpu_op", name, start_us, 10)
        if kernel_us:
            self.host_us += 1
            self.call("cudaLaunchKernel")
            kernel = self.kernel(f"{name[6:]}_kernel", kernel_us, **options)
        self.host_us = start_us + 10
        return kernel

    def annotate(self, name, since_us):
        self.add("user_annotation", name, since_us, self.host_us - since_us)

    def write(self, path, **header):
        self.random.shuffle(self.events)
        path.write_text(json.dumps({"schemaVersion": 1, **header, "traceEvents": self.events}))
        return path

    def load(self, folder):
        return stepstats.load(self.write(folder / "trace.json"))
