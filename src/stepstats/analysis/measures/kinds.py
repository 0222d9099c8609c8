"""Keeping kinds of step apart: a total leaves out steps that compile, and a mean has one kind."""

from stepstats.analysis.measures.step_times import StepKind, StepTimes
from stepstats.trace import units
from stepstats.trace.model import Trace, with_steps
from stepstats.trace.schema import step_kind


def listed(trace: Trace) -> list[StepKind]:
    """The kinds, main one first, or an empty list if there are not several."""
    if trace.steps.select(step_kind.n_unique()).item() < 2:
        return []
    found = StepTimes(trace).kinds
    return found if len(found) > 1 else []


def main(trace: Trace) -> tuple[Trace, list[str]]:
    """The steps of the kind that takes most of the time, and a note if that leaves any out."""
    if not (found := listed(trace)):
        return trace, []
    first, *others = (one["kind"] for one in found)
    note = f"these are the {first} steps; --kind chooses {' or '.join(others)}"
    return trace.select(kind=first), [note]


def without_compiling(trace: Trace) -> tuple[Trace, list[str]]:
    """The steps that did not compile, unless all did, and a note if that leaves any out."""
    others = trace.steps.filter(step_kind != "compile")
    if len(others) in (0, len(trace.steps)):
        return trace, []
    count = trace.steps.filter(kind="compile")["step"].n_unique()
    note = f"times leave out {units.count(count, 'step')} that compiled; --kind compile has those"
    return with_steps(trace, others), [note]
