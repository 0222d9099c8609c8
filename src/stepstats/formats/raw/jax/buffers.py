"""Tensors, edges and lifetimes, from replaying a step's ops on XLA's buffer assignment.

Each value has a fixed place in a block. Whichever op last wrote that place produced what the next
one reads there, which holds through tuples, loops and branches alike.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from stepstats.capture.jax.observed import JaxCall, Passed
from stepstats.formats.raw.jax.program import COUNTER, Argument, Program, Slice, allocator_name
from stepstats.trace import labels, lifetimes
from stepstats.trace.schema import TABLES, end_ns

Row = dict[str, Any]


class Use(NamedTuple):
    """One call of a step, with its program and its arguments by block."""

    call: JaxCall
    program: Program
    arguments: dict[int, Argument]


def to_tables(ops: pl.DataFrame, uses: list[Use]) -> dict[str, pl.DataFrame]:
    if not uses or not all(use.program.has_assignment for use in uses):
        return {}
    rows = _Rows()
    devices = list(dict.fromkeys(device for use in uses for device in use.program.devices))
    for device in devices:
        held = _Held(rows)
        for use in uses:
            if device in use.program.devices:
                own = ops.filter(device=device, call=use.call.position)
                held.begin_call(use.call, own)
                _Replay(use, device, rows, held).run(own)
    allocations = lifetimes.with_categories(table("allocations", rows.allocations), ops)
    # A result is no temporary, and only that of a backward op is known to be anything else.
    made_by = ops["phase"].gather(allocations["op_id"])
    is_plain_result = pl.int_range(pl.len()).is_in(rows.plain_results)
    category = (
        pl.when(~is_plain_result)
        .then("category")
        .when(made_by == "backward")
        .then(pl.lit("gradient"))
    )
    # XLA plans each call alone, so its figure says nothing of a step that has several.
    counted = allocators(uses[0].program) if len(uses) == 1 else _uncounted(devices)
    return {
        "allocations": allocations.with_columns(category=category),
        "tensors": table("tensors", rows.tensors),
        "edges": table("edges", rows.edges),
        "allocators": counted,
    }


def allocators(program: Program) -> pl.DataFrame:
    known = {"counter_peak_bytes": program.counter_bytes, "counter": COUNTER}
    flags = {"baseline_known": program.has_assignment, "inferred": True}
    return table("allocators", [{**home(device), **known, **flags} for device in program.devices])


def _uncounted(devices: list[str]) -> pl.DataFrame:
    flags = {"baseline_known": True, "inferred": True}
    return table("allocators", [{**home(device), **flags} for device in devices])


def home(device: str) -> Row:
    return {"allocator": allocator_name(device), "device": device}


def table(name: str, rows: list[Row]) -> pl.DataFrame:
    return pl.DataFrame(rows, schema=TABLES[name])


@dataclass
class _Rows:
    allocations: list[Row] = field(default_factory=list)
    tensors: list[Row] = field(default_factory=list)
    edges: list[Row] = field(default_factory=list)
    # Rows of `allocations` for results whose purpose is not known.
    plain_results: list[int] = field(default_factory=list)


class _Held:
    """The arrays that pass between one step's calls on one device, each by its number."""

    def __init__(self, rows: _Rows) -> None:
        self._rows = rows
        # Its row of `allocations`, and the op and slot that wrote it if it was made in this step.
        self.arrays: dict[int, tuple[Passed, int, tuple[int, int] | None]] = {}
        self.first_position: int | None = None
        # When the call that is being replayed began, and when the one before it ended.
        self.start_ns: int | None = None
        self._reached_ns: int | None = None

    def begin_call(self, call: JaxCall, ops: pl.DataFrame) -> None:
        if self.first_position is None:
            self.first_position = call.position
        for number, (array, row, _) in list(self.arrays.items()):
            if array.gone_at is not None and array.gone_at <= call.position and self._reached_ns:
                self._rows.allocations[row]["free_ns"] = self._reached_ns
                del self.arrays[number]
        self.start_ns, until_ns = ops.select(pl.col("start_ns").min(), end_ns.max() + 1).row(0)
        self._reached_ns = max(self._reached_ns or 0, until_ns or 0)


class _Replay:
    """One device's share of one call."""

    def __init__(self, use: Use, device: str, rows: _Rows, held: _Held) -> None:
        self._call, self._program, self._named = use
        self._device, self._rows, self._held = device, rows, held
        self._writers: dict[Slice, tuple[int, int]] = {}
        self._buffers: dict[Slice, int] = {}
        # When a place's last writer ended, if that wrote over a value which it read.
        self._rewritten_ns: dict[Slice, int | None] = {}
        # An argument's block is held throughout, whatever XLA puts in a donated one.
        earlier = dict(held.arrays)
        self._arguments = {block: self._argument(block, earlier) for block in use.arguments}
        self._first_row = len(rows.allocations)

    def _passed(self, block: int) -> Passed | None:
        number = self._program.blocks[block].parameter_number
        return self._call.arguments[number] if self._program.matches_arguments else None

    def _argument(self, block: int, earlier: dict[int, Any]) -> int:
        argument, array, held = self._named[block], self._passed(block), self._held
        if array and array.number in earlier:
            _, row, writer = earlier[array.number]
            if row in self._rows.plain_results:  # The call that reads it has a name for it.
                self._rows.allocations[row]["label"] = argument.label
                if argument.category != "input" or self._program.differentiates:
                    self._rows.allocations[row]["category"] = argument.category
                    self._rows.plain_results.remove(row)
            if writer:
                self._writers[Slice(block, 0, argument.bytes)] = writer
            return int(row)
        # One that first shows in a later call of the step was made on the way, by eager code.
        is_new = array is not None and array.first_at > (held.first_position or 0)
        row = self._allocate(**argument._asdict(), alloc_ns=held.start_ns if is_new else None)
        if array:
            held.arrays[array.number] = array, row, None
        return row

    def run(self, ops: pl.DataFrame) -> None:
        working = ops.filter(~pl.col("wraps")).drop_nulls("instruction")
        uses = {id_: self._uses(id_) for id_ in working["instruction"].unique()}
        # Each op sees what those before it wrote, so this cannot be done by columns.
        for id_, instruction, start_ns, op_end_ns in working.select(
            "id", "instruction", "start_ns", end_ns
        ).iter_rows():
            reads, writes = uses[instruction]
            until_ns = max(op_end_ns, start_ns + 1)
            for read in reads:
                producer, slot = self._writers.get(read, (None, None))
                buffer = self._use(read, until_ns)
                self._rows.edges.append(
                    {"producer": producer, "slot": slot, "consumer": id_, "allocation": buffer}
                )
            for slot, (tensor, place, is_new) in enumerate(writes):
                buffer = None
                if place and is_new:
                    in_place = place in reads and place in self._buffers
                    if not in_place and place.block not in self._arguments:
                        self._buffers[place] = self._allocate(
                            bytes=place.size, alloc_ns=start_ns, free_ns=until_ns, op_id=id_
                        )
                    self._writers[place] = (id_, slot)
                    self._rewritten_ns[place] = until_ns if in_place else None
                if place:
                    buffer = self._use(place, until_ns)
                self._rows.tensors.append(
                    {**tensor, "op_id": id_, "slot": slot, "allocation": buffer}
                )
        self._keep_results()
        if len(ops):
            self._add_unused(*ops.select(pl.col("start_ns").min(), end_ns.max() + 1).row(0))

    def _keep_results(self) -> None:
        program, held = self._program, self._held
        outputs = program.outputs(program.root)
        arrays = self._call.results if len(self._call.results) == len(outputs) else []
        blocks = {program.blocks[block].parameter_number: block for block in self._named}
        carried = {each.result: each for each in program.carried}
        for index, (_, value) in enumerate(outputs):
            if (place := self._place(value)) is None:
                continue
            if (row := self._buffers.get(place)) is not None:
                row = self._apart_from_input(place, row) if index in carried else row
                result = self._rows.allocations[row]
                result.update(free_ns=None, label=f"result {index}")
                if (old := carried.get(index)) and old.parameter in blocks:
                    # It is a second copy, for as long as the step holds both.
                    argument = self._named[blocks[old.parameter]]
                    words = labels.REPLACEMENT if old.was_dropped else "next "
                    result.update(label=words + argument.label, category="temporary")
                    result.update(module=argument.module)
                else:
                    self._rows.plain_results.append(row)
            elif (row := self._arguments.get(place.block)) is not None:
                donated = self._passed(place.block)
                held.arrays.pop(donated.number if donated else 0, None)
            if row is not None and arrays and (array := arrays[index]):
                held.arrays[array.number] = array, row, self._writers.get(place)

    def _apart_from_input(self, place: Slice, row: int) -> int:
        """A new weight can be written over its gradient, which needs room even after donation."""
        if (at_ns := self._rewritten_ns.pop(place, None)) is None:
            return row
        self._rows.allocations[row]["free_ns"] = at_ns
        writer, _ = self._writers[place]
        self._buffers[place] = self._allocate(bytes=place.size, alloc_ns=at_ns, op_id=writer)
        return self._buffers[place]

    def _uses(self, id_: int) -> tuple[list[Slice], list[tuple[Row, Slice | None, bool]]]:
        """What an instruction reads, and its outputs. One that it only passes on is not new."""
        instruction = self._program.module.instructions[id_]
        given = [value for _, value in self._program.inputs(instruction)]
        writes = [
            (
                {"dtype": array.dtype, "shape": array.shape, "bytes": array.size_bytes},
                self._place(value),
                value not in given,
            )
            for array, value in self._program.outputs(instruction)
        ]
        return [place for value in given if (place := self._place(value))], writes

    def _place(self, value: int | None) -> Slice | None:
        """None for a constant, which is part of the program."""
        return None if value is None else self._program.slices.get(value)

    def _allocate(self, **row: Any) -> int:
        self._rows.allocations.append({**home(self._device), **row})
        return len(self._rows.allocations) - 1

    def _use(self, place: Slice, until_ns: int) -> int | None:
        buffer = self._buffers.get(place)
        if buffer is None:
            return self._arguments.get(place.block)
        row = self._rows.allocations[buffer]
        row["free_ns"] = max(row["free_ns"], until_ns)
        return buffer

    def _add_unused(self, start_ns: int, until_ns: int) -> None:
        """The runtime takes every block as the call begins, so the gaps in them are held too."""
        own = self._rows.allocations[self._first_row :]
        made = table("allocations", own).filter(~lifetimes.held_before)
        size = pl.col("bytes")
        changes = pl.concat(
            [made.select(size, time_ns="alloc_ns"), made.select(-size, time_ns="free_ns")]
        )
        most = changes.drop_nulls().sort("time_ns", "bytes").select(size.cum_sum().max()).item()
        taken = sum(block.size for block in self._program.blocks.values() if not block.is_argument)
        if (unused := taken - (most or 0)) > 0:
            self._allocate(bytes=unused, alloc_ns=start_ns, free_ns=until_ns, label=labels.UNUSED)
