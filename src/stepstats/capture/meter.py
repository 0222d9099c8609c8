"""What the log asks of each runtime. Nothing in it waits for a device, or resets a counter."""

import functools
import time
from collections.abc import Callable
from threading import get_ident, main_thread
from typing import Any, ClassVar, NamedTuple

from .tracebacks import skip_our_frames
from .window import Step

# Allocated, reserved and peak bytes.
Counters = tuple[int | None, int | None, int | None]


class Device(NamedTuple):
    name: str
    memory_bytes: int | None
    counters: Callable[[], Counters]


class Tensors(NamedTuple):
    host_bytes: int
    with_graphs: int | None


class Meter:
    RUNTIME: ClassVar[str]
    # When the latest backward pass began, by `time.time_ns`.
    backward_ns = 0

    def begin(self) -> None:
        """The log's first step begins."""

    def reach(self, at_ns: int) -> None:
        """The step may later turn out to have ended now."""

    def kind_of(self, step: Step) -> str:
        """As the step would have, had it been recorded, unless it `has_compiled`."""
        return step.kind or "other"

    def has_compiled(self, step: Step) -> bool:
        """Since this was last asked, which is once for each step that is long enough."""
        return False

    def devices(self) -> list[Device]:
        """The accelerators that the job has started to use."""
        return []

    def count_tensors(self) -> Tensors | None:
        """This may take as long as a garbage collection."""
        return None


class InputClock:
    """Adds up the script's waits for input, whichever runtime's loader it uses."""

    def __init__(self) -> None:
        # Since the log last took it. None until the script has used a loader.
        self.waited_ns: int | None = None
        self._is_waiting = False
        self._script_thread = main_thread().ident

    def timing(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """For a method that takes no arguments, such as `__next__`."""

        @functools.wraps(original)
        def timed(loader: Any) -> Any:
            # One loader may read from another, and a prefetching thread keeps no step waiting.
            is_outermost = not self._is_waiting and get_ident() == self._script_thread
            start_ns = time.perf_counter_ns()
            try:
                if is_outermost:
                    self._is_waiting = True
                return original(loader)
            except BaseException as error:
                skip_our_frames(error)
                raise
            finally:
                if is_outermost:
                    self._is_waiting = False
                    self.waited_ns = (self.waited_ns or 0) + time.perf_counter_ns() - start_ns

        return timed

    def forget(self) -> None:
        """In a forked child."""
        self.waited_ns, self._is_waiting, self._script_thread = None, False, get_ident()
