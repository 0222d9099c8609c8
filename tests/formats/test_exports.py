"""Each export, checked by what consumes it."""

import importlib.util
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from collections import Counter, defaultdict
from decimal import Decimal
from importlib import import_module

import polars as pl
import pytest
from google.protobuf import text_format
from helpers import FIXTURES, SHARED, answer, needs_shared, stepstats_process
from polars.testing import assert_frame_equal

import stepstats
from stepstats.formats import chrome, readers
from stepstats.messages import GraphDef, RunMetadata
from stepstats.trace.joining import concat, with_key
from stepstats.trace.making import make_trace
from stepstats.trace.model import tables_of

RECORDING = FIXTURES / "recording-v1"
PATHS = {
    "recording": RECORDING,
    **{
        name: FIXTURES / "traces" / name
        for name in ("kineto.json", "onnxruntime.json", "runmetadata.pb", "timeline.json")
    },
    "xspace.pb": FIXTURES / "traces" / "xspace.pb",
}
REAL = {
    "gpu": SHARED / "kineto/hta-event-sync-multistream.pt.trace.json.gz",
    "bert": SHARED / "kineto/tracelens-h100-bert-small.pt.trace.json.gz",
    "cluster": SHARED / "runmetadata/tf221-cluster-2workers.pb",
    "loop": SHARED / "runmetadata/tf221-while-loop.pb",
    "threadless": SHARED / "timeline/mnist-gpu-step1.json",
}
SNAPSHOT = FIXTURES / "traces" / "snapshot.pickle"
EVERY = [*PATHS, "odd", *(pytest.param(name, marks=needs_shared) for name in REAL)]
EXPORTS = ["chrome", "pprof", "tensorboard", "parquet"]
ODD_NAMES = ['a"b\\', "</script>", "\x1b[31m\n", '},{"ph":"X"', "},{", "Allocators", "µ 名", "a,b"]
EPOCH_NS = 1_790_000_000_123_456_789


def require(present, program):
    if not present and os.environ.get("CI"):
        pytest.fail(f"{program} is not installed, and CI must run this check")
    if not present:
        pytest.skip(f"{program} is not installed")


def tangled(seed, count=60):
    """Ops that nest, touch, cross and take no time, on two threads and on none."""
    rng = random.Random(seed)
    names = [rng.choice(ODD_NAMES) for _ in range(count)]
    ops = {
        "node": [f"{name}{index}" for index, name in enumerate(names)],
        "op": names,
        "device": ["CPU:0"] * count,
        "lane": [rng.choice(["a", "b", None]) for _ in range(count)],
        "start_ns": [EPOCH_NS + rng.randrange(40) for _ in range(count)],
        "duration_ns": [rng.choice([0, 1, 2, 5, 9, 30]) for _ in range(count)],
    }
    return make_trace("test", ["a warning"], ops=pl.DataFrame(ops))


def trace_named(name):
    return tangled(0) if name == "odd" else stepstats.load((PATHS | REAL)[name])


def assert_same_tables(one, other):
    for name, rows in tables_of(one).items():
        assert_frame_equal(rows, getattr(other, name))


def chrome_events(trace):
    """By phase, with times as nanoseconds on the trace's clock."""
    document = json.loads(chrome.to_json(trace), parse_float=Decimal)
    events = defaultdict(list)
    for event in document["traceEvents"]:
        if event["ph"] != "M":
            assert event["ts"] >= 0 and Decimal(str(float(event["ts"]))) == event["ts"]
            event["start"] = int(event["ts"] * 1000) + document["stepstatsExport"]["origin_ns"]
            event["end"] = event["start"] + int(event.get("dur", 0) * 1000)
        events[event["ph"]].append(event)
    return events


def assert_nested(events):
    names = {
        (e["pid"], e["tid"]): e["args"]["name"] for e in events["M"] if e["name"] == "thread_name"
    }
    stacks = defaultdict(list)
    assert [e["start"] for e in events["X"]] == sorted(e["start"] for e in events["X"])
    for event in events["X"]:
        row = event["pid"], event["tid"]
        stack = stacks[row]
        while stack and stack[-1]["end"] <= event["start"]:
            stack.pop()
        assert event["dur"] >= 0 and names[row].startswith(event["args"].get("lane") or "no known")
        if stack:
            assert event["end"] <= stack[-1]["end"]
            if event["args"].get("lane") is None:
                assert event["args"]["parent"] == stack[-1]["args"]["id"]
        stack.append(event)


@pytest.mark.parametrize("name", EVERY)
def test_chrome_keeps_the_rules_of_the_format(name):
    trace = trace_named(name)
    events = chrome_events(trace)
    assert set(events) <= set("MXsfC")
    assert_nested(events)
    slices = {e["args"]["id"]: e for e in events["X"] if e["cat"] != "stepstats.step"}
    drawn = [(e["name"], e["start"], e["end"] - e["start"]) for _, e in sorted(slices.items())]
    assert drawn == trace.ops.select("op", "start_ns", "duration_ns").rows()

    def place(event):
        return event["pid"], event["tid"], event["start"]

    finishes = {event["id"]: event for event in events["f"] if event["bp"] == "e"}
    assert len(finishes) == len(events["f"]) == len(events["s"])
    launched = trace.ops.filter(
        pl.col("kind").is_in(["kernel", "copy", "memset", "collective", "wait"])
    )
    pairs = {*trace.edges.select("producer", "consumer").rows(), *launched["parent", "id"].rows()}
    assert Counter((place(e), place(finishes[e["id"]])) for e in events["s"]) == Counter(
        (place(slices[a]), place(slices[b]))
        for a, b in pairs
        if a is not None and a != b and slices[a]["start"] <= slices[b]["start"]
    )

    peaks = defaultdict(int)
    for event in events["C"]:
        key = event["pid"], event["name"]
        peaks[key] = max(peaks[key], event["args"]["bytes"])
    right = [row["peak_bytes"] for row in stepstats.memory(trace)["allocators"]]
    assert sorted(filter(None, peaks.values())) == sorted(filter(None, right))


def test_chrome_rows_nest_whatever_the_times():
    for seed in range(15):
        assert_nested(chrome_events(tangled(seed)))


def test_chrome_adds_rows_only_where_needed():
    spans = [("t", 0, 10), ("t", 2, 3), ("t", 8, 9), ("t", 11, 2), ("t", 20, 5)]
    spans += [(None, 0, 10), (None, 2, 3), (None, 6, 2), (None, 10, 1)]
    ops = pl.DataFrame(spans, ["lane", "start_ns", "duration_ns"], orient="row")
    events = chrome_events(make_trace("test", ops=ops.with_columns(device=pl.lit("CPU:0"))))
    names = {e["tid"]: e["args"]["name"] for e in events["M"] if e["name"] == "thread_name"}
    rows = {e["args"]["id"]: names[e["tid"]] for e in events["X"] if e["cat"] != "stepstats.step"}
    assert [rows[id_] for id_ in range(9)] == [
        *("t", "t", "t, overlap 1", "t, overlap 1", "t"),
        *(f"no known thread, row {row}" for row in (1, 2, 2, 1)),
    ]


def test_chrome_marks_memory_that_is_inferred():
    [name] = {event["name"] for event in chrome_events(trace_named("timeline.json"))["C"]}
    assert name.endswith("(inferred)")


@pytest.mark.parametrize("name", [*EVERY, "snapshot", "ranks"])
def test_chrome_reads_back_whole(tmp_path, name):
    trace = (
        stepstats.load(SNAPSHOT) if name == "snapshot" else two_ranks() if name == "ranks" else None
    ) or trace_named(name)
    stepstats.convert(trace, tmp_path / "x", to="chrome")
    back = stepstats.load(tmp_path / "x")
    assert_same_tables(back, trace)
    assert back.warnings == trace.warnings
    assert stepstats.summary(back) == stepstats.summary(trace) | {"format": chrome.FORMAT}
    source = readers.open_source(tmp_path / "x")
    claims = [reader for reader in map(import_module, readers.READERS) if reader.recognises(source)]
    assert claims[0] is chrome and (name == "odd" or claims == [chrome])


def test_a_chrome_export_with_an_edge_to_no_op_is_refused(tmp_path):
    text = chrome.to_json(trace_named("recording"))
    (tmp_path / "x").write_bytes(re.sub(rb'"consumer":\[\d+', b'"consumer":[null', text))
    with pytest.raises(stepstats.StepstatsError, match="a row of edges has no consumer"):
        stepstats.load(tmp_path / "x")


def test_a_chrome_export_that_lost_an_event_or_is_newer_is_refused(tmp_path):
    lines = chrome.to_json(trace_named("recording")).splitlines(keepends=True)
    for sign in (b'"ph":"X"', b"stepstats.edges"):
        lost = max(index for index, line in enumerate(lines) if sign in line)
        (tmp_path / "x").write_bytes(b"".join(lines[:lost] + lines[lost + 1 :]))
        with pytest.raises(stepstats.StepstatsError, match="missing or changed"):
            stepstats.load(tmp_path / "x")
    (tmp_path / "x").write_bytes(b"".join(lines).replace(b'"version":1', b'"version":2'))
    with pytest.raises(stepstats.StepstatsError, match="upgrade stepstats"):
        stepstats.load(tmp_path / "x")


def two_ranks():
    trace = trace_named("recording")
    return concat([trace, with_key(trace, rank=pl.lit(1))])


@pytest.fixture(scope="module")
def tensorboard(tmp_path_factory):
    """The traces that a real TensorBoard is serving, by run, and a function that asks it."""
    require(importlib.util.find_spec("tensorboard"), "TensorBoard")
    folder = tmp_path_factory.mktemp("tensorboard")
    names = [*PATHS, "odd", *(REAL if SHARED.is_dir() else [])]
    traces = {name: trace_named(name) for name in names}
    traces |= {"ranks": two_ranks(), "snapshot": stepstats.load(SNAPSHOT)}
    runs = {}
    for name, trace in traces.items():
        stepstats.convert(trace, folder / "logs" / name, to="tensorboard")
        runs |= {f"{name}/rank-{r}": trace.select(rank=r) for r in set(trace.steps["rank"])}
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder / "logs"]
    command += ["--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route, **parameters):
        [url] = re.findall(r"http://127\.0\.0\.1:\d+", (folder / "log").read_text())
        query = urllib.parse.urlencode(parameters)
        with opener.open(f"{url}/data/plugin/graphs/{route}?{query}", timeout=60) as reply:
            return reply.read().decode()

    def has_loaded():
        if "http://127.0.0.1" not in (folder / "log").read_text():
            return False
        info = json.loads(get("info"))
        return all(len(info.get(run, {}).get("tags", [])) == len(runs[run].steps) for run in runs)

    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not has_loaded():
            assert server.poll() is None and time.monotonic() < deadline, (
                folder / "log"
            ).read_text()
            time.sleep(0.2)
        yield runs, get
    finally:
        server.kill()
        server.wait()


@pytest.mark.exhaustive
def test_tensorboard_serves_the_graph_and_each_step_under_the_same_names(tensorboard):
    runs, get = tensorboard
    assert "ranks/rank-1" in runs
    for run, trace in runs.items():
        graph = text_format.Parse(get("graph", run=run), GraphDef())
        inputs = {node.name: node.input for node in graph.node}
        assert len(inputs) == len(graph.node)
        sources = {
            node: {n if n in inputs else re.sub(r"^\^|:\d+$", "", n) for n in names}
            for node, names in inputs.items()
        }
        assert set().union(*sources.values()) <= set(inputs)
        nodes = trace.ops["node"].to_list()
        for producer, consumer in trace.edges["producer", "consumer"].drop_nulls().rows():
            assert nodes[producer] in {nodes[consumer], *sources[nodes[consumer]]}
        for step in trace.steps["step"]:
            text = get("run_metadata", run=run, tag=f"step {step}")
            devices = text_format.Parse(text, RunMetadata()).step_stats.dev_stats
            timed = {(s.node_name, s.all_end_rel_nanos) for d in devices for s in d.node_stats}
            assert {name for name, _ in timed} <= set(inputs)
            assert timed >= set(trace.ops.filter(step=step)["node", "duration_ns"].rows())


def test_tensorboard_reads_back(tmp_path):
    stepstats.convert(two_ranks(), tmp_path / "x", to="tensorboard")
    assert_same_tables(stepstats.load(tmp_path / "x"), two_ranks())


def pprof_top(path, *options):
    """The total, and each row's flat and cumulative figure."""
    require(shutil.which("go"), "Go")
    command = ["go", "tool", "pprof", "-top", "-symbolize=none", "-nodefraction=0", *options, path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    row = r"^ *(\d+)(?:ns|B)? +\S+% +\S+% +(\d+)(?:ns|B)? +\S+%  (.*)$"
    rows = re.findall(row, done.stdout, re.MULTILINE)
    total = int(re.search(r"% of (\d+)(?:ns|B)? total", done.stdout)[1])
    return total, {name: (int(flat), int(cumulative)) for flat, cumulative, name in rows}


@pytest.mark.parametrize("name", EVERY)
def test_pprof_totals_equal_those_of_top(tmp_path, name):
    trace = trace_named(name)
    stepstats.convert(trace, tmp_path / "x", to="pprof")
    modules, lines = stepstats.top(trace, "module"), stepstats.top(trace, "line")
    allocated = "allocated_inferred" if modules["inferred"] else "allocated"
    for index, unit, own, whole in [
        ("host", "ns", "self_ns", "total_ns"),
        ("device", "ns", "device_ns", "device_ns"),
        (allocated, "B", "allocated_bytes", "allocated_bytes"),
    ]:
        options = f"-sample_index={index}", f"-unit={unit}"
        if modules["total"][own] is None:
            with pytest.raises(subprocess.CalledProcessError):
                pprof_top(tmp_path / "x", *options)
            continue
        total, rows = pprof_top(tmp_path / "x", *options)
        assert total == modules["total"][own]
        right = {row["name"]: row[whole] for row in modules["rows"] if row[whole]}
        right |= {row["name"]: row[own] for row in lines["rows"] if row[own]}
        right.pop("(no line)", None)
        assert {name: rows[name][1] for name in right} == right


def test_pprof_knows_files_and_phases(tmp_path):
    trace = trace_named("recording")
    stepstats.convert(trace, tmp_path / "x", to="pprof")
    phases = {row["name"]: row["self_ns"] for row in stepstats.top(trace, "phase")["rows"]}
    _, rows = pprof_top(tmp_path / "x", "-unit=ns", "-tagfocus=phase=backward")
    assert sum(flat for flat, _ in rows.values()) == phases["backward"]
    _, rows = pprof_top(tmp_path / "x", "-unit=ns", "-files")
    with_line = trace.ops.drop_nulls("line")["self_ns"].sum()
    assert rows["make_recording.py"][1] == with_line


def test_pprof_needs_ops(tmp_path):
    no_ops = make_trace("test", allocations=pl.DataFrame({"bytes": [1], "alloc_ns": [1]}))
    with pytest.raises(stepstats.StepstatsError, match="has none"):
        stepstats.convert(no_ops, tmp_path / "x", to="pprof")
    assert not list(tmp_path.iterdir())


def test_parquet_holds_each_table_of_the_chosen_step(tmp_path):
    files = answer("convert", RECORDING, "--to", "parquet", "--step", 2, "-o", tmp_path / "x")[
        "files"
    ]
    tables = tables_of(stepstats.load(RECORDING, step=2))
    assert files == [str(tmp_path / "x" / f"{name}.parquet") for name in tables]
    for file, rows in zip(files, tables.values(), strict=True):
        assert_frame_equal(pl.read_parquet(file), rows)


@pytest.mark.parametrize("to", EXPORTS)
def test_nothing_is_replaced_without_leave(tmp_path, to):
    file, folder = tmp_path / "file", tmp_path / "folder"
    folder.mkdir()
    for path in (file, folder / "notes"):
        path.write_text("mine")
    for out in (file, folder):
        with pytest.raises(stepstats.StepstatsError, match="--force"):
            stepstats.convert(RECORDING, out, to=to)
    right, wrong = (file, folder) if to in ("chrome", "pprof") else (folder, file)
    with pytest.raises(stepstats.StepstatsError, match="name a f"):
        stepstats.convert(RECORDING, wrong, to=to, overwrite=True)
    assert file.read_text() == "mine" and len(list(folder.iterdir())) == 1
    stepstats.convert(RECORDING, right, to=to, overwrite=True)
    assert (folder / "notes").read_text() == "mine" and not list(tmp_path.rglob(".*"))
    assert file.read_bytes() != b"mine" or len(list(folder.iterdir())) > 1


def test_replacing_runs_drops_old_ranks_but_never_the_input(tmp_path):
    stepstats.convert(two_ranks(), out := tmp_path / "x", to="tensorboard")
    with pytest.raises(stepstats.StepstatsError, match="delete part of the input"):
        stepstats.convert(out, out, to="tensorboard", rank=0, overwrite=True)
    assert len(stepstats.load(out).steps) == 4
    stepstats.convert(RECORDING, out, to="tensorboard", overwrite=True)
    assert set(stepstats.load(out).steps["rank"]) == {0}


def test_an_unknown_target_lists_them_all(tmp_path):
    done = stepstats_process("convert", RECORDING, "--to", "csv", "-o", tmp_path / "x")
    assert done.returncode == 2 and all(name in done.stderr for name in EXPORTS)
