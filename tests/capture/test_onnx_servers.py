"""Servers under `stepstats record`: runs on any thread, by any method, that may overlap."""

import signal
import sys

import onnx
import polars as pl
import pytest
from helpers import output
from onnx_jobs import PRELUDE, batches, job, on_linux, was_repeated
from onnx_models import mlp, model, ones
from recorded_jobs import Job

import stepstats
from stepstats.capture.plan import Plan
from stepstats.errors import StepstatsError

pytestmark = pytest.mark.onnx

WIDTH = 256


def slow_model():
    """A run takes long enough for another thread's to begin."""
    return model(
        f"""(float[n,{WIDTH}] x) => (float[n,{WIDTH}] y)
        {{ a = MatMul(x, w) b = Sin(a) y = MatMul(b, w) }}""",
        ["/first/MatMul", "/act/Sin", "/second/MatMul"],
        w=ones(WIDTH, WIDTH),
    )


# Each round has two requests, which start together.
ROUNDS = f"""
import threading
from concurrent.futures import ThreadPoolExecutor
options = ort.SessionOptions()
options.intra_op_num_threads = 1
options.execution_mode = ort.ExecutionMode.%s
session, together = make(options), threading.Barrier(2)
def serve(rows):
    feeds = {{"x": np.ones((rows, {WIDTH}), "f")}}
    together.wait()
    return float(session.run(None, feeds)[0].sum())
with ThreadPoolExecutor(2) as pool:
    print(list(pool.map(serve, [3000, 3001] * 4)))
"""


@pytest.mark.slow
def test_every_method_on_any_thread_is_a_step(tmp_path):
    script = """
import threading
options = ort.SessionOptions()
options.intra_op_num_threads = 2
session = make(options)
def bound(x):
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]
def with_values(x):
    return session.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(x)})[0].numpy()
def plain(x):
    return session.run(None, {"x": x})[0]
def later(x):
    if not hasattr(session, "run_async"):
        return plain(x)
    done, got = threading.Event(), []
    def callback(results, data, error):
        got.append(results[0].copy())
        print(data, repr(error))
        done.set()
    session.run_async(["y"], {"x": x}, callback, "the job's data")
    done.wait()
    return got[0]
def serve(method, batch):
    try:
        print(method(np.ones((batch, 16 if batch else 3), "f")).sum())
    except Exception as error:
        print(type(error).__name__)
methods = [plain, bound, bound, with_values, bound, later, plain, later, later, bound]
for batch, method in zip([1, 2, 3, 4, 0, 5, 6, 7, 8, 9], methods):
    thread = threading.Thread(target=serve, args=(method, batch))
    thread.start()
    thread.join()
"""
    job(tmp_path, script)
    assert batches(tmp_path) == {2: 3, 3: 4, 4: 5, 5: 6, 6: 7}
    trace = stepstats.load(tmp_path / "run")
    assert not trace.warnings
    # The time between two requests is no part of either.
    assert trace.steps["previous_end_ns"].count() == 0
    feeds = trace.allocations.filter(category="input").sort("step")
    assert feeds["bytes"].to_list() == [4 * 16 * batch for batch in range(3, 8)]


def test_runs_that_overlap_keep_their_own_ops(tmp_path):
    job(tmp_path, ROUNDS % "ORT_SEQUENTIAL", built=slow_model(), compare=False)
    # As step files, whose times overlap.
    output("convert", tmp_path / "run", "-o", tmp_path / "built", "--to", "pb")
    trace = stepstats.load(tmp_path / "built")
    assert trace.steps["rank"].to_list() == [0] * 5
    spans = trace.steps.sort("start_ns")
    assert (spans["start_ns"] < spans["end_ns"].shift()).any() and not trace.warnings
    steps = trace.ops.group_by("step").agg("module", pl.col("lane", "input_shapes").first())
    assert steps["module"].to_list() == [["first", "act", "second"]] * 5
    assert steps["lane"].n_unique() == steps["input_shapes"].n_unique() == 2
    (peak,) = stepstats.memory(trace)["allocators"]
    if peak["counter_peak_bytes"] is None:
        return  # Old versions have no counters.
    assert peak["counter_doubt"] == "shared"
    with pytest.raises(StepstatsError, match="one call at a time"):
        stepstats.diff(trace, trace, fail_over={"memory": 0.1})


@pytest.mark.slow
def test_parallel_runs_that_overlap_are_repeated(tmp_path):
    job(tmp_path, ROUNDS % "ORT_PARALLEL", Plan(2, 2), slow_model(), compare=False)
    trace = stepstats.load(tmp_path / "run")
    assert trace.ops.sort("step", "start_ns")["module"].to_list() == ["first", "act", "second"] * 2
    assert was_repeated(trace)


@pytest.mark.slow
def test_several_models_are_not_passed_off_as_one(tmp_path):
    onnx.save(slow_model(), tmp_path / "other.onnx")
    script = f"""
session, other = make(), make(model="../other.onnx")
for _ in range(3):
    run(session, 1)
    other.run(None, {{"x": np.ones((1, {WIDTH}), "f")}})
"""
    job(tmp_path, script, Plan(2, 4), compare=False)
    (warning,) = stepstats.load(tmp_path / "run").warnings
    assert "2 different models (steps 2, 4; 3, 5)" in warning


SERVES_FOR_EVER = """
import threading, time
session = make()
def serve():
    for batch in range(1, 5):
        run(session, batch)
    print("served", flush=True)
threading.Thread(target=serve).start()
time.sleep(100)
"""


@on_linux
@pytest.mark.slow
def test_a_server_ends_by_a_signal_or_by_exit(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    server = Job(tmp_path, PRELUDE, SERVES_FOR_EVER, python=sys.executable)
    with server.started() as launcher:
        assert launcher.stdout.readline() == "served\n"
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(60) == -signal.SIGTERM
    assert batches(tmp_path) == {2: 3, 3: 4}

    done = server.recorded("--force", "--exit", "--skip", 0, "--steps", 2, timeout=60)
    assert done.returncode == 0 and "served" not in done.stdout
    assert batches(tmp_path) == {0: 1, 1: 2}
