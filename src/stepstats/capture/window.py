"""What is asked of each runtime: to watch a run of consecutive steps, and then write it down."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from .faults import Warn
from .plan import Plan

# Rows of the table `counters`, as a name, a device and a value.
ReadPeaks = Callable[[], list[tuple[str, str, int]]]
# The names. docs/tables.md says what they mean.
DEVICE_PEAK = "run_peak_bytes"
RISE_BEFORE, RISE_AFTER = "resident_rise_before_bytes", "resident_rise_after_bytes"


@dataclass(slots=True)
class Call:
    """One call of a user's target."""

    target: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    # What it returned, if its failure showed only afterwards.
    result: Any = None

    def __call__(self) -> Any:
        return self.target(*self.args, **self.kwargs)


@dataclass(slots=True)
class Step:
    """Times are those of `time.time_ns`."""

    number: int
    # False for warm-up, which is watched only as a lead-in or in case it runs out of memory.
    kept: bool
    start_ns: int = 0
    # None while it runs, and if it raised.
    end_ns: int | None = None
    # If it ran out of memory: the runtime's message, and when we saw it.
    error: str | None = None
    error_ns: int | None = None
    probe_ns: int | None = None
    resident_bytes: int | None = None
    # As in the table `steps`. With no kind, the ops decide. With no boundary, the run's unit does.
    kind: str | None = None
    boundary: str | None = None
    # It does not count toward the plan's steps, as evaluation does not.
    is_extra: bool = False
    # Warm-up that is watched as if it were kept, since it may be the only step of its kind.
    is_on_trial: bool = False
    # While it runs: when it ended, if it turns out that nothing more belongs to it.
    reached_ns: int | None = None
    # It was found to have ended only some time afterwards.
    ended_earlier: bool = False

    @property
    def until_ns(self) -> int:
        """When it ended or ran out of memory. If it did neither, it has no length."""
        return self.end_ns or self.error_ns or self.start_ns


@dataclass
class Context:
    """What the windows of one run have in common."""

    plan: Plan
    warn: Warn
    # True under a Recorder, which closes the window after each step.
    one_step: bool
    # For a window that sees an error which no call of ours does.
    note_error: Callable[[BaseException], None]
    # For a window that has to end between two steps, or in one that has reached a possible end.
    flush: Callable[[], None]
    # For whatever a runtime wants to keep from one window to the next.
    cache: dict[str, Any] = field(default_factory=dict)


class Window:
    """The order of calls is `open`; for each step `begin`, `run` and `end`; `close`; `write`.

    `write` comes only if there is something to keep. A step that raises gets no `end`, but gets
    `fail` if memory ran out. A fault in any of them but `run` becomes a warning, so all that can go
    wrong belongs outside `run`. Any but `run` is called again if a signal handler interrupts it.

    Between steps, a window does not synchronise, write or analyse, and at no time does it keep a
    tensor of the job's alive.
    """

    # Names the module of `formats.raw` that reads what `write` wrote.
    BUILDER: ClassVar[str]
    # Whether a warm-up step can be written as fully as a kept one.
    WRITES_WARM_UP: ClassVar[bool] = False

    def __init__(self, context: Context) -> None:
        self.context, self.plan = context, context.plan
        self.steps: list[Step] = []
        # What the recording is to say about itself.
        self.warnings: list[str] = []

    @classmethod
    def listen(cls, context: Context) -> Callable[[], None] | None:
        """Under `until_oom`, as each step begins that no window watches: see to it that its errors
        reach `context.note_error`, at almost no cost. Return what puts an end to that."""
        return None

    @classmethod
    def for_looking_back(cls, context: Context) -> "Window":
        """A window for a step that was not watched, and has just raised. It gets `look_back` and
        `fail` in place of `open`, `begin` and `run`."""
        return cls(context)

    def look_back(self, step: Step, error: BaseException, call: Call | None) -> bool:
        """Memory is still as short as it was. `call` is what raised, if that is known.

        False if there is nothing to tell.
        """
        return True

    def open(self, step: Step, call: Call | None) -> None:
        """`step` is the first. After a failure, `close` is still called."""

    def begin(self, step: Step, call: Call | None) -> None:
        """The step is `call`, or with None, whatever code runs until `end`."""

    def run(self, call: Call) -> Any:
        """Have the effect of `call`, exactly once, and return or raise what it would."""
        return call()

    def end(self, step: Step) -> None:
        """The step has finished."""

    def fail(self, step: Step, error: BaseException) -> None:
        """The step ran out of memory. Keep no reference to `error`, whose frames hold tensors."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Must be cheap: memory for the report is released only once this is true."""
        return isinstance(error, MemoryError)

    def should_end(self) -> bool:
        """Asked between steps: whether to close now, and watch the next step in a new window."""
        return not self.steps[-1].kept

    def is_on_host(self) -> bool:
        """Whether the steps run on the CPU, so that a pause between two starves no device."""
        return True

    def close(self) -> None:
        """Leave nothing switched on."""

    def forget(self) -> None:
        """In place of `close`, in a child that was forked while the window was open."""

    def write(self, folder: Path, steps: list[Step]) -> dict[str, Any]:
        """Put the runtime's own files for `steps` in `folder`, and return the rest as JSON data."""
        raise NotImplementedError

    def let_go(self) -> None:
        """Nothing more will be asked of it. Drop whatever is large."""

    def devices(self) -> list[dict[str, Any]]:
        """The accelerators that were used: `device`, and where known `name` and `memory_bytes`."""
        return []

    def peak_reader(self) -> ReadPeaks | None:
        """Asked after `write`: a function that reads the whole run's peaks when the job ends."""
        return None
