"""Seeded random traces, against plain loops."""

import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import stepstats
from stepstats.dialects.tables import interpreted_trace
from stepstats.messages import RunMetadata
from stepstats.trace import intervals
from stepstats.trace.joining import concat
from stepstats.trace.model import tables_of

seeded = pytest.mark.parametrize("seed", range(8))


def random_ops(rng):
    """A forest on a short clock, so that ties are common. Siblings can overlap."""
    ops = []
    for index in range(rng.randint(1, 40)):
        parent = rng.randrange(index) if index and rng.random() < 0.7 else None
        low, high = (0, 300) if parent is None else bounds(ops[parent])
        start = rng.randint(low, high)
        ops.append(
            {
                "node": f"n{index}",
                "op": rng.choice("ABC"),
                "device": rng.choice(["CPU:0", "CPU:1"]),
                "lane": rng.choice(["main", "worker", None]),
                "start_ns": start,
                "duration_ns": rng.randint(0, high - start),
                "parent": parent,
                "module": rng.choice(["a", "a.b", "", None]),
                "phase": rng.choice(["forward", "backward", None]),
                "flops": rng.choice([0, 12, None]),
            }
        )
    return ops


def bounds(op):
    return op["start_ns"], op["start_ns"] + op["duration_ns"]


def ticks(ops):
    return {tick for op in ops for tick in range(*bounds(op))}


def random_buffers(rng, op_count):
    count = rng.randint(1, 30)
    times = rng.sample(range(1, 300), 2 * count)
    buffers = []
    for index in range(count):
        alloc, free = sorted(times[2 * index : 2 * index + 2])
        older = rng.random() < 0.2
        buffers.append(
            {
                "allocator": rng.choice(["small", "large"]),
                "device": "CPU:0",
                "bytes": rng.choice([8, 64, 64, 1000]),
                "alloc_ns": None if older else alloc,
                "free_ns": rng.choice([free, free, None]),
                "op_id": None if older else rng.randrange(op_count),
                "label": f"b{index}",
            }
        )
    return buffers


def random_trace(rng, **key):
    ops = random_ops(rng)
    buffers = random_buffers(rng, len(ops))
    tensors = [
        {
            "op_id": index,
            "slot": 0,
            "dtype": rng.choice(["float32", None]),
            "shape": rng.choice([[], [2, 3], None]),
            "allocation": rng.choice([None, rng.randrange(len(buffers))]),
        }
        for index in range(len(ops))
    ]
    edges = [
        {"producer": rng.choice([None, rng.randrange(index)]), "slot": 0, "consumer": index}
        for index in range(1, len(ops))
    ]
    return interpreted_trace(
        "random",
        ops=pl.DataFrame(ops).with_columns(**key),
        allocations=pl.DataFrame(buffers).with_columns(**key),
        tensors=pl.DataFrame(tensors),
        edges=pl.DataFrame(edges),
    )


def assert_same_tables(left, right):
    for name, rows in tables_of(left).items():
        assert_frame_equal(rows, getattr(right, name))


@seeded
def test_self_time_is_what_no_child_covers(seed):
    ops = random_trace(random.Random(seed)).ops.to_dicts()
    for op in ops:
        children = [child for child in ops if child["parent"] == op["id"]]
        assert op["self_ns"] == len(ticks([op]) - ticks(children))


@seeded
def test_nesting_finds_the_innermost_enclosing_span(seed):
    ops = random_ops(random.Random(seed))
    order = [(op["start_ns"], -op["duration_ns"], row) for row, op in enumerate(ops)]

    def encloses(outer, inner):
        (start, end), outer_end = bounds(ops[inner]), bounds(ops[outer])[1]
        same_lane = ops[outer]["lane"] == ops[inner]["lane"]
        return same_lane and order[outer] < order[inner] and start < outer_end and end <= outer_end

    rows = range(len(ops))
    parents = [
        max((outer for outer in rows if encloses(outer, row)), key=order.__getitem__, default=None)
        for row in rows
    ]
    assert intervals.nest(pl.DataFrame(ops), ["lane"]).to_list() == parents


def test_nesting_keeps_unnamed_lanes_apart():
    spans = pl.DataFrame(
        {"lane": [None, None, "a"], "start_ns": [0, 1, 2], "duration_ns": [9, 5, 1]}
    )
    assert intervals.nest(spans, ["lane"]).to_list() == [None, 0, None]


@seeded
def test_total_time_counts_recursion_once(seed):
    trace = random_trace(random.Random(seed))
    ops, totals = trace.ops.to_dicts(), {}
    for op in ops:
        above = op["parent"]
        while above is not None and ops[above]["op"] != op["op"]:
            above = ops[above]["parent"]
        totals[op["op"]] = totals.get(op["op"], 0) + (op["duration_ns"] if above is None else 0)
    assert {row["name"]: row["total_ns"] for row in stepstats.top(trace)["rows"]} == totals


@seeded
def test_busy_time_is_the_union(seed):
    trace = random_trace(random.Random(seed))
    busy = {
        device: len(ticks(trace.ops.filter(device=device).to_dicts()))
        for device in trace.ops["device"]
    }
    assert {row["name"]: row["busy_ns"] for row in stepstats.summary(trace)["devices"]} == busy


def at_peak(buffers):
    """The buffers that are alive at the first moment when they are largest together."""
    moments = (
        [b for b in buffers if (b["alloc_ns"] or 0) <= now < (b["free_ns"] or 999)]
        for now in range(300)
    )
    return max(moments, key=lambda alive: sum(buffer["bytes"] for buffer in alive))


@seeded
def test_the_peak_and_its_holders(seed):
    trace = random_trace(random.Random(seed))
    allocators = stepstats.memory(trace)["allocators"]
    assert {row["name"] for row in allocators} == set(trace.allocations["allocator"])
    for row in allocators:
        alive = at_peak(trace.allocations.filter(allocator=row["name"]).to_dicts())
        assert row["peak_bytes"] == sum(buffer["bytes"] for buffer in alive)
        assert sorted(h["label"] for h in row["holders"]) == sorted(b["label"] for b in alive)


@seeded
def test_the_peak_from_allocation_records(seed, tmp_path):
    rng = random.Random(seed)
    buffers = [{**b, "op_id": rng.randrange(5)} for b in random_buffers(rng, 1) if b["alloc_ns"]]
    message = RunMetadata()
    device = message.step_stats.dev_stats.add(device="/cpu:0")
    for index in range(5):
        node = device.node_stats.add(node_name=f"n{index}", all_start_micros=1 + index)
        records = node.memory.add(allocator_name="cpu").allocation_records
        for buffer in (b for b in buffers if b["op_id"] == index):
            records.add(alloc_micros=buffer["alloc_ns"], alloc_bytes=buffer["bytes"])
            if buffer["free_ns"]:
                records.add(alloc_micros=buffer["free_ns"], alloc_bytes=-buffer["bytes"])
    (tmp_path / "trace").write_bytes(message.SerializeToString())
    [row] = stepstats.memory(stepstats.load(tmp_path / "trace"))["allocators"]
    alive = at_peak(buffers)
    assert row["peak_bytes"] == sum(buffer["bytes"] for buffer in alive)
    assert row["baseline_bytes"] is None
    holders = sorted((holder["node"], holder["bytes"]) for holder in row["holders"])
    assert holders == sorted((f"n{buffer['op_id']}", buffer["bytes"]) for buffer in alive)


@seeded
def test_a_trace_survives_its_file(seed, tmp_path):
    rng = random.Random(seed)
    steps = [random_trace(rng, rank=3, step=step) for step in range(5, 6 + seed % 2)]
    trace = concat(steps)
    stepstats.convert(trace, tmp_path / "trace", to=rng.choice(["pb", "delimited"]))
    assert_same_tables(stepstats.load(tmp_path / "trace"), trace)


@seeded
def test_select_undoes_concat(seed):
    rng = random.Random(seed)
    keys = [{"rank": rank, "step": step} for rank in (0, 1) for step in (2, 7)]
    rng.shuffle(keys)
    parts = [random_trace(rng, **key) for key in keys]
    whole = concat(parts)
    assert whole.ops["id"].to_list() == list(range(len(whole.ops)))
    for key, part in zip(keys, parts, strict=True):
        assert_same_tables(whole.select(**key), part)


def test_concat_renumbers_steps_that_collide():
    parts = [random_trace(random.Random(seed), step=4) for seed in range(3)]
    whole = concat(parts)
    assert whole.steps["step"].to_list() == [4, 5, 6]
    assert_frame_equal(whole.select(step=6).ops.drop("step"), parts[2].ops.drop("step"))


@seeded
def test_the_standard_fields_alone_give_the_same_times_and_growth(seed, tmp_path):
    trace = random_trace(random.Random(seed))
    stepstats.convert(trace, tmp_path / "trace", to="json")
    plain = stepstats.load(tmp_path / "trace")

    def times(trace):
        ops = trace.ops.filter(pl.col("node") != "_SOURCE")
        return sorted(ops.select("node", "op", "start_ns", "duration_ns").rows())

    def growth(trace):
        rows = stepstats.memory(trace)["allocators"]
        older = trace.allocations.filter(pl.col("alloc_ns").is_null())
        return {
            row["name"]: grown
            for row in rows
            if (grown := row["peak_bytes"] - older.filter(allocator=row["name"])["bytes"].sum())
        }

    assert times(plain) == times(trace)
    assert growth(plain) == growth(trace)
