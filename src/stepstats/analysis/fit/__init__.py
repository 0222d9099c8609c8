"""The memory peak at another size, from recordings at two or three. See docs/methods/fit.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TypedDict

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stepstats.analysis.fit import pairs
from stepstats.analysis.measures import peaks
from stepstats.analysis.measures.holders import Place, buffers_of, is_model_state, place
from stepstats.analysis.memory import NOT_RECORDED
from stepstats.errors import StepstatsError
from stepstats.trace import units
from stepstats.trace.buffers import Buffers
from stepstats.trace.model import Trace

Floats = NDArray[np.float64]

WARN_SHARE = 0.01
REFUSE_SHARE = 0.25
MAX_SIZE = 2**40


class Recorded(TypedDict):
    size: int
    rank: int
    step: int
    peak_bytes: int
    peak_op: Place | None


class Fit(TypedDict):
    size: int
    peak_bytes: int
    peak_op: Place | None
    peak_moved: bool
    memory_bytes: int | None
    largest: int | None
    allocator: str
    device: str
    baseline_known: bool
    inferred: list[str]
    unpaired_share: float
    recorded: list[Recorded]
    warnings: list[str]


@dataclass(frozen=True)
class _Recording:
    """One allocator in one step: its peak, and its buffers."""

    size: int
    trace: Trace
    peak: peaks.Peak
    buffers: pl.DataFrame


class _Replay:
    """The largest recording's allocations and frees, with each buffer's size as a curve."""

    def __init__(self, recordings: list[_Recording], known_bytes: Floats) -> None:
        self.reference = recordings[-1]
        buffers = self.reference.buffers
        self.recorded_bytes = known_bytes[-1]
        self.slope, self.curve = _curves(recordings, known_bytes)
        self.before = buffers["before"].to_numpy()
        events = Buffers.of(buffers.with_columns(id=pl.int_range(pl.len()))).events()
        self.rows = events["id"].to_numpy()
        self.signs = events["delta_bytes"].sign().to_numpy()

    def peak(self, size: int) -> tuple[int, int | None]:
        """The peak in bytes, and the op that reaches it: None if the step never rises."""
        distance = float(size - self.reference.size)
        extended = self.recorded_bytes + self.slope * distance + self.curve * distance**2
        sizes = np.maximum(extended, 0).round()
        levels = np.cumsum(np.append(sizes[self.before].sum(), sizes[self.rows] * self.signs))
        top = int(levels.argmax())
        op_id = self.reference.buffers["op_id"][int(self.rows[top - 1])] if top else None
        return int(levels[top]), op_id

    def largest(self, memory_bytes: int) -> int | None:
        """0 if not even size 1 fits, and None if every size does."""
        fits, fails = 0, MAX_SIZE
        if self.peak(fails)[0] <= memory_bytes:
            return None
        while fails - fits > 1:
            middle = (fits + fails) // 2
            fits, fails = (
                (middle, fails) if self.peak(middle)[0] <= memory_bytes else (fits, middle)
            )
        return fits


def fit(
    traces: Mapping[int, Trace], *, at: int | None = None, memory_bytes: int | None = None
) -> Fit:
    """Predict the peak at size `at`, and the largest size whose peak fits in `memory_bytes`.

    `traces` holds the same step at two or three sizes, such as batch sizes or sequence lengths.
    """
    _check_request(traces, at, memory_bytes)
    recordings = [_recording(int(size), traces[size]) for size in sorted(traces)]
    _check_alike(recordings)
    reference = recordings[-1]
    known_bytes, unpaired_share = _paired(recordings)
    replay = _Replay(recordings, known_bytes)
    largest = None if memory_bytes is None else replay.largest(memory_bytes)
    size = int(at or (reference.size if largest is None else max(largest, 1)))
    peak_bytes, op_id = replay.peak(size)

    warnings = [warning for recording in recordings for warning in recording.trace.warnings]
    warnings += _doubts(recordings, known_bytes, unpaired_share)
    if largest == 0:
        warnings.append(f"not even size 1 fits: it needs {units.size(replay.peak(1)[0])}")
    if replay.peak(MAX_SIZE)[0] == reference.peak.peak_bytes:
        warnings.append(
            "nothing grows with the size, so no size is the largest; "
            "check that the recordings were made at different sizes"
        )
    inferred = any(r.peak.inferred or r.peak.baseline_inferred for r in recordings)
    return {
        "size": size,
        "peak_bytes": peak_bytes,
        "peak_op": place(reference.trace, op_id),
        "peak_moved": op_id != reference.peak.op_id,
        "memory_bytes": memory_bytes,
        "largest": largest,
        "allocator": reference.peak.allocator,
        "device": reference.peak.device,
        "baseline_known": all(r.peak.baseline_known for r in recordings),
        "inferred": ["peak_bytes", "largest", "recorded"] if inferred else [],
        "unpaired_share": unpaired_share,
        "recorded": [
            {
                "size": r.size,
                "rank": r.peak.rank,
                "step": r.peak.step,
                "peak_bytes": r.peak.peak_bytes,
                "peak_op": place(r.trace, r.peak.op_id),
            }
            for r in recordings
        ],
        "warnings": list(dict.fromkeys(warnings)),
    }


def _check_request(traces: Mapping[int, Trace], at: int | None, memory_bytes: int | None) -> None:
    if len(traces) not in (2, 3):
        raise StepstatsError(f"fit takes recordings at two or three sizes, not {len(traces)}")
    for size in (*traces, *([] if at is None else [at])):
        if not isinstance(size, Integral) or not 1 <= int(size) <= MAX_SIZE:
            raise StepstatsError(f"a size is a whole number from 1 to 2^40, not {size!r}")
    if at is None and memory_bytes is None:
        raise StepstatsError("give a size to predict (--at), a memory to fit in (--memory) or both")
    if memory_bytes is not None and not memory_bytes > 0:
        raise StepstatsError(f"the memory must be more than 0 bytes, not {memory_bytes}")


def _recording(size: int, trace: Trace) -> _Recording:
    """The scarcest allocator, at its highest."""
    if len(trace.failures):
        raise StepstatsError(
            f"at size {size} the step ran out of memory, so part of it is missing; "
            "record a smaller size, or select a whole step with --step"
        )
    # Of steps with equal peaks the last is taken, since it is furthest from warming up.
    peak = peaks.scarcest(peaks.by_step(trace).sort(-pl.col("peak_bytes"), -pl.col("step"), "rank"))
    if peak is None:
        raise StepstatsError(f"at size {size}, {NOT_RECORDED}")
    buffers = pairs.described(trace, buffers_of(trace, peak.key))
    return _Recording(size, trace, peak, buffers)


def _check_alike(recordings: list[_Recording]) -> None:
    reference = recordings[-1]
    for other in recordings[:-1]:
        both, sizes = (other, reference), f"at sizes {other.size} and {reference.size}"
        names = [r.peak.allocator for r in both]
        if len({name.rstrip("0123456789") for name in names}) > 1:
            raise StepstatsError(f"the recordings {sizes} use different allocators: {names}")
        weights = [int(r.buffers.filter(category="parameter")["bytes"].sum()) for r in both]
        # A table of positions may grow with the sequence length, so a little is allowed.
        if 0 < min(weights) < 0.9 * max(weights):
            raise StepstatsError(
                f"the recordings {sizes} are of different models: their parameters take "
                f"{units.size(weights[0])} and {units.size(weights[1])}"
            )
        if reference.peak.peak_bytes < 0.9 * other.peak.peak_bytes:
            raise StepstatsError(
                f"the peak falls from {units.size(other.peak.peak_bytes)} to "
                f"{units.size(reference.peak.peak_bytes)} {sizes}; are the sizes swapped?"
            )


def _paired(recordings: list[_Recording]) -> tuple[Floats, float]:
    """The last recording's buffers in each recording (NaN if absent), and the unpaired share."""
    reference = recordings[-1]
    own_bytes = reference.buffers["bytes"].to_numpy().astype(np.float64)
    rows, share = [], 0.0
    for other in recordings[:-1]:
        found = pairs.partners(other.buffers, reference.buffers, reference.size / other.size)
        their_bytes = other.buffers["bytes"].to_numpy()
        rows.append(np.where(found >= 0, their_bytes[found], np.nan))
        for paired, whole in (
            (their_bytes[found[found >= 0]].sum(), their_bytes.sum()),
            (own_bytes[found >= 0].sum(), own_bytes.sum()),
        ):
            share = max(share, float((whole - paired) / max(whole, 1)))
    if share > REFUSE_SHARE:
        cause = _more_buffers(recordings) or "record the same step of the same model at each size"
        raise StepstatsError(
            f"the recordings do not pair: {share:.0%} of their bytes have no partner; {cause}"
        )
    return np.array([*rows, own_bytes]), share


def _curves(recordings: list[_Recording], known_bytes: Floats) -> tuple[Floats, Floats]:
    """Each buffer's growth from the largest size: bytes per unit, and per unit squared."""
    *smaller, size = (recording.size for recording in recordings)
    own = known_bytes[-1]
    rounding = _rounding_bytes(recordings)
    slopes = [
        (own - row) / (size - other) for other, row in zip(smaller, known_bytes, strict=False)
    ]
    slope = np.where(np.isnan(slopes[-1]), slopes[0], slopes[-1])
    # A slope would magnify the allocator's rounding. So a buffer that is proportional to the size
    # but for that rounding is taken to be exactly so.
    through_zero = np.outer([*smaller, size], own / size)
    proportional = (np.abs(known_bytes - through_zero) < rounding).all(axis=0) & (slope > 0)
    curve = np.zeros_like(own)
    if len(smaller) == 2:
        bend = (slopes[1] - slopes[0]) / (smaller[1] - smaller[0])
        sag_bytes = bend * (smaller[1] - smaller[0]) * (size - smaller[1])
        # A buffer that kept its size and then jumped is a workspace, and is not given a curve.
        rising = known_bytes[1] > known_bytes[0]
        curve = np.where((sag_bytes >= rounding) & rising & ~proportional, bend, 0)
        slope = slope + curve * (size - smaller[1])
    fixed = recordings[-1].buffers.select(is_model_state).to_series().to_numpy()
    guess = np.where(fixed, 0, own / size)
    slope = np.where(np.isnan(slope), guess, np.where(proportional, own / size, slope))
    return np.maximum(slope, 0), curve


def _rounding_bytes(recordings: list[_Recording]) -> int:
    """The multiple that the allocator rounds up to, as far as its sizes show."""
    made = pl.concat(r.buffers.filter(~pl.col("before"))["bytes"] for r in recordings)
    return int(np.gcd.reduce(made.to_numpy(), initial=pairs.ROUNDING_BYTES))


def _more_buffers(recordings: list[_Recording]) -> str | None:
    fewer, more = (len(recordings[i].buffers.filter(~pl.col("before"))) for i in (0, -1))
    if more <= 1.1 * fewer + 4:
        return None
    return (
        f"the number of buffers rises from {fewer:,} to {more:,}, as in a loop over the size, "
        "and fit extends only their sizes"
    )


def _doubts(recordings: list[_Recording], known_bytes: Floats, unpaired_share: float) -> list[str]:
    doubts = []
    if unknown := [str(r.size) for r in recordings if not r.peak.baseline_known]:
        doubts.append(
            f"what was held before the step is not known at size {' and '.join(unknown)}, so the "
            "peak is a lower bound and the largest size an upper bound; `stepstats record` has it"
        )
    more_buffers = _more_buffers(recordings)
    if unpaired_share > WARN_SHARE or (more_buffers and unpaired_share):
        cause = more_buffers or "those are taken to grow in proportion to the size"
        doubts.append(f"{unpaired_share:.1%} of the bytes have no partner; {cause}")
    if len(recordings) == 2:
        small, large = known_bytes
        ratio = recordings[1].size / recordings[0].size
        steep = large > 1.1 * ratio * small + _rounding_bytes(recordings)
        if (share := large[steep].sum() / max(large.sum(), 1)) > WARN_SHARE:
            doubts.append(
                f"{share:.0%} of the bytes grow faster than the size, so at larger sizes the peak "
                "will be higher than predicted; a third recording allows quadratic growth"
            )
    return doubts
