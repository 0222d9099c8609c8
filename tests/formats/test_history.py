"""Reading a run's log: a real one, damaged ones, and how it goes with a recording's other files."""

import fcntl
import gzip
import pickle
import random
import shutil

import polars as pl
import pytest
from helpers import FIXTURES, answer, output
from made_up_logs import write_log

import stepstats
from stepstats.trace.model import changed

RUN = FIXTURES / "whole-run"
(LOG,) = RUN.glob("history-*.csv")
LINES = LOG.read_bytes().splitlines(keepends=True)
SCRIPT = (FIXTURES / "make_whole_run.py").read_text().splitlines()


def line_of(text):
    return f"make_whole_run.py:{next(n for n, line in enumerate(SCRIPT, 1) if text in line)}"


def steps_in(path):
    return [step["step"] for step in stepstats.history(path)["steps"]]


@pytest.fixture(scope="module")
def whole():
    return stepstats.history(RUN)


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RUN, tmp_path / "run")


def test_a_real_log_has_each_step_as_it_was_written(whole):
    names = LINES[1].decode().strip().split(",")
    rows = [line.decode().strip().split(",") for line in LINES[2:] if not line.startswith(b"#")]
    rss_bytes = None
    assert len(whole["steps"]) == 300
    for step, fields in zip(whole["steps"], rows, strict=True):
        row = dict(zip(names, fields, strict=False))
        rss_bytes = int(row.get("rss_bytes") or rss_bytes)
        assert (step["step"], step["duration_ns"]) == (int(row["step"]), int(row["duration_ns"]))
        assert (step["cpu_ns"], step["rss_bytes"]) == (int(row["cpu_us"]) * 1000, rss_bytes)
        assert (step["kind"], step["input_ns"], step["peak_bytes"]) == ("train", None, None)
    assert [window["reason"] for window in whole["windows"]] == ["first", "slower"]
    assert (whole["ranks"][0]["ending"]["state"], whole["warnings"]) == ("exited", [])
    assert answer("history", RUN) == whole


def test_the_late_window_names_the_line_that_leaks_and_the_module_that_slowed(whole):
    found = {finding["kind"]: finding for finding in whole["findings"]}
    assert set(found) == {"growth", "slowdown"}
    growth, slowdown = found["growth"], found["slowdown"]
    assert growth["line"].endswith(line_of("kept.append"))
    assert growth["evidence"]["where"] == "host_tensors"
    assert growth["evidence"]["growth_bytes"] == pytest.approx(75_000 * 4, rel=0.1)
    assert (slowdown["module"], slowdown["evidence"]["from_step"]) == ("mix", 100)
    assert slowdown["line"].endswith(line_of("super().forward"))


def test_what_an_evaluation_collects_is_not_blamed_for_a_leak_in_training():
    trace = stepstats.load(RUN)
    kind = pl.when(pl.col("step") > 100).then(pl.lit("eval")).otherwise("kind")
    found = stepstats.history(changed(trace, steps=trace.steps.with_columns(kind=kind)))
    (growth,) = (each for each in found["findings"] if each["kind"] == "growth")
    assert (growth["line"], growth["evidence"]["lines"]) == (None, [])


def test_summary_repeats_the_findings_once_unless_it_is_about_one_step(whole):
    def of_the_run(found):
        return [each for each in found["findings"] if each["kind"] in ("growth", "slowdown")]

    assert of_the_run(stepstats.summary(RUN)) == whole["findings"]
    assert not of_the_run(answer("summary", RUN, "--step", 3))


def test_a_late_window_shows_a_leak_and_a_slowdown_that_the_log_is_too_short_for(run, whole):
    last = whole["windows"][1]["last_step"]
    late = range(100, 300)
    kept = [x for x in LINES if not x[:1].isdigit() or int(x.split(b",")[0]) not in late]
    (run / LOG.name).write_bytes(b"".join(kept))
    found = {finding["kind"]: finding for finding in stepstats.summary(run)["findings"]}
    assert found["growth"]["line"].endswith(line_of("kept.append"))
    assert found["growth"]["evidence"]["steps"][-1] == last
    assert found["slowdown"]["module"] == "mix"


def test_the_screen_and_a_notebook_draw_the_run(whole):
    screen = output("history", RUN)
    assert screen.startswith("300 steps in ")
    assert max(map(len, screen.splitlines())) <= 80
    memory = screen.partition("Resident memory\n")[2].splitlines()[0]
    assert memory[11] < memory[-1] == "█"
    for text in ("(--when-slower)", "Steps slow down at step 100", line_of("kept.append")):
        assert text in " ".join(screen.split())
        assert text in " ".join(whole._repr_html_().split())


def test_a_limit_and_a_kind(tmp_path):
    write_log(tmp_path, 10, kind=["train"] * 8 + ["eval"] * 2)
    last = answer("history", tmp_path, "--kind", "train", "--limit", 3)
    assert ([step["step"] for step in last["steps"]], last["omitted_steps"]) == ([5, 6, 7], 5)
    with pytest.raises(stepstats.StepstatsError, match="the run has train, eval"):
        stepstats.history(tmp_path, kind="decode")


def test_a_torn_last_line_loses_only_that_line(tmp_path):
    path, text = tmp_path / LOG.name, b"".join(LINES)
    ended = b'#{"note":"command_ended","at_ns":0,"status":-9,"oom_kills":null}\n'
    cuts = [len(LINES[0]), len(LINES[0]) + 9, len(LINES[0]) + len(LINES[1]), len(text) - 1]
    for cut in [*cuts, *random.Random(0).sample(range(len(LINES[0]), 4000), 6)]:
        rows = [line for line in text[:cut].split(b"\n")[:-1] if line[:1].isdigit()]
        for appended in (b"", ended):
            path.write_bytes(text[:cut] + appended)
            assert steps_in(tmp_path) == list(range(len(rows)))
        assert "ended without exiting" in output("history", tmp_path) or cut == len(text) - 1


def test_a_damaged_line_is_left_out_with_a_warning(tmp_path):
    (tmp_path / LOG.name).write_bytes(b"".join([*LINES[:50], b"\0\0\xff,x\n", *LINES[50:]]))
    found = stepstats.history(tmp_path)
    assert len(found["steps"]) == 300
    assert found["warnings"] == [f"{tmp_path / LOG.name}: left out 1 damaged line"]


def test_white_space_in_rows_changes_nothing(run, whole):
    spaced = (x if x.startswith(b"#") else x.replace(b",", b" , ")[:-1] + b" \t\r\n" for x in LINES)
    (run / LOG.name).write_bytes(b"".join(spaced))
    assert stepstats.history(run) == whole


@pytest.mark.parametrize("ending", [b"", b"\n\n \n"])
def test_an_editors_change_to_the_last_newline_changes_nothing(run, whole, ending):
    (run / LOG.name).write_bytes(LOG.read_bytes().removesuffix(b"\n") + ending)
    assert stepstats.history(run) == whole


@pytest.mark.parametrize("row", ["1,900,yes", f"1,{2**63 - 1}", f"1,900,,,{2**61 // 1000}"])
def test_a_field_that_is_no_possible_number_costs_its_line(tmp_path, row):
    lines = [f"step,duration_ns,disturbed,kind,cpu_us\n0,10,,train\n{row}\n2,30\n".encode()]
    (tmp_path / LOG.name).write_bytes(b"".join([LINES[0], *lines]))
    found = stepstats.history(tmp_path)
    assert found["ranks"][0]["step_kinds"][0]["mean_ns"] == 20
    assert found["warnings"] == [f"{tmp_path / LOG.name}: left out 1 damaged line"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'log":1', b'log":99', "a later version"),
        (b"step,end", b"pets,end", "damaged"),
        (b'"stepstats_log"', b"stepstats_log", "first line is damaged"),
    ],
)
def test_a_log_that_cannot_be_read_costs_no_other_answer(run, old, new, cause):
    (run / LOG.name).write_bytes(b"".join(LINES).replace(old, new))
    for found in (stepstats.summary(run), stepstats.history(run)):
        assert any(cause in warning for warning in found["warnings"])
    assert len(steps_in(run)) == 6


def test_a_recording_of_the_first_release_shows_the_steps_that_it_has():
    old = FIXTURES / "recording-v1"
    found = stepstats.history(old)
    assert not found["has_log"]
    assert "no log of the whole run" in found["warnings"][-1]
    assert [(step["step"], step["rss_bytes"]) for step in found["steps"]] == [(1, None), (2, None)]
    peak_bytes = stepstats.summary(old)["peaks"][0]["peak_bytes"]
    assert max(step["peak_bytes"] for step in found["steps"]) == peak_bytes
    assert output("history", old).startswith("2 recorded steps, and no log")


def test_the_log_travels_with_its_recording(run, tmp_path, whole):
    archive = shutil.make_archive(tmp_path / "copy", "gztar", run)
    loaded = pickle.loads(pickle.dumps(stepstats.load(archive, rank=0)))
    assert stepstats.history(loaded) == whole
    assert len(steps_in(LOG)) == 300
    (run / f"{LOG.name}.gz").write_bytes(gzip.compress(LOG.read_bytes()))
    (run / LOG.name).unlink()
    assert len(steps_in(run)) == 300


def test_other_commands_pass_over_logs_and_files_named_like_them(run, tmp_path):
    (run / "history-keras.csv").write_text("epoch,loss\n0,1.5\n")
    write_log(run, 5, start={"process": "helper", "unit": "module call"})
    assert not stepstats.top(run)["warnings"]
    assert not stepstats.convert(run, tmp_path / "out", to="pb")["warnings"]
    assert not [text for text in stepstats.ranks(run)["warnings"] if "history" in text]
    assert len(steps_in(run)) == 300


def test_a_folder_with_only_logs_opens(tmp_path):
    for rank in (0, 1):
        path = write_log(tmp_path, 3 + rank, rank=rank, notes=[], start={"world_size": 2})
    write_log(tmp_path, 9, start={"process": "earlier", "launched_ns": 1})
    with path.open("rb") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        found = stepstats.history(tmp_path)
        ends = [(run["steps"], run["ending"]["state"]) for run in found["ranks"]]
        assert ends == [(3, "no_exit"), (4, "running")]
        assert "Rank 0 ended without exiting after step 2" in output("summary", tmp_path)
        assert "Rank 1: 4 steps" in output("history", tmp_path, "--rank", 1)
    with pytest.raises(stepstats.StepstatsError, match="`stepstats history` reads"):
        stepstats.diff(RUN, tmp_path, fail_over={"time": 0.1})
    with pytest.raises(stepstats.StepstatsError, match="no rank 2: the trace has rank 0, 1"):
        stepstats.load(tmp_path, rank=2)
