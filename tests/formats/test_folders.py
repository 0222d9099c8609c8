"""Files that have lost their content, and symbolic links, in a folder."""

import gzip
import os
import shutil

import pytest
from helpers import FIXTURES

import stepstats
from stepstats.jobs.files import FEW_FILES
from stepstats.trace.model import changed

STEP = FIXTURES / "recording-v1/step-000001-rank-0000.pb"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 54746\n"
BLANKS = {
    "empty": (b"", "is empty"),
    "gzipped nothing": (gzip.compress(b""), "is empty"),
    "NULs": (bytes(70_000), "NUL bytes"),
    "a few NULs": (bytes(5), "NUL bytes"),
    "a first block of NULs": (bytes(4096) + b"rest", "NUL bytes"),
    "LFS": (LFS, "git lfs pull"),
}
NAMES = [
    "step-000003-rank-0000.pb",
    "host_1.17.pt.trace.json.gz",
    "host.xplane.pb",
    "events.out.tfevents.1.host",
    "memory.pickle",
    "more-traces.tar.gz",
]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    shutil.copy(STEP, tmp_path / "run")
    return tmp_path / "run"


def left_out(warnings):
    return [warning for warning in warnings if warning.startswith("left out")]


def warnings_of_each_function(folder):
    yield stepstats.load(folder).warnings
    yield stepstats.load(folder, step=1).warnings
    yield stepstats.ranks(folder)["warnings"]
    yield stepstats.convert(folder, folder.parent / "out", to="pb", overwrite=True)["warnings"]


@pytest.mark.parametrize(("content", "cause"), BLANKS.values(), ids=BLANKS)
def test_a_blank_trace_is_named_and_a_stray_file_is_not(run, content, cause):
    for name in (*NAMES, "train.log", "__init__.py", "model.safetensors"):
        (run / name).write_bytes(content)
    (run / "README.md").write_text("Tuesday's run")
    (run / "config.json").write_text('{"layers": 2}')
    each = warnings_of_each_function(run)
    for warnings in each if content == LFS else [next(each)]:
        named = [warning.partition(": ")[0] for warning in left_out(warnings) if cause in warning]
        assert sorted(named) == sorted(f"left out {run / name}" for name in NAMES)
        assert len(left_out(warnings)) == len(NAMES)


def test_the_workers_of_ranks_tell_a_blank_trace_from_a_stray_file(run):
    for number in range(FEW_FILES):
        (run / f"{number}.log").touch()
    (run / NAMES[0]).touch()
    assert left_out(stepstats.ranks(run)["warnings"]) == [
        f"left out {run / NAMES[0]}: the file is empty"
    ]


def test_a_blank_file_is_also_known_by_the_names_of_the_traces_beside_it(tmp_path):
    shutil.copy(FIXTURES / "traces/kineto.json", tmp_path / "worker9.out")
    (tmp_path / "worker10.out").touch()
    assert left_out(stepstats.load(tmp_path).warnings) == [
        f"left out {tmp_path / 'worker10.out'}: the file is empty"
    ]


def test_a_step_file_that_holds_something_else_is_named(run):
    (run / NAMES[0]).write_text("<html>403 Forbidden</html>")
    [warning] = left_out(stepstats.load(run).warnings)
    assert NAMES[0] in warning


def test_a_folder_of_only_pointers_says_what_to_do(tmp_path):
    (tmp_path / NAMES[0]).write_bytes(LFS)
    with pytest.raises(stepstats.StepstatsError, match="git lfs pull"):
        stepstats.load(tmp_path)


def test_links_to_folders_are_followed_and_each_file_is_read_once(tmp_path, run):
    job = tmp_path / "job"
    (job / "inner").mkdir(parents=True)
    shutil.copy(FIXTURES / "traces/kineto.json", tmp_path / "beside the job.json")
    links = {
        job / "host": run,
        job / "latest": "host",
        job / "one.pb": next(run.iterdir()),
        job / "inner/up": "..",
        job / "inner/further up": "../..",
        job / "itself": "itself",
        job / "gone": "nowhere",
        run / "back": job,
    }
    for link, target in links.items():
        link.symlink_to(target)
    right = stepstats.load(STEP)
    assert stepstats.load(job).ops.equals(right.ops)
    assert not any(map(left_out, warnings_of_each_function(job)))


def test_a_file_goes_by_its_own_path_and_not_by_a_link(tmp_path, run):
    (run / NAMES[0]).touch()
    (tmp_path / "latest").symlink_to(run)
    assert left_out(stepstats.load(tmp_path).warnings) == [
        f"left out {run / NAMES[0]}: the file is empty"
    ]


def test_a_broken_link_or_a_pipe_in_the_place_of_a_step_is_named(run):
    (run / "step-000003-rank-0000.pb").symlink_to("nowhere")
    os.mkfifo(run / "step-000004-rank-0000.pb")
    for warnings in warnings_of_each_function(run):
        link, pipe = left_out(warnings)
        assert "leads to no file" in link and "not a regular file" in pipe


def test_a_servers_overlapping_steps_stay_one_rank(tmp_path):
    whole = stepstats.load(FIXTURES / "whole-run")
    for step in whole.steps["step"][:2]:
        part = whole.select(step=step)
        steps = part.steps.with_columns(start_ns=whole.steps["start_ns"][0] + step)
        stepstats.convert(changed(part, steps=steps), tmp_path / f"{step}.pb", to="pb")
    for given in (tmp_path, stepstats.load(tmp_path)):
        assert [(row["rank"], row["steps"]) for row in stepstats.ranks(given)["ranks"]] == [(0, 2)]
