"""A recording's folder: one file per step and rank."""

import os
import sys
from pathlib import Path

from stepstats.errors import StepstatsError
from stepstats.formats import output


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


class Folder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        # The script may change directory later.
        self.path = path.absolute()
        if path.exists() and not path.is_dir():
            raise StepstatsError(f"{path}: is a file, and a recording is a folder")
        self._stale = set(output.step_files(self.path))
        if _ours(self._stale) and not overwrite:
            raise StepstatsError(
                f"{path}: already holds a recording; pass --force (overwrite=True) to replace it"
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StepstatsError(f"{path}: {error.strerror}") from error

    def save(self, payload: bytes, step: int, rank: int) -> Path:
        path = self.path / output.step_file_name(step, rank)
        output.write_atomically(path, payload)
        # The old recording goes only once there is a new one. By now the rank is known for sure.
        for stale in _ours(self._stale) - {path}:
            stale.unlink(missing_ok=True)
        self._stale.clear()
        return path


def _ours(files: set[Path]) -> set[Path]:
    """Other ranks write here too, so each minds its own files. Rank 0 also minds the ownerless."""
    rank, world_size = rank_and_world_size()
    numbers = {file: file.stem.rpartition("-")[2] for file in files}
    owners = {file: int(number) for file, number in numbers.items() if number.isdecimal()}
    return {file for file, owner in owners.items() if (owner if owner < world_size else 0) == rank}
