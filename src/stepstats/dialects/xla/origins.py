"""Where each instruction came from: its type, module, phase and source line.

JAX gives a name such as 'jit(step)/transpose(jvp(layer2))/mlp/dot_general'.
"""

from typing import NamedTuple

from stepstats.dialects import collectives
from stepstats.dialects.xla import flops, scopes
from stepstats.dialects.xla.hlo import Module
from stepstats.messages._schema.hlo_pb2 import HloInstruction, HloOrigin
from stepstats.trace import paths

NO_WORK = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
_HEAVY = ("reduce", "reduce-window", "scatter", "gather", "sort", "dynamic-update-slice")
_LAYOUT = ("bitcast", "transpose", "copy", "reshape")


class Origin(NamedTuple):
    op: str
    module: str | None
    phase: str
    line: str | None


def describe(module: Module, working_folder: str) -> dict[int, Origin]:
    """By instruction id."""
    instructions = [instruction for instruction, _ in module.with_callers()]
    readers: dict[int, list[HloInstruction]] = {i.id: [] for i in instructions}
    for instruction in instructions:
        for id_ in instruction.operand_ids:
            readers[id_].append(instruction)
    sources = {i.id: _source(module, i, readers[i.id]) for i in instructions}
    phases = _phases(module, sources, readers)
    files = [paths.shortened(file, working_folder) for file in module.proto.frames.file_names]

    def line(frame_id: int) -> str | None:
        if not frame_id:
            return None
        frames = module.proto.frames
        position = frames.positions[frames.frames[frame_id - 1].position_id - 1]
        return f"{files[position.file_name_id - 1]}:{position.line}"

    return {
        i.id: Origin(
            _op_type(module, i),
            scopes.jax_module(sources[i.id].op_name),
            phases[i.id],
            line(sources[i.id].frame_id),
        )
        for i in instructions
    }


def _op_type(module: Module, instruction: HloInstruction) -> str:
    """A fusion is named after its main part."""
    parts = [i for i in module.fused(instruction) if i.opcode not in NO_WORK] or [instruction]
    main = max(
        reversed(parts),
        key=lambda i: (flops.own(module, i), i.opcode in _HEAVY, i.opcode not in _LAYOUT),
    )
    name = main.custom_call_target or main.opcode
    return name if len(parts) == 1 else f"{name}-fusion"


def _source(
    module: Module, instruction: HloInstruction, readers: list[HloInstruction]
) -> HloOrigin:
    parts = module.fused(instruction)
    products = [part for part in parts if flops.own(module, part)]
    if products:
        candidates = [*products, instruction]
        # XLA drops the name when it rearranges a product's axes, but puts it on the transpose
        # that turns the result back.
        candidates += [
            inner
            for reader in readers
            for inner in _first_uses(module, instruction, reader)
            if inner.opcode in _LAYOUT
            and inner.origin.op_name.endswith(("/dot_general", "/conv_general_dilated"))
        ]
    else:
        candidates = [instruction, *(i for i in reversed(parts) if i.opcode not in NO_WORK)]
    named = (i.origin for i in candidates if "/" in i.origin.op_name and i.opcode != "parameter")
    return next(named, HloOrigin())


def _first_uses(
    module: Module, value: HloInstruction, reader: HloInstruction
) -> list[HloInstruction]:
    if reader.opcode != "fusion":
        return [reader]
    number, parts = list(reader.operand_ids).index(value.id), module.fused(reader)
    ports = {i.id for i in parts if i.opcode == "parameter" and i.parameter_number == number}
    return [i for i in parts if ports.intersection(i.operand_ids)]


def _phases(
    module: Module, sources: dict[int, HloOrigin], readers: dict[int, list[HloInstruction]]
) -> dict[int, str]:
    phases: dict[int, str] = {}
    # What depends on a gradient, and lies outside the differentiated function, is the update.
    late: set[int] = set()
    for id_, source in sources.items():
        instruction, name = module.instructions[id_], source.op_name
        if scopes.is_gradient(name) or late.intersection(instruction.operand_ids):
            late.add(id_)
        if collectives.is_kernel_name(instruction.opcode):
            phases[id_] = "communication"
        elif scopes.is_gradient(name):
            phases[id_] = "backward"
        elif "/optimizer/" in name or (name and id_ in late and "jvp(" not in name):
            phases[id_] = "optimizer"
        elif name:
            phases[id_] = "forward"
        elif id_ in late:
            before = {phases.get(operand) for operand in instruction.operand_ids}
            phases[id_] = "optimizer" if "optimizer" in before else "backward"
    # What XLA added by itself belongs with the first phase that needs it.
    callers = {instruction.id: found for instruction, found in module.with_callers()}
    for id_ in reversed(sources):
        if id_ not in phases:
            after = {phases.get(i.id) for i in readers[id_] or callers[id_]}
            known = (phase for phase in ("forward", "backward", "optimizer") if phase in after)
            phases[id_] = next(known, "other" if late else "forward")
    return phases
