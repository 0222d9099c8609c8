"""What `stepstats record` does when the job has ended: build its steps, and print their summary."""

import shutil
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import stepstats
from stepstats.capture import identity
from stepstats.capture.faults import attempt
from stepstats.capture.plan import Plan
from stepstats.cli.common import deliver, tell
from stepstats.formats import output, runs
from stepstats.formats.load import load_files
from stepstats.formats.raw.read import build
from stepstats.formats.raw.sidecar import RawWindow
from stepstats.recording import building
from stepstats.recording.folder import Folder
from stepstats.trace import units
from stepstats.views.text import printable


def build_and_summarise(folder: Folder, launch: str, out: Path, plan: Plan) -> None:
    files: dict[Path, list[Path]] = defaultdict(list)
    reports: list[tuple[int, str]] = []
    built_folders: list[Path] = []
    problems: list[str] = []

    def build_steps(window: RawWindow) -> None:
        for built in build(window) if window.steps else ():
            _, path = building.save(window, built, folder)
            assert path is not None
            files[path.parent].append(path)
            if report := building.failure_report(built):
                more = building.where_to_see_more(out / path.relative_to(folder.path))
                reports.append((built.step.number, f"{report}\n{more}"))
        built_folders.append(window.folder)

    def guarded(work: Callable[[], object]) -> None:
        attempt(work, f"raw files stay in {out}, and every command reads them", problems.append)

    for run in runs.runs_of(folder.sidecars()):
        windows: list[RawWindow] = []
        for sidecar in (f for part in run if part.identity.launch == launch for f in part.files):
            guarded(lambda: windows.append(RawWindow(sidecar)))  # noqa: B023
        if plan.until_oom:
            _narrow_to_failures(windows, plan)
        for window in windows:
            guarded(partial(build_steps, window))
    # Only now, since a step that failed late is built with the help of earlier windows.
    for raw_folder in built_folders:
        shutil.rmtree(raw_folder, ignore_errors=True)
    attempt(lambda: folder.sort_logs(launch), "a log is not beside its steps", problems.append)
    if problems:
        tell(problems[0])
    # Every rank tends to run out at once, and one report tells the story.
    if reports:
        _, last = max(reports, key=lambda report: report[0])
        print(*map(printable, last.splitlines()), sep="\n", file=sys.stderr)
    for home, own in files.items():
        shown = out / home.relative_to(folder.path)
        if home != folder.path:
            tell(f"{out} already had a run, so another is in {shown}")
        # After running out of memory, the report has said it all.
        is_first = home == next(iter(files))
        _summarise(own, shown, plan.record_timeline and is_first and not reports)


def _narrow_to_failures(windows: list[RawWindow], plan: Plan) -> None:
    """If memory ran out, the other steps go, unless a trigger's window needs them to compare."""
    is_triggered = any(window.plan.skip != plan.skip for window in windows)
    if not is_triggered and any(step.error for window in windows for step in window.steps):
        for window in windows:
            window.steps = [step for step in window.steps if step.error]


def _summarise(files: list[Path], out: Path, with_summary: bool) -> None:
    ranks = {output.rank_of_step_file(file) for file in files}
    # Under `torchrun -m stepstats record`, each rank has a launcher of its own.
    if 0 not in ranks and identity.stated_place().rank != 0:
        return
    steps = units.count(len({file.name.partition("-rank-")[0] for file in files}), "step")
    of_ranks = f" of {len(ranks)} ranks" if len(ranks) > 1 else ""
    tell(f"recorded {steps}{of_ranks} in {out}")
    if with_summary:
        attempt(
            lambda: deliver(stepstats.summary(load_files(files)), "summary"), "no summary", tell
        )
