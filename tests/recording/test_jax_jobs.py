"""Unchanged JAX scripts under `stepstats record`. The scripts are in jax_jobs.py."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
from helpers import stepstats_process

import stepstats

pytestmark = pytest.mark.jax

SCRIPT = Path(__file__).with_name("jax_jobs.py")
# Of one row of a batch, through the two products of `loss`.
FORWARD_FLOPS = 2 * 2 * 64 * 128
# The first product has no gradient for its input.
STEP_FLOPS = FORWARD_FLOPS * 5 // 2


def recorded(folder, names, **environment):
    command = [sys.executable, SCRIPT, folder, *names.split()]
    env = {**os.environ, **environment}
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    assert done.returncode == 0, done.stderr

    def read(name, file):
        return json.loads((folder / name / f"{file}.json").read_text())

    return SimpleNamespace(
        trace=cache(lambda name: stepstats.load(folder / name / "out")),
        counted=lambda name: read(name, "counted"),
        statuses=lambda name: read(name, "statuses"),
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    names = (
        "among_helpers accumulating not_donating donating failing_late "
        "training_eagerly looking_closely looking_closely-plain"
    )
    return recorded(tmp_path_factory.mktemp("jax"), names)


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    names = (
        "under_nnx under_equinox on_two_devices validating_late running_ahead inferring "
        "from_a_prefetcher logging_slowly keeping_old_weights validating profiling_itself "
        "from_a_generator"
    )
    return recorded(tmp_path_factory.mktemp("jax"), names, JAX_NUM_CPU_DEVICES="2")


def flops_by_step(trace):
    return trace.ops.group_by("step").agg(pl.col("flops").sum()).sort("step")["flops"].to_list()


def held_before(trace, step, device="CPU:0"):
    held = trace.allocations.filter(step=step, device=device).filter(pl.col("alloc_ns").is_null())
    return dict(held.group_by("category").agg(pl.col("bytes").sum()).rows())


def findings(trace):
    return {finding["kind"]: finding for finding in stepstats.summary(trace)["findings"]}


def products(trace):
    return set(trace.ops.drop_nulls("flops").select("module", "phase").rows())


def test_the_step_is_a_turn_of_the_loop_around_the_function_that_trains(plain):
    trace = plain.trace("among_helpers")
    assert trace.steps["step", "kind"].rows() == [(2, "train"), (3, "compile"), (4, "train")]
    assert set(trace.steps["boundary"]) == {
        "return of train, the compiled function that updates the weights"
    }
    assert flops_by_step(trace) == [rows * STEP_FLOPS for rows in (8, 16, 8)]
    last = trace.ops.filter(step=4)
    assert len(last.filter(phase="data")) == 2
    assert len(last.filter(phase="other")) >= 1


def test_until_oom_reports_a_late_program_that_the_job_meets_only_afterwards(plain):
    (failure,) = stepstats.memory(plain.trace("failing_late"))["out_of_memory"]
    assert failure["step"] == 10
    assert f"{failure['requested_bytes']} bytes" in plain.counted("failing_late")
    assert {one["label"]: one["bytes"] for one in failure["holders"]} == {
        "x": 4 * 2**20,
        "w[0]": 8,
        "w[1]": 8,
    }


def test_arguments_are_told_apart_by_what_is_done_with_them(plain):
    counted, held = plain.counted("among_helpers"), held_before(plain.trace("among_helpers"), 4)
    assert held == counted


def test_accumulated_gradients_make_one_step_for_each_update(plain):
    trace = plain.trace("accumulating")
    assert trace.steps["step", "kind"].rows() == [(2, "train"), (3, "train"), (4, "train")]
    assert flops_by_step(trace) == [6 * 8 * STEP_FLOPS] * 3
    assert "optimizer" in trace.ops.filter(step=4).sort("start_ns")["phase"][-1]
    size = plain.counted("accumulating")["parameter"]
    assert held_before(trace, 4)["parameter"] == size
    # Weights and sums, the results that replace both, and the gradients. Not those of six calls.
    assert 4 * size <= stepstats.memory(trace)["allocators"][0]["peak_bytes"] < 5 * size


@pytest.mark.slow
def test_evaluation_among_the_steps_is_kept_apart(more):
    trace = more.trace("validating")
    assert trace.steps["kind"].to_list() == ["train", "compile", "eval", "eval", "train", "train"]
    training, evaluating = 8 * STEP_FLOPS, 2048 * FORWARD_FLOPS
    assert flops_by_step(trace) == [training, *[evaluating] * 3, training, training]


@pytest.mark.slow
def test_a_generator_that_holds_the_step_up(more):
    finding = findings(more.trace("from_a_generator"))["input"]
    assert finding["evidence"]["op"] == "slow_batches"
    # The loader sleeps for 40 ms. Only a floor is safe on a busy machine.
    assert finding["saving_ns"] > 20e6


def test_the_saving_from_donation_against_a_rerun(plain):
    before, after = plain.trace("not_donating"), plain.trace("donating")
    finding = findings(before)["donation"]
    assert finding["evidence"]["donatable_bytes"] == 2 * 4 * 2 * 384 * 768
    assert sorted(finding["evidence"]["arguments"]) == ["v", "w"]
    planned = [trace.allocators["counter_peak_bytes"][0] for trace in (before, after)]
    # The estimate cannot foresee that XLA copies an argument which it overwrites early.
    copies = after.ops.filter(op="copy", step=4)["id"].implode()
    copied_bytes = after.tensors.filter(pl.col("op_id").is_in(copies))["bytes"].sum()
    saved_bytes = planned[0] - planned[1]
    assert 0.9 * saved_bytes <= finding["saving_bytes"] <= saved_bytes + copied_bytes
    assert finding["saving_bytes"] < 0.75 * finding["evidence"]["donatable_bytes"]
    assert "donation" not in findings(after)


def test_eager_training_gets_no_steps_from_a_helper(plain):
    (status,) = plain.statuses("training_eagerly")
    assert (status["unit"], status["seen"]) == (None, 0)
    assert "<lambda> 6 times" in status["advice"]["jax"]
    assert "gradients outside any compiled function" in status["advice"]["jax"]


def test_a_jitted_function_looks_as_it_does_unrecorded(plain):
    assert plain.counted("looking_closely") == plain.counted("looking_closely-plain")
    assert plain.statuses("looking_closely")[0]["finished"]


@pytest.mark.slow
def test_flax_nnx(more):
    trace = more.trace("under_nnx")
    assert trace.steps["kind"].to_list() == ["train"] * 3 + ["compile", "eval"]
    training = trace.select(kind="train")
    layers = [f"blocks/{block}/{name}" for block in (0, 1) for name in ("up", "down")]
    found = products(training)
    assert {(layer, phase) for layer in layers for phase in ("forward", "backward")} <= found
    assert found - {(layer, phase) for layer in layers for phase in ("forward", "backward")} <= {
        ("blocks/1/up", "recompute")
    }
    assert held_before(trace, 4) == more.counted("under_nnx")
    kernel = trace.allocations.filter(step=4, label="net.blocks[0].up.kernel")
    assert kernel["module"].to_list() == ["blocks/0/up"]
    assert set(training.ops.drop_nulls("flops")["line"].str.extract(r"(\w+)\.py")) == {"jax_jobs"}
    assert sorted(findings(training)["donation"]["evidence"]["arguments"]) == ["net", "tuner"]


@pytest.mark.slow
def test_equinox_with_two_models(more):
    trace = more.trace("under_equinox")
    assert trace.steps["boundary"].str.contains("train_maker").to_list() == [True] * 3
    layers = [f"{model}/layers/{layer}" for model in ("maker", "judge") for layer in (0, 1)]
    assert products(trace) == {(one, phase) for one in layers for phase in ("forward", "backward")}
    counted, held = more.counted("under_equinox"), held_before(trace, 4)
    assert held == counted | {"input": 4 * 512 * 128}


@pytest.mark.slow
def test_pmap(more):
    trace = more.trace("on_two_devices")
    assert flops_by_step(trace) == [2 * 8 * STEP_FLOPS] * 3
    reducing = trace.ops.filter(pl.col("op").str.contains("all-reduce"))
    assert set(reducing["device", "phase"].rows()) == {
        ("CPU:0", "communication"),
        ("CPU:1", "communication"),
    }
    for device in ("CPU:0", "CPU:1"):
        held = held_before(trace, 4, device)
        assert held["parameter"] == more.counted("on_two_devices")["parameter"]


@pytest.mark.slow
def test_evaluation_after_the_window_has_the_peak(more):
    trace = more.trace("validating_late")
    assert trace.steps["kind"].to_list() == ["train"] * 3 + ["compile", "eval", "eval"]
    (memory,) = stepstats.memory(trace)["allocators"]
    assert memory["step"] > 4
    assert memory["peak_bytes"] > 4 * 2048 * 64


@pytest.mark.slow
def test_ops_that_run_during_a_later_step_stay_in_their_own(more):
    trace = more.trace("running_ahead")
    assert flops_by_step(trace) == [5 * 2 * 512 * 384 * 768] * 3
    # No step waited for its work, which is 1.5 GFLOP.
    last_ns = trace.ops.group_by("step").agg(pl.col("start_ns").max()).sort("step")["start_ns"]
    assert (last_ns > trace.steps["end_ns"]).any()
    assert trace.steps["previous_end_ns"].null_count() == 0


@pytest.mark.slow
def test_without_training_the_slowest_function_is_chosen_and_says_so(more):
    (boundary,) = set(more.trace("inferring").steps["boundary"])
    assert boundary.startswith("return of loss, the compiled function that took the most time")


@pytest.mark.slow
def test_a_prefetcher_is_input_and_a_pause_is_not(more):
    assert findings(more.trace("from_a_prefetcher"))["input"]["evidence"]["op"] == "get"
    assert set(findings(more.trace("logging_slowly"))) == {"python"}


@pytest.mark.slow
def test_weights_that_the_script_keeps_cannot_be_donated(more):
    assert "donation" not in findings(more.trace("keeping_old_weights"))


@pytest.mark.slow
def test_the_scripts_own_profile_comes_first(more):
    assert more.counted("profiling_itself") == 1
    assert more.trace("profiling_itself").steps["step"].to_list() == [2, 4]


KERAS = """
import time, keras, numpy as np

def batches():
    while True:
        time.sleep(0.04)
        yield np.ones((32, 64), "float32"), np.zeros((32, 4), "float32")

model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(96, "tanh", name="inner"), keras.layers.Dense(4, name="outer")]
)
model.compile("adam", "mse", metrics=["mae"])
model.fit(batches(), steps_per_epoch=7, verbose=0, shuffle=False)
print(4 * model.count_params(), sum(v.value.nbytes for v in model.optimizer.variables))
"""  # noqa: E501


@pytest.mark.slow
def test_keras_fit(tmp_path):
    (script := tmp_path / "fit.py").write_text(KERAS)
    env = {**os.environ, "KERAS_BACKEND": "jax"}
    done = stepstats_process("record", "-o", tmp_path / "out", script, env=env)
    assert done.returncode == 0, done.stderr
    trace = stepstats.load(tmp_path / "out")
    assert trace.steps["kind"].to_list() == ["train"] * 5
    assert products(trace) == {(m, p) for m in ("inner", "outer") for p in ("forward", "backward")}
    held = held_before(trace, 6)
    assert f"{held['parameter']} {held['optimizer state']}" == done.stdout.splitlines()[0]
    assert findings(trace)["input"]["line"].endswith("fit.py:6")


@pytest.mark.slow
def test_a_loop_inside_one_call_gets_the_lines_to_add(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import jax\ndef train(x): return x + 1\nprint(jax.jit(train)(1))\n")
    done = stepstats_process("record", "-o", tmp_path / "out", script)
    assert done.stdout.startswith("2\n")
    assert "called these compiled functions: train once" in done.stderr
    assert "recorder.run(train_step, *args)" in done.stderr


@pytest.mark.slow
def test_a_job_that_only_imports_jax_as_tensorflow_does_gets_no_advice_about_it(tmp_path):
    (script := tmp_path / "other.py").write_text("import jax\n")
    done = stepstats_process("record", "-o", tmp_path / "out", script)
    assert "found no step" in done.stderr
    assert "JAX" not in done.stderr
