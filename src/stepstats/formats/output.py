"""Writing files whole or not at all, and never over something without leave."""

import os
import re
from pathlib import Path

from stepstats.errors import StepstatsError


def refuse_to_overwrite(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise StepstatsError(f"{path}: already exists; pass --force (overwrite=True) to replace it")


def write_atomically(path: Path, content: bytes) -> None:
    """A process killed at any point leaves `path` as it was, or complete."""
    if path.is_dir():
        raise StepstatsError(f"{path}: is a folder, and a file is to be written")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Readers pass over hidden files, so one left by a kill between these calls does no harm.
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        _write_unnamed(partial, content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_unnamed(path: Path, content: bytes) -> None:
    """Where the system can, the file gets its name only once it is full."""
    try:
        with os.fdopen(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb") as file:
            file.write(content)
            file.flush()
            # With a folder descriptor Python calls linkat, which can follow this link.
            os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except (AttributeError, OSError):
        path.write_bytes(content)


def step_file_name(step: int, rank: int, suffix: str = "pb") -> str:
    return f"step-{step:06d}-rank-{rank:04d}.{suffix}"


def rank_of_step_file(path: Path) -> int | None:
    """None for a file that is not named as a recording's are."""
    named = re.fullmatch(r"step-\d+-rank-(\d+)\.pb", path.name)
    return int(named[1]) if named else None


def step_files(folder: Path, rank: int | None = None, suffix: str = "pb") -> list[Path]:
    """The files that a recording wrote into `folder`, for one rank or for all."""
    ranks = "[0-9]*" if rank is None else f"{rank:04d}"
    return sorted(folder.glob(f"step-[0-9]*-rank-{ranks}.{suffix}"))
