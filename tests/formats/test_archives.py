"""Archives are read as folders, and leave nothing behind."""

import gzip
import io
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import zipfile

import pytest
from helpers import FIXTURES, answer

import stepstats
from stepstats.formats import runs
from stepstats.formats.codecs import archives
from stepstats.formats.source import Source
from stepstats.messages._schema.details_pb2 import Details
from stepstats.trace.model import tables_of

RECORDING = FIXTURES / "recording-v1"
STEPS = {path.name: path.read_bytes() for path in sorted(RECORDING.iterdir())}
FIRST, SECOND = STEPS
KINDS = ["tar", "tar.gz", "zip"]


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """Where temporary folders go. Every test must leave it empty, and nothing beside it."""
    folder = tmp_path_factory.mktemp("outer") / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert list(folder.parent.rglob("*")) == [folder]


def packed(kind, members):
    """`members` has the content of each file by name, or for a tar file a member's attributes."""
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for attribute, value in content.items():
                    setattr(info, attribute, value)
                archive.addfile(info)
            else:
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return gzip.compress(buffer.getvalue()) if kind == "tar.gz" else buffer.getvalue()


def write(path, content):
    path.write_bytes(content)
    return path


def assert_same(trace, right):
    for name, rows in tables_of(right).items():
        assert getattr(trace, name).equals(rows), name
    assert trace.warnings == right.warnings


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [("tar", "./"), ("tar.gz", "/home/me/.runs/job/"), ("zip", "../../"), ("zip", "job\\")],
)
def test_an_archive_of_any_name_is_its_folder(tmp_path, kind, prefix):
    members = {prefix + name: content for name, content in STEPS.items()}
    members |= {f"__MACOSX/{FIRST}": b"\0\5", f"{prefix}._{FIRST}": b"", f"{prefix}README": b"hi"}
    path = write(tmp_path / "download", packed(kind, members))
    assert_same(stepstats.load(path), stepstats.load(RECORDING))


@pytest.mark.parametrize("path", sorted((FIXTURES / "traces").iterdir()), ids=lambda p: p.name)
def test_no_table_of_any_format_needs_its_file_later(tmp_path, path):
    if path.suffix != ".onnx":
        archive = shutil.make_archive(tmp_path / "x", "gztar", path.parent, path.name)
        assert_same(stepstats.load(archive), stepstats.load(path))


def test_commands_that_load_digest_and_convert_take_one(tmp_path):
    archive = shutil.make_archive(tmp_path / "x", "zip", RECORDING)
    for command, *rest in (["top", "--step=2"], ["ranks"]):
        assert answer(command, archive, *rest) == answer(command, RECORDING, *rest)
    stepstats.convert(archive, tmp_path / "out", to="pb")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == STEPS


def test_messages_name_the_archive_and_the_member(tmp_path, scratch):
    kind = "tar.gz"
    path = write(tmp_path / "x", packed(kind, STEPS | {"a/b.pb": STEPS[FIRST][:999]}))
    for warnings in (
        stepstats.load(path).warnings,
        stepstats.ranks(path)["warnings"],
        stepstats.convert(path, tmp_path / "out", to="pb")["warnings"],
    ):
        assert f"left out {path}/a/b.pb: the file is damaged" in " ".join(warnings)
        assert str(scratch) not in " ".join(warnings)
    for members, message in [
        ({"a.pb": b""}, "/a.pb: the file is empty"),
        ({"a": b"?"}, ": the arc"),
    ]:
        for function in (stepstats.load, stepstats.ranks):
            with pytest.raises(stepstats.StepstatsError) as refusal:
                function(write(path, packed(kind, members)))
            assert str(refusal.value).startswith(f"{path}{message}")


def test_two_runs_in_one_archive_do_not_mix(tmp_path):
    members = {
        name: content + runs.encode(Details.Run(process=name, launched_ns=n, world_size=1))
        for n, (name, content) in enumerate(STEPS.items())
    }
    trace = stepstats.load(write(tmp_path / "x", packed("tar", members)))
    assert trace.steps["step"].to_list() == [2]
    assert trace.warnings[-1] == f"left out 1 file of another run in {tmp_path / 'x'}"


def test_no_member_reaches_outside(tmp_path):
    mine = write(tmp_path / "mine.json", (FIXTURES / "traces/kineto.json").read_bytes())
    before = mine.read_bytes()
    members = {
        "link.json": {"type": tarfile.SYMTYPE, "linkname": str(mine)},
        "hard.json": {"type": tarfile.LNKTYPE, "linkname": str(mine)},
        "through": {"type": tarfile.SYMTYPE, "linkname": str(tmp_path)},
        "through/mine.json": b"?",
        str(mine): b"?",
        "../../../../new": b"?",
        "device": {"type": tarfile.CHRTYPE},
        "pipe": {"type": tarfile.FIFOTYPE},
        "n" * 300: b"?",
        "deep/" * 1500 + "x": b"?",
        **STEPS,
        f"{FIRST}/in a file": b"?",
    }
    trace = stepstats.load(write(tmp_path / "x", packed("tar", members)))
    assert trace.ops.equals(stepstats.load(RECORDING).ops)
    assert sum("a link or a device" in warning for warning in trace.warnings) == 4
    assert sum("path is not usable" in warning for warning in trace.warnings) == 3
    assert (sorted(os.listdir(tmp_path)), mine.read_bytes()) == (["mine.json", "x"], before)  # noqa: PTH208


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_or_changed_archive_is_refused_or_says_so(tmp_path, kind):
    trace = (FIXTURES / "traces/runmetadata.pb").read_bytes()
    whole, rng = packed(kind, {"a": trace, "b": trace}), random.Random(0)
    # A tar file ends in padding, and has a header at each of these offsets.
    cuts = (
        [1536, *rng.sample(range(3072), 8)] if kind == "tar" else rng.sample(range(len(whole)), 8)
    )
    for cut in cuts:
        try:
            warnings = stepstats.load(write(tmp_path / "x", whole[:cut])).warnings
        except stepstats.StepstatsError as error:
            assert str(error).startswith(str(tmp_path / "x"))
        else:
            assert "ends early" in " ".join(warnings)
    for at in rng.sample(range(min(len(whole), 2000)), 10):
        changed = whole[:at] + bytes([rng.randrange(256)]) + whole[at + 1 :]
        try:
            stepstats.load(write(tmp_path / "x", changed))
        except stepstats.StepstatsError as error:
            assert str(error).startswith(str(tmp_path / "x"))


def test_a_tar_bomb_is_refused_by_the_size_that_it_states(tmp_path):
    info = tarfile.TarInfo("zeros")
    for info.size, limit in [(8 << 30, "200 times"), (65 << 30, "64.00 GiB")]:
        path = write(tmp_path / "x", gzip.compress(info.tobuf() + bytes(1 << 20)))
        with pytest.raises(stepstats.StepstatsError, match=limit):
            stepstats.load(path)


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
def test_small_members_that_add_up_to_a_bomb_are_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("stepstats.formats.source.EXEMPT_BYTES", 1 << 20)
    bomb = packed(kind, {str(n): bytes(1 << 19) for n in range(4)})
    for content in (bomb, packed("zip", {f"inner.{kind}": bomb})):
        with pytest.raises(stepstats.StepstatsError, match="200 times"):
            stepstats.load(write(tmp_path / "x", content))


@pytest.mark.parametrize("kind", KINDS)
def test_too_many_members_are_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 5)
    with pytest.raises(stepstats.StepstatsError, match="more members than the limit of 5"):
        stepstats.load(write(tmp_path / "x", packed(kind, dict.fromkeys("abcdef", b""))))


def test_a_long_tar_file_is_counted_before_the_rest_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_MANY_MEMBERS", 2)
    source = Source(write(tmp_path / "x", packed("tar.gz", dict.fromkeys("abcdef", b"?"))))
    monkeypatch.setattr(archives, "MAX_MEMBERS", 6)
    archives.Unpacker([]).unpack(source, tmp_path / "within")
    monkeypatch.setattr(archives, "MAX_MEMBERS", 5)
    with pytest.raises(stepstats.StepstatsError, match="more members"):
        archives.Unpacker([]).unpack(source, tmp_path / "past")
    assert [len(list((tmp_path / name).iterdir())) for name in ("within", "past")] == [6, 2]


def test_a_large_zip_file_is_refused_by_the_count_at_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
    content = packed("zip", STEPS)
    assert len(stepstats.load(write(tmp_path / "x", content)).steps) == 2
    at = content.rindex(b"PK\6\6") + 32
    write(tmp_path / "x", content[:at] + (10**7).to_bytes(8, "little") + content[at + 8 :])
    with pytest.raises(stepstats.StepstatsError, match="more members"):
        stepstats.load(tmp_path / "x")


def test_a_folder_or_an_archive_of_archives(tmp_path):
    inner = {
        "a.tgz": packed("tar.gz", {FIRST: STEPS[FIRST]}),
        "b.zip": packed("zip", {"b.pb": b""}),
    }
    (tmp_path / "job").mkdir()
    for name, content in inner.items():
        write(tmp_path / "job" / name, content)
    for path in (tmp_path / "job", write(tmp_path / "x", packed("zip", inner))):
        trace = stepstats.load(path)
        assert trace.steps["step"].to_list() == [1]
        assert trace.warnings[-1] == f"left out {path}/b.zip/b.pb: the file is empty"


def test_an_archive_beside_traces_is_named_and_a_checkpoint_is_not(tmp_path):
    write(tmp_path / FIRST, STEPS[FIRST])
    for name in ("backup.zip", "model.pt"):
        write(tmp_path / name, packed("zip", STEPS))
    trace = stepstats.load(tmp_path)
    assert trace.steps["step"].to_list() == [1]
    [warning] = [warning for warning in trace.warnings if "left out" in warning]
    assert warning.startswith(f"left out {tmp_path / 'backup.zip'}: an archive")


def test_the_temporary_folder_goes_when_the_process_is_told_to_end(scratch):
    code = (
        "import signal\nfrom stepstats.formats.codecs.temporary import temporary_folder\n"
        "with temporary_folder() as folder:\n"
        "    (folder / 'x').touch()\n    signal.raise_signal(signal.SIGTERM)"
    )
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(scratch)})
    assert (done.returncode, list(scratch.iterdir())) == (-signal.SIGTERM, [])
