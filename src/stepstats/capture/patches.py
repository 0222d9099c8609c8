"""Changes to a runtime that can be undone."""

from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        original = getattr(owner, name)

        def restore() -> None:
            # The script may have wrapped ours since. Ours then stays, and only passes calls on.
            if getattr(owner, name) is value:
                setattr(owner, name, original)

        self._undo.append(restore)
        setattr(owner, name, value)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
