"""The steps of a jitted function: the profiler's events, joined to the compiled program."""

from collections.abc import Iterator
from functools import lru_cache

import msgspec
import polars as pl

from stepstats.capture.jax import observed
from stepstats.capture.window import Step
from stepstats.dialects.tables import interpreted_trace
from stepstats.errors import StepstatsError
from stepstats.formats.raw.jax import buffers, failure, timeline
from stepstats.formats.raw.jax.program import Program
from stepstats.formats.raw.sidecar import Built, RawWindow
from stepstats.formats.xspace import planes
from stepstats.trace.model import Trace

# A Recorder builds each step by itself, and nearly always from the same program.
_program_from = lru_cache(maxsize=1)(Program)


def build(window: RawWindow) -> Iterator[Built]:
    steps = msgspec.convert(window.observed["steps"], dict[int, observed.JaxStep], str_keys=True)
    facts = msgspec.convert(window.observed["programs"], list[observed.ProgramFacts])
    programs = [_program(window, position, each) for position, each in enumerate(facts)]
    profile = None
    for step in window.steps:
        position, failed = steps[step.number]
        program = None if position is None else programs[position]
        if step.error and failed:
            yield Built(step, failure.to_trace(step.error, program, failed))
            continue
        assert program is not None
        profile = profile or planes.decode((window.folder / observed.PROFILE_FILE).read_bytes())
        built = Built(step, _trace(step, profile, program, _span_ns(step, window.watched)))
        if window.plan.record_partition_graphs:
            built.message.function_graphs.append(program.graphs)
        yield built


def _program(window: RawWindow, position: int, facts: observed.ProgramFacts) -> Program:
    parts = (observed.OPTIMISED, observed.ASSIGNMENT, observed.ORIGINAL)
    files = [window.folder / observed.program_file(position, part) for part in parts]
    optional = [file.read_bytes() if file.exists() else b"" for file in files[1:]]
    return _program_from(facts, window.working_folder, files[0].read_bytes(), *optional)


def _span_ns(step: Step, watched: list[Step]) -> tuple[int, int]:
    """The step's share of the profile, which only its neighbours limit."""
    first_ns, last_ns = timeline.WHOLE_PROFILE
    later_ns = (other.start_ns for other in watched if other.start_ns > step.start_ns)
    return first_ns if step == watched[0] else step.start_ns, min(later_ns, default=last_ns)


def _trace(step: Step, profile: planes.Planes, program: Program, span_ns: tuple[int, int]) -> Trace:
    if reason := timeline.why_unusable(profile, program):
        raise StepstatsError(reason)
    ops, warnings = timeline.to_ops(profile, program, span_ns), list(profile.warnings)
    if ops.is_empty() and program.does_work:
        raise StepstatsError("JAX's profiler saw none of the program's ops")
    if unknown := ops["instruction"].null_count():
        warnings.append(f"{unknown} ops are not in the compiled program, and have only times")
    if ops.is_empty():
        warnings.append("the call ran no ops")
    steps = pl.DataFrame({"start_ns": [step.start_ns], "end_ns": [step.end_ns]})
    return interpreted_trace(
        "jax", warnings, steps=steps, ops=ops, **buffers.to_tables(ops, program)
    )
