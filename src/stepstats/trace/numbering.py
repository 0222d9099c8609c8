"""Step numbers for the files of one run, which may each count from the same start."""

from collections.abc import Iterable, Sequence


def shifts(files: Iterable[Sequence[tuple[int, int]]]) -> list[int]:
    """What to add to the step numbers of each file, given the (rank, step) pairs that it holds.

    A file keeps its numbers, unless an earlier file has one of its pairs. Then all its steps move
    up together, to follow the last step that any of its ranks has so far.
    """
    taken: set[tuple[int, int]] = set()
    last_steps: dict[int, int] = {}
    found = []
    for keys in files:
        shift = 0
        if not taken.isdisjoint(keys):
            last_step = max(last_steps[rank] for rank, _ in keys if rank in last_steps)
            shift = last_step + 1 - min(step for _, step in keys)
        for rank, step in keys:
            taken.add((rank, step + shift))
            last_steps[rank] = max(step + shift, last_steps.get(rank, step + shift))
        found.append(shift)
    return found
