"""Which line of the user's code, and which module, was running at each moment.

This uses Python's trace function. Forward hooks would make torch.compile recompile, and the
profiler's own stacks miss the line of an operator such as `a @ b`, which is no call.
"""

import sys
import sysconfig
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import polars as pl
import torch

import stepstats
from stepstats.recorders.pytorch import internals
from stepstats.recorders.pytorch.census import Census
from stepstats.trace import paths

# A function that runs more lines than this in a step is plain Python, which tracing would slow.
MAX_LINES_PER_FUNCTION = 50_000

Tracer = Callable[[FrameType, str, Any], Any]

_OURS = tuple(f"{Path(m.__file__ or '').parent}/" for m in (torch, stepstats))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Code that PyTorch generates, and the libraries that it compiles with.
_GENERATED = ("<frozen", "<eval_with_key>", "torchinductor", "/sympy/", "/networkx/", "/mpmath/")


class Frames:
    """Follows the thread that starts it."""

    def __init__(self, census: Census, make_way: Callable[[], None]) -> None:
        """`make_way` is called just before the program starts a PyTorch profiler of its own."""
        self._make_way = make_way
        self.displaced = False
        self.called: dict[int, torch.nn.Module] = {}
        self._census = census
        self._lines: list[tuple[int, str | None, int | None]] = []
        self._modules: list[tuple[int, int | None]] = []
        self._module_stack: list[int | None] = [None]
        self._ranges: list[weakref.ref[Any]] = []
        self._active = False
        # By the id of the code, which is quicker to hash. The list keeps those ids in use.
        self._tracers: dict[int, Tracer | None] = {id(internals.MODULE_CALL): self._on_module}
        self._codes: list[CodeType] = []

    def start(self) -> None:
        self._previous = sys.gettrace()
        self._outer: list[tuple[FrameType, Any]] = []
        frame: FrameType | None = sys._getframe()
        while frame:
            if tracer := self._line_tracer(frame.f_code):
                self._outer.append((frame, frame.f_trace))
                frame.f_trace, frame.f_trace_lines = tracer, True
            frame = frame.f_back
        self._note_caller(sys._getframe())
        self._active = True
        sys.settrace(self._on_call)

    def stop(self) -> None:
        self._active = False
        # A debugger that took over during the step stays in charge.
        self.displaced = sys.gettrace() != self._on_call
        if not self.displaced:
            sys.settrace(self._previous)
            for frame, tracer in self._outer:
                frame.f_trace = tracer
        self._outer.clear()
        self._tracers.clear()
        for reference in reversed(self._ranges):
            if annotation := reference():
                internals.close_range(annotation)

    def lines(self) -> pl.DataFrame:
        """time_ns and line: from that moment on."""
        columns = {"time_ns": pl.Int64, "file": pl.String, "number": pl.Int64}
        rows = pl.DataFrame(self._lines, schema=columns, orient="row")
        short = {file: paths.shortened(file) for file in rows["file"].drop_nulls().unique()}
        line = pl.format("{}:{}", pl.col("file").replace(short), "number")
        return rows.select("time_ns", line=line)

    def modules(self, names: dict[int, str]) -> pl.DataFrame:
        """time_ns and module: from that moment on."""
        columns = {"time_ns": pl.Int64, "module": pl.Int64}
        return pl.DataFrame(self._modules, schema=columns, orient="row").with_columns(
            pl.col("module").replace_strict(names, default=None, return_dtype=pl.String)
        )

    # An exception in a trace function would surface in the user's code, so these stay simple.

    @internals.never_compiled
    def _on_call(self, frame: FrameType, event: str, _: Any) -> Tracer | None:
        code = frame.f_code
        try:
            tracer = self._tracers[id(code)]
        except KeyError:
            if code is internals.RANGE_ENTRY:
                self._ranges.append(weakref.ref(frame.f_locals["self"]))
                return None
            if code is internals.OPTIMIZER_STEP:
                self._enter_optimizer(frame)
                return None
            if code is internals.PROFILER_START:
                with suppress(Exception):
                    self._make_way()
                return None
            self._codes.append(code)
            tracer = self._tracers[id(code)] = self._line_tracer(code)
        if code is internals.MODULE_CALL:
            self._enter_module(frame)
        return tracer

    def _enter_module(self, frame: FrameType) -> None:
        frame.f_trace_lines = False
        arguments = frame.f_locals
        module = self.called[id(arguments["self"])] = arguments["self"]
        if len(self._module_stack) == 1:
            with suppress(Exception):
                self._census.meet(module)
                self._census.look_at((arguments["args"], arguments["kwargs"]), "input")
        self._module_stack.append(id(module))
        self._modules.append((time.time_ns(), id(module)))

    def _enter_optimizer(self, frame: FrameType) -> None:
        # The gradients may be gone by the end of the step.
        with suppress(Exception):
            self._census.meet(frame.f_locals["args"][0])
            self._census.look_at_gradients()

    @internals.never_compiled
    def _on_module(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and self._active:
            self._module_stack.pop()
            self._modules.append((time.time_ns(), self._module_stack[-1]))
            if len(self._module_stack) == 1:
                with suppress(Exception):
                    self._census.look_at(result)

    def _line_tracer(self, code: CodeType) -> Tracer | None:
        file = code.co_filename
        if not _is_users(file):
            return None
        note, now = self._lines.append, time.time_ns
        lines_left = MAX_LINES_PER_FUNCTION

        @internals.never_compiled
        def on_line(frame: FrameType, event: str, _: Any) -> None:
            nonlocal lines_left
            if event == "line":
                lines_left -= 1
                if lines_left > 0:
                    note((now(), file, frame.f_lineno))
                else:
                    note((now(), None, None))
                    frame.f_trace_lines = False
                    self._tracers[id(code)] = None
            elif event == "return":
                self._note_caller(frame)

        return on_line

    def _note_caller(self, frame: FrameType) -> None:
        caller = frame.f_back
        while caller and (caller.f_trace is None or caller.f_code is internals.MODULE_CALL):
            caller = caller.f_back
        if caller and caller.f_trace_lines:
            self._lines.append((time.time_ns(), caller.f_code.co_filename, caller.f_lineno))
        else:
            self._lines.append((time.time_ns(), None, None))


def _is_users(file: str) -> bool:
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not (standard or file.startswith(_OURS) or any(part in file for part in _GENERATED))
