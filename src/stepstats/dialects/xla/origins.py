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
_HOLDS_MANY = ("parameter", "constant", "tuple")
_IN_ORDER = ("forward", "recompute", "backward", "optimizer")
_LAYOUT = ("bitcast", "transpose", "copy", "reshape")


class Origin(NamedTuple):
    op: str
    module: str | None
    phase: str
    line: str | None


def describe(module: Module, working_folder: str) -> dict[int, Origin]:
    """By instruction id."""
    instructions = [instruction for instruction, _ in module.with_callers()]
    readers = module.readers
    sources = {i.id: _source(module, i, readers[i.id]) for i in instructions}
    phases = _phases(module, sources, readers)
    modules = _modules(module, sources, readers)
    lines = _lines(module, {source.frame_id for source in sources.values()}, working_folder)
    return {
        i.id: Origin(
            _op_type(module, i), modules[i.id], phases[i.id], lines[sources[i.id].frame_id]
        )
        for i in instructions
    }


def is_read_by_model(module: Module, parameter: HloInstruction) -> bool:
    """Whether a differentiated function reads it, perhaps after a change of layout or type."""
    pending = [parameter]
    for value in pending:
        for reader in module.readers[value.id]:
            for use in _first_uses(module, value, reader):
                if "jvp(" in use.origin.op_name:
                    return True
                if flops.own(module, use):  # XLA drops the names of some products.
                    return True
                if use.opcode in (*_LAYOUT, "convert", "broadcast", "tuple"):
                    pending.append(use)
    return False


def _lines(module: Module, frame_ids: set[int], working_folder: str) -> dict[int, str | None]:
    """For each stack, its innermost line that is the script's own, or else its innermost."""
    frames = module.proto.frames

    def line(frame_id: int) -> str | None:
        stack: list[tuple[str, int]] = []
        while frame_id and len(stack) < len(frames.frames):
            frame = frames.frames[frame_id - 1]
            position = frames.positions[frame.position_id - 1]
            stack.append((frames.file_names[position.file_name_id - 1], position.line))
            frame_id = frame.parent_id
        own = [place for place in stack if "-packages/" not in place[0]]
        return next((f"{paths.shortened(f, working_folder)}:{n}" for f, n in own + stack), None)

    return {frame_id: line(frame_id) for frame_id in frame_ids}


def _modules(
    module: Module, sources: dict[int, HloOrigin], readers: dict[int, list[HloInstruction]]
) -> dict[int, str | None]:
    found = {id_: scopes.jax_module(source.op_name) for id_, source in sources.items()}
    # What XLA added by itself, such as a copy, serves its readers or else its operands.
    unnamed = [id_ for id_, source in sources.items() if not source.op_name]
    unnamed = [id_ for id_ in unnamed if module.instructions[id_].opcode not in _HOLDS_MANY]

    def agreed(neighbours: list[int]) -> str | None:
        names = {found[id_] for id_ in neighbours if id_ in found} - {None}
        return names.pop() if len(names) == 1 else None

    for id_ in reversed(unnamed):
        found[id_] = agreed([reader.id for reader in readers[id_]])
    for id_ in unnamed:
        found[id_] = found[id_] or agreed(list(module.instructions[id_].operand_ids))
    shown = scopes.without_marks({name for name in found.values() if name})
    return {id_: name and shown[name] for id_, name in found.items()}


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
            phases[id_] = scopes.jax_phase(name)
        elif "/optimizer/" in name or (name and id_ in late and "jvp(" not in name):
            phases[id_] = "optimizer"
        elif name:
            phases[id_] = "forward"
        elif id_ in late:
            before = {phases.get(operand) for operand in instruction.operand_ids}
            phases[id_] = "optimizer" if "optimizer" in before else "backward"
    # The update also has ops that read no gradient, such as the count of steps.
    named = {id_: scopes.jax_module(source.op_name) for id_, source in sources.items()}
    updating = {named[id_] for id_, phase in phases.items() if phase == "optimizer"} - {None}
    updating -= {named[id_] for id_, source in sources.items() if "jvp(" in source.op_name}
    for id_ in reversed(sources):
        after = {phases.get(i.id) for i in readers[id_] if i.opcode != "tuple"}
        is_outside = phases.get(id_) == "forward" and "jvp(" not in sources[id_].op_name
        if is_outside and (after == {"optimizer"} or named[id_] in updating):
            phases[id_] = "optimizer"
    # What XLA added by itself belongs with the first phase that needs it.
    callers = {instruction.id: found for instruction, found in module.with_callers()}
    for id_ in reversed(sources):
        if id_ not in phases:
            after = {phases.get(i.id) for i in readers[id_] or callers[id_]}
            known = (phase for phase in _IN_ORDER if phase in after)
            phases[id_] = next(known, "other" if late else "forward")
    return phases
