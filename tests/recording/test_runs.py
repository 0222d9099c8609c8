"""Each recording is of one run, however its files came to share a folder."""

import random
import shutil

import pytest
import torch
from helpers import FIXTURES

import stepstats

pytestmark = pytest.mark.torch


def record(folder, op, *, skip=0, overwrite=False):
    recorder = stepstats.Recorder(folder, skip=skip, overwrite=overwrite)
    for _ in range(skip + 1):
        recorder.run(op, torch.ones(3))


def ops_by_rank(folder):
    ops = stepstats.load(folder).ops
    return sorted(ops.filter(ops["op"].is_in(["aten::exp", "aten::sin"]))["rank", "op"].rows())


def test_two_recorders_that_start_on_one_empty_folder_do_not_mix(tmp_path):
    first, second = stepstats.Recorder(tmp_path), stepstats.Recorder(tmp_path)
    for recorder, op in [(first, torch.exp), (second, torch.sin)] * 2:
        recorder.run(op, torch.ones(3))
    assert ops_by_rank(tmp_path) == [(0, "aten::exp")] * 2
    assert ops_by_rank(tmp_path / "run-2") == [(0, "aten::sin")] * 2
    record(tmp_path, torch.exp, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["step-000000-rank-0000.pb"]


def test_of_two_runs_copied_together_the_later_is_read(tmp_path):
    record(tmp_path / "old", torch.exp, skip=1)
    record(tmp_path / "new", torch.sin)
    for folder in (FIXTURES / "recording-v1", tmp_path / "old", tmp_path / "new"):
        shutil.copytree(folder, tmp_path / "all", dirs_exist_ok=True)
    assert ops_by_rank(tmp_path / "all") == [(0, "aten::sin")]
    assert "left out 2 files of another run" in stepstats.load(tmp_path / "all").warnings[0]


@pytest.mark.parametrize("sizes", ["22", "23"])
def test_ranks_from_machines_that_share_no_folder_join_if_they_fit(tmp_path, monkeypatch, sizes):
    for rank, size in enumerate(sizes):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", size)
        record(tmp_path / "own", torch.exp)
        shutil.copytree(tmp_path / "own", tmp_path / "all", dirs_exist_ok=True)
        shutil.rmtree(tmp_path / "own")
    ranks = [rank for rank, _ in ops_by_rank(tmp_path / "all")]
    assert ranks == ([0, 1] if sizes == "22" else [1])


def test_a_rank_replaces_only_old_files_though_it_learns_its_number_late(tmp_path, monkeypatch):
    for rank in range(3):
        (tmp_path / f"step-000000-rank-000{rank}.pb").write_bytes(b"old")
    recorders = [stepstats.Recorder(tmp_path, overwrite=True) for _ in range(2)]
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, recorder in enumerate(recorders):
        monkeypatch.setenv("RANK", str(rank))
        recorder.run(torch.exp, torch.ones(3))
    assert len(list(tmp_path.iterdir())) == 2
    assert ops_by_rank(tmp_path) == [(0, "aten::exp"), (1, "aten::exp")]


def test_a_recorder_leaves_pythons_random_numbers_alone(tmp_path):
    state = random.getstate()
    record(tmp_path, torch.exp)
    assert random.getstate() == state
