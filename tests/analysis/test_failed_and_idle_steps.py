"""What is said of a step that ran out of memory, and of a device that is mostly idle."""

import random

import polars as pl
import pytest
from click.testing import CliRunner
from helpers import output

import stepstats
from stepstats.cli.main import app
from stepstats.errors import StepstatsError
from stepstats.trace.making import make_trace

MS, MIB = 1_000_000, 2**20
LAYERS = 6


def training(steps, failed_step=None, kind=None, gap_module=None):
    """Layers of 10 ms that each keep 20 MiB for the backward pass. A failure comes in the last."""
    ops, buffers, edges, failures = [], [], [], []
    for step in range(steps):
        first, first_buffer, failed = len(ops), len(buffers), step == failed_step
        order = [*range(LAYERS), *(() if failed else reversed(range(LAYERS)))]
        for place, layer in enumerate(order):
            start_ns, is_forward = step * 1000 * MS + place * 10 * MS, place < LAYERS
            ops.append(
                {"step": step, "op": "tanh", "node": f"n{place}", "device": "CPU:0"}
                | {"module": f"layers.{layer}", "gap_module": gap_module}
                | {"phase": "forward" if is_forward else "backward"}
                | {"start_ns": start_ns, "duration_ns": (9 if gap_module else 10) * MS}
            )
            if is_forward:
                free_ns = step * 1000 * MS + (2 * LAYERS - layer) * 10 * MS - 2 * MS
                buffers.append(
                    {"step": step, "allocator": "cpu", "device": "CPU:0", "bytes": 20 * MIB}
                    | {"op_id": first + place, "alloc_ns": start_ns + 1}
                    | {"free_ns": None if failed else free_ns}
                )
            if read := layer if is_forward else layer + 1:
                edges.append({"consumer": first + place, "allocation": first_buffer + read - 1})
        if failed:
            failures.append(
                {"step": step, "allocator": "cpu", "device": "CPU:0"}
                | {"requested_bytes": 2**30, "op_id": len(ops) - 1, "time_ns": start_ns + 2}
            )
    kinds = pl.DataFrame({"step": range(steps), "kind": kind})
    tables = {"ops": ops, "allocations": buffers, "edges": edges, "failures": failures}
    return make_trace("test", steps=kinds, **{n: pl.DataFrame(r) for n, r in tables.items()})


def test_a_run_that_failed_is_not_faster_and_fails_every_budget(tmp_path):
    base, new = tmp_path / "base", tmp_path / "new"
    stepstats.convert(training(3), base, to="pb")
    stepstats.convert(training(1, failed_step=0), new, to="pb")
    answer = stepstats.diff(base, new, fail_over={"time": 0.1, "memory": "1TiB"})
    assert (answer["time"], answer["peak"], answer["rows"]) == (None, None, [])
    assert [(one["run"], one["held_bytes"]) for one in answer["out_of_memory"]] == [
        ("new", 120 * MIB)
    ]
    assert [budget["exceeded"] for budget in answer["budgets"]] == [True, True]
    for options in ([], ["--markdown"]):
        text = output("diff", base, new, *options)
        assert text.startswith("The new run ran out of memory in step 0")
        assert "%" not in text
    assert (
        CliRunner().invoke(app, ["diff", str(base), str(new), "--fail-over", "time=9%"]).exit_code
        == 1
    )
    with pytest.raises(StepstatsError, match="the base run ran out of memory"):
        stepstats.diff(new, base, fail_over={"time": 0.1})


def test_times_are_those_of_the_steps_that_finished():
    trace = training(2, failed_step=1)
    summary = stepstats.summary(trace)
    assert (summary["step_ns"], summary["main_kind"]["steps"]) == (120 * MS, 1)
    assert "times leave out 1 step that ran out of memory" in summary["warnings"]
    answer = stepstats.diff(training(2), trace, fail_over={"time": 0.1})
    assert (answer["time"]["new_ns"], answer["peak"]) == (120 * MS, None)
    assert answer["budgets"][0]["exceeded"]


@pytest.mark.parametrize(("kind", "advised"), [(None, False), ("train", False), ("eval", True)])
def test_no_grad_is_advised_only_where_no_backward_pass_was_to_come(kind, advised):
    findings = stepstats.summary(training(1, failed_step=0, kind=kind))["findings"]
    assert any("no_grad" in finding["change"] for finding in findings) == advised


def test_a_module_that_both_runs_have_is_matched_though_it_cost_nothing_in_one():
    runs = training(3), training(3, gap_module="layers")
    for base, new in (runs, runs[::-1]):
        rows = {row["name"]: row for row in stepstats.diff(base, new)["rows"]}
        assert {row["status"] for row in rows.values()} == {"matched"}
        assert abs(rows["layers"]["change_ns"]) == 11 * MS
        assert {row["status"] for row in stepstats.diff(base, new, by="op")["rows"]} == {"matched"}


def on_a_gpu(seed, host_op, kernel_share, queued=False, devices=1):
    """Steps in which the host works or is absent, and then launches one kernel on each device."""
    step_ns = random.Random(seed).randrange(1, 200) * MS
    kernel_ns = round(step_ns * kernel_share)
    ops = []
    for step in range(4):
        start_ns, row = step * step_ns, {"step": step, "device": "CPU:0"}
        host_ns = step_ns - devices * kernel_ns
        if host_op:
            ops.append(row | {"op": host_op, "start_ns": start_ns, "duration_ns": host_ns - 10})
        for device in range(devices):
            ran_ns = start_ns + host_ns + device * kernel_ns
            launch_ns = 0 if queued else ran_ns - 10
            ops.append(
                row | {"op": "go", "kind": "launch", "start_ns": launch_ns, "duration_ns": 10}
            )
            ops.append(
                {"step": step, "device": f"GPU:{device}", "op": "k", "kind": "kernel"}
                | {"start_ns": ran_ns, "duration_ns": kernel_ns, "parent": len(ops) - 1}
            )
    starts_ns = pl.int_range(4, eager=True) * step_ns
    steps = {"step": range(4), "start_ns": starts_ns, "end_ns": starts_ns + step_ns}
    steps = pl.DataFrame(steps).with_columns(previous_end_ns="start_ns")
    return step_ns, stepstats.summary(make_trace("test", ops=pl.DataFrame(ops), steps=steps))


@pytest.mark.parametrize(("seed", "host_op"), [(1, "sort"), (2, None)])
def test_a_device_that_is_3_percent_busy_gets_a_finding(seed, host_op):
    step_ns, summary = on_a_gpu(seed, host_op, 0.03)
    (finding,) = summary["findings"]
    assert (finding["kind"], finding["evidence"]["op"]) == ("idle", host_op)
    assert finding["saving_ns"] == pytest.approx(0.97 * step_ns)
    assert finding["title"].startswith("GPU:0 has no work for 97% of the step")


@pytest.mark.parametrize(
    "case",
    [
        {"kernel_share": 0.7},
        {"kernel_share": 0.03, "queued": True},
        {"kernel_share": 0.24, "devices": 4},
    ],
)
def test_a_device_that_is_busy_or_waits_for_another_gets_none(case):
    assert not on_a_gpu(3, None, **case)[1]["findings"]
