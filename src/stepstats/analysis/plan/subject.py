"""Which step a plan is made for: one that was recorded, or the same at another size."""

from collections.abc import Callable, Mapping

import polars as pl

from stepstats.analysis.fit import kinds as sized
from stepstats.analysis.measures import peaks
from stepstats.analysis.plan.planner import Planner
from stepstats.analysis.plan.step import Step
from stepstats.errors import StepstatsError
from stepstats.trace import units
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, step_kind

_RECORD = "record a PyTorch training job with `stepstats record -o DIR -- python train.py`"
_NO_TRAINING = (
    "no step has a backward pass, and a plan changes what training keeps for that; "
    f"{_RECORD}, or for inference see `stepstats fit`"
)


def recorded(trace: Trace, warnings: list[str]) -> Planner:
    """For the training step with the highest peak."""
    _check(trace)
    rows = peaks.by_step(trace).join(trace.steps.select(*STEP_KEY, step_kind), on=STEP_KEY)
    own = rows.join(_training_steps(trace), on=STEP_KEY, how="semi")
    usual = own.filter(pl.col("kind") != "compile")
    # Of steps with equal peaks the last is taken, since it is furthest from warming up.
    own = (usual if len(usual) else own).sort(-pl.col("peak_bytes"), -pl.col("step"), "rank")
    if (peak := peaks.scarcest(own.drop("kind"))) is None:
        raise StepstatsError(_NO_TRAINING)
    _check_peak(peak, warnings)
    others = rows.join(_training_steps(trace), on=STEP_KEY, how="anti").filter(
        rank=peak.rank, allocator=peak.allocator, device=peak.device
    )
    if trace.steps["rank"].n_unique() > 1:
        warnings.append(
            f"this is for rank {peak.rank}, whose peak is highest; --rank picks another"
        )
    return Planner(Step(trace, peak), max(others["peak_bytes"], default=0))


def at_size(traces: Mapping[int, Trace], size: int, warnings: list[str]) -> Planner:
    for trace in traces.values():
        _check(trace)
    kinds = sized.kinds_of({int(n): traces[n] for n in sorted(traces)}, warnings)
    if (main := _main(kinds, size)) is None:
        raise StepstatsError(_NO_TRAINING)
    _check_peak(main.recordings[-1].peak, warnings)
    warnings += [doubt for kind in kinds for doubt in kind.replay.doubts]
    return _planner(kinds, main, size)


def needs_of_lowest(kinds: list[sized.Kind], size: int) -> Callable[[int], int] | None:
    """What the lowest plan for one size needs at any size. None if no kind of step trains."""
    if (main := _main(kinds, size)) is None:
        return None
    planner = _planner([main], main, size)

    def needed_bytes(other_size: int) -> int:
        blocks = planner.replay.resized(main.replay.sizes(other_size)).blocks(planner.lowest)
        others = (kind.needed_bytes(other_size) for kind in kinds if not _trains(kind))
        return max(planner.needed_bytes(blocks), *others, 0)

    return needed_bytes


def _trains(kind: sized.Kind) -> bool:
    last = kind.recordings[-1]
    return len(_training_steps(last.trace).filter(rank=last.peak.rank, step=last.peak.step)) > 0


def _main(kinds: list[sized.Kind], size: int) -> sized.Kind | None:
    return max(filter(_trains, kinds), key=lambda kind: kind.peak_bytes(size), default=None)


def _planner(kinds: list[sized.Kind], main: sized.Kind, size: int) -> Planner:
    last = main.recordings[-1]
    step = Step(last.trace, last.peak, main.replay.sizes(size), scale=size / last.size)
    others = (kind.bounds(size).high_bytes for kind in kinds if not _trains(kind))
    return Planner(step, max(others, default=0))


def _training_steps(trace: Trace) -> pl.DataFrame:
    return trace.ops.lazy().filter(phase="backward").select(STEP_KEY).unique().collect()


def _check(trace: Trace) -> None:
    if len(trace.failures):
        raise StepstatsError(
            "a step ran out of memory, so part of it is missing; record the job at two sizes that "
            "fit, and plan for the real one, as in `stepstats plan 2=runs/2 4=runs/4 --at 32`"
        )
    if not len(trace._buffers.rows):
        raise StepstatsError(f"the trace does not say when tensors are made and freed; {_RECORD}")
    if trace.ops.is_empty():
        raise StepstatsError(f"the trace has no ops, so no change has a cost; {_RECORD}")


def _check_peak(peak: peaks.Peak, warnings: list[str]) -> None:
    if peak.inferred:
        raise StepstatsError(
            "this trace's memory is inferred, and a plan needs lifetimes that were measured; "
            f"{_RECORD}, or a TensorFlow Session"
        )
    if peak.is_lower_bound:
        warnings.append(
            "what was held before the step is not known, so each peak is a lower bound, and the "
            f"real one is over {units.size(peak.peak_bytes)}"
        )
