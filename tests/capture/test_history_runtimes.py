"""The log and a later window under JAX, TensorFlow and ONNX Runtime."""

import signal

import polars as pl
import pytest
from long_jobs import run_all

FIRST = ("first", 2, 4)


@pytest.mark.jax
@pytest.mark.slow
def test_jax_logs_training_evaluation_and_compiling(tmp_path):
    outcome = run_all("long_jax_jobs.py", tmp_path, "training")("training")
    log = outcome.log
    outcome.assert_log_agrees_with_recording()
    # The first evaluation compiles, and its next three calls are recorded.
    ten = "t" * 10
    assert log.kinds == "c" + "t" * 9 + "ceee" + ten + "e" + ten + "e" + "tttctttttte" + "tt"
    assert [reason for reason, *_ in log.windows].count("every") == 1


@pytest.fixture(scope="module")
def tensorflow_job(tmp_path_factory):
    names = "training", "training-plain", "with_a_session"
    return run_all("long_tensorflow_jobs.py", tmp_path_factory.mktemp("long"), *names)


@pytest.mark.tensorflow
@pytest.mark.slow
def test_a_tf_function_is_logged_with_its_wait_for_input(tensorflow_job):
    outcome = tensorflow_job("training")
    outcome.assert_log_agrees_with_recording()
    assert outcome.log.kinds == "c" + "t" * 29
    assert outcome.log.windows == [FIRST, ("every", 20, 22)]
    assert outcome.log["input_us"][15] == max(outcome.log["input_us"][6:]) > 100_000
    assert outcome.printed == tensorflow_job("training-plain").printed


@pytest.mark.tensorflow
@pytest.mark.slow
def test_a_sessions_runs_train_or_not_by_what_they_fetch(tensorflow_job):
    outcome = tensorflow_job("with_a_session")
    outcome.assert_log_agrees_with_recording()
    assert outcome.log.kinds == "o" + "to" * 12
    assert outcome.log.windows == [FIRST, ("every", 20, 22)]


@pytest.fixture(scope="module")
def onnx_job(tmp_path_factory):
    names = "serving", "serving-plain", "on_threads", "killed"
    names += "killed_while_hanging", "filling_the_disk_while_idle"
    return run_all("long_onnx_jobs.py", tmp_path_factory.mktemp("long"), *names)


@pytest.mark.onnx
def test_an_onnx_step_is_its_run_and_not_the_wait_before_it(onnx_job):
    outcome = onnx_job("serving")
    outcome.assert_log_agrees_with_recording()
    rows = outcome.log.rows
    assert len(rows) == 30 and outcome.printed == onnx_job("serving-plain").printed
    assert rows[10]["end_ms"] - rows[10]["duration_ns"] // 10**6 - rows[9]["end_ms"] >= 499
    products = outcome.trace().ops.filter(op="MatMul").select("step", pl.col("flops") // 256)
    assert dict(products.rows()) == {n: n + 1 for n in (2, 3, 4, 20, 21, 22)}


@pytest.mark.onnx
def test_runs_on_several_threads_each_get_a_row(onnx_job):
    assert onnx_job("on_threads").log["step"] == list(range(400))


@pytest.mark.onnx
def test_a_killed_job_has_every_step_and_is_told_from_a_live_one(onnx_job):
    outcome = onnx_job("killed")
    assert outcome.printed is True
    assert outcome.log["step"] == list(range(50)) and not outcome.log.noted("exit")
    (note,) = outcome.log.noted("command_ended")
    assert note["status"] == -signal.SIGKILL


@pytest.mark.onnx
def test_rows_of_brief_steps_are_written_once_each_though_the_job_forks_and_hangs(onnx_job):
    outcome = onnx_job("killed_while_hanging")
    assert outcome.status == -signal.SIGKILL
    assert outcome.log["step"] == list(range(2000))
    assert all(row["duration_ns"] > 0 and row["cpu_us"] is not None for row in outcome.log.rows[9:])


@pytest.mark.onnx
def test_a_disk_that_fills_with_rows_held_back_is_one_warning(onnx_job):
    outcome = onnx_job("filling_the_disk_while_idle")
    (line,) = outcome.stderr.splitlines()
    assert outcome.status == 0 and line.startswith("stepstats: the log of steps ends at step")
    assert outcome.log.notes[-1] == {"note": "stopped", "cause": "File too large"}
    assert outcome.log["step"] == list(range(len(outcome.log.rows))) and outcome.log.rows[1900:]
