"""What XLA says of a compiled function."""

from pathlib import Path
from typing import Any

import jax

from ..faults import attempt
from ..plan import Plan
from ..window import Call
from . import internals, observed


class Program:
    """Making one is cheap once the function has run: JAX has both stages in its caches."""

    def __init__(self, call: Call) -> None:
        target: Any = call.target
        is_compiled = isinstance(target, jax.stages.Compiled)
        self._lowered = None if is_compiled else target.lower(*call.args, **call.kwargs)
        self._compiled = target if self._lowered is None else self._lowered.compile()
        self._executable = self._compiled.runtime_executable()
        self.devices = {internals.device_name(d): d for d in self._executable.local_devices()}
        self.warnings: list[str] = []
        self._parts: dict[str, bytes] | None = None

    def is_same_as(self, other: "Program") -> bool:
        came_alike = (self._lowered is None) == (other._lowered is None)
        return came_alike and self._executable is other._executable

    def write(self, folder: Path, position: int, plan: Plan) -> observed.ProgramFacts:
        sizes = self._compiled.memory_analysis()
        if self._parts is None:
            self._parts = self._serialise(sizes, plan)
        for part, payload in self._parts.items():
            (folder / observed.program_file(position, part)).write_bytes(payload)
        planned = observed.Planned(
            sizes.argument_size_in_bytes,
            sizes.output_size_in_bytes,
            sizes.temp_size_in_bytes,
            sizes.alias_size_in_bytes,
        )
        return observed.ProgramFacts(tuple(self.devices), planned)

    def _serialise(self, sizes: Any, plan: Plan) -> dict[str, bytes]:
        parts = {observed.OPTIMISED: internals.optimised_module(self._executable)}

        def add_assignment() -> None:
            parts[observed.ASSIGNMENT] = internals.buffer_assignment(sizes)

        def add_original() -> None:
            parts[observed.ORIGINAL] = internals.original_module(self._lowered)

        attempt(add_assignment, "the step has no edges or lifetimes", self.warnings.append)
        if plan.record_partition_graphs and self._lowered is not None:
            attempt(add_original, "the graph before optimisation is missing", self.warnings.append)
        return parts
