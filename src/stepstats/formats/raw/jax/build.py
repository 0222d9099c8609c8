"""The steps of a jitted function: the profiler's events, joined to the compiled program."""

from collections.abc import Iterator
from functools import lru_cache

import msgspec
import polars as pl

from stepstats.capture.jax import observed
from stepstats.capture.window import Step
from stepstats.formats.raw.jax import buffers, failure, timeline
from stepstats.formats.raw.jax.program import Program
from stepstats.formats.raw.sidecar import Built, RawWindow
from stepstats.formats.xspace import planes
from stepstats.trace.model import Trace, make_trace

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
        later_ns = (other.start_ns for other in window.watched if other.start_ns > step.start_ns)
        ops = timeline.to_ops(profile, program, min(later_ns, default=None))
        built = Built(step, _trace(step, ops, program, list(profile.warnings)))
        if window.plan.record_partition_graphs:
            built.message.function_graphs.append(program.graphs)
        yield built


def _program(window: RawWindow, position: int, facts: observed.ProgramFacts) -> Program:
    parts = (observed.OPTIMISED, observed.ASSIGNMENT, observed.ORIGINAL)
    files = [window.folder / observed.program_file(position, part) for part in parts]
    optional = [file.read_bytes() if file.exists() else b"" for file in files[1:]]
    return _program_from(facts, window.working_folder, files[0].read_bytes(), *optional)


def _trace(step: Step, ops: pl.DataFrame, program: Program, warnings: list[str]) -> Trace:
    if unknown := ops["instruction"].null_count():
        warnings.append(f"{unknown} ops are not in the compiled program, and have only times")
    if ops.is_empty():
        warnings.append("the call ran no ops")
    steps = pl.DataFrame({"start_ns": [step.start_ns], "end_ns": [step.end_ns]})
    return make_trace("jax", warnings, steps=steps, ops=ops, **buffers.to_tables(ops, program))
