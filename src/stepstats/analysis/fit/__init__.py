"""The memory peak at another size, from recordings at two or three. See docs/methods/fit.md."""

from collections.abc import Mapping
from numbers import Integral
from typing import TypedDict

import polars as pl

from stepstats.analysis.fit import counters, pairs
from stepstats.analysis.fit.replay import Recording, Replay
from stepstats.analysis.measures import peaks
from stepstats.analysis.measures.holders import Place, buffers_of, place
from stepstats.analysis.memory import NOT_RECORDED
from stepstats.errors import StepstatsError
from stepstats.trace import units
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, step_kind

MAX_SIZE = 2**40
# A peak is given only if it is within this share of both its bounds.
MAX_ERROR = 0.1
_DOUBTS = {
    "shared": "other calls ran at the same time and the runtime's counter includes them, so one "
    "call's peak is unknown; record with one call at a time",
    "hidden": "the runtime's counter had a higher peak before the step, from loading or a larger "
    "call, which hides the step's scratch space; record a larger size, with no larger call before",
}


class Recorded(TypedDict):
    size: int
    rank: int
    step: int
    peak_bytes: int
    peak_op: Place | None


class KindPeak(TypedDict):
    kind: str
    peak_bytes: int


class Fit(TypedDict):
    size: int
    peak_bytes: int
    # The least and the most that the peak can be, which differ where an arena rounds its blocks.
    low_bytes: int
    high_bytes: int
    peak_op: Place | None
    peak_moved: bool
    # The kind of step that has that peak, and each kind's at that size, highest first.
    kind: str
    kinds: list[KindPeak]
    memory_bytes: int | None
    largest: int | None
    allocator: str
    device: str
    baseline_known: bool
    inferred: list[str]
    unpaired_share: float
    recorded: list[Recorded]
    warnings: list[str]


class _Kind:
    """One kind of step, in each recording."""

    def __init__(self, name: str, recordings: list[Recording]) -> None:
        self.name, self.recordings = name, recordings
        self.replay = Replay(recordings)

    def bounds(self, size: int) -> counters.Bounds:
        return counters.bounds(self.recordings, self.replay, size)

    def peak_bytes(self, size: int) -> int:
        """The figure that is off from both bounds by the same share."""
        low, high = self.bounds(size)
        return 2 * low * high // max(low + high, 1)


def fit(
    traces: Mapping[int, Trace], *, at: int | None = None, memory_bytes: int | None = None
) -> Fit:
    """Predict the peak at size `at`, and the largest size whose peak fits in `memory_bytes`.

    `traces` holds the same steps at two or three sizes, such as batch sizes or sequence lengths.
    """
    _check_request(traces, at, memory_bytes)
    warnings = [warning for size in sorted(traces) for warning in traces[size].warnings]
    kinds = _kinds({int(size): traces[size] for size in sorted(traces)}, warnings)
    last_size = int(max(traces))
    largest = None if memory_bytes is None else _largest(kinds, memory_bytes)
    size = int(at or (last_size if largest is None else max(largest, 1)))
    kinds.sort(key=lambda kind: -kind.bounds(size).high_bytes)
    worst = kinds[0]
    recordings, reference = worst.recordings, worst.recordings[-1]
    (low_bytes, high_bytes), peak_bytes = worst.bounds(size), worst.peak_bytes(size)
    if peak_bytes > (1 + MAX_ERROR) * low_bytes:
        if at is not None:
            raise StepstatsError(_too_uncertain(worst, size))
        peak_bytes = high_bytes
    if (
        largest
        and memory_bytes
        and _least_bytes(kinds, largest + largest // 10 + 1) <= memory_bytes
    ):
        warnings.append(
            "the allocator's rounding is not known at every size, so the largest size allows for "
            "the most that it can be; a larger one may fit too"
        )
    op_id = worst.replay.peak(size)[1]
    has_moved = op_id != worst.replay.peak(last_size)[1]
    if reference.peak.unexplained_bytes:
        # The buffers do not say where a counter's peak will be.
        op_id, has_moved = reference.peak.op_id, False

    for kind in kinds:
        prefix = f"in {kind.name} steps, " if len(kinds) > 1 else ""
        warnings += [prefix + doubt for doubt in kind.replay.doubts]
    if largest == 0:
        warnings.append(f"not even size 1 fits: it needs {units.size(_most_bytes(kinds, 1))}")
    if _most_bytes(kinds, MAX_SIZE) <= _most_bytes(kinds, last_size):
        warnings.append(
            "nothing grows with the size, so no size is the largest; "
            "check that the recordings were made at different sizes"
        )
    if guessed := [str(r.size) for r in recordings if r.peak.inferred and not r.peak.counted]:
        warnings.append(
            f"this rests on an estimate: at size {' and '.join(guessed)}, lifetimes are inferred "
            "and no counter of the runtime's gave the whole peak, so scratch space may be missing"
        )
    is_estimate = any(r.peak.is_estimate for r in recordings)
    # A counter's peak is measured, but how it grows is partly inferred.
    is_counted = any(r.peak.counted for r in recordings)
    return {
        "size": size,
        "peak_bytes": peak_bytes,
        "low_bytes": low_bytes,
        "high_bytes": high_bytes,
        "peak_op": place(reference.trace, op_id),
        "peak_moved": has_moved,
        "kind": worst.name,
        "kinds": [
            {
                "kind": kind.name,
                "peak_bytes": peak_bytes if kind is worst else kind.peak_bytes(size),
            }
            for kind in kinds
        ],
        "memory_bytes": memory_bytes,
        "largest": largest,
        "allocator": reference.peak.allocator,
        "device": reference.peak.device,
        "baseline_known": not any(r.peak.is_lower_bound for r in recordings),
        "inferred": ["peak_bytes", "largest"] * (is_estimate or is_counted)
        + ["recorded"] * is_estimate,
        "unpaired_share": worst.replay.unpaired_share,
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


def _kinds(traces: dict[int, Trace], warnings: list[str]) -> list[_Kind]:
    """Each kind of step that all the recordings have."""
    found = {size: _recordings(size, trace) for size, trace in traces.items()}
    names = sorted({name for by_kind in found.values() for name in by_kind})
    shared = [name for name in names if all(name in by_kind for by_kind in found.values())]
    if not shared and all(len(by_kind) == 1 for by_kind in found.values()) and "other" in names:
        # One recording may know the kind of its steps where another does not.
        return [_Kind("other", [one for by_kind in found.values() for one in by_kind.values()])]
    if not shared:
        listed = "; ".join(f"{', '.join(by_kind)} at size {n}" for n, by_kind in found.items())
        raise StepstatsError(f"the recordings share no kind of step: {listed}")
    warnings += [
        f"not every recording has {name} steps, so those are left out, and may need more memory"
        for name in names
        if name not in shared
    ]
    kinds = []
    for name in shared:
        try:
            kinds.append(_Kind(name, [by_kind[name] for by_kind in found.values()]))
        except StepstatsError as error:
            if len(shared) == 1:
                raise
            raise StepstatsError(f"in {name} steps, {error}; --kind chooses another kind") from None
    return kinds


def _recordings(size: int, trace: Trace) -> dict[str, Recording]:
    """By kind of step, the scarcest allocator at its highest."""
    if len(trace.failures):
        raise StepstatsError(
            f"at size {size} the step ran out of memory, so part of it is missing; "
            "record a smaller size, or select a whole step with --step"
        )
    rows = peaks.by_step(trace).join(trace.steps.select(*STEP_KEY, step_kind), on=STEP_KEY)
    if rows.is_empty():
        raise StepstatsError(f"at size {size}, {NOT_RECORDED}")
    if (rows["kind"] != "compile").any():
        rows = rows.filter(pl.col("kind") != "compile")
    # Of steps with equal peaks the last is taken, since it is furthest from warming up.
    is_shared = pl.col("counter_doubt").eq_missing("shared")
    rows = rows.sort(is_shared, ~pl.col("counted"), -pl.col("peak_bytes"), -pl.col("step"), "rank")
    found = {}
    for (kind,), own in rows.partition_by("kind", as_dict=True, include_key=False).items():
        peak = peaks.scarcest(own)
        assert peak is not None
        if peak.counter_doubt in _DOUBTS:
            raise StepstatsError(f"at size {size}, {_DOUBTS[peak.counter_doubt]}")
        buffers = pairs.described(trace, buffers_of(trace, peak.key))
        found[str(kind)] = Recording(size, trace, peak, buffers)
    return found


def _least_bytes(kinds: list[_Kind], size: int) -> int:
    return max(kind.bounds(size).low_bytes for kind in kinds)


def _most_bytes(kinds: list[_Kind], size: int) -> int:
    return max(kind.bounds(size).high_bytes for kind in kinds)


def _largest(kinds: list[_Kind], memory_bytes: int) -> int | None:
    """0 if not even size 1 fits, and None if every size does."""
    fits, fails = 0, MAX_SIZE
    if _most_bytes(kinds, fails) <= memory_bytes:
        return None
    while fails - fits > 1:
        middle = (fits + fails) // 2
        if _most_bytes(kinds, middle) <= memory_bytes:
            fits = middle
        else:
            fails = middle
    return fits


def _too_uncertain(kind: _Kind, size: int) -> str:
    low_bytes, high_bytes = kind.bounds(size)
    return (
        f"at size {size:,} the peak can be anywhere from {units.size(low_bytes)} to "
        f"{units.size(high_bytes)}, because the allocator rounds its blocks up to powers of two "
        "and shows scratch space only as rounded; record larger sizes, such as a half and a "
        "quarter of that one, or pass --memory alone for a size that allows for the most"
    )
