"""The critical path and the replay, against brute force and against steps worked by hand."""

import random
from functools import cache

import polars as pl
import pytest
from helpers import FIXTURES, SHARED, answer, expected, needs_shared, output, stepstats_process

import stepstats
from stepstats.trace.making import make_trace

US = 1000


def random_graph(seed):
    """Each op's duration and inputs, and its thread if threads are known."""
    rng = random.Random(seed)
    count = rng.randrange(2, 12)
    durations = [rng.randrange(1, 500) * 4 * US for _ in range(count)]
    inputs = [rng.sample(range(op), rng.randrange(min(op, 3) + 1)) for op in range(count)]
    threads = [f"thread {rng.randrange(3)}" if seed % 2 else None for _ in range(count)]
    return durations, inputs, threads


def waits_for(inputs, threads):
    earlier = [
        [i for i in range(op) if thread and threads[i] == thread]
        for op, thread in enumerate(threads)
    ]
    return [own + same_thread[-1:] for own, same_thread in zip(inputs, earlier, strict=True)]


def chains(sources):
    """Every chain of ops, by enumeration."""

    @cache
    def ending_at(op):
        return [(op,)] + [(*chain, op) for source in sources[op] for chain in ending_at(source)]

    return [chain for op in range(len(sources)) for chain in ending_at(op)]


def longest(all_chains, durations, where=lambda chain: True):
    return max(sum(durations[op] for op in chain) for chain in all_chains if where(chain))


def trace_of(durations, inputs, threads):
    """Every op starts as soon as it can."""
    every = chains(waits_for(inputs, threads))
    ends = [
        longest(every, durations, lambda chain, op=op: chain[-1] == op)
        for op in range(len(durations))
    ]
    names = [f"n{op}" for op in range(len(durations))]
    ops = pl.DataFrame(
        {"node": names, "op": names, "lane": threads, "duration_ns": durations, "end_ns": ends}
    ).with_columns(
        device=pl.lit("CPU:0"), start_ns=10**18 + pl.col("end_ns") - pl.col("duration_ns")
    )
    edges = [
        {"producer": source, "consumer": op} for op, own in enumerate(inputs) for source in own
    ]
    return make_trace("test", ops=ops, edges=pl.DataFrame(edges))


@pytest.mark.parametrize("seed", range(40))
def test_path_and_replay_match_brute_force(seed):
    durations, inputs, threads = random_graph(seed)
    trace, every = trace_of(durations, inputs, threads), chains(waits_for(inputs, threads))
    length_ns = longest(every, durations)

    path = stepstats.path(trace)
    assert path["length_ns"] == path["work_ns"] == length_ns
    assert tuple(node["id"] for node in path["nodes"]) in every
    assert path["dataflow_ns"] == (longest(chains(inputs), durations) if any(inputs) else None)
    slack = {node["id"]: node["slack_ns"] for node in path["nodes"] + path["off_path"]}
    assert slack == {
        op: length_ns - longest(every, durations, lambda chain, op=op: op in chain)
        for op in range(len(durations))
    }

    rng = random.Random(seed)
    factors = {
        op: rng.choice([0.5, 2, 4, float("inf")]) for op in rng.sample(range(len(durations)), 2)
    }
    changed = [duration / factors.get(op, 1) for op, duration in enumerate(durations)]
    replay = stepstats.whatif(trace, {f"n{op}": factor for op, factor in factors.items()})
    assert (replay["replayed_ns"], replay["predicted_ns"]) == (length_ns, longest(every, changed))


def steps_of(*rows, edges=()):
    """From rows of name, kind, lane, start and duration in microseconds, and parent."""
    ops = pl.DataFrame(rows, ["op", "kind", "lane", "start", "duration", "parent"], orient="row")
    on_gpu = pl.col("kind") == "kernel"
    ops = ops.with_columns(
        node="op",
        start_ns=pl.col("start") * US,
        duration_ns=pl.col("duration") * US,
        device=pl.when(on_gpu).then(pl.lit("GPU:0")).otherwise(pl.lit("CPU:0")),
    )
    links = pl.DataFrame(list(edges), ["producer", "consumer"], orient="row")
    return make_trace("test", ops=ops, edges=links)


def predicted_us(trace, **speedup):
    return stepstats.whatif(trace, speedup)["predicted_ns"] / US


def test_launches_streams_and_syncs():
    trace = steps_of(
        ("launch_a", "launch", "main", 0, 10, None),
        ("launch_b", "launch", "main", 10, 10, None),
        ("launch_c", "launch", "main", 20, 10, None),
        ("python", "op", "main", 30, 300, None),
        ("cudaDeviceSynchronize", "sync", "main", 330, 677, None),
        ("after", "op", "main", 1007, 100, None),
        ("a", "kernel", "stream 1", 15, 600, 0),
        # No trace says so, but it waited for the other stream.
        ("b", "kernel", "stream 2", 616, 389, 1),
        ("c", "kernel", "stream 1", 617, 100, 2),
    )
    path = stepstats.path(trace)
    worked = [node["op"] for node in path["nodes"] if node["work_ns"]]
    assert worked == ["launch_a", "a", "b", "after"]
    assert path["wait_ns"] == (5 + 1 + 2) * US
    assert {node["op"]: node["slack_ns"] for node in path["off_path"]}["c"] == 288 * US
    assert predicted_us(trace, python=10) == 1107
    assert predicted_us(trace, a=2) == 807
    # With b gone, c is the last to end. With a gone too, the host is.
    assert predicted_us(trace, b=float("inf")) == 717 + 2 + 100
    assert predicted_us(trace, a=float("inf"), b=float("inf")) == 330 + 2 + 100


def test_a_thread_that_waits_for_another_follows_it():
    trace = steps_of(
        ("forward", "op", "main", 0, 1000, None),
        ("backward", "op", "autograd", 1020, 2000, None),
        ("update", "op", "main", 3040, 500, None),
    )
    assert predicted_us(trace, backward=2) == 2540
    assert predicted_us(trace, forward=2) == 3040


def test_a_wait_with_no_cause_is_the_replays_error():
    rows = [("a", "op", None, 0, 1000, None), ("b", "op", None, 3000, 1000, None)]
    replay = stepstats.whatif(steps_of(*rows, edges=[(0, 1)]), {"a": 1})
    assert (replay["measured_ns"], replay["replayed_ns"]) == (4000 * US, 2100 * US)


def test_a_module_includes_its_backward_and_time_between_steps_is_left_out():
    trace = stepstats.load(FIXTURES / "recording-v1")
    replay = stepstats.whatif(trace, {"0": float("inf")})
    assert replay["measured_ns"] == stepstats.summary(trace)["wall_ns"]
    own_ns = trace.ops.filter(module="0")["self_ns"].sum()
    assert replay["replayed_ns"] - replay["predicted_ns"] == own_ns


def test_the_commands():
    run = FIXTURES / "recording-v1"
    path = answer("path", run)
    assert 0 < path["dataflow_ns"] < path["length_ns"]
    assert answer("whatif", run, "--speedup", "(optimizer)=2")["speedups"][0]["ops"] > 0
    assert "between ops" in output("path", run)
    assert "an error of" in output("whatif", run, "--speedup", "aten::*mm=2", "--speedup", "1=3")
    for speedup, cause in [
        ("adm=2", "no module, op or kernel"),
        ("0", "PATTERN=FACTOR"),
        ("0=0", "at least"),
    ]:
        result = stepstats_process("whatif", run, "--speedup", speedup)
        assert result.returncode == 2
        assert cause in result.stderr


@needs_shared
def test_the_path_crosses_devices_and_goes_round_loops():
    def nodes(name):
        trace = stepstats.load(SHARED / "runmetadata" / f"{name}.pb")
        return trace.ops[[node["id"] for node in stepstats.path(trace)["nodes"]]]

    crossing = nodes("tf221-convnet-2cpu")
    assert {"conv2/Conv2D", "dense/MatMul", "gradients/conv2/Relu_grad/ReluGrad"} <= set(
        crossing["node"]
    )
    assert crossing["device"].n_unique() == 2
    assert nodes("tf221-while-loop")["node"].is_duplicated().any()


@pytest.mark.parametrize(
    "name", [name for name, entry in expected().items() if entry.get("accelerator_busy_ns")]
)
@pytest.mark.exhaustive
def test_real_gpu_traces_replay_within_three_percent(name):
    replay = stepstats.whatif(stepstats.load(SHARED / name), {})
    assert replay["replayed_ns"] == pytest.approx(replay["measured_ns"], rel=0.03)
