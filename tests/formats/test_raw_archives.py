"""The raw files of a job whose launcher died, sent as an archive."""

import shutil

import pytest

import stepstats
from stepstats.capture import raw
from stepstats.trace.model import tables_of

pytestmark = pytest.mark.torch


def test_raw_files_in_an_archive_give_the_recording(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    write = raw.write

    def write_and_keep(*arguments):
        sidecar = write(*arguments)
        shutil.copytree(sidecar.parent, tmp_path / "job" / sidecar.parent.name)
        return sidecar

    monkeypatch.setattr(raw, "write", write_and_keep)
    recorder = stepstats.Recorder(tmp_path / "built")
    for _ in range(2):
        recorder.run(torch.mm, torch.ones(3, 3), torch.ones(3, 3))
    archive = shutil.make_archive(tmp_path / "job", "gztar", tmp_path, "job")
    for step in (None, 1):
        trace, right = (stepstats.load(path, step=step) for path in (archive, tmp_path / "built"))
        assert trace.ops.equals(right.ops) and trace.allocations.equals(right.allocations)
        assert trace.warnings == right.warnings
        for name, rows in tables_of(stepstats.load(tmp_path / "job", step=step)).items():
            assert getattr(trace, name).equals(rows), name
