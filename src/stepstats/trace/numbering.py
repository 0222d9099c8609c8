"""Step numbers for the files of one run, which may each count from the same start."""

from collections import defaultdict
from collections.abc import Sequence


class Numbering:
    def __init__(self) -> None:
        self._taken: dict[int, set[int]] = defaultdict(set)

    def place(self, keys: Sequence[tuple[int, int]]) -> int:
        """How far the next file's ranks and steps move up: if any collide, to follow the rest."""
        shift = 0
        if any(step in self._taken[rank] for rank, step in keys):
            ranks = {rank for rank, _ in keys}
            last = max(step for rank in ranks for step in self._taken[rank])
            shift = last + 1 - min(step for _, step in keys)
        for rank, step in keys:
            self._taken[rank].add(step + shift)
        return shift
