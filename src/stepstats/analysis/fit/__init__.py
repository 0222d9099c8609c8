"""The memory peak at another size, from recordings at two or three. See docs/methods/fit.md."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import TypedDict

from stepstats.analysis.fit.kinds import Kind, kinds_of
from stepstats.analysis.measures.holders import Place, place
from stepstats.analysis.measures.reserved import CONTEXT_BYTES
from stepstats.errors import StepstatsError
from stepstats.trace import units
from stepstats.trace.model import Trace

MAX_SIZE = 2**40
# A peak is given only if it is within this share of both its bounds.
MAX_ERROR = 0.1
PLAN_ROUNDS = 2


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
    # The largest size that the plan with the lowest peak would fit, where one can be made.
    largest_with_plan: int | None
    # On CUDA: what the allocator would reserve at this size, and the room left for the context.
    reserved_bytes: int | None
    context_bytes: int | None
    allocator: str
    device: str
    baseline_known: bool
    inferred: list[str]
    unpaired_share: float
    recorded: list[Recorded]
    warnings: list[str]


def fit(
    traces: Mapping[int, Trace], *, at: int | None = None, memory_bytes: int | None = None
) -> Fit:
    """Predict the peak at size `at`, and the largest size whose peak fits in `memory_bytes`.

    `traces` holds the same steps at two or three sizes, such as batch sizes or sequence lengths.
    """
    check_sizes(traces, at)
    check_memory(memory_bytes)
    if at is None and memory_bytes is None:
        raise StepstatsError("give a size to predict (--at), a memory to fit in (--memory) or both")
    warnings = [warning for size in sorted(traces) for warning in traces[size].warnings]
    kinds = kinds_of({int(size): traces[size] for size in sorted(traces)}, warnings)
    last_size = int(max(traces))
    largest = largest_with_plan = None
    if memory_bytes is not None:
        largest = _largest(lambda size: _needed_bytes(kinds, size), memory_bytes, last_size)
        largest_with_plan = _largest_with_plan(kinds, memory_bytes, largest)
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
        and not worst.is_cached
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
        warnings.append(f"not even size 1 fits: it needs {units.size(_needed_bytes(kinds, 1))}")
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
        "largest_with_plan": largest_with_plan,
        "reserved_bytes": _needed_bytes(kinds, size) - CONTEXT_BYTES if worst.is_cached else None,
        "context_bytes": CONTEXT_BYTES if worst.is_cached else None,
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


def check_sizes(traces: Mapping[int, Trace], at: int | None) -> None:
    if len(traces) not in (2, 3):
        raise StepstatsError(f"this takes recordings at two or three sizes, not {len(traces)}")
    for size in (*traces, *([] if at is None else [at])):
        if not isinstance(size, Integral) or not 1 <= int(size) <= MAX_SIZE:
            raise StepstatsError(f"a size is a whole number from 1 to 2^40, not {size!r}")


def check_memory(memory_bytes: int | None) -> None:
    if memory_bytes is not None and not memory_bytes > 0:
        raise StepstatsError(f"the memory must be more than 0 bytes, not {memory_bytes}")


def _least_bytes(kinds: list[Kind], size: int) -> int:
    return max(kind.bounds(size).low_bytes for kind in kinds)


def _most_bytes(kinds: list[Kind], size: int) -> int:
    return max(kind.bounds(size).high_bytes for kind in kinds)


def _needed_bytes(kinds: list[Kind], size: int) -> int:
    return max(kind.needed_bytes(size) for kind in kinds)


def _largest(needed_bytes: Callable[[int], int], memory_bytes: int, near: int) -> int | None:
    """0 if not even size 1 fits, and None if every size does. The search begins at `near`."""
    fits, fails = 0, near
    while needed_bytes(fails) <= memory_bytes:
        if fails == MAX_SIZE:
            return None
        fits, fails = fails, min(4 * fails, MAX_SIZE)
    while fails - fits > 1:
        middle = (fits + fails) // 2
        if needed_bytes(middle) <= memory_bytes:
            fits = middle
        else:
            fails = middle
    return fits


def _largest_with_plan(kinds: list[Kind], memory_bytes: int, largest: int | None) -> int | None:
    # Plans are built on this package, so they cannot be imported before it.
    from stepstats.analysis.plan import subject

    last = kinds[0].recordings[-1]
    if largest is None or last.trace.calls.is_empty() or last.peak.inferred:
        return None
    # The plan with the lowest peak depends on the size, so it is made again at the size found.
    best = largest
    for _ in range(PLAN_ROUNDS):
        if (needed_bytes := subject.needs_of_lowest(kinds, best + 1)) is None:
            return None
        best = max(best, _largest(needed_bytes, memory_bytes, best + 1) or 0)
    return best


def _too_uncertain(kind: Kind, size: int) -> str:
    low_bytes, high_bytes = kind.bounds(size)
    return (
        f"at size {size:,} the peak can be anywhere from {units.size(low_bytes)} to "
        f"{units.size(high_bytes)}, because the allocator rounds its blocks up to powers of two "
        "and shows scratch space only as rounded; record larger sizes, such as a half and a "
        "quarter of that one, or pass --memory alone for a size that allows for the most"
    )
