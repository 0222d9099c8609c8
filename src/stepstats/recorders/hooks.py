"""What `stepstats record` hooks a script with: import watchers, patches and a step counter."""

import importlib.abc
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stepstats.recorders.faults import faults_as_warnings

if TYPE_CHECKING:
    from stepstats.recorders.recorder import Recorder


class Finished(SystemExit):
    """Ends the script, under --exit."""


class Steps:
    """The Recorder as hooks drive it. It is made on first use, after the script's own imports."""

    def __init__(self, make_recorder: Callable[[], "Recorder"], exit_when_done: bool) -> None:
        # What a step is in this script, once that is known.
        self.unit: str | None = None
        self.recorder: Recorder | None = None
        self._make_recorder = make_recorder
        self._exit_when_done = exit_when_done
        # By runtime, what to tell the user if no step was found.
        self.advice: dict[str, str] = {}
        self._script_thread = (os.getpid(), threading.get_ident())
        self._unhooks: list[Callable[[], None]] = []

    @property
    def finished(self) -> bool:
        return self.recorder is not None and self.recorder._finished

    def on_script_thread(self) -> bool:
        return (os.getpid(), threading.get_ident()) == self._script_thread

    def on_finish(self, unhook: Callable[[], None]) -> None:
        self._unhooks.append(unhook)

    def run(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        unit: str = "module call",
    ) -> Any:
        """Make one call a step, if this script's steps are calls of that kind."""
        if self.recorder is None or (self.unit != unit and self._has_nothing_to_lose()):
            self._new_recorder(unit)
        if self.recorder is None or self.unit != unit or self.recorder._in_step or self.finished:
            return target(*args, **kwargs)
        result = self.recorder.run(target, *args, **kwargs)
        self._finish_if_done()
        return result

    def restart(self, unit: str) -> None:
        """Begin step 0 now. Any steps so far were of a lesser kind, and will be replaced."""
        self.close()
        self._new_recorder(unit)
        if self.recorder:
            self.recorder._begin()

    def next(self) -> None:
        """End the step that is running, and begin another."""
        if self.recorder and self.recorder._in_step:
            self.recorder._end()
            if not self._finish_if_done():
                self.recorder._begin()

    def close(self, error: BaseException | None = None) -> None:
        if self.recorder and self.recorder._in_step:
            self.recorder._abandon(error)

    def _has_nothing_to_lose(self) -> bool:
        """A module call or two, as in an export, do not make a script a PyTorch one."""
        recorder = self.recorder
        return self.unit == "module call" and not (
            recorder and (recorder._saved or recorder._in_step)
        )

    def _new_recorder(self, unit: str) -> None:
        with faults_as_warnings("nothing is recorded"):
            self.recorder, self.unit = self._make_recorder(), unit

    def _finish_if_done(self) -> bool:
        if self.finished:
            for unhook in self._unhooks:
                unhook()
            if self._exit_when_done:
                raise Finished(0)
        return self.finished


class Patches:
    """Changes to a runtime that can be undone."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        original = getattr(owner, name)
        setattr(owner, name, value)

        def restore() -> None:
            # The script may have wrapped ours since. Ours then stays, and only passes calls on.
            if getattr(owner, name) is value:
                setattr(owner, name, original)

        self._undo.append(restore)

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


class ImportWatcher(importlib.abc.MetaPathFinder):
    """Runs a module's first import inside a context of ours. The script decides when that is."""

    def __init__(self) -> None:
        self._contexts: dict[str, Callable[[], AbstractContextManager[None]]] = {}
        sys.meta_path.insert(0, self)

    def around(self, name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
        self._contexts[name] = context

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._contexts:
            return None
        # A script may look a module up without importing it, so the entry stays until it runs.
        context = self._contexts.pop(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._contexts[name] = context
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            self._contexts.pop(name, None)
            with context():
                execute(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
