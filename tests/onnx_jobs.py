"""Launching a script that uses ONNX Runtime, as `stepstats record` does."""

import os
import re
import subprocess
import sys

import onnx
import polars as pl
import pytest
from onnx_models import mlp

import stepstats
from stepstats.capture.plan import Plan
from stepstats.recording.launcher import Launch

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, RLIMIT_AS or /proc")

# Name another environment's Python here, to try its ONNX Runtime. It needs no stepstats.
JOB_PYTHON = os.environ.get("STEPSTATS_JOB_PYTHON", sys.executable)

PRELUDE = """
import os, sys, numpy as np, onnxruntime as ort
def make(options=None, model="m.onnx"):
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])
def run(session, batch):
    return session.run(None, {"x": np.ones((batch, 16), "f")})[0].sum()
"""
FIVE_STEPS = Plan(skip=2, steps=5)


def job(folder, script, plan=FIVE_STEPS, built=None, compare=True):
    """Launch a script as `record` does. With `compare`, a plain run must have the same effects."""
    work, temp, out = folder / "work", folder / "temp", folder / "run"
    for made in (work, temp):
        made.mkdir(exist_ok=True)
    onnx.save(built or mlp(), work / "m.onnx")

    def start(environment):
        command = [JOB_PYTHON, "-c", PRELUDE + script]
        environment = {**environment, "TMPDIR": str(temp)}
        done = subprocess.run(
            command,
            cwd=work,
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        # ONNX Runtime's log has the time.
        stderr = re.sub(r"\d{4}-[-\d]+ [\d:.]+", "", done.stderr)
        return done.returncode, done.stdout, stderr, sorted([*work.iterdir(), *temp.iterdir()])

    plain = start(os.environ) if compare else None
    launch = Launch(out, 0, plan, False)
    with launch.installed():
        recorded = start(launch.environment())
    assert recorded == plain or not compare
    assert recorded[0] == 0, recorded
    return recorded


def batches(folder):
    """By step, the batch size that the MLP ran with."""
    products = stepstats.load(folder / "run").ops.filter(op="MatMul")
    return dict(products.select("step", pl.col("flops") // 256).rows())


def was_repeated(trace):
    return any("repeated on a second session" in warning for warning in trace.warnings)
