"""What is known of a call that ran out of memory. XLA itself says only how much it asked for."""

import re
from typing import Any

import jax

from stepstats.messages._schema.hlo_pb2 import HloValue
from stepstats.recorders.jax.buffers import Row, allocators, home, table
from stepstats.recorders.jax.hlo import arrays
from stepstats.recorders.jax.program import Program, device_name
from stepstats.trace import units
from stepstats.trace.model import Trace, make_trace

LISTED_TEMPORARIES = 5


def to_trace(message: str, program: Program | None, of_the_call: Any) -> Trace:
    """`program` is None if it could not be compiled. `of_the_call` is its arguments and result."""
    device = program.devices[0] if program else device_name(jax.local_devices()[0])
    held = _other_arrays(device, of_the_call if program else ())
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


def _other_arrays(device: str, of_the_call: Any) -> list[Row]:
    def buffers(values: Any) -> dict[int, Any]:
        found = {}
        for array in values:
            try:
                for shard in array.addressable_shards:
                    if device_name(shard.device) == device:
                        found[shard.data.unsafe_buffer_pointer()] = shard.data
            except (AttributeError, RuntimeError):
                continue  # Not an array, or one with no memory: donated, or the failed result.
        return found

    passed = buffers(jax.tree.leaves(of_the_call))
    return [
        {**home(device), "bytes": a.nbytes, "label": f"{a.dtype}{list(a.shape)}, not an argument"}
        for address, a in buffers(jax.live_arrays(device.split(":")[0].lower())).items()
        if address not in passed
    ]


def _plan(program: Program) -> list[str]:
    sizes = program.sizes
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    lines = [
        "XLA names no op: it asks for a call's memory before any runs. It planned "
        f"{units.size(sizes.argument_size_in_bytes)} of arguments, {units.size(results)} of "
        f"new results and one block of {units.size(sizes.temp_size_in_bytes)} for temporaries"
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
