"""Looking at the job's running functions without changing what they hold.

Before Python 3.13, reading a function's variables leaves a copy of them in its frame. That would
keep a tensor alive after the function has let it go. Python 3.10 also makes the copy for every
call of a trace function, and writes it back afterwards.
"""

import ctypes
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from .faults import OUR_FOLDER

TraceFunction = Callable[[FrameType, str, Any], Any]

STANDARD_LIBRARY = str(Path(os.__file__).parent)
TRACING_COPIES_VARIABLES = sys.version_info < (3, 11)
# Its frame, a variable of ours, and the argument of getrefcount.
_OUR_REFERENCES = 3
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))


def stack() -> Iterator[FrameType]:
    """This thread's frames, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def caller(ours: int = 0) -> FrameType | None:
    """The innermost running function that is not ours, as at least so many further ones are."""
    frame: FrameType | None = sys._getframe(ours + 1).f_back
    while frame and frame.f_code.co_filename.startswith(OUR_FOLDER):
        frame = frame.f_back
    return frame


def is_ours(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(OUR_FOLDER)


def variables() -> list[tuple[str, Any]]:
    """What this thread's running functions hold, which they do not show the garbage collector.

    The outermost function comes first.
    """
    found: list[tuple[str, Any]] = []
    for frame in stack():
        if not frame.f_code.co_filename.startswith(OUR_FOLDER):
            found[:0] = frame.f_locals.items()
            drop_copy_of_variables(frame)
    return found


def drop_copy_of_variables(frame: FrameType) -> None:
    code = frame.f_code
    is_debugged = frame.f_trace is not None and not is_ours(frame.f_trace)
    if sys.version_info >= (3, 13) or is_debugged or not code.co_flags & inspect.CO_OPTIMIZED:
        return
    copy = frame.f_locals
    if sys.getrefcount(copy) > _OUR_REFERENCES:  # The job has kept what locals() gave it.
        return
    # This marks the copy as used up, so that the next trace event does not fill it again.
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        copy.pop(name, None)


def writing_nothing_back(trace: TraceFunction) -> TraceFunction:
    """A signal handler or another thread may set a `nonlocal` while `trace` runs. Python 3.10
    would undo that, unless the copy is made afresh at the last moment."""
    if not TRACING_COPIES_VARIABLES:
        return trace

    def trace_and_refresh(frame: FrameType, event: str, argument: Any) -> Any:
        try:
            return trace(frame, event, argument)
        finally:
            frame.f_locals  # noqa: B018

    return trace_and_refresh


def untraced(work: Callable[..., object], *args: Any) -> None:
    """Keep a trace or profile function from slowing our own work. Python 3.10 cannot."""
    if TRACING_COPIES_VARIABLES or not (sys.gettrace() or sys.getprofile()):
        work(*args)
        return
    thread = ctypes.c_void_p(_thread_state())
    try:
        ctypes.pythonapi.PyThreadState_EnterTracing(thread)
        work(*args)
    finally:
        ctypes.pythonapi.PyThreadState_LeaveTracing(thread)
