"""What the JAX window writes down. The builder reads it too, so it imports no runtime."""

from typing import NamedTuple

PROFILE_FILE = "profile.xplane.pb"
# The parts of a program, each as XLA serialised it. Only the first is always there.
OPTIMISED, ASSIGNMENT, ORIGINAL = "optimised-hlo", "buffer-assignment", "original-hlo"


def program_file(program: int, part: str) -> str:
    return f"program-{program}.{part}.pb"


class Planned(NamedTuple):
    """XLA's totals for one call on one device."""

    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    # Outputs that take the place of donated arguments.
    alias_bytes: int


class ProgramFacts(NamedTuple):
    devices: tuple[str, ...]
    planned: Planned


class LiveArray(NamedTuple):
    dtype: str
    shape: list[int]
    size_bytes: int


class Failure(NamedTuple):
    device: str
    # Those on that device that are not the program's arguments.
    arrays: list[LiveArray]


class JaxStep(NamedTuple):
    # A position in `programs`. None for a failed call that could not be compiled.
    program: int | None
    failure: Failure | None = None
