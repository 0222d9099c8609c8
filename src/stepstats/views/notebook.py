"""Answers that a notebook draws as the terminal does, and that are otherwise plain dicts."""

import reprlib
from collections.abc import Callable, Sequence
from functools import wraps
from html import escape
from importlib import import_module
from typing import Any

from rich.text import Text

from stepstats.views.text import Screen

WIDTH = 110
MAX_TABLE_ROWS = 30
MAX_LINES = 200
MAX_WARNINGS = 10
MAX_REPR = 2000

# Colours are left to the notebook, whose theme may be light or dark.
_CSS = {"bold": "font-weight:bold", "dim": "opacity:0.7"}


class Answer(dict[str, Any]):
    # The module of `views` that draws it.
    _view = ""

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        """A copy or a pickle is a dict, and needs no stepstats to load."""
        return dict, (dict(self),)

    def __str__(self) -> str:
        return dict.__repr__(self)

    def __repr__(self) -> str:
        if len(whole := str(self)) <= MAX_REPR:
            return whole
        brief = reprlib.Repr()
        brief.maxlevel, brief.maxlist, brief.maxdict = 1, 3, 3
        return "{" + ", ".join(f"{key!r}: {brief.repr(v)}" for key, v in self.items()) + "}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Without this, IPython saves every row in the notebook beside the HTML."""
        printer.text("\n".join(line.plain for line in _lines(self)) if self._view else repr(self))

    def _repr_html_(self) -> str | None:
        if not self._view:
            return None
        body = "\n".join(map(_html, _lines(self)))
        return f'<pre style="line-height:1.3;white-space:pre;overflow-x:auto">{body}</pre>'


def displayed(analysis: Callable[..., dict[str, Any]], view: str) -> Callable[..., Answer]:
    """`analysis`, with results that the `show` of a module in `views` draws."""

    @wraps(analysis)
    def answered(*arguments: Any, **options: Any) -> Answer:
        answer = Answer(analysis(*arguments, **options))
        answer._view = view
        return answer

    # Where pickle finds the function, to send it to another process.
    answered.__module__ = "stepstats"
    return answered


class _Cell(Screen):
    """A notebook has no --limit, and a function's default is every row."""

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str | None]]) -> None:
        super().table(header, rows[:MAX_TABLE_ROWS])
        if len(rows) > MAX_TABLE_ROWS:
            self.say("… and more rows, all of which are in the result.", "dim")


def _lines(answer: Answer) -> list[Text]:
    screen = _Cell(WIDTH)
    import_module(f"stepstats.views.{answer._view}").show(screen, answer)
    if len(screen.lines) > MAX_LINES:
        del screen.lines[MAX_LINES:]
        screen.say("… and more, all of which is in the result.", "dim")
    screen.blank()
    for warning in answer["warnings"][:MAX_WARNINGS]:
        screen.say(f"Warning: {warning}")
    if more := len(answer["warnings"][MAX_WARNINGS:]):
        screen.say(f"… and {more:,} more in the result's warnings.", "dim")
    return screen.lines if screen.lines[-1].plain else screen.lines[:-1]


def _html(line: Text) -> str:
    css = _CSS.get(str(line.style))
    return f'<span style="{css}">{escape(line.plain)}</span>' if css else escape(line.plain)
