"""Bad input gets one line and exit 2, and loses nothing."""

import gzip
import os
import random
import re
import shutil
import subprocess
import sys

import pytest
from google.protobuf import json_format, text_format
from helpers import FIXTURES, answer, stepstats_process

import stepstats
from stepstats.cli.main import main
from stepstats.formats.codecs import wire
from stepstats.messages import RunMetadata
from stepstats.messages._schema.details_pb2 import Details

NODE = {
    "node_name": "a",
    "timeline_label": "a = Exp(x)",
    "all_start_micros": 5,
    "all_end_rel_micros": 9,
    "memory": [{"allocator_name": "cpu", "allocation_records": [{"alloc_bytes": 64}]}],
}
MESSAGE = RunMetadata(step_stats={"dev_stats": [{"device": "/cpu:0", "node_stats": [NODE] * 3}]})
GOOD = MESSAGE.SerializeToString()
TEXT = text_format.MessageToString(MESSAGE)
JSON = json_format.MessageToJson(MESSAGE)
BAD = {
    "missing": (None, "no such file"),
    "empty": (b"", "is empty"),
    "blank": (b" \n", "is empty"),
    "gzipped nothing": (gzip.compress(b""), "is empty"),
    "cut binary": (GOOD[:-5], "damaged"),
    "cut stream": (wire.varint(len(GOOD)) + GOOD[:-5], "damaged"),
    "cut text": (TEXT[:-20].encode(), "damaged"),
    "cut json": (JSON[:-20].encode(), "damaged"),
    "cut gzip": (gzip.compress(GOOD)[:-12], "gzip"),
    "bad checksum": (gzip.compress(GOOD)[:-8] + bytes(8), "gzip"),
    "text for a number": (TEXT.replace("5", '"five"').encode(), "damaged"),
    "utf-16": (TEXT.encode("utf-16"), "UTF-16"),
    "picture": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not a trace"),
    "table": (b"name,time\nconv,3\n", "not a trace"),
    "other json": (b'{"learning_rate": 0.1}', "not a trace"),
    "newer": (GOOD + wire.field(21332, Details(format_version=2).SerializeToString()), "upgrade"),
}


TARGETS = ["pb", "chrome", "tensorboard"]


def exit_status(monkeypatch, *arguments):
    """Run the command in this process. An error that would be a traceback is raised."""
    monkeypatch.setattr(sys, "argv", ["stepstats", *map(str, arguments)])
    with pytest.raises(SystemExit) as exit_:
        main()
    return exit_.value.code


@pytest.fixture
def refusal(monkeypatch, capsys):
    """The one line with which the command refuses these arguments."""

    def refusal(*arguments):
        status = exit_status(monkeypatch, *arguments)
        printed = capsys.readouterr()
        assert (status, printed.out) == (2, "")
        [line] = printed.err.splitlines()
        return line

    return refusal


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("content", "cause"), BAD.values(), ids=BAD)
def test_a_bad_file_is_named_with_its_cause(tmp_path, refusal, content, cause):
    path = tmp_path / "trace.pb"
    if content is not None:
        path.write_bytes(content)
    for command in (["summary"], ["top", "--json"], ["convert", "--to=pb", "-o", tmp_path / "out"]):
        line = refusal(*command, path)
        assert line.startswith(f"stepstats: {path}: ")
        assert cause in line.removeprefix(f"stepstats: {path}: ")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "fields",
    [
        {"step_stats": {}},
        {"step_stats": {"dev_stats": [{"device": "/cpu:0"}]}},
        {"partition_graphs": [{"node": [{"name": "a"}]}]},
        {"session_metadata": {"name": "serving"}},
    ],
    ids=str,
)
def test_nothing_recorded(tmp_path, refusal, fields):
    path = tmp_path / "trace.pb"
    path.write_bytes(RunMetadata(**fields).SerializeToString())
    assert f"{path}: the trace has nothing recorded" in refusal("memory", path)


def test_a_folder_with_no_trace_in_a_real_process(tmp_path):
    done = stepstats_process("summary", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"stepstats: {tmp_path}: the folder holds no trace\n"


@pytest.fixture
def run(tmp_path):
    """A folder of three steps."""
    (tmp_path / "stream").write_bytes((wire.varint(len(GOOD)) + GOOD) * 3)
    stepstats.convert(tmp_path / "stream", tmp_path / "run", to="pb")
    return tmp_path / "run"


def test_a_step_that_is_not_there(run, refusal):
    assert "no step 7: the trace has step 0, 1, 2" in refusal("top", run, "--step", 7)


@pytest.mark.parametrize(
    ("source", "options", "out", "cause"),
    [
        ("run", ["--to=delimited"], "stream", "--force"),
        ("stream", ["--to=pb"], "run", "--force"),
        ("stream", ["--to=delimited", "--force"], "run", "is a folder"),
        ("stream", ["--to=pb", "--step=1", "--force"], "run", "is a folder"),
        ("run", ["--to=json", "--force"], "stream", "is a file"),
        ("run", ["--to=delimited", "--step=9", "--force"], "stream", "no step 9"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, run, refusal, source, options, out, cause):
    before = contents(tmp_path)
    assert cause in refusal("convert", tmp_path / source, *options, "-o", tmp_path / out)
    assert contents(tmp_path) == before


def test_force_never_deletes_the_input(run, refusal):
    other_rank = Details(format_version=1, rank=1).SerializeToString()
    (run / "step-000000-rank-0001.pb").write_bytes(GOOD + wire.field(21332, other_rank))
    before = contents(run)
    assert "input" in refusal("convert", run, "--to=pb", "--rank=0", "--force", "-o", run)
    assert contents(run) == before


def test_force_replaces_old_steps_and_keeps_other_files(tmp_path, run):
    (run / "notes.txt").write_text("mine")
    (tmp_path / "short").write_bytes((wire.varint(len(GOOD)) + GOOD) * 2)
    stepstats.convert(tmp_path / "short", run, to="pb", overwrite=True)
    assert stepstats.load(run).steps["step"].to_list() == [0, 1]
    assert (run / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("encoding", ["pb", "pbtxt", "json", "delimited"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzipped"])
def test_a_file_cut_anywhere_is_refused_or_gives_the_same_times(tmp_path, encoding, pack):
    path = tmp_path / "trace"
    path.write_bytes(GOOD)
    stepstats.convert(stepstats.load(path), path, to=encoding, overwrite=True)
    whole = pack(path.read_bytes())
    for length in random.Random(0).sample(range(len(whole)), 40):
        path.write_bytes(whole[:length])
        try:
            assert stepstats.load(path).ops["duration_ns"].to_list() == [9000] * 3
        except stepstats.StepstatsError as error:
            assert str(error).startswith(f"{path}: ")
            assert "\n" not in str(error)


def test_a_changed_byte_never_gives_a_traceback(tmp_path):
    path, rng, refused = tmp_path / "trace", random.Random(0), 0
    path.write_bytes(GOOD)
    stepstats.convert(stepstats.load(path), path, to="pb", overwrite=True)
    for whole in (GOOD, path.read_bytes()):
        for _ in range(50):
            changed = bytearray(whole)
            changed[rng.randrange(len(whole))] = rng.randrange(256)
            path.write_bytes(changed)
            try:
                stepstats.summary(stepstats.load(path))
            except stepstats.StepstatsError:
                refused += 1
    assert refused


def test_a_reader_that_leaves_early_is_no_failure():
    command = [sys.executable, "-m", "stepstats", "path", FIXTURES / "recording-v1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_folder_of_several_recordings_says_so(tmp_path):
    for name in ("first", "second"):
        shutil.copytree(FIXTURES / "recording-v1", tmp_path / name)
    assert any("holds 2 recordings" in warning for warning in stepstats.load(tmp_path).warnings)


def test_a_folder_whose_name_is_not_utf_8(tmp_path, monkeypatch, capfd):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    (folder / "good").write_bytes(GOOD)
    (folder / "step-000003-rank-0000.pb").touch()
    commands = [
        ["summary", "--json"],
        ["ranks"],
        ["memory"],
        ["diff", folder],
        ["report", "-o", folder / "x"],
    ]
    commands += [["convert", "--to", to, "-o", folder / f".{to}"] for to in TARGETS]
    for command in commands:
        assert exit_status(monkeypatch, *command, folder) == 0
        assert r"caf\xe9/step-000003-rank-0000.pb: the file is empty" in capfd.readouterr().err


def test_a_model_whose_name_is_not_utf_8(tmp_path):
    model = shutil.copy(FIXTURES / "traces/exported.onnx", tmp_path / os.fsdecode(b"\xff.onnx"))
    stepstats.convert(FIXTURES / "traces/onnxruntime.json", tmp_path / "x", to="pb", model=model)
    assert r"\xff.onnx is not the graph" in stepstats.load(tmp_path / "x").warnings[0]


@pytest.mark.parametrize("command", ["top", "path", "diff"])
def test_a_huge_limit_gives_every_row(command):
    traces = [FIXTURES / "recording-v1"] * (1 + (command == "diff"))
    whole = answer(command, *traces, "--limit", 10**6)
    for limit in (2**32, 10**400):
        assert answer(command, *traces, "--limit", limit) == whole


@pytest.mark.parametrize(
    "command",
    [
        "summary TRACE --step={}",
        "summary TRACE --rank={}",
        "ranks TRACE --step={}",
        "convert TRACE --to=pb --force -o OUT --step={}",
        "whatif TRACE --speedup=*={}",
        "diff TRACE TRACE --fail-over=time={}%",
        "fit 2=TRACE 4=LARGE --at={}",
        "fit 2=TRACE 4=LARGE --memory={}TiB",
        "fit 2=TRACE {}=LARGE --at=8",
    ],
)
def test_an_odd_number_gets_an_answer_or_a_refusal(tmp_path, monkeypatch, command):
    places = {"TRACE": tmp_path / "small", "LARGE": tmp_path / "large", "OUT": tmp_path / "out"}
    (tmp_path / "small").write_bytes(GOOD)
    (tmp_path / "large").write_bytes(GOOD.replace(b"\x10\x40", b"\x10\x7f"))  # 127 bytes for 64
    for number in (-1, 9 * 10**19, 10**400, "1e-320", "nan"):
        words = command.format(number).split()
        arguments = [re.sub("TRACE|LARGE|OUT", lambda name: str(places[name[0]]), w) for w in words]
        assert exit_status(monkeypatch, *arguments) in (0, 2)
