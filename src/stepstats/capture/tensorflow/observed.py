"""What the TensorFlow windows write down. The builders read it too, so it imports no runtime."""

from typing import NamedTuple

PROFILE_FILE = "profile.xplane.pb"
# The profiler's event that we put on the calling thread.
MARK = "stepstats step"

# A source file and a line's number.
Line = tuple[str, int]
# A tensor's DataType, and its shape if all of that is known.
Output = tuple[int, tuple[int, ...] | None]


def run_metadata_file(step: int) -> str:
    return f"run-metadata-{step}.pb"


class SessionFailure(NamedTuple):
    text: str
    # For the nodes that the text names.
    op_types: dict[str, str]


class Value(NamedTuple):
    """A tensor without its data. A variable's handle has the type and shape of the variable."""

    id: int
    dtype: int
    shape: tuple[int, ...] | None
    device: str
    is_handle: bool = False


class Dispatch(NamedTuple):
    """One call of a function, or one eager op. `name` is the function's, or the op's type."""

    name: str
    start_ns: int
    end_ns: int
    inputs: list[Value]
    outputs: list[Value]
    # For a function. `graph` is a position in `graphs`.
    is_function: bool = False
    is_compiled: bool = False
    graph: int | None = None
    # For an eager op. Only an Einsum has an equation.
    scope: str = ""
    line: Line | None = None
    equation: str | None = None


class Graph(NamedTuple):
    """A function as it ran. The file has TensorFlow's FunctionGraphs; the rest is by node name.

    One that XLA compiles has no file and no outputs, since the profile holds its program.
    """

    file: str | None
    outputs: dict[str, list[Output]]
    lines: dict[str, Line | None]
    # The nodes that Keras's metrics made, which have no scope of their own.
    metrics: list[str]


class Variable(NamedTuple):
    name: str
    value: Value
    trainable: bool


class FunctionStep(NamedTuple):
    dispatches: list[Dispatch]
    # Whether the step is a whole turn of the script's loop, and not one call.
    is_turn: bool
    # Those of the step's functions, and of any function that was recorded before.
    variables: list[Variable]
    # By device, where the allocator's own peak is known to be this step's.
    peak_bytes: dict[str, int]
    # Whether a function was traced between eager ops.
    traced: bool
    # If memory ran out.
    error_text: str | None
