"""What each call and each array is for, from how arrays flow between the calls of a window."""

from collections.abc import Sequence

from stepstats.capture.jax.observed import JaxCall, Passed
from stepstats.formats.raw.jax.program import Argument, Program


class Roles:
    def __init__(self, programs: list[Program], calls: list[JaxCall]) -> None:
        self._programs = programs
        # By program and result, the category of what an update hands on to the next step.
        self._state: dict[tuple[int, int], str] = {}
        # With no sign of what is differentiated, weights cannot be told from other state.
        is_marked = any(program.differentiates for program in programs)
        for position, program in enumerate(programs if is_marked else []):
            self._state |= {(position, at): "optimizer state" for at in program.updated_results}
        for call in calls:
            for number in programs[call.program].read_by_model:
                if (source := _source(call, number)) in self._state:
                    self._state[source] = "parameter"

    def arguments(self, call: JaxCall) -> dict[int, Argument]:
        """By block. The flow decides only for an argument whose name and type say nothing."""
        program = self._programs[call.program]
        own = {each.parameter: (call.program, each.result) for each in program.carried}
        found = {}
        for block, argument in program.arguments().items():
            number = program.blocks[block].parameter_number
            source = _source(call, number) or own.get(number)
            if argument.category == "input" and source in self._state:
                found[block] = argument._replace(category=self._state[source])
            else:
                found[block] = argument
        return found

    def phase(self, call: JaxCall, of_step: Sequence[JaxCall]) -> str | None:
        """The phase of all a call's ops, or None if their own scopes tell."""
        program = self._programs[call.program]
        learning = [other for other in of_step if self._programs[other.program].differentiates]
        if program.differentiates or not learning:
            return None
        if program.updates:
            return "optimizer"
        if program.has_products:
            return None
        sources = [self._programs[a.source[0]] for a in call.arguments if a and a.source]
        if any(source.differentiates or source.updates for source in sources):
            return "other"
        read = _numbers([array for other in learning for array in other.arguments])
        # A batch can pass through several functions on its way.
        for other in reversed(of_step):
            if other.position > call.position and read & _numbers(other.results):
                read |= _numbers(other.arguments)
        return "data" if read & _numbers(call.results) else "other"


def _source(call: JaxCall, parameter: int) -> tuple[int, int] | None:
    array = call.arguments[parameter] if parameter < len(call.arguments) else None
    return array.source if array else None


def _numbers(arrays: list[Passed | None]) -> set[int]:
    return {array.number for array in arrays if array}
