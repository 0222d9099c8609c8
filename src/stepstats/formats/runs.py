"""Which run each file of a recording belongs to, so that two runs in one folder do not mix."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from google.protobuf.message import DecodeError

from stepstats.capture.identity import MODULE_CALL
from stepstats.errors import StepstatsError
from stepstats.formats import output
from stepstats.formats.codecs import wire
from stepstats.formats.history import LogFile
from stepstats.formats.raw.sidecar import RawWindow, is_sidecar
from stepstats.formats.runmetadata.encodings import DETAILS_FIELD
from stepstats.messages._schema.details_pb2 import Details
from stepstats.trace import units

# A second run of one command, or one that started beside the first, goes into a folder so named.
LATER_RUN = "run-{}"
_LATER_RUN = re.compile(LATER_RUN.format(r"\d+"))
# A last field that is longer than this holds tables, and so no identity.
_IDENTITY_BYTES = 1 << 16


@dataclass
class Part:
    """What one process left. A file from before runs had an identity has an empty one."""

    identity: Details.Run
    rank: int
    files: list[Path] = field(default_factory=list)

    def precedence(self) -> tuple[int, bool, int]:
        """The latest launch comes first. In one launch, training comes before a helper's calls."""
        run = self.identity
        return -run.launched_ns, run.unit == MODULE_CALL, run.started_ns


Run = list[Part]


def encode(identity: Details.Run) -> bytes:
    """To go at the end of a RunMetadata, where it can be found without reading the rest."""
    return wire.field(DETAILS_FIELD, Details(run=identity).SerializeToString())


def part_of(window: RawWindow) -> Part:
    return Part(Details.Run(**window.run), window.rank, [window.sidecar])


def runs_of(files: Iterable[Path]) -> list[Run]:
    """Step files and sidecars as runs, in order of precedence. A damaged file is in none."""
    parts: dict[tuple[str, int], Part] = {}
    for part in filter(None, map(part_at, files)):
        known = parts.setdefault((part.identity.process, part.rank), part)
        if known is not part:
            known.files += part.files
    return _gathered(parts.values(), [])


def _gathered(parts: Iterable[Part], runs: list[Run]) -> list[Run]:
    for part in sorted(parts, key=Part.precedence):
        if (run := run_for(part, runs)) is None:
            runs.append([part])
        else:
            run.append(part)
    return runs


def run_for(part: Part, runs: list[Run]) -> Run | None:
    """The run that has a place for `part`.

    Machines that share no folder cannot agree on an id, and their files are copied together
    later. So the world size and a free rank decide, and an id only breaks a tie.
    """
    size = part.identity.world_size
    fitting = [
        run
        for run in runs
        if size != 1
        and run[0].identity.world_size == size
        and bool(run[0].identity.process) == bool(part.identity.process)
        and all(other.rank != part.rank for other in run)
    ]
    return min(fitting, key=lambda run: run[0].identity.id != part.identity.id, default=None)


def one_run_per_folder(
    files: list[Path], logs: list[LogFile], warnings: list[str]
) -> tuple[list[Path], list[LogFile]]:
    """`files` without other runs, the files inside raw folders, and steps that are half built.

    With them come the logs of the same runs.
    """
    raw_folders = {file.parent for file in files if is_sidecar(file)}
    logs_in: dict[Path, list[LogFile]] = defaultdict(list)
    for log in logs:
        logs_in[log.path.parent].append(log)
    recordings: dict[Path, list[Path]] = defaultdict(list, {folder: [] for folder in logs_in})
    left_out, kept_logs = set(), []
    for file in files:
        if is_sidecar(file):
            recordings[file.parent.parent].append(file)
        elif file.parent in raw_folders:
            left_out.add(file)
        elif output.rank_of_step_file(file) is not None:
            recordings[file.parent].append(file)
    for folder, own in recordings.items():
        if _LATER_RUN.fullmatch(folder.name) and folder.parent in recordings:
            warnings.append(f"left out {folder}, which holds another run")
            left_out.update(own)
            continue
        first, *others = runs_of(own) or [[]]
        if foreign := [file for run in others for part in run for file in part.files]:
            warnings.append(
                f"left out {units.count(len(foreign), 'file')} of another run in {folder}"
            )
        left_out.update(foreign)
        kept_logs += logs_of(first, logs_in[folder])
        for part in first:
            # A process's raw files go only when all its steps are built.
            if any(map(is_sidecar, part.files)):
                left_out.update(_built_from_raw(part))
    return [file for file in files if file not in left_out], _of_one_run(kept_logs)


def logs_of(run: Run, logs: list[LogFile]) -> list[LogFile]:
    """The logs of the run's processes, and of its ranks that saved no step.

    Where nothing was saved, the run is the one that would have had precedence.
    """
    processes = {part.identity.process for part in run}
    launches = {part.identity.launch for part in run}
    others = [
        Part(log.identity, log.rank)
        for log in logs
        if log.identity.process not in processes and (not run or log.identity.launch in launches)
    ]
    first, *_ = _gathered(others, [list(run)] if run else []) or [[]]
    processes.update(part.identity.process for part in first)
    return [log for log in logs if log.identity.process in processes]


def _of_one_run(logs: list[LogFile]) -> list[LogFile]:
    """Folders with a rank each are one run. Two runs have no history in common."""
    distinct = list({log.identity.process: log for log in logs}.values())
    if len({log.rank for log in distinct}) == len(distinct):
        return sorted(distinct, key=lambda log: log.rank)
    return []


def _built_from_raw(part: Part) -> list[Path]:
    windows = [RawWindow(file) for file in part.files if is_sidecar(file)]
    names = {output.step_file_name(step.number, part.rank) for w in windows for step in w.steps}
    return [file for file in part.files if file.name in names]


def part_at(file: Path) -> Part | None:
    """None for a damaged file. Its reader will say what is wrong with it."""
    # Opening a named pipe would wait for ever.
    if not file.is_file():
        return None
    try:
        if is_sidecar(file):
            return part_of(RawWindow(file))
        return replace(nameless_part(file), identity=_identity(file))
    except (OSError, ValueError, KeyError, TypeError, DecodeError, StepstatsError):
        return None


def nameless_part(file: Path) -> Part:
    return Part(Details.Run(), output.rank_of_step_file(file) or 0, [file])


def _identity(file: Path) -> Details.Run:
    content = wire.mapped(file)
    *_, (tag, start, end) = wire.spans(content, 0, len(content))
    if tag >> 3 != DETAILS_FIELD or end - start > _IDENTITY_BYTES:
        return Details.Run()
    return Details.FromString(content[start:end]).run
