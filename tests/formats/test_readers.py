"""One contract over every reader, and folders as producers leave them."""

import gzip
import json
import pickle
import random
import runpy
from importlib import import_module

import pytest
from helpers import FIXTURES, ROOT, SHARED, expected, needs_shared, stepstats_process

import stepstats
from stepstats.formats.readers import READERS

TRACES = FIXTURES / "traces"
FORMATS = {
    "chrome.json": "stepstats Chrome export",
    "kineto.json": "Kineto",
    "nsight.sqlite": "Nsight Systems",
    "onnxruntime.json": "onnxruntime",
    "runmetadata.pb": "RunMetadata",
    "snapshot.pickle": "PyTorch memory snapshot",
    "tensorboard.tfevents": "TensorBoard",
    "timeline.json": "TensorFlow timeline",
    "xspace.pb": "XSpace",
}
LAYOUTS = [
    lambda value: json.dumps(value, separators=(",", ":")),
    lambda value: json.dumps(value, sort_keys=True),
    lambda value: "\ufeff" + json.dumps(value, indent=4).replace("\n", "\r\n"),
]
CHROME = b'{"traceEvents": [{"ph": "X", "name": "paint", "ts": 1, "dur": 2}]}'
PROFILE = TRACES / "onnxruntime.json"


def fixture(name):
    return (TRACES / name).read_bytes()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def answers(path, **options):
    trace = stepstats.load(path, **options)
    return stepstats.summary(trace) | {"format": ""}, stepstats.top(trace), stepstats.memory(trace)


def keys(trace):
    return trace.steps.select("rank", "step").rows()


def test_every_reader_has_a_fixture():
    """Raw files are private to a version, so their test makes them afresh."""
    assert {import_module(name).FORMAT for name in READERS} == {*FORMATS.values(), "raw files"}


@pytest.mark.parametrize("name", FORMATS)
def test_the_same_answers_with_no_name_gzipped_and_converted(tmp_path, name):
    right = answers(TRACES / name)
    for pack in (bytes, gzip.compress):
        path = write(tmp_path / "x", pack(fixture(name)))
        assert (stepstats.load(path).format, answers(path)) == (FORMATS[name], right)
    stepstats.convert(path, tmp_path / "out", to="pb")
    assert answers(tmp_path / "out") == right


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_is_refused_or_says_so(tmp_path, name, pack):
    whole = pack(fixture(name))
    for length in random.Random(0).sample(range(len(whole) - 2), 6):
        try:
            trace = stepstats.load(write(tmp_path / "x", whole[:length]))
        except stepstats.StepstatsError as error:
            assert str(error).startswith(f"{tmp_path / 'x'}: ") and "\n" not in str(error)
        else:
            assert "ends early" in " ".join(trace.warnings)


@pytest.mark.parametrize("name", [name for name in FORMATS if name.endswith(".json")])
def test_layout_changes_nothing(tmp_path, name):
    right = answers(TRACES / name)
    # Numbers go through as text, since a float would lose nanoseconds.
    value = json.loads(fixture(name), parse_float=lambda text: f"<<{text}>>")
    for layout in LAYOUTS:
        text = layout(value).replace('"<<', "").replace('>>"', "")
        assert answers(write(tmp_path / "x", text.encode())) == right


@pytest.mark.parametrize("name", FORMATS)
def test_mutations_give_answers_or_refusals(tmp_path, name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    attempt = runpy.run_path(str(ROOT / "scripts" / "mutate_readers.py"))["attempt"]
    for seed in range(4):
        attempt(name, seed, tmp_path)


@needs_shared
@pytest.mark.parametrize("name", expected())
@pytest.mark.parametrize("converted", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_real_traces_before_and_after_conversion(tmp_path, name, converted):
    right, path = expected()[name], SHARED / name
    if converted:
        path = tmp_path / "out"
        stepstats.convert(SHARED / name, path, to="pb")
    trace = stepstats.load(path)
    devices, rows = stepstats.summary(trace)["devices"], stepstats.memory(trace)["allocators"]
    if "accelerator_busy_ns" in right:
        busy_ns = sum(device["busy_ns"] or 0 for device in devices if device["kind"] != "cpu")
        assert busy_ns == pytest.approx(right["accelerator_busy_ns"], rel=0.001)
    if "growth_bytes" in right:
        low, high = right["growth_bytes"]
        assert low <= max(r["peak_bytes"] - (r["baseline_bytes"] or 0) for r in rows) <= high
    if "peak_bytes" in right:
        peak_bytes = max(row["peak_bytes"] for row in rows if "CPU" not in row["device"])
        assert peak_bytes == pytest.approx(right["peak_bytes"], rel=0.01)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (fixture("xspace.pb")[:999], "is damaged"),
        (b'{"loss": 3}', "not a trace"),
        (CHROME, "producer that stepstats does not know"),
        (b'{"traceEvents": []}', "nothing recorded"),
        (b"\n".join(fixture("onnxruntime.json").splitlines()[:3])[:-1] + b"]", "nothing recorded"),
        (pickle.dumps({"segments": [], "device_traces": [[]]}), "nothing recorded"),
    ],
    ids=range(6),
)
def test_each_refusal_has_its_own_line(tmp_path, content, cause):
    done = stepstats_process("summary", write(tmp_path / "x", content))
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and cause in line


def test_a_tensorboard_folder(tmp_path):
    for run in ("monday", "tuesday"):
        write(tmp_path / f"logs/plugins/profile/{run}/a.trace.json.gz", gzip.compress(CHROME))
    write(tmp_path / "logs/plugins/profile/monday/a.xplane.pb", fixture("xspace.pb"))
    events = fixture("tensorboard.tfevents")
    write(tmp_path / "logs/events.1", events)
    write(tmp_path / "logs/events.2", events[: 16 + events[0]])  # Only its header.
    trace, alone = stepstats.load(tmp_path / "logs"), stepstats.load(TRACES / "xspace.pb")
    assert keys(trace) == [(0, 0), (0, 1), (0, 10), (0, 20)]
    assert len(trace.ops) == len(alone.ops) + len(stepstats.load(tmp_path / "logs/events.1").ops)
    assert not [warning for warning in trace.warnings if "left out" in warning]


@pytest.mark.parametrize("twin", ["runmetadata.pb", "timeline.json", "tensorboard.tfevents"])
def test_a_step_saved_twice_counts_once(tmp_path, twin):
    write(tmp_path / "a", fixture("tensorboard.tfevents"))
    write(tmp_path / "b", fixture(twin))
    trace = stepstats.load(tmp_path)
    assert keys(trace) == [(0, 10), (0, 20)]
    assert f"left out {tmp_path / 'b'}" in trace.warnings[-1]


@pytest.mark.parametrize("own_ranks", [True, False])
def test_workers_with_several_windows(tmp_path, own_ranks):
    for rank, window in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        text = fixture("kineto.json").replace(b"Step#", b"Step#%d" % (window + 1))
        value = json.loads(text)
        value["baseTimeNanoseconds"] += window * 10**10 + rank * 1000
        if own_ranks:
            value["distributedInfo"] = {"rank": rank}
        path = tmp_path / f"logs/node{rank}_7.{window}.pt.trace.json"
        write(path, json.dumps(value).encode())
    stepstats.convert(tmp_path / "logs", tmp_path / "out", to="pb")
    right = [(rank, step) for rank in (0, 1) for step in (11, 12, 21, 22)]
    trace = stepstats.load(tmp_path / "logs")
    assert keys(trace) == keys(stepstats.load(tmp_path / "out")) == right
    assert any("read as ranks" in warning for warning in trace.warnings) != own_ranks


@pytest.mark.onnx
@pytest.mark.parametrize("named", [True, False])
def test_the_optimised_model_gives_lifetimes(tmp_path, named):
    onnx = pytest.importorskip("onnx")
    model, events = onnx.load(TRACES / "optimised.onnx"), json.loads(PROFILE.read_text())
    if not named:
        for node in model.graph.node:
            node.name = ""
        for event in (event for event in events if event["cat"] == "Node"):
            event["name"] = "{op_name}_{node_index}_kernel_time".format(**event["args"])
    path = write(tmp_path / "profile", json.dumps(events).encode())
    model = write(tmp_path / "model", model.SerializeToString())
    stepstats.convert(path, tmp_path / "out", to="pb", model=model)
    for trace in (stepstats.load(path, model=model), stepstats.load(tmp_path / "out")):
        [row] = stepstats.memory(trace)["allocators"]
        # The weights and the feed, and during Sub its two inputs and its output.
        assert row["peak_bytes"] == 4 * (16 * 32 + 32 + 8 * 16 + 3 * 8 * 32)
        assert (keys(trace), trace.warnings) == ([(0, 0), (0, 1)], ())


def test_another_model_gives_no_lifetimes_and_says_what_to_do():
    trace = stepstats.load(PROFILE, model=TRACES / "exported.onnx")
    assert trace.allocations.is_empty() and trace.edges.is_empty()
    assert "optimized_model_filepath" in trace.warnings[0]
    with pytest.raises(stepstats.StepstatsError, match="only with an ONNX Runtime profile"):
        stepstats.load(TRACES / "kineto.json", model=TRACES / "optimised.onnx")


def test_a_timelines_tensor_that_cannot_be_read_gives_a_warning(tmp_path):
    whole = (TRACES / "timeline.json").read_text()
    (tmp_path / "timeline").write_text(whole.replace("dtype: ", "dtype:\u00a0", 1), "utf-8")
    assert not stepstats.load(TRACES / "timeline.json").warnings
    (warning,) = stepstats.load(tmp_path / "timeline").warnings
    assert "the size of 1 tensor could not be read" in warning
