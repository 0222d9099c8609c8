"""The log and the triggers of PyTorch jobs. The jobs are in long_torch_jobs.py."""

import functools
import signal

import polars as pl
import pytest
from long_jobs import logs_in, run_all

pytestmark = [pytest.mark.torch, pytest.mark.slow]

MIB = 2**20
FIRST = ("first", 2, 4)
JOBS = """
loading validating two_optimizers every_twenty slowing leaking_tensors leaking_arrays failing_late
failing_late-plain filling_the_disk closing_every_descriptor without_history
interrupted_in_collections serving serving-plain two_ranks changing_its_ways
"""
FURTHER_JOBS = """
scaling_and_wrapping asking killed_while_hanging generating compiling compiling-plain
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A job's outcome. All of its group are run when the first is asked for."""

    @functools.cache
    def run(names):
        return run_all("long_torch_jobs.py", tmp_path_factory.mktemp("long"), *names.split())

    return lambda name: run(JOBS if name in JOBS.split() else FURTHER_JOBS)(name)


def batch_sizes(trace):
    """By step, the rows of the batch that its first layer was given."""
    products = trace.ops.filter(op="aten::addmm").group_by("step").agg(pl.col("flops").max())
    return {step: flops // (2 * 8 * 8) for step, flops in products.rows()}


def test_each_step_has_its_times_and_memory(job):
    outcome = job("loading")
    log, rows = outcome.log, outcome.log.rows
    outcome.assert_log_agrees_with_recording()
    assert log.kinds == "t" * 40
    # The warm-up is watched too, and saving falls in the step after the window.
    assert log["disturbed"] == [1] * 6 + [None] * 34
    assert rows[20]["gc_us"] * 1000 == pytest.approx(outcome.printed["gc_ns"], rel=0.2)
    assert not any(log["gc_us"][21:])
    asleep_us = rows[25]["duration_ns"] // 1000 - rows[25]["cpu_us"] - rows[25]["queued_us"]
    assert asleep_us > 190_000 and rows[25]["forward_us"] > 200_000
    assert rows[25]["input_us"] < rows[25]["duration_ns"] // 1000 - 200_000
    assert rows[30]["input_us"] == max(log["input_us"][6:]) > 100_000
    assert sum(log["duration_ns"][1:]) / 1e6 == pytest.approx(
        rows[-1]["end_ms"] - rows[0]["end_ms"], abs=2
    )
    assert rows[-1]["rss_bytes"] == pytest.approx(outcome.printed["rss_bytes"], rel=0.02)
    assert rows[0]["workers_rss_bytes"] > 50 * MIB
    assert 0 < rows[0]["room_bytes"] < log.notes[0]["machine_bytes"]
    assert set(log["peak_bytes"]) == {None}
    assert (log.notes[-1]["note"], log.notes[-1]["error"]) == ("exit", None)


def test_an_evaluation_is_never_a_long_training_step(job):
    outcome = job("validating")
    outcome.assert_log_agrees_with_recording()
    # Three batches of the first are recorded. Its rest is one step, and so is each later one.
    assert outcome.log.kinds == "t" * 10 + "eeee" + ("t" * 10 + "e") * 3 + "tt"
    assert outcome.log.windows == [FIRST, ("evaluation", 10, 12)]
    later = [row for row in outcome.log.rows[14:] if row["kind"] == "eval"]
    assert all(row["duration_ns"] > 150_000_000 and not row["disturbed"] for row in later)


@pytest.mark.parametrize(
    ("name", "updates"),
    [pytest.param("scaling_and_wrapping", 1, marks=pytest.mark.exhaustive), ("two_optimizers", 4)],
)
def test_light_hooks_cut_steps_where_a_window_does(job, name, updates):
    outcome = job(name)
    outcome.assert_log_agrees_with_recording()
    assert outcome.log.windows == [FIRST, ("every", 30, 32)]
    assert len(outcome.log.rows) in (45, 44 if name == "two_optimizers" else 45)
    passes = outcome.trace().ops.filter(op="MeanBackward0").group_by("step").len()
    assert passes["len"].to_list() == [updates] * 6


def test_every_opens_windows_up_to_its_cap_and_nothing_is_traced_between(job):
    outcome = job("every_twenty")
    assert outcome.log.windows == [FIRST, ("every", 20, 22), ("every", 40, 42)]
    trace = outcome.trace()
    assert batch_sizes(trace) == {n: n + 1 for n in (2, 3, 4, 20, 21, 22, 40, 41, 42)}
    traced = [number for number, is_traced in enumerate(outcome.printed) if is_traced]
    assert [number for number in traced if number > 4] == [18, 19, 20, 21, 38, 39, 40, 41]
    assert [(note["reason"], note["windows"]) for note in outcome.log.noted("capped")] == [
        ("every", 2)
    ]
    (line,) = outcome.stderr.splitlines()
    assert "--every opens no more windows" in line and "limit of 2" in line
    # No step's time reaches back across the gap between two windows.
    steps = trace.steps
    assert (steps["start_ns"] - steps["previous_end_ns"]).max() < min(
        sum(outcome.log["duration_ns"][5:20]), sum(outcome.log["duration_ns"][23:40])
    )


@pytest.mark.exhaustive
def test_the_file_record_now_opens_one_window(job):
    _, (reason, first, last) = job("asking").log.windows
    assert (reason, last - first) == ("asked", 2) and first > 20


def test_a_slowdown_opens_one_window(job):
    _, (reason, first, _) = job("slowing").log.windows
    assert reason == "slower" and first > 150


def test_a_leak_opens_a_window_that_has_its_line(job):
    outcome = job("leaking_tensors")
    _, (reason, first, _) = outcome.log.windows
    assert reason == "grown" and 70 <= first <= 100
    trace = outcome.trace()
    kept = trace.allocations.filter(
        pl.col("alloc_ns").is_not_null(), pl.col("free_ns").is_null(), step=first, bytes=MIB
    )
    (source,) = trace.ops["line"].gather(kept["op_id"])
    assert source.endswith(f"long_torch_jobs.py:{outcome.printed}")


@pytest.mark.parametrize(("name", "share"), [("leaking_tensors", 1), ("leaking_arrays", 0)])
def test_counts_tell_leaked_tensors_from_leaked_arrays(job, name, share):
    first, *_, last = (row for row in job(name).log.rows if row["host_tensor_bytes"] is not None)
    steps = last["step"] - first["step"]
    assert last["heap_bytes"] - first["heap_bytes"] == pytest.approx(steps * MIB, rel=0.1)
    grown_bytes = last["host_tensor_bytes"] - first["host_tensor_bytes"]
    assert grown_bytes == share * steps * MIB
    assert first["disturbed"] and last["disturbed"]


@pytest.mark.exhaustive
def test_a_job_that_hangs_and_is_killed_has_every_step(job):
    log = job("killed_while_hanging").log
    assert log["step"] == list(range(50))
    assert not log.noted("exit")
    assert (log.notes[-1]["note"], log.notes[-1]["status"]) == ("command_ended", -signal.SIGALRM)


def test_a_settled_loop_that_changes_its_ways_still_has_a_step_for_each_iteration(job):
    assert job("changing_its_ways").log.kinds == "t" * 130


def test_a_late_error_prints_as_it_would_have(job):
    recorded, plain = job("failing_late"), job("failing_late-plain")
    assert (recorded.status, recorded.stderr) == (1, plain.stderr)
    (note,) = recorded.log.noted("exit")
    assert (note["error"], note["out_of_memory"]) == ("RuntimeError", False)


def test_a_full_disk_stops_the_log_with_one_warning(job):
    outcome = job("filling_the_disk")
    assert outcome.status == 0 and outcome.printed > 0
    (line,) = outcome.stderr.splitlines()
    assert line.startswith("stepstats: the log of steps ends at step")
    assert outcome.log.notes[-1] == {"note": "stopped", "cause": "File too large"}
    assert outcome.log["step"] == list(range(len(outcome.log.rows))) and outcome.log.rows[25:]


def test_the_log_never_writes_into_a_file_of_the_jobs(job):
    outcome = job("closing_every_descriptor")
    assert outcome.printed == [0] * 20
    assert len(outcome.stderr.splitlines()) == 1


def test_no_history_leaves_no_log_and_no_hook(job):
    outcome = job("without_history")
    assert (logs_in(outcome.out), outcome.printed) == ([], 0)
    assert list(outcome.recorded_kinds()) == [2, 3, 4, 20]


def test_timing_the_collector_swallows_no_exception(job):
    assert job("interrupted_in_collections").printed == 3


def test_a_served_model_is_logged_and_can_still_be_copied_and_compiled(job):
    outcome = job("serving")
    outcome.assert_log_agrees_with_recording()
    # What it compiles after its loop does not make the loop's last step one that compiled.
    assert outcome.log.kinds[:30] == "e" * 30
    assert batch_sizes(outcome.trace()) == {n: n + 1 for n in (2, 3, 4, 20, 21, 22)}
    assert outcome.printed == job("serving-plain").printed
    assert b"stepstats.capture" not in (outcome.folder / "model.pickle").read_bytes()


@pytest.mark.exhaustive
def test_generation_has_its_kinds_for_the_whole_run(job):
    outcome = job("generating")
    outcome.assert_log_agrees_with_recording()
    assert outcome.log.kinds == "pdddddd" * 4


def test_ranks_take_the_same_window(job):
    outcome = job("two_ranks")
    first, second = sorted(logs_in(outcome.out), key=lambda log: log.notes[0]["rank"])
    assert [log.notes[0]["rank"] for log in (first, second)] == [0, 1]
    assert first.windows == second.windows and first.windows[1][0] == "asked"
    assert first.noted("exit") and second.noted("exit")
    assert not list(outcome.out.glob(".next*"))


def test_a_devices_counters_are_logged_without_waiting_or_resetting(tmp_path):
    outcome = run_all("long_torch_jobs.py", tmp_path, "on_a_device")("on_a_device")
    log, seen = outcome.log, outcome.printed
    logged = [
        [row[f"{name}_bytes"] for name in ("allocated", "reserved", "peak")] for row in log.rows
    ]
    assert logged[6:] == [counts[:3] for counts in seen[6:]]
    assert log["peak_bytes"][29] > 4 * MIB > log["peak_bytes"][30]
    assert seen[6][3] == seen[-1][3]
    assert log.noted("device")[0]["device"] == "SIM:0"


@pytest.mark.exhaustive
def test_hooks_and_late_windows_make_nothing_compile_again(job):
    outcome = job("compiling")
    assert outcome.printed == job("compiling-plain").printed
    outcome.assert_log_agrees_with_recording()
    assert outcome.log.kinds[2:] == "t" * 23 + "c" + "t" * 24
