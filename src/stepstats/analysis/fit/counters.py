"""Where lifetimes are inferred: a counter's peak at another size, from its recorded peaks."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from stepstats.analysis.fit.replay import Recording, Replay

MIB = 1 << 20
# An arena takes regions whose sizes are powers of two, from this size up. It hands out a region
# whole, unless that would waste at least half of it, or at least MAX_WASTE_BYTES.
FIRST_REGION_BYTES, MAX_WASTE_BYTES = MIB, 128 * MIB
# Less than this shares regions with others, and is not yet rounded as it will be at larger sizes.
SETTLED_BYTES = 4 * MIB
# How many large blocks a step is taken to hold at its peak, beside the planned one.
UNPLANNED_BLOCKS = 4
LITTLE_SHARE = 0.07


class Bounds(NamedTuple):
    low_bytes: int
    high_bytes: int


def bounds(recordings: list[Recording], replay: Replay, size: int) -> Bounds:
    """The least and the most that the peak can be. They differ only for an arena."""
    if all(r.peak.counted and r.peak.planned_bytes is not None for r in recordings):
        return _of_arena(recordings, replay, size)
    # A recording whose counter said nothing does not show that nothing was missed.
    missed = [
        (r.size, r.peak.peak_bytes - r.peak.buffers_peak_bytes)
        for r in recordings
        if r.peak.counted or r.peak.unexplained_bytes
    ]
    peak_bytes = replay.peak(size)[0] + (round(_extended(missed, size)) if missed else 0)
    peak_bytes = max(peak_bytes, replay.baseline_bytes(size))
    return Bounds(peak_bytes, peak_bytes)


def _extended(points: Sequence[tuple[int, float]], size: float) -> float:
    """Along a line through the last two points, or a parabola if three bend upwards."""
    last_size, last = points[-1]
    if len(points) == 1:
        return last * size / last_size
    slopes = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(points)]
    if slopes[-1] * last <= 0:
        return last  # What shrank keeps its last size.
    bend = (slopes[-1] - slopes[0]) / (last_size - points[0][0]) if slopes[0] > 0 else 0
    return last + (size - last_size) * (slopes[-1] + max(bend, 0) * (size - points[-2][0]))


def _of_arena(recordings: list[Recording], replay: Replay, size: int) -> Bounds:
    last = recordings[-1]
    if own := next((r for r in recordings if r.size == size), None):
        return Bounds(own.peak.peak_bytes, own.peak.peak_bytes)
    in_arena = (last.peak.planned_held_bytes or 0) + (last.peak.unplanned_bytes or 0)
    feeds_rise = replay.baseline_bytes(size) - replay.baseline_bytes(last.size)
    outside = last.peak.peak_bytes - in_arena + feeds_rise
    parts = _planned(recordings, size), _unplanned(recordings, replay, size)
    return Bounds(*(outside + round(sum(ends)) for ends in zip(*parts, strict=True)))


def _planned(recordings: list[Recording], size: int) -> tuple[float, float]:
    """The one block for a run's tensors. Its size is known as asked for, so it can be rounded."""
    last = recordings[-1].peak
    if not last.planned_bytes:
        return 0, 0
    points = [(r.size, r.peak.planned_bytes) for r in recordings if r.peak.planned_bytes]
    return _rounded(_extended(points, size), last.planned_bytes, last.planned_held_bytes or 0)


def _rounded(asked: float, was_asked: float, was_held: float) -> tuple[float, float]:
    """The least and the most that a block takes, given what it took in a recording."""
    region = _region(asked)
    if asked <= FIRST_REGION_BYTES / 2 or region - asked >= MAX_WASTE_BYTES:
        return asked, asked
    # Only a block that had a region to itself shows that there is no larger one to cut it from.
    had_region = was_held >= _region(0.99 * was_asked)
    return region if had_region and asked > was_asked else asked, region


def _unplanned(recordings: list[Recording], replay: Replay, size: int) -> tuple[float, float]:
    """Results and scratch space, which are known only as rounded.

    Twice the size needs regions of twice the size, so rounding is the same at each doubling.
    """
    # What is unplanned in a recording that has no planned block is not the same thing.
    last = recordings[-1]
    alike = [r for r in recordings if bool(r.peak.planned_bytes) == bool(last.peak.planned_bytes)]
    points = [(r.size, float(r.peak.unplanned_bytes or 0)) for r in alike]
    doubled = [point for point in points if math.log2(last.size / point[0]).is_integer()]

    def ends(at: float) -> tuple[float, float]:
        return _range_of(doubled, at, replay_growth(at))

    def replay_growth(at: float) -> float:
        rises = (replay.peak(n)[0] - replay.baseline_bytes(n) for n in (math.ceil(at), last.size))
        return next(rises) / max(next(rises), 1)

    low, high = ends(size)
    if high <= FIRST_REGION_BYTES / 2:
        exact = _extended(points, size)
        return exact, exact
    results, were = replay.result_bytes(size), replay.result_bytes(last.size)
    for were_held in (_region(were), were):
        if 0 <= (rest := points[-1][1] - were_held) <= LITTLE_SHARE * were_held:
            # It is all but one block, whose size is known. A larger one's region could hold it.
            is_largest = 2 * were_held > (last.peak.planned_held_bytes or 0)
            least, most = _rounded(results, were, were_held * is_largest)
            return least, most + rest * size / last.size
    most = high + UNPLANNED_BLOCKS * MAX_WASTE_BYTES
    if points[-1][1] < SETTLED_BYTES:
        return max(low / 2, results), min(2 * high, most)
    doublings = math.log2(size / last.size)
    low = ends(last.size * 2 ** math.floor(doublings))[0]
    high = ends(last.size * 2 ** math.ceil(doublings))[1]
    # A large block is no longer rounded.
    low = low / 2 if high > 2 * MAX_WASTE_BYTES else low
    return min(max(low, results), high), min(high, most)


def _range_of(
    points: list[tuple[int, float]], size: float, buffers_growth: float
) -> tuple[float, float]:
    """`points` are doublings apart. `buffers_growth` is that of the inferred buffers."""
    last_size, last = points[-1]
    proportional = last * size / last_size
    if len(points) == 1:
        return min(last, proportional), max(proportional, last * buffers_growth)
    before_size, before = points[-2]
    if last == before:
        return last, last
    if last / last_size > 1.5 * before / before_size:
        # It grows faster than the size, and two points cannot show how much faster.
        curved = _extended(points, size) if len(points) == 3 else proportional * size / last_size
        ends = curved, curved if len(points) == 3 else proportional
        return min(ends), max(ends)
    # Rounding that differs between the recordings can differ again, in either direction.
    spread = abs(_extended(points[-2:], size) - proportional)
    return max(proportional - spread, 0), proportional + spread


def _region(size_bytes: float) -> int:
    return max(1 << (math.ceil(size_bytes) - 1).bit_length(), FIRST_REGION_BYTES)
