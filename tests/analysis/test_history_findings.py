"""The findings about a whole run, on made-up logs whose faults are known exactly."""

import numpy as np
import pytest
from made_up_logs import EXIT, MIB, MS, noisy, write_log

import stepstats

STEP = np.arange(800)
LATE = STEP >= 300
WORK_NS = 10 * MS * noisy(800)
KIB = 1024
GPU = {"note": "device", "step": 0, "device": "GPU:0", "memory_bytes": 4096 * MIB}


def findings(folder, **columns):
    write_log(folder, **columns)
    return stepstats.history(folder)["findings"]


def only(folder, kind, **columns):
    (finding,) = findings(folder, **columns)
    assert finding["kind"] == kind
    return finding["evidence"]


def at(steps, values):
    """A column that is empty but for these steps."""
    column = np.full(800, np.nan)
    column[steps] = values
    return column


HEALTHY = {
    "steady": {},
    "a heap that settles": {"rss_bytes": 300 * MIB + 200 * MIB * (1 - np.exp(-STEP / 150))},
    "a buffer that fills": {"rss_bytes": 300 * MIB + np.minimum(STEP, 500) * MIB},
    "outputs of an epoch": {"rss_bytes": 300 * MIB + STEP % 290 * MIB},
    "things made once": {"rss_bytes": (300 + 90 * (STEP // 170)) * MIB},
    "a trickle": {"rss_bytes": 3000 * MIB + STEP * 30 * KIB},
    "our windows' memory": {
        "rss_bytes": (300 + 20 * (STEP // 50)) * MIB,
        "disturbed": STEP % 50 < 3,
    },
    "our windows' time": {
        "cpu_ns": WORK_NS * np.where(STEP % 50 < 3, 40, 1),
        "disturbed": STEP % 50 < 3,
    },
    "what our first window leaves": {
        "cpu_ns": WORK_NS * np.where(LATE, 1.4, 1),
        "disturbed": (STEP > 293) & ~LATE,
        "notes": [{"note": "window", "reason": "first", "first_step": 295, "last_step": 299}, EXIT],
    },
    "a busy machine": {"queued_ns": LATE * 30 * MS},
    "a machine that is busy now and then": {"queued_ns": (STEP % 50 == 0) * 500 * MS},
    "a crowded machine whose hypervisor takes the core away": {
        "queued_ns": 30 * MS,
        "asleep_ns": (np.random.default_rng(0).random(800) < 0.08) * 40 * MS,
    },
    "caches that another program empties": {
        "cpu_ns": WORK_NS * (1 + 0.4 * LATE),
        "queued_ns": LATE * 14 * MS,
    },
    "a slower machine": {"cpu_ns": WORK_NS * (1 + LATE), "probe_ns": 30_000 * (1 + LATE)},
    "threads that spin on a busy machine": {
        "cpu_ns": WORK_NS * (1 + LATE),
        "queued_ns": LATE * 20 * MS,
        "process_cpu_ms": np.cumsum(20 * (1 + LATE)),
    },
    "a slow spell": {"cpu_ns": WORK_NS * np.where(LATE & (STEP < 600), 3, 1)},
    "a slow start": {"cpu_ns": WORK_NS * np.where(STEP < 100, 3, 1)},
    "batches of many sizes": {"cpu_ns": 10 * MS * noisy(800, spread=0.8)},
    "two pauses": {"asleep_ns": np.isin(STEP, [200, 500]) * 2000 * MS},
    "evaluation": {
        "kind": np.where(STEP % 100 == 99, "eval", "train"),
        "cpu_ns": WORK_NS * np.where(STEP % 100 == 99, 100, 1),
    },
    "a change of kind": {
        "kind": np.where(LATE, "train", "eval"),
        "cpu_ns": WORK_NS * (1 + 2 * LATE),
    },
    "a growing context": {
        "kind": np.where(STEP, "decode", "prefill"),
        "cpu_ns": WORK_NS * (1 + STEP / 200),
        "rss_bytes": (300 + STEP) * MIB,
    },
    "a host that waits for its queue": {
        "cpu_ns": np.where(STEP % 10, 1, 91) * MS,
        "notes": [GPU, EXIT],
    },
}


@pytest.mark.parametrize("name", HEALTHY)
def test_another_reading_of_the_evidence_gets_no_finding(tmp_path, name):
    assert findings(tmp_path, **HEALTHY[name]) == []


@pytest.mark.parametrize("seed", range(4))
def test_a_leak_has_its_rate_its_start_and_its_end(tmp_path, seed):
    chance = np.random.default_rng(seed)
    rate, onset = chance.integers(100 * KIB, 2 * MIB), chance.integers(0, 500)
    churn = chance.choice([0, 0, 3 * MIB], 800)
    rss = 300 * MIB + rate * np.maximum(STEP - onset, 0) + churn + (STEP > 40) * 50 * MIB
    found = only(tmp_path, "growth", rss_bytes=rss)
    assert found["growth_bytes"] == pytest.approx(rate, rel=0.02)
    assert found["from_step"] == pytest.approx(onset, abs=10)
    assert found["runs_out_step"] == pytest.approx(799 + 1000 * MIB / rate, rel=0.02)
    assert found["where"] == "host"


@pytest.mark.parametrize(
    ("heap_mib", "resident_mib", "rate_mib"),
    [(STEP, 0.7, 1), (STEP, 1.4, 1), (STEP / 10, 1, 1), (STEP * noisy(800, spread=0.5), 0.7, 0.7)],
    ids=["it fills holes", "it makes holes", "it is not in the heap", "the heap is unsteady"],
)
def test_the_heap_gives_a_leaks_rate(tmp_path, heap_mib, resident_mib, rate_mib):
    heap = at(STEP[::60], (100 + heap_mib[::60]) * MIB)
    found = only(tmp_path, "growth", rss_bytes=(300 + resident_mib * STEP) * MIB, heap_bytes=heap)
    assert found["growth_bytes"] == pytest.approx(rate_mib * MIB, rel=0.01)
    steps_left = 1000 / max(rate_mib, resident_mib)
    assert found["runs_out_step"] == pytest.approx(799 + steps_left, rel=0.01)


def test_a_leak_that_first_fills_holes_begins_where_the_heap_says(tmp_path):
    heap = at(STEP[::60], (100 + np.maximum(STEP[::60] - 200, 0)) * MIB)
    rss = (300 + np.maximum(STEP - 400, 0)) * MIB
    found = only(tmp_path, "growth", rss_bytes=rss, heap_bytes=heap)
    assert found["from_step"] == pytest.approx(201, abs=1)


def test_a_leak_that_comes_in_lumps_has_its_mean_rate(tmp_path):
    found = only(tmp_path, "growth", rss_bytes=(300 + 20 * (STEP // 80)) * MIB)
    assert found["growth_bytes"] == pytest.approx(MIB / 4, rel=0.1)


@pytest.mark.parametrize(
    ("tensor_mib", "graphs", "where"),
    [(200, 0, "host_tensors"), (0, 0, "outside_runtime"), (0, 200, "graphs"), (60, 0, "host")],
)
def test_counts_of_tensors_say_where_memory_grows(tmp_path, tensor_mib, graphs, where):
    found = only(
        tmp_path,
        "growth",
        rss_bytes=(300 + STEP) * MIB,
        host_tensor_bytes=at([200, 400], [5 * MIB, (5 + tensor_mib) * MIB]),
        graph_tensors=at([200, 400], [1, 1 + graphs]),
    )
    assert found["where"] == where


def test_a_device_runs_out_when_a_steps_peak_no_longer_fits(tmp_path):
    held = (1000 + STEP) * MIB
    columns = {"allocated_bytes": held, "peak_bytes": held + 1000 * MIB}
    found = only(tmp_path, "growth", notes=[GPU, EXIT], **columns)
    assert (found["where"], found["device"], found["growth_bytes"]) == ("device", "GPU:0", MIB)
    assert found["runs_out_step"] == 2096


def test_workers_that_grow(tmp_path):
    workers = at(STEP[::20], (500 + STEP[::20]) * MIB)
    found = only(tmp_path, "growth", workers_rss_bytes=workers)
    assert (found["where"], found["growth_bytes"]) == ("workers", MIB)


def test_a_leak_in_evaluation_is_counted_by_its_steps(tmp_path):
    is_eval = STEP % 10 >= 8
    rss = (300 + 2 * np.cumsum(is_eval)) * MIB
    (finding,) = findings(tmp_path, kind=np.where(is_eval, "eval", "train"), rss_bytes=rss)
    assert finding["step_kind"] == "eval"
    assert finding["evidence"]["growth_bytes"] == pytest.approx(2 * MIB, rel=0.1)
    assert finding["evidence"]["runs_out_step"] == pytest.approx(799 + 2500, rel=0.1)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"cpu_ns": WORK_NS + LATE * 5 * MS}, "computing"),
        ({"asleep_ns": LATE * 5 * MS}, "waiting"),
        ({"asleep_ns": LATE * 5 * MS, "input_us": LATE * 5000}, "input"),
        ({"cpu_ns": WORK_NS + LATE * 5 * MS, "gc_us": LATE * 5000}, "gc"),
        # The steps are quicker by the clock, since the machine's other work ended.
        ({"cpu_ns": WORK_NS + LATE * 5 * MS, "queued_ns": ~LATE * 30 * MS}, "computing"),
    ],
)
def test_a_lasting_slowdown(tmp_path, columns, cause):
    found = only(tmp_path, "slowdown", **columns)
    assert (found["from_step"], found["cause"], found["gradual"]) == (300, cause, False)
    assert (found["before_ns"], found["after_ns"]) == pytest.approx((10 * MS, 15 * MS), rel=0.02)


def test_more_computing_shows_through_an_unsteady_wait_for_workers(tmp_path):
    waits_ns = np.repeat(np.random.default_rng(0).uniform(0, 20 * MS, 40), 20)
    columns = {"asleep_ns": waits_ns, "input_us": waits_ns / 1000}
    found = only(tmp_path, "slowdown", cpu_ns=WORK_NS * (1 + LATE), **columns)
    assert found["from_step"] == pytest.approx(300, abs=10)


def test_a_gradual_slowdown(tmp_path):
    found = only(tmp_path, "slowdown", cpu_ns=WORK_NS * (1 + LATE * (STEP - 300) / 500))
    assert found["gradual"]
    assert found["from_step"] == pytest.approx(300, abs=50)


def test_a_gradual_slowdown_on_an_unsteady_machine(tmp_path):
    spells = np.repeat(noisy(80, seed=1, spread=0.3), 10)
    found = only(tmp_path, "slowdown", cpu_ns=WORK_NS * spells * (1 + LATE * (STEP - 300) / 250))
    assert found["gradual"] and found["after_ns"] > 2 * found["before_ns"]


def test_more_work_shows_though_the_jobs_own_pool_keeps_it_from_a_core(tmp_path):
    """On one core, a pool works for 8 ms a step, and the script for 2 ms and then for 8."""
    pool_ns, own_ns = 0.8 * WORK_NS, (2 + 6 * LATE) * MS
    waits = {"asleep_ns": pool_ns - LATE * 5 * MS, "queued_ns": LATE * 5 * MS}
    process_ms = np.cumsum(pool_ns + own_ns) / MS
    found = only(tmp_path, "slowdown", cpu_ns=own_ns, process_cpu_ms=process_ms, **waits)
    assert found["from_step"] == pytest.approx(300, abs=10)
    assert (found["before_ns"], found["after_ns"]) == pytest.approx((10 * MS, 16 * MS), rel=0.02)


def test_stalls_have_a_period_and_a_share(tmp_path):
    hiccups_ns = np.isin(STEP, [17, 333, 612]) * 40 * MS
    found = only(tmp_path, "stalls", asleep_ns=(STEP % 100 == 99) * 500 * MS + hiccups_ns)
    assert (found["count"], found["period_steps"], found["steps"][0]) == (8, 100, 99)
    assert found["stall_ns"] == pytest.approx(500 * MS, rel=0.01)
    assert found["share"] == pytest.approx(4 / 12.12, rel=0.01)


def test_a_loaders_bursts_count_though_the_median_wait_is_nothing(tmp_path):
    wait_ns = (STEP % 4 == 0) * 9 * MS
    found = only(tmp_path, "stalls", asleep_ns=wait_ns, input_us=wait_ns / 1000)
    assert (found["cause"], found["period_steps"]) == ("input", 4)
    assert found["share"] == pytest.approx(9 / 49, rel=0.05)


def test_short_stalls_count_in_a_short_run_if_they_keep_their_period(tmp_path):
    found = only(tmp_path, "stalls", cpu_ns=WORK_NS / 10, asleep_ns=(STEP % 130 == 99) * 15 * MS)
    assert (found["count"], found["period_steps"]) == (6, 130)


def test_stalls_by_the_clock(tmp_path):
    work_ns = WORK_NS * np.linspace(1.25, 0.5, 800)
    ticks = np.diff(np.cumsum(work_ns) // (700 * MS), prepend=0)
    found = only(tmp_path, "stalls", cpu_ns=work_ns, asleep_ns=ticks * 300 * MS)
    assert found["period_steps"] is None
    assert found["period_ns"] == pytest.approx(1000 * MS, rel=0.02)


def test_a_slowdown_and_stalls_and_a_leak_are_three_findings(tmp_path):
    found = findings(
        tmp_path,
        cpu_ns=WORK_NS * (1 + LATE),
        asleep_ns=(STEP % 100 == 99) * 500 * MS,
        rss_bytes=(300 + STEP) * MIB,
    )
    assert sorted(finding["kind"] for finding in found) == ["growth", "slowdown", "stalls"]
    assert stepstats.summary(tmp_path)["findings"] == found


@pytest.mark.parametrize("late_rank", [None, 2])
def test_a_rank_that_sleeps_is_told_from_those_that_wait_for_it(tmp_path, late_rank):
    for rank in range(3):
        extra_ns = LATE * 8 * MS * (late_rank is not None)
        forward_us = 3000 + extra_ns / 1000 * (rank == late_rank)
        write_log(
            tmp_path, rank=rank, start={"world_size": 3}, asleep_ns=extra_ns, forward_us=forward_us
        )
    found = {one["kind"]: one["evidence"] for one in stepstats.history(tmp_path)["findings"]}
    if late_rank is None:
        assert not found
        return
    assert set(found) == {"straggler", "slowdown"}
    late = found["straggler"]
    assert (late["rank"], late["from_step"], late["part"]) == (2, 300, "forward")
    assert (late["own_ns"], late["others_ns"], found["slowdown"]["ranks"]) == (11 * MS, 3 * MS, 3)


def test_ranks_of_one_machine_share_its_room(tmp_path):
    for rank in range(2):
        write_log(tmp_path, rank=rank, start={"world_size": 2}, rss_bytes=(300 + STEP) * MIB)
    (finding,) = stepstats.history(tmp_path)["findings"]
    assert finding["evidence"]["runs_out_step"] == 799 + 500


def test_a_killed_run_says_what_its_memory_was_doing(tmp_path):
    ended = {"note": "command_ended", "at_ns": 0, "status": 137, "oom_kills": 1}
    killed, growth = findings(tmp_path, notes=[ended], rss_bytes=(225 + STEP) * MIB)
    assert (killed["kind"], growth["kind"]) == ("no_exit", "growth")
    assert killed["title"].startswith(
        "The run ended without exiting after step 799, by SIGKILL. It held 1.00 GiB resident, "
        "growing by 1.0 MiB a step"
    )
    assert "lack of memory" in killed["change"]


@pytest.mark.parametrize(
    ("notes", "state"),
    [
        ([], "no_exit"),
        ([EXIT | {"error": "ValueError"}], "failed"),
        ([{"note": "stopped", "cause": "No space left on device"}], "stopped"),
        ([{"note": "command_ended", "at_ns": 0, "status": 0, "oom_kills": 0}], "exited"),
    ],
)
def test_only_a_run_that_left_no_word_ended_without_exiting(tmp_path, notes, state):
    write_log(tmp_path, 40, notes=notes)
    answer = stepstats.history(tmp_path)
    assert answer["ranks"][0]["ending"]["state"] == state
    assert [one["kind"] for one in answer["findings"]] == ["no_exit"] * (state == "no_exit")
