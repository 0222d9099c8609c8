"""Buffers that are held once, against a row per buffer and step that a plain loop writes out."""

import dataclasses
import json
import pickle
import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import stepstats
from stepstats.trace.buffers import Buffers
from stepstats.trace.joining import concat, with_key
from stepstats.trace.making import make_trace
from stepstats.trace.model import tables_of
from stepstats.trace.numbering import shifts
from stepstats.trace.schema import TABLES
from stepstats.views.report import data

MIB = 2**20
STEP_NS = 1000
OPS_PER_STEP = 4
COLUMNS = TABLES["allocations"] | {"last_step": pl.Int64}
seeded = pytest.mark.parametrize("seed", range(4))


def random_buffers(rng, numbers, scale, leaks):
    """Each has its first and last step as positions in `numbers`."""
    count = len(numbers)
    spans = [sorted(rng.choices(range(count), k=2)) for _ in range(rng.randint(1, 25))]
    leaked = [(first, count - 1) for first in range(count)] if leaks else []
    times = [iter(rng.sample(range(at * STEP_NS, (at + 1) * STEP_NS), 80)) for at in range(count)]
    buffers = []
    for index, (first, last) in enumerate([*leaked, *spans]):
        is_leak = index < len(leaked)
        alloc, free = sorted([next(times[first]), next(times[last])])
        alloc = alloc if is_leak or rng.random() < 0.8 else None
        free = None if is_leak or rng.random() < 0.3 else free
        maker = first * OPS_PER_STEP + rng.randrange(OPS_PER_STEP)
        device = "GPU:0" if is_leak else rng.choice(["CPU:0", "GPU:0", "GPU:1"])
        buffers.append(
            {
                "span": (first, last),
                "allocator": device.lower(),
                "device": device,
                "bytes": scale * (64 * MIB if is_leak else rng.choice([0, 512, MIB])),
                "alloc_ns": alloc,
                "alloc_order": alloc,
                "free_ns": free,
                "free_order": free,
                "op_id": None if alloc is None else maker,
                "category": None if is_leak else rng.choice(["gradient", "activation", None]),
            }
        )
    rng.shuffle(buffers)
    return buffers


def written_out(buffer, numbers):
    first, last = buffer["span"]
    for at in range(first, last + 1):
        row = buffer | {"step": numbers[at]}
        if at != first:
            row |= {"alloc_ns": None, "alloc_order": None}
        if at != last:
            row |= {"free_ns": None, "free_order": None}
        yield row


def both_forms(seed, scale=1):
    """One run with each buffer given once, and the same run with each given in all its steps."""
    rng = random.Random(seed)
    numbers = rng.sample(range(12), rng.randint(3, 6))
    # Step numbers have gaps, and in the runs that do not leak they are not in order of time.
    leaks = seed % 2 == 0
    numbers = sorted(numbers) if leaks else numbers
    steps = [
        {"step": number, "start_ns": at * STEP_NS, "end_ns": (at + 1) * STEP_NS}
        for at, number in enumerate(numbers)
    ]
    ops = [
        {
            "step": step["step"],
            "node": f"n{index}",
            "op": rng.choice("AB"),
            "device": "CPU:0",
            "lane": "main",
            "start_ns": step["start_ns"] + 250 * index,
            "duration_ns": rng.randint(1, 250),
            "module": rng.choice(["a", "a.b"]),
            "line": f"train.py:{index}",
        }
        for step in steps
        for index in range(OPS_PER_STEP)
    ]
    buffers = random_buffers(rng, numbers, scale, leaks)
    once = [
        b | {"step": numbers[b["span"][0]], "last_step": numbers[b["span"][1]]} for b in buffers
    ]
    in_each = [row for buffer in buffers for row in written_out(buffer, numbers)]
    links = [rng.choice([None, *range(len(in_each))]) for _ in ops]
    failure = {"allocator": "gpu:0", "device": "GPU:0", "time_ns": steps[1]["start_ns"] + 500}
    shared = {
        "steps": pl.DataFrame(steps),
        "ops": pl.DataFrame(ops),
        "tensors": pl.DataFrame({"op_id": range(len(ops)), "allocation": links}),
        "edges": pl.DataFrame({"consumer": range(len(ops)), "allocation": links[::-1]}),
        "failures": pl.DataFrame([] if leaks else [failure | {"step": numbers[1]}]),
    }
    return (
        make_trace("random", allocations=pl.DataFrame(once, COLUMNS), **shared),
        make_trace("random", allocations=pl.DataFrame(in_each, TABLES["allocations"]), **shared),
    )


def assert_same_tables(left, right):
    for name, rows in tables_of(left).items():
        assert_frame_equal(rows, getattr(right, name), check_row_order=name != "allocators")


def answers(trace, larger):
    found = {
        "memory": stepstats.memory(trace),
        "top": stepstats.top(trace, by="module"),
        "ranks": stepstats.ranks(trace),
        # This holds the summary, the diff and some selected steps.
        "report": data.of(trace, larger, "title"),
    }
    if trace.failures.is_empty():
        found["fit"] = stepstats.fit({1: trace, 2: larger}, at=5)
    return found


@pytest.fixture
def never_expanded(monkeypatch):
    def refuse(_):
        raise AssertionError("the whole table of allocations was built")

    return lambda: monkeypatch.setattr(Buffers, "allocations", property(refuse))


@pytest.mark.parametrize("seed", range(12))
def test_both_forms_have_the_same_tables(seed):
    compact, expanded = both_forms(seed)
    assert_same_tables(compact, expanded)
    assert compact._repr_html_() == expanded._repr_html_()
    rows = expanded.allocations
    for step in expanded.steps["step"]:
        assert_frame_equal(compact._buffers.in_step(0, step), rows.filter(step=step))
    read = expanded.edges["allocation"]
    assert_frame_equal(
        compact._buffers.with_ids(read), rows.filter(pl.col("id").is_in(read.implode()))
    )
    before = {}
    for row in rows.to_dicts():
        key = row["step"], row["device"]
        before[key] = before.get(key, 0) + (row["bytes"] if row["alloc_ns"] is None else 0)
    baselines = compact._buffers.baselines.select("step", "device", "baseline_bytes").rows()
    assert {(step, device): size for step, device, size in baselines} == before


@seeded
def test_a_selected_step_keeps_its_rows_and_the_links_to_them(seed):
    compact, expanded = both_forms(seed)
    for step in expanded.steps["step"]:
        part, rows = compact.select(step=step), expanded.allocations.filter(step=step)
        assert_frame_equal(part.allocations.drop("id", "op_id"), rows.drop("id", "op_id"))
        assert part.allocations["id"].to_list() == list(range(len(rows)))
        ops, buffers = expanded.ops.filter(step=step)["id"].to_list(), rows["id"].to_list()
        makers = [ops.index(old) if old in ops else None for old in rows["op_id"]]
        assert part.allocations["op_id"].to_list() == makers
        links = [expanded.tensors["allocation"][op] for op in ops]
        kept = [buffers.index(old) if old in buffers else None for old in links]
        assert part.tensors["allocation"].to_list() == kept


@seeded
def test_both_forms_join_and_select_alike(seed):
    # The first two runs share a rank, so their step numbers collide or interleave.
    runs = [both_forms(seed + 10 * index) for index in range(3)]
    compact, expanded = (
        concat([first, second, with_key(third, rank=pl.lit(1))])
        for first, second, third in zip(*runs, strict=True)
    )
    assert_same_tables(compact, expanded)
    assert_same_tables(compact.select(rank=1), with_key(runs[2][1], rank=pl.lit(1)))
    step = compact.steps["step"][-1]
    assert_same_tables(compact.select(step=step), expanded.select(step=step))


@seeded
def test_both_forms_give_the_same_answers(seed, never_expanded):
    (compact, expanded), (larger, larger_expanded) = both_forms(seed), both_forms(seed, scale=2)
    right = answers(expanded, larger_expanded)
    never_expanded()
    assert answers(compact, larger) == right
    kinds = [finding["kind"] for finding in right["report"]["summary"]["findings"]]
    assert ("growth" in kinds) == (seed % 2 == 0)


def test_replacing_allocations_gives_a_consistent_trace():
    compact, _ = both_forms(0)
    stepstats.memory(compact)  # What was worked out for the old sizes must not be used again.
    doubled = compact.allocations.with_columns(pl.col("bytes") * 2)
    replaced, right = dataclasses.replace(compact, allocations=doubled), both_forms(0, scale=2)[1]
    assert stepstats.memory(replaced) == stepstats.memory(right)
    step = right.steps["step"][1]
    assert_same_tables(replaced.select(step=step), right.select(step=step))


def test_a_pickled_trace_stays_compact(never_expanded):
    compact, expanded = both_forms(0)
    never_expanded()
    assert stepstats.memory(pickle.loads(pickle.dumps(compact))) == stepstats.memory(expanded)


def test_a_last_step_before_the_first_is_refused():
    steps = pl.DataFrame({"step": [0, 1], "start_ns": [0, 10]})
    with pytest.raises(ValueError, match="last step"):
        make_trace("", steps=steps, allocations=pl.select(bytes=8, step=1, last_step=0))


def test_a_leaking_export_is_analysed_without_a_row_per_buffer_and_step(tmp_path, never_expanded):
    events = []
    for step in range(200):
        where = {"pid": 1, "tid": 1, "ts": 100 * step}
        marker = {"cat": "user_annotation", "name": f"ProfilerStep#{step}", "dur": 99}
        leak = {"Addr": 1 + step, "Bytes": MIB, "Device Type": 0, "Device Id": -1}
        events += [
            {"ph": "X", **marker, **where},
            {"ph": "X", "cat": "cpu_op", "name": "aten::clone", "dur": 50, **where},
            {"ph": "i", "name": "[memory]", "args": leak, **where},
        ]
    (tmp_path / "trace.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    assert len(stepstats.load(tmp_path).allocations) == 200 * 201 // 2
    never_expanded()
    trace = stepstats.load(tmp_path)
    assert len(trace._buffers.rows) == 200
    answer = stepstats.summary(trace)
    assert [(peak["step"], peak["peak_bytes"]) for peak in answer["peaks"]] == [(199, 200 * MIB)]
    [growth] = [finding for finding in answer["findings"] if finding["kind"] == "growth"]
    assert growth["evidence"]["start_bytes"] == [step * MIB for step in range(200)]
    [middle] = stepstats.memory(trace.select(step=50))["allocators"]
    assert (middle["peak_bytes"], len(middle["holders"])) == (51 * MIB, 51)
    assert stepstats.query(trace, "SELECT count(*) FROM ops") is not None


def test_steps_move_up_only_where_they_collide():
    files = [[(0, 3), (0, 4)], [(1, 3)], [(0, 0)], [(0, 4), (1, 5)], [(1, 3)]]
    assert shifts(files) == [0, 0, 0, 1, 4]
