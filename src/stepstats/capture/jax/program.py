"""What XLA says of a compiled function."""

from pathlib import Path
from typing import Any

import jax

from ..faults import CaptureError, Warn, attempt
from ..plan import Plan
from ..window import Call
from . import arguments, hlo, internals, observed

# What shows in the names of a program's ops, if it computes gradients or multiplies matrices.
_GRADIENT, _PRODUCTS = b"transpose(", (b"dot_general", b"conv_general")


class Program:
    """Making one is cheap once the function has run: JAX has both stages in its caches."""

    def __init__(self, call: Call, static_positions: tuple[int, ...]) -> None:
        target: Any = call.target
        is_compiled = isinstance(target, jax.stages.Compiled)
        self._lowered = None if is_compiled else target.lower(*call.args, **call.kwargs)
        self._compiled = target if self._lowered is None else self._lowered.compile()
        self._executable = self._compiled.runtime_executable()
        self.devices = {internals.device_name(d): d for d in self._executable.local_devices()}
        self.warnings: list[str] = []
        self._parts: dict[str, bytes] | None = None
        positions, self._static_names = internals.static_arguments(target)
        self._static_positions = {at % (len(call.args) or 1) if at < 0 else at for at in positions}
        self._static_positions.update(static_positions)
        self.differentiates = self.has_products = self.has_run = False
        # Positions among the leaves of its results.
        self.unchanged: frozenset[int] = frozenset()
        # By result, the leaf of the arguments that it came back as, and as in `observed.Carried`.
        self.carried: dict[int, tuple[int, bool]] = {}
        # For each of XLA's parameters, its leaf and its name.
        self.parameters: list[int] = []
        self._names: list[observed.Named | None] = []

    def study(self, call: Call, warn: Warn) -> None:
        """Note all that takes the call's arguments, which are not kept."""
        module = internals.optimised_module(self._executable)
        self.differentiates = _GRADIENT in module
        self.has_products = any(name in module for name in _PRODUCTS)
        # Where this fails, the builder has the names that JAX gave to XLA.
        attempt(lambda: self._name_parameters(call), "", lambda _: None)
        if self._names and hasattr(call.target, "trace"):
            attempt(lambda: self._find_unchanged(call), "an update may be misread", warn)

    def leaves(self, call: Call) -> list[Any]:
        """Of the arguments that are not static, in the order that JAX flattens them."""
        args = [arg for at, arg in enumerate(call.args) if at not in self._static_positions]
        kwargs = {key: arg for key, arg in call.kwargs.items() if key not in self._static_names}
        return jax.tree_util.tree_leaves((args, kwargs))

    def _name_parameters(self, call: Call) -> None:
        leaves = self.leaves(call)
        if len(leaves) != self._compiled.in_tree.num_leaves:
            raise CaptureError("JAX flattens the arguments in another way")
        parameters, names = internals.kept_arguments(self._compiled), arguments.names(call, leaves)
        self.parameters, self._names = parameters, [names[leaf] for leaf in parameters]

    def _find_unchanged(self, call: Call) -> None:
        target: Any = call.target
        self.unchanged = internals.unchanged_results(target.trace(*call.args, **call.kwargs))

    def is_same_as(self, other: "Program") -> bool:
        came_alike = (self._lowered is None) == (other._lowered is None)
        return came_alike and self._executable is other._executable

    def write(
        self, folder: Path, position: int, plan: Plan, updates: bool
    ) -> observed.ProgramFacts:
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
        numbers = {leaf: number for number, leaf in enumerate(self.parameters)}
        carried = tuple(
            observed.Carried(result, numbers[leaf], was_dropped)
            for result, (leaf, was_dropped) in self.carried.items()
            if leaf in numbers
        )
        number = hlo.module_id(self._parts[observed.OPTIMISED])
        return observed.ProgramFacts(
            tuple(self.devices), planned, number, tuple(self._names), carried, updates
        )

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
