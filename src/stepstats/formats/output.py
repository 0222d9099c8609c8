"""The names of a recording's files, and the rule that nothing is replaced without --force."""

import re
from pathlib import Path

from stepstats.errors import StepstatsError


def refuse_to_overwrite(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise StepstatsError(f"{path}: already exists; pass --force (overwrite=True) to replace it")


def step_file_name(step: int, rank: int, suffix: str = "pb") -> str:
    return f"step-{step:06d}-rank-{rank:04d}.{suffix}"


def rank_of_step_file(path: Path) -> int | None:
    """None for a file that is not named as a recording's are."""
    named = re.fullmatch(r"step-\d+-rank-(\d+)\.pb", path.name)
    return int(named[1]) if named else None


def step_files(folder: Path, suffix: str = "pb") -> list[Path]:
    """The files that a recording wrote into `folder`."""
    return sorted(folder.glob(f"step-[0-9]*-rank-[0-9]*.{suffix}"))
