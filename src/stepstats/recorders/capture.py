"""What the Recorder asks of each runtime."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from stepstats.messages import ExecutorOpts, RunMetadata
from stepstats.trace.model import Trace


@dataclass
class Call:
    """One call of a user's target."""

    target: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def __call__(self) -> Any:
        return self.target(*self.args, **self.kwargs)


@dataclass
class Captured:
    """One step, as step 0 of rank 0. The Recorder numbers it, and applies the switches."""

    # None where the runtime filled `message` itself.
    trace: Trace | None = None
    # With a trace, only what that cannot give: function_graphs, if record_partition_graphs is on.
    message: RunMetadata = field(default_factory=RunMetadata)
    # Where `collect` times a replay of the step: the probe's time beside that.
    probe_ns: int | None = None


class Capture:
    """Watches steps on one runtime. The Recorder calls `start`, `run`, `stop`, then `collect` or,
    if the step raised, `out_of_memory`.

    A fault in any of them but `run` becomes a warning, and after one in `start` the step runs
    unwatched. So all that can go wrong belongs outside `run`.
    """

    # Whether `collect` also works after a warm-up step, and on a shallow copy made at its end.
    collects_late = False

    def __init__(self, opts: ExecutorOpts) -> None:
        self.opts = opts
        # Set before `start`. A warm-up step is watched only in case it runs out of memory.
        self.warm_up = False

    def outside_step(self) -> AbstractContextManager[None]:
        """Around all that the Recorder does just before a step, and all that it does just after."""
        return nullcontext()

    def start(self, call: Call | None) -> None:
        """Begin a step: `call`, or a block of code. On failure, leave nothing switched on."""

    def run(self, call: Call) -> Any:
        """Have the effect of `call`, exactly once, and return or raise what it would."""
        return call()

    def stop(self) -> None:
        """End the step, whether or not it raised."""

    def collect(self) -> Captured:
        """What the last step did."""
        raise NotImplementedError

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Must be cheap: memory for the report is released only once this is true."""
        return isinstance(error, MemoryError)

    def out_of_memory(self, error: BaseException) -> Trace:
        """As much of the failed step as is known, with one row in `failures`.

        The holders are the allocations of that row's allocator that are live at its `time_ns`, or
        with no time, those never freed. Say in the warnings what the runtime cannot tell.
        """
        raise NotImplementedError
