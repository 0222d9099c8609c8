"""Arguments and output that the commands share."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from stepstats.cli.parsing import Argument, Option

TracePath = Annotated[
    Path,
    Argument(metavar="TRACE", help="A trace file, or a folder or archive of them."),
]
Step = Annotated[int | None, Option("--step", help="Only this step.")]
Rank = Annotated[int | None, Option("--rank", help="Only this rank.")]
Kind = Annotated[
    str | None, Option("--kind", help="Only steps of this kind, such as train or eval.")
]
Model = Annotated[
    Path | None,
    Option("--model", help="For an ONNX Runtime profile: the model, for edges and memory."),
]
Limit = Annotated[
    int | None,
    Option(min=0, help="Rows to show; 0 is all. By default a screenful, and in JSON all."),
]
AsJson = Annotated[bool, Option("--json", help="Print the answer as JSON.")]
Force = Annotated[bool, Option("--force", help="Replace what is already there.")]

PIPED_WIDTH = 80
MAX_WIDTH = 120


def rows_to_show(limit: int | None, screenful: int, as_json: bool) -> int:
    return limit if limit is not None else 0 if as_json else screenful


def emit(text: str) -> None:
    """Print to standard output. A reader that leaves early, as `head` does, is no failure."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def tell(message: str) -> None:
    """One line on standard error."""
    from stepstats.views.text import printable

    sys.stdout.flush()
    print(f"stepstats: {printable(message)}", file=sys.stderr)


def deliver(answer: Mapping[str, Any], view: str, as_json: bool = False) -> None:
    """Print an answer, as JSON or with the `show` of a module in `views`."""
    if as_json:
        emit(json.dumps(answer, indent=2))
    else:
        _draw(import_module(f"stepstats.views.{view}").show, answer)
    tell_warnings(answer)


def tell_warnings(answer: Mapping[str, Any]) -> None:
    for warning in answer["warnings"]:
        tell(f"warning: {warning}")


def _draw(show: Callable[..., None], answer: Mapping[str, Any]) -> None:
    from rich.console import Console

    from stepstats.views.text import Screen

    console = Console(highlight=False, soft_wrap=True)
    screen = Screen(min(console.width, MAX_WIDTH) if console.is_terminal else PIPED_WIDTH)
    show(screen, answer)
    text = screen.text()
    text.rstrip()
    with console.capture() as drawn:
        console.print(text, end="")
    emit(drawn.get())
