"""`query` in a terminal."""

from rich.cells import cell_len
from rich.text import Text

from stepstats.analysis.query import Query
from stepstats.trace import units
from stepstats.views.text import GAP, MISSING, Screen, printable

MAX_ROWS = 200
# A column of names is not squeezed below this, to make a table fit.
MIN_NAME_WIDTH = 24


def show(screen: Screen, answer: Query) -> None:
    rows = answer["rows"][:MAX_ROWS]
    titles = [printable(name) for name in answer["columns"]]
    cells = [[_cell(row[name]) for name in answer["columns"]] for row in rows]
    is_name = [
        title.startswith("<") or any(isinstance(row[name], str | list | dict) for row in rows)
        for name, title in zip(answer["columns"], titles, strict=True)
    ]
    widths = [max(map(cell_len, column)) for column in zip(titles, *cells, strict=True)]
    needed = (min(w, MIN_NAME_WIDTH) if n else w for w, n in zip(widths, is_name, strict=True))
    if sum(width + len(GAP) for width in needed) - len(GAP) <= screen.width:
        screen.table(["<" * n + title for title, n in zip(titles, is_name, strict=True)], cells)
    else:
        margin = max(map(cell_len, titles))
        for row in cells:
            screen.blank()
            for title, cell in zip(titles, row, strict=True):
                padding = " " * (margin - cell_len(title))
                screen.lines.append(Text.assemble((title, "bold"), padding, GAP, cell))
    screen.blank()
    count = units.count(len(answer["rows"]), "row")
    if len(rows) < len(answer["rows"]):
        count += ", not all shown; --json has every one"
    screen.say(f"{count}.", "dim")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e6 <= abs(value) < 1e19 else f"{value:.6g}"
    return MISSING if value is None else printable(str(value))
