"""What is known of a call that ran out of memory. XLA itself says only how much it asked for."""

import re

from stepstats.capture.jax.observed import Failure
from stepstats.dialects.xla.hlo import arrays
from stepstats.formats.raw.jax.buffers import allocators, home, table
from stepstats.formats.raw.jax.program import Program
from stepstats.messages._schema.hlo_pb2 import HloValue
from stepstats.trace import units
from stepstats.trace.making import make_trace
from stepstats.trace.model import Trace

LISTED_TEMPORARIES = 5


def to_trace(message: str, program: Program | None, failed: Failure) -> Trace:
    """`program` is None if it could not be compiled."""
    device = failed.device
    held = [
        {**home(device), "bytes": a.size_bytes, "label": f"{a.dtype}{a.shape}, not an argument"}
        for a in failed.arrays
    ]
    tables = {}
    if program:
        held += [{**home(device), **each._asdict()} for each in program.arguments().values()]
        tables["allocators"] = allocators(program).head(1)
    failure = {**home(device), "requested_bytes": _requested_bytes(message), "message": message}
    return make_trace(
        "jax",
        _plan(program) if program else ["the function was not compiled, so XLA has no plan for it"],
        allocations=table("allocations", held),
        failures=table("failures", [failure]),
        **tables,
    )


def _requested_bytes(message: str) -> int | None:
    if exact := re.search(r"(\d+) ?(bytes|B)\b", message):
        return int(exact[1])
    rounded = re.search(r"allocat\w+ ([\d.]+) ?([KMGT])iB", message)
    return round(float(rounded[1]) * 1024 ** (1 + "KMGT".index(rounded[2]))) if rounded else None


def _plan(program: Program) -> list[str]:
    sizes = program.planned
    results = sizes.output_bytes - sizes.alias_bytes
    lines = [
        "XLA names no op: it asks for a call's memory before any runs. It planned "
        f"{units.size(sizes.argument_bytes)} of arguments, {units.size(results)} of "
        f"new results and one block of {units.size(sizes.temporary_bytes)} for temporaries"
    ]
    # Values that take turns in one place need it only once.
    largest: dict[tuple[int, int], HloValue] = {}
    for value in sorted(program.assignment.values, key=lambda value: -value.size):
        place, id_ = program.slices.get(value.id), value.defined_at.instruction_id
        if place and id_ in program.origins and not program.blocks[place.block].is_argument:
            largest.setdefault((place.block, place.offset), value)
    for value in list(largest.values())[:LISTED_TEMPORARIES]:
        instruction = program.module.instructions[value.defined_at.instruction_id]
        origin, path = program.origins[instruction.id], tuple(value.defined_at.shape_index)
        for array in arrays(instruction.shape):
            if array.path == path:
                where = ", ".join(filter(None, [origin.op, origin.module, origin.line]))
                lines.append(
                    f"planned: {units.size(value.size)} for {instruction.name}, "
                    f"{array.dtype}{array.shape} ({where})"
                )
    return lines
