"""What `load` and the other public functions take for a trace, and adding a format."""

import pickle
import shutil
import sys
import types

import polars as pl
import pytest
from helpers import FIXTURES, answer

import stepstats
from stepstats.formats import readers
from stepstats.messages import GraphDef, RunMetadata
from stepstats.trace.making import make_trace

FILE = FIXTURES / "recording-v1/step-000001-rank-0000.pb"
PLAIN = FIXTURES / "traces/runmetadata.pb"
PROFILE = FIXTURES / "traces/onnxruntime.json"
CALLS = {
    "summary": stepstats.summary,
    "top": lambda given: stepstats.top(trace=given, by="module"),
    "memory": stepstats.memory,
    "path": stepstats.path,
    "ranks": stepstats.ranks,
    "whatif": lambda given: stepstats.whatif(given, {"*": 2}),
    "query": lambda given: stepstats.query(given, "SELECT * FROM steps"),
    "diff": lambda given: stepstats.diff(given, new=given),
    "fit": lambda given: stepstats.fit({2: given, 4: given}, at=8),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_analysis_takes_a_path_or_a_message(call):
    right = call(stepstats.load(FILE))
    for given in (str(FILE), RunMetadata.FromString(FILE.read_bytes())):
        assert call(given) == right
    with pytest.raises(stepstats.StepstatsError, match="expected a path, a Trace"):
        call(3)


def test_report_and_convert_take_them_too(tmp_path):
    message, trace = RunMetadata.FromString(FILE.read_bytes()), stepstats.load(FILE)
    stepstats.report(message, tmp_path / "a.html", base=FILE)
    stepstats.report(trace, tmp_path / "b.html", base=trace)
    assert (tmp_path / "a.html").read_text() == (tmp_path / "b.html").read_text()
    stepstats.convert(message, tmp_path / "x", to="pb")
    assert RunMetadata.FromString((tmp_path / "x").read_bytes()) == message
    assert pickle.loads(pickle.dumps(stepstats.report)) is stepstats.report


def assert_loads(message_type):
    message, right = message_type.FromString(PLAIN.read_bytes()), stepstats.load(PLAIN)
    for given in (message, message.step_stats):
        assert stepstats.load(given).ops.equals(right.ops)


def test_our_messages_load():
    assert_loads(RunMetadata)


@pytest.mark.tensorflow
def test_tensorflows_own_messages_load():
    from tensorflow.core.protobuf import config_pb2

    assert_loads(config_pb2.RunMetadata)


@pytest.mark.parametrize(
    ("given", "cause"),
    [(RunMetadata(), "FULL_TRACE"), (GraphDef(), "got GraphDef"), (None, "None")],
)
def test_other_objects_are_refused(given, cause):
    with pytest.raises(stepstats.StepstatsError, match=cause):
        stepstats.load(given)


@pytest.mark.parametrize("model", [None, FIXTURES / "traces/optimised.onnx"])
@pytest.mark.parametrize("nodes", [1, 3])
def test_an_onnx_runtime_profile_that_is_cut_in_its_first_run(tmp_path, nodes, model):
    lines = PROFILE.read_bytes().splitlines(keepends=True)
    (tmp_path / "x").write_bytes(b"".join(lines[: 3 + nodes]) + lines[3 + nodes][:40])
    trace = stepstats.load(tmp_path / "x", model=model)
    assert trace.ops["duration_ns"].to_list() == [138_000, 22_000, 28_000][:nodes]
    assert trace.steps["start_ns"].to_list() == [7_071_000]
    assert "may be only part of the run" in " ".join(stepstats.summary(trace)["warnings"])


def test_a_new_format_is_one_module_and_one_line(tmp_path, monkeypatch):
    def read(source):
        rows = pl.read_csv(source.read(), skip_rows=1).with_columns(device=pl.lit("CPU:0"))
        return make_trace(toy.FORMAT, ops=rows)

    toy = types.SimpleNamespace(
        FORMAT="toy", recognises=lambda source: source.head.startswith(b"TOY\n"), read=read
    )
    monkeypatch.setitem(sys.modules, "toy", toy)
    monkeypatch.setitem(readers.READERS, "toy", None)
    (folder := tmp_path / "run").mkdir()
    (folder / "a").write_text("TOY\nop,start_ns,duration_ns\nadd,0,5\nmul,5,7\n")
    (folder / "b").write_text("TOY\nop,start_ns,duration_ns\nadd,20,-1\n")
    stepstats.convert(folder, tmp_path / "converted", to="pb")
    for path in (folder, shutil.make_archive(folder, "zip", folder), tmp_path / "converted"):
        rows = answer("top", path, "--rank=0")["rows"]
        assert [(row["name"], row["self_ns"]) for row in rows] == [("mul", 7), ("add", 5)]
    assert f"left out {folder / 'b'}: the file is damaged" in stepstats.ranks(folder)["warnings"][0]


def test_only_a_large_file_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("stepstats.formats.progress.QUIET_S", 0)
    path = FIXTURES / "traces/kineto.json"
    stepstats.load(path)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("stepstats.formats.source.PROGRESS_BYTES", 0)
    stepstats.load(path)
    assert "stepstats: read 100% of the file\n" in capsys.readouterr().err
