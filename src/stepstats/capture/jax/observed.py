"""What the JAX window writes down. The builder reads it too, so it imports no runtime."""

from typing import NamedTuple

PROFILE_FILE = "profile.xplane.pb"
# The parts of a program, each as XLA serialised it. Only the first is always there.
OPTIMISED, ASSIGNMENT, ORIGINAL = "optimised-hlo", "buffer-assignment", "original-hlo"
# Comes before a model's class and before its variable, in the scope of an outermost module.
MODEL_MARK = "~"
# As an argument's category: state that fits none, such as a seed or the sums of a metric.
OTHER_STATE = "other state"


def program_file(program: int, part: str) -> str:
    return f"program-{program}.{part}.pb"


class Planned(NamedTuple):
    """XLA's totals for one call on one device."""

    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    # Outputs that take the place of donated arguments.
    alias_bytes: int


class Named(NamedTuple):
    """An argument, by its place in the script's own trees. Their types may give a category."""

    label: str
    category: str | None = None
    module: str | None = None


class Carried(NamedTuple):
    """A result that came back in the function's next call, in place of an argument."""

    result: int
    parameter: int
    # Nothing read the old value after the call, and the script let it go.
    was_dropped: bool


class ProgramFacts(NamedTuple):
    devices: tuple[str, ...]
    planned: Planned
    # As in the profile.
    program_id: int | None = None
    # By parameter number. Empty if the arguments could not be matched to the parameters.
    names: tuple[Named | None, ...] = ()
    carried: tuple[Carried, ...] = ()
    # Whether its function changes the weights.
    updates: bool = False


class Passed(NamedTuple):
    """An array that a call took or returned. Positions are those of calls."""

    number: int
    first_at: int
    gone_at: int | None
    # The program that returned it, and its position among that one's results.
    source: tuple[int, int] | None


class JaxCall(NamedTuple):
    # A position in `programs`.
    program: int
    position: int
    start_ns: int
    # By parameter number and by result, with None for what is not an array on a device.
    arguments: list[Passed | None]
    results: list[Passed | None]


class LiveArray(NamedTuple):
    dtype: str
    shape: list[int]
    size_bytes: int


class Failure(NamedTuple):
    device: str
    # Those on that device that are not the program's arguments.
    arrays: list[LiveArray]
    # A position in `programs`. None if the call is unknown, or could not be compiled.
    program: int | None = None


class JaxStep(NamedTuple):
    calls: list[JaxCall]
    failure: Failure | None = None
