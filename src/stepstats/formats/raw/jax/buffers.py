"""Tensors, edges and lifetimes, from replaying a step's ops on XLA's buffer assignment.

Each value has a fixed place in a block. Whichever op last wrote that place produced what the next
one reads there, which holds through tuples, loops and branches alike.
"""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from stepstats.formats.raw.jax.program import COUNTER, Program, Slice, allocator_name
from stepstats.trace import lifetimes
from stepstats.trace.schema import TABLES, end_ns

UNUSED = "set aside by XLA, and unused at the peak"

Row = dict[str, Any]


def to_tables(ops: pl.DataFrame, program: Program) -> dict[str, pl.DataFrame]:
    if not program.has_assignment:
        return {}
    rows = _Rows()
    for device in program.devices:
        _Replay(program, device, rows).run(ops.filter(device=device))
    allocations = table("allocations", rows.allocations)
    derived = lifetimes.with_categories(allocations, ops)["category"]
    # A result is no temporary, and only that of a backward op is known to be anything else.
    made_by = ops["phase"].gather(allocations["op_id"])
    category = (
        pl.when(pl.col("free_ns").is_not_null() | lifetimes.held_before)
        .then(derived)
        .when(made_by == "backward")
        .then(pl.lit("gradient"))
    )
    return {
        "allocations": allocations.with_columns(category=category),
        "tensors": table("tensors", rows.tensors),
        "edges": table("edges", rows.edges),
        "allocators": allocators(program),
    }


def allocators(program: Program) -> pl.DataFrame:
    known = {"counter_peak_bytes": program.counter_bytes, "counter": COUNTER}
    flags = {"baseline_known": program.has_assignment, "inferred": True}
    return table("allocators", [{**home(device), **known, **flags} for device in program.devices])


def home(device: str) -> Row:
    return {"allocator": allocator_name(device), "device": device}


def table(name: str, rows: list[Row]) -> pl.DataFrame:
    return pl.DataFrame(rows, schema=TABLES[name])


@dataclass
class _Rows:
    allocations: list[Row] = field(default_factory=list)
    tensors: list[Row] = field(default_factory=list)
    edges: list[Row] = field(default_factory=list)


class _Replay:
    """One device's share of the step."""

    def __init__(self, program: Program, device: str, rows: _Rows) -> None:
        self._program, self._device, self._rows = program, device, rows
        self._first_row = len(rows.allocations)
        # An argument's block is held throughout, whatever XLA puts in a donated one.
        self._arguments = {
            block: self._allocate(**argument._asdict())
            for block, argument in program.arguments().items()
        }
        self._writers: dict[Slice, tuple[int, int]] = {}
        self._buffers: dict[Slice, int] = {}

    def run(self, ops: pl.DataFrame) -> None:
        program = self._program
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
                if place:
                    buffer = self._use(place, until_ns)
                self._rows.tensors.append(
                    {**tensor, "op_id": id_, "slot": slot, "allocation": buffer}
                )
        root = program.module.instructions[program.module.entry.root_id]
        for index, (_, value) in enumerate(program.outputs(root)):
            if (place := self._place(value)) and place in self._buffers:
                result = self._rows.allocations[self._buffers[place]]
                result.update(free_ns=None, label=f"result {index}")
        if len(ops):
            self._add_unused(*ops.select(pl.col("start_ns").min(), end_ns.max() + 1).row(0))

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
            self._allocate(bytes=unused, alloc_ns=start_ns, free_ns=until_ns, label=UNUSED)
