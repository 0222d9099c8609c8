"""Hearing of an error in a step that no window watches, even if the job catches it.

In `relu(f(x))` or `f(x) + y`, nothing but the failing call holds the result of `f`, and with it a
part of autograd's graph. Python lets go of those before any `except` or trace function runs. Only
a profile function is told of a failed call earlier, and it is told nothing of operators.
"""

import functools
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch

from .. import frames, objects, shortage, tracebacks
from ..faults import ignoring
from ..patches import Patches
from . import graphs, internals, shortages
from .backward import Recomputed
from .census import tensors_in
from .tracer import trace_nothing

# By a method of Tensor, its op. PyTorch shows these to `__torch_function__` under the op's name, so
# that no subclass can tell that they are wrapped. That is not so for indexing.
_OPERATORS = {
    "__add__": "add",
    "__radd__": "add",
    "__sub__": "sub",
    "__mul__": "mul",
    "__rmul__": "mul",
    "__truediv__": "div",
    "__matmul__": "matmul",
    "__neg__": "neg",
}
# Finding every tensor takes a tenth of a second, too long for a call that fails in every step.
_MOST_FALSE_ALARMS = 2
# Inference that is quicker than this has results too small to matter, and no graph behind them.
_BRIEF_STEP_NS = 5_000_000


class Alarm:
    """It listens on the thread that starts it."""

    def __init__(self, on_shortage: Callable[[BaseException], None]) -> None:
        self._on_shortage = on_shortage
        self._patches, self._reserve = Patches(), shortage.Reserve()
        self._thread = threading.get_ident()
        self._false_alarms: Counter[tuple[Any, ...]] = Counter()
        # While `on_shortage` runs: the op that failed, and the inputs that only we still hold.
        # Each is None if it is not known.
        self.op: str | None = None
        self.inputs: Sequence[Any] | None = None
        self.recomputed = Recomputed()
        self._most_elements = self._started_ns = 0
        self._is_routine = False
        module_call = internals.MODULE_CALL

        # This runs at every call and return, so it does as little as it can.
        def on_event(frame: FrameType, event: str, value: Any) -> None:
            if event == "c_exception":
                self._on_failed_call(frame, value)
            elif value is None and event == "return" and frame.f_code is module_call:
                self._await_error(frame.f_back, None, [])

        self._on_event = internals.never_compiled(on_event)

    def start(self) -> None:
        """Again at each step: a profiler of the job's may have come and gone."""
        self._reserve.take()
        if not self._patches:
            for name, op in _OPERATORS.items():
                self._patches.replace(torch.Tensor, name, self._around(name, op))
            graphs.watch_recomputing(self._patches, self.recomputed.note)
        before_ns, self._started_ns = self._started_ns, time.thread_time_ns()
        is_brief = self._is_routine and self._started_ns - before_ns < _BRIEF_STEP_NS
        self._is_routine = False
        self._set_profile(not is_brief)

    def note_model_call(self, given: Iterable[Any]) -> None:
        """Before `start`, in a job whose models report their own errors. The profile function can
        rest in a step that repeats a brief one, where it would cost most."""
        with internals.plain_tensors():
            count = sum(tensor.numel() for tensor in tensors_in(list(given)))
        self._is_routine = 0 < count <= self._most_elements and not torch.is_grad_enabled()
        self._most_elements = max(self._most_elements, count)
        if self._patches and not self._is_routine:
            self._set_profile(True)

    def stop(self) -> None:
        self._set_profile(False)
        self._patches.undo()
        self._reserve.release()

    def make_room(self) -> None:
        self._reserve.release()

    def _set_profile(self, is_on: bool) -> None:
        # The copies of variables that Python 3.10 would make could keep tensors alive.
        if is_on and sys.getprofile() is None and not frames.TRACING_COPIES_VARIABLES:
            sys.setprofile(self._on_event)
        elif not is_on and sys.getprofile() is self._on_event:
            sys.setprofile(None)

    def _around(self, name: str, op: str) -> Callable[..., Any]:
        original = getattr(torch.Tensor, name)

        @internals.never_compiled
        def on_error(error: BaseException, operands: Sequence[Any]) -> None:
            if self._patches and threading.get_ident() == self._thread:
                self._report(error, f"aten::{op}", operands)
            tracebacks.skip_our_frames(error)

        @internals.not_compiled_itself
        @functools.wraps(original)
        def operator(*operands: Any, **named: Any) -> Any:
            try:
                return original(*operands, **named)
            except BaseException as error:
                on_error(error, operands)
                raise

        # Pickle finds a function by these.
        operator.__module__, operator.__qualname__ = "torch", f"Tensor.{name}"
        return operator

    def _on_failed_call(self, frame: FrameType, function: Any) -> None:
        if _is_pythons_own(function) or frame.f_code.co_filename == __file__:
            return
        inputs: list[Any] = []
        is_backward = frame.f_code.co_name == internals.RUN_BACKWARD  # Its inputs have names.
        if not is_backward and self._false_alarms[_place(frame)] < _MOST_FALSE_ALARMS:
            self.make_room()
            with ignoring(MemoryError), objects.collector_paused():
                inputs = objects.instances(torch.Tensor)
        self._await_error(frame, None if is_backward else _op_name(function), inputs)

    def _await_error(self, frame: FrameType | None, op: str | None, inputs: list[Any]) -> None:
        """A profile function is not shown the error, but the frame's next trace event is."""
        if frame is None:
            return
        tracer, own, had_lines = sys.gettrace(), frame.f_trace, frame.f_trace_lines

        def on_next(frame: FrameType, event: str, value: Any) -> None:
            sys.settrace(tracer)
            frame.f_trace, frame.f_trace_lines = own, had_lines
            try:
                if event == "exception":
                    # Python 3.11 would give the error its traceback only later.
                    error = value[1].with_traceback(value[2])
                    if not self._report(error, op, _held_only_by(inputs)) and inputs:
                        self._false_alarms[_place(frame)] += 1
            finally:
                inputs.clear()
            if own and tracer:
                own(frame, event, value)

        frame.f_trace, frame.f_trace_lines = internals.never_compiled(on_next), True
        sys.settrace(trace_nothing)

    def _report(self, error: BaseException, op: str | None, inputs: Sequence[Any] | None) -> bool:
        if not shortages.is_shortage(error):
            return False
        self.op, self.inputs = op, inputs
        try:
            self._on_shortage(error)
        finally:
            self.op = self.inputs = None
        return True


def _held_only_by(tensors: list[Any]) -> list[Any] | None:
    # The list, the variable, and the argument of getrefcount.
    return [one for one in tensors if sys.getrefcount(one) <= 3] if tensors else None


def _place(frame: FrameType) -> tuple[Any, ...]:
    # A checkpoint ends each recomputation with an error.
    return frame.f_code, frame.f_lasti, internals.is_in_backward()


def _op_name(function: Any) -> str | None:
    name = str(getattr(function, "__name__", ""))
    return f"aten::{name}" if name and hasattr(torch.ops.aten, name) else name or None


def _is_pythons_own(function: Any) -> bool:
    """Such as `next` and `dict.pop`, which fail all the time."""
    owner = type(getattr(function, "__self__", None))
    if issubclass(owner, torch.Tensor) or owner.__name__ == "PyCapsule":
        return False
    module = getattr(function, "__module__", None) or owner.__module__
    is_container = issubclass(owner, dict | list | tuple | set | str)
    return is_container or str(module).partition(".")[0] in sys.stdlib_module_names
