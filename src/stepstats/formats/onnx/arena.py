"""What the counters of a session's arena, its memory pool, say of each run.

The arena's peak runs from the session's start, covers all the runs that are under way, and counts
whole blocks. docs/runtimes/onnxruntime.md says how a run's own peak follows from it.
"""

from collections import defaultdict
from typing import NamedTuple

from stepstats.formats.onnx.events import ArenaCount, Execution, Reading, Run

# Small tensors, such as shapes, lie beside a planned block and blur its size by about this much.
_BLUR_BYTES = 16 << 10


class _Read(NamedTuple):
    # The execution's row in its run.
    row: int
    reading: Reading


class _Record(NamedTuple):
    """The op that last raised the arena's peak."""

    run: Run
    row: int
    peak_bytes: int


def count(runs: list[Run]) -> None:
    """Fill in each run's `arenas`. `runs` are all those of one session, from its first on."""
    reads: dict[str, dict[Run, list[_Read]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for row, one in enumerate(run.executions):
            if one.reading:
                reads[one.memory_device][run].append(_Read(row, one.reading))
    shared = _overlapping(runs)
    for device, by_run in reads.items():
        idle = next(iter(by_run.values()))[0].reading
        records = _records(by_run, idle)
        for run, own in by_run.items():
            run.arenas[device] = _count(run, own, idle, records[run], shared)


def _overlapping(runs: list[Run]) -> set[Run]:
    found: set[Run] = set()
    latest = None
    for run in sorted(runs, key=lambda run: run.start_ns):
        if latest and run.start_ns < latest.end_ns:
            found |= {run, latest}
        if latest is None or run.end_ns > latest.end_ns:
            latest = run
    return found


def _records(by_run: dict[Run, list[_Read]], idle: Reading) -> dict[Run, _Record | None]:
    """As each run ended. None while the peak is still the one from loading the model."""
    timeline = [(run, read) for run, own in by_run.items() for read in own]
    timeline.sort(key=lambda pair: pair[0].executions[pair[1].row].end_ns)
    # The first op set the peak that it read if it still holds that much, or had to reserve it.
    may_be_loading = idle.held_bytes < idle.peak_bytes <= idle.reserved_before_bytes
    highest = idle.peak_bytes if may_be_loading else 0
    record, records = None, {}
    for run, (row, reading) in timeline:
        if reading.peak_bytes > highest:
            record, highest = _Record(run, row, reading.peak_bytes), reading.peak_bytes
        records[run] = record
    return records


def _count(
    run: Run, own: list[_Read], idle: Reading, record: _Record | None, shared: set[Run]
) -> ArenaCount:
    row, fullest = max(own, key=lambda read: read.reading.held_bytes)
    peak_bytes, doubt = fullest.held_bytes, None
    # Scratch space is gone when an op's counters are read, so only the peak shows it. A run on the
    # same shapes needs the same.
    if record and (record.run is run or _forms(record.run) == _forms(run)):
        peak_bytes, row = record.peak_bytes, record.row
        doubt = "shared" if record.run in shared else None
    elif peak_bytes + _BLUR_BYTES < own[-1].reading.peak_bytes:
        doubt = "hidden"
    if run in shared:
        doubt = doubt or "shared"
    planned = (0, 0) if doubt == "shared" else _planned_block(own, idle)
    # With other runs under way, any op may see the rise. So does the first, of a planned block.
    is_placed = doubt is None and (row != own[0].row or not planned[0])
    return ArenaCount(
        peak_bytes, row if is_placed else None, doubt, idle.held_before_bytes, *planned
    )


def _forms(run: Run) -> list[object]:
    def form(one: Execution) -> object:
        return one.name, one.listed_inputs, one.listed_outputs

    return list(map(form, run.executions))


def _planned_block(own: list[_Read], idle: Reading) -> tuple[int, int]:
    """The size of the block for the run's tensors, as asked for and as held, or zeros.

    From its second run on the same shapes, a session takes one such block before the first op.
    The job may still hold the results of the run before, which then look like part of the block.
    """
    first, last = own[0].reading, own[-1].reading
    asked = first.asked_before_bytes - idle.asked_before_bytes
    held = first.held_before_bytes - idle.held_before_bytes
    if asked <= _BLUR_BYTES:
        return 0, 0
    results = last.asked_bytes - first.asked_before_bytes
    if abs(held - _power_of_two(asked - _BLUR_BYTES)) <= _BLUR_BYTES:
        return asked, held
    if asked - results > _BLUR_BYTES:
        rounded = _power_of_two(asked - results - _BLUR_BYTES)
        if results - _BLUR_BYTES <= held - rounded <= 2 * results + _BLUR_BYTES:
            return asked - results, rounded
    return (asked, held) if held - asked <= _BLUR_BYTES else (0, 0)


def _power_of_two(size_bytes: int) -> int:
    return 1 << (size_bytes - 1).bit_length()
