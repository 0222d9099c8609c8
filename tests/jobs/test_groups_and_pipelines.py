"""`ranks` of jobs with several process groups, pipelines, absent ranks and kinds of step."""

import os
import subprocess
import sys
from random import Random

import made_up_ranks as made
import polars as pl
import pytest
from helpers import ROOT, SHARED, output

import stepstats
from stepstats.trace.model import changed

CASES = SHARED.parent / "gpu_traces" / "cases"
needs_cases = pytest.mark.skipif(not CASES.is_dir(), reason="../shared/gpu_traces is absent")
STEPS = 5


@pytest.fixture(params=[0, pytest.param(1, marks=pytest.mark.slow)])
def random(request):
    return Random(f"{request.node.originalname} {request.param}")


def steps_of(job, count=STEPS):
    for step in range(count):
        starts_us = [process.now_us for process in job]
        yield step
        for process, start_us in zip(job, starts_us, strict=True):
            process.mark_step(step, start_us)


def by_rank(found, key):
    return {row["rank"]: row[key] for row in found["ranks"]}


def teams(rows):
    return {tuple(row["ranks"]): row["stragglers"] for row in rows}


def ranks_of(members):
    return tuple(sorted(process.rank for process in members))


@pytest.mark.parametrize("told_by", ["names", "pace", "one clock"])
def test_a_straggler_is_named_in_its_own_group(random, tmp_path, told_by):
    size = random.choice([2, 3])
    job = made.processes(random, 2 * size, one_clock=told_by == "one clock")
    random.shuffle(job)
    slow, level, late = job[:size], job[size:], job[0]
    work_us, delay_us = random.randrange(10_000, 20_000), random.randrange(15_000, 30_000)
    # With names, the groups also differ in how long a transfer takes.
    transfer_us = random.randrange(10_000, 20_000) if told_by == "names" else 500
    for _ in steps_of(job):
        for process in job:
            process.kernel("gemm", work_us + delay_us * (process is late))
        made.all_reduce(slow, transfer_us, "a" if told_by == "names" else None)
        made.all_reduce(level, 500, "b" if told_by == "names" else None)
        for process in level if told_by == "one clock" else ():
            process.kernel("gemm", delay_us)
    found = stepstats.ranks(made.save(random, job, tmp_path))
    assert (found["stragglers"], found["warnings"]) == ([late.rank], [])
    assert teams(found["groups"]) == {ranks_of(slow): [late.rank], ranks_of(level): []}
    assert {group["inferred"] for group in found["groups"]} == {told_by != "names"}
    waits_ns = {one.rank: delay_us * 1000 * (one in slow[1:]) for one in job}
    assert by_rank(found, "waiting_ns") == waits_ns


def test_two_hosts_whose_clocks_differ_are_not_two_groups(random, tmp_path):
    offset_us, late = random.randrange(10**5, 10**7), random.randrange(4)
    job = [made.Process(rank, 4, offset_us * (rank // 2)) for rank in range(4)]
    for _ in steps_of(job):
        for process in job:
            process.kernel("gemm", 40_000 if process.rank == late else 10_000)
        made.all_reduce(job, 500)
    found = stepstats.ranks(made.save(random, job, tmp_path))
    assert teams(found["groups"]) == {(0, 1, 2, 3): [late]}


def test_a_rank_that_was_held_up_in_one_group_is_not_blamed_in_the_next(random, tmp_path):
    job = made.processes(random, 4)
    late, held, *others = random.sample(job, 4)
    for _ in steps_of(job):
        for process in job:
            process.kernel("gemm", 40_000 if process is late else 10_000)
        made.all_reduce([late, held], 300, "1")
        made.all_reduce(others, 300, "2")
        made.all_reduce([late, others[0]], 900, "3", stream=21)
        made.all_reduce([held, others[1]], 900, "4", stream=21)
    found = stepstats.ranks(made.save(random, job, tmp_path))
    named = {group["name"]: group["stragglers"] for group in found["groups"]}
    assert named == {"1": [late.rank], "2": [], "3": [late.rank], "4": []}


def test_sequence_numbers_match_collectives_though_a_rank_lacks_some(random, tmp_path):
    job = made.processes(random, 3)
    late, lossy, _ = random.sample(job, 3)
    sequence, delay_us = random.randrange(1000), random.randrange(20_000, 40_000)
    for _ in steps_of(job):
        for turn in range(3):
            for process in job:
                process.kernel("gemm", 3000 + delay_us * (process is late and turn == 1))
            made.all_reduce(job, 400 * 3**turn, "0", Seq=(sequence := sequence + 1))
            if turn == 0:
                lossy.events.pop()
    found = stepstats.ranks(made.save(random, job, tmp_path))
    assert by_rank(found, "waiting_ns") == {p.rank: delay_us * 1000 * (p is not late) for p in job}
    assert found["stragglers"] == [late.rank]
    assert found["warnings"] == ["waiting leaves out 5 collectives that some rank's trace lacks"]


def pipelines(job, chains, work_us, *, batched=False):
    """Each passes 4 microbatches forward, in transfers of 100 µs. All end the step together."""
    for _ in steps_of(job):
        for chain in chains:
            for _ in range(4):
                for stage, following in zip(chain, [*chain[1:], None], strict=True):
                    stage.kernel("gemm", work_us[stage.rank])
                    if following:
                        made.pass_on(stage, following, 100, ranks_of(chain), batched=batched)
        end_us = max(process.now_us for process in job)
        for process in job:
            process.now_us = end_us


@pytest.mark.parametrize("batched", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_pipeline_s_slow_stage_and_bubbles(random, tmp_path, batched):
    length = random.choice([2, 3])
    job = made.processes(random, 2 * length)
    random.shuffle(job)
    chains = job[:length], job[length:]
    slow = random.choice(chains[0])
    work_us = {one.rank: random.randrange(4000, 4200) + 9000 * (one is slow) for one in job}
    pipelines(job, chains, work_us, batched=batched)
    found = stepstats.ranks(made.save(random, job, tmp_path))
    assert teams(found["pipelines"]) == {ranks_of(chains[0]): [slow.rank], ranks_of(chains[1]): []}
    assert found["stragglers"] == [slow.rank]
    assert by_rank(found, "work_ns") == {rank: 4000 * us for rank, us in work_us.items()}
    for chain in chains:
        for stage in chain:
            # A batch names no peer, so its transfers cannot be told from its waiting.
            transfers = 0 if batched else 4 * (1 if stage in (chain[0], chain[-1]) else 2)
            bubble_us = stage.now_us // STEPS - 4 * work_us[stage.rank] - 100 * transfers
            assert by_rank(found, "bubble_ns")[stage.rank] == bubble_us * 1000


def test_a_send_that_stays_open_behind_the_host_s_work_is_no_bubble(tmp_path):
    first, last = job = [made.Process(rank, 2) for rank in range(2)]
    for step in steps_of(job):
        start_us = step * 100_000
        first.host("gloo:recv", start_us, 90_000, "user_annotation")
        last.host("gloo:send", start_us, 90_000, "user_annotation")
        last.host("aten::mm", start_us + 80_000, 10_000)
        first.now_us = last.now_us = start_us + 100_000
    found = stepstats.ranks(made.save(Random(0), job, tmp_path))
    assert by_rank(found, "work_ns") == {0: 10_000_000, 1: 100_000_000}


def test_a_step_on_an_accelerator_lasts_as_long_as_its_kernels(tmp_path):
    process = made.Process()
    for step in steps_of([process]):
        process.launch(process.now_us)
        process.on_device("gemm", step * 9000, 9000)
        process.now_us += 100
    assert (
        stepstats.ranks(process.save(tmp_path / "trace.json"))["ranks"][0]["step_ns"] == 9_000_000
    )


def test_absent_ranks_get_a_warning(random, tmp_path):
    job = made.processes(random, size := random.randrange(4, 40))
    for _ in steps_of(job):
        for process in job:
            process.kernel("gemm", 9000)
        made.all_reduce(job, 500, "0")
    found = stepstats.ranks(made.save(random, job[:2], tmp_path))
    assert found["absent_ranks"] == size - 2
    assert [text.split(":")[0] for text in found["warnings"]] == [
        f"only 2 of {size} ranks are present"
    ]
    assert f"2 of {size} ranks, 5 steps. No straggler among these" in output("ranks", tmp_path)


def test_kinds_of_step_are_not_mixed(tmp_path):
    job = made.processes(Random(0), 2)
    for step in steps_of(job, 8):
        for process in job:
            process.kernel("gemm", 2000 if step > 5 else 10_000 + 20_000 * process.rank)
        made.all_reduce(job, 500, "0")
    trace = stepstats.load(made.save(Random(0), job, tmp_path))
    kind = pl.when(pl.col("step") > 5).then(pl.lit("eval")).otherwise(pl.lit("train"))
    trace = changed(trace, steps=trace.steps.with_columns(kind=kind))
    found = stepstats.ranks(trace)
    assert (by_rank(found, "compute_ns"), found["stragglers"]) == ({0: 10**7, 1: 3 * 10**7}, [1])
    assert found["warnings"] == ["these are the train steps; --kind chooses eval"]
    for found in (stepstats.ranks(trace, kind="eval"), stepstats.ranks(trace, step=7)):
        assert (found["kind"], found["ranks"][1]["compute_ns"]) == ("eval", 2_000_000)
    with pytest.raises(stepstats.StepstatsError, match="no step of kind 'decode'"):
        stepstats.ranks(trace, kind="decode")


@pytest.mark.parametrize("one_pid", [False, True])
def test_a_file_of_merged_ranks_is_refused_with_the_cause(random, tmp_path, one_pid):
    count = random.randrange(2, 5)
    job = [
        made.Process(n, count, random.randrange(900), 7 if one_pid else 50 + n)
        for n in range(count)
    ]
    for _ in steps_of(job):
        for process in job:
            process.kernel("gemm", random.randrange(5000, 9000))
        made.all_reduce(job, 500, "0")
    job[0].events = [event for process in job for event in process.events]
    with pytest.raises(stepstats.StepstatsError, match="several ranks were merged into this file"):
        stepstats.load(job[0].save(tmp_path / "merged.json"))


@needs_cases
def test_the_shared_jobs():
    assert teams(stepstats.ranks(CASES / "two-process-groups")["groups"]) == {
        (0, 1): [1],
        (2, 3): [],
    }
    assert "Rank 1 is the slow stage: 32.0 ms more work" in output("ranks", CASES / "pipeline")
    assert "2 of 8 ranks" in stepstats.ranks(CASES / "two-of-eight-ranks")["warnings"][0]


@needs_cases
@pytest.mark.slow
def test_rank_7_of_a_real_job_arrives_last():
    found = stepstats.ranks(CASES.parent / "real" / "dlrm-8-ranks.tar.gz")
    assert [(group["ranks"], group["last_rank"]) for group in found["groups"]] == [([*range(8)], 7)]


@pytest.mark.torch
@pytest.mark.slow
def test_real_groups_and_a_real_pipeline(tmp_path):
    command = [sys.executable, ROOT / "tests" / "grouped_job.py", tmp_path]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=600)
    found = stepstats.ranks(tmp_path / "in_groups")
    assert (found["stragglers"], teams(found["groups"])) == ([1], {(0, 1): [1], (2, 3): []})
    found = stepstats.ranks(tmp_path / "pipeline")
    assert (found["stragglers"], teams(found["pipelines"])) == ([1], {(0, 1): [1]})
    assert found["ranks"][0]["bubble_ns"] > 2 * found["ranks"][1]["bubble_ns"]
