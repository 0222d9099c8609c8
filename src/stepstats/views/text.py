"""Lines and tables for a terminal. Whatever comes from a trace stays plain text."""

import re
from collections.abc import Callable, Sequence

from rich.cells import cell_len
from rich.text import Text

from stepstats.views.names import shortened, shortened_apart

# Control characters, and the marks that reorder or break a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_EIGHTHS = " ▏▎▍▌▋▊▉"
_HEIGHTS = " ▁▂▃▄▅▆▇█"
GAP = "  "
MISSING = "-"
# A column of names is cut to no less than the first, and to the second before others give way.
_MIN_WIDTH, _FAIR_WIDTH = 8, 16


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def known(format_: Callable[[float], str], value: float | None) -> str | None:
    return None if value is None else format_(value)


def without_folder(line: str | None) -> str | None:
    return line and line.rpartition("/")[2]


def chart_row(eighths: Sequence[int], row: int) -> str:
    """One row, counted from the bottom, of columns whose heights are in eighths of a row."""
    return "".join(_HEIGHTS[min(max(height - 8 * row, 0), 8)] for height in eighths).rstrip()


def bar(share: float, width: int = 10) -> str:
    whole, eighths = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    return ("█" * whole + _EIGHTHS[eighths]).rstrip().ljust(width)


class Screen:
    """Collects the lines of one answer, none wider than `width`."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.lines: list[Text] = []

    def blank(self) -> None:
        if self.lines and self.lines[-1].plain:
            self.lines.append(Text())

    def say(self, text: str, style: str = "", indent: int = 0) -> None:
        """A paragraph, wrapped."""
        line = ""
        room = self.width - indent
        # Only at plain spaces, so that a figure and its unit can be kept together.
        for word in re.split(r"(?<!\d) |(?<=\d) (?![KMGT]?i?B\b|[mµn]?s\b)", printable(text)):
            if line and cell_len(line) + 1 + cell_len(word) > room:
                self.lines.append(Text(" " * indent + line, style))
                line = ""
            line = f"{line} {shortened(word, room)}" if line else shortened(word, room)
        self.lines.append(Text(" " * indent + line, style))

    def heading(self, text: str) -> None:
        self.blank()
        self.say(text, "bold")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str | None]]) -> None:
        """A header that starts with "<" marks a column of names, which gives way to the others.

        The rest are figures. A column with nothing but None in it is left out.
        """
        kept = [i for i in range(len(header)) if any(row[i] is not None for row in rows)]
        is_name = [header[i].startswith("<") for i in kept]
        cells = [[header[i].removeprefix("<") for i in kept]]
        cells += [
            [printable(MISSING if row[i] is None else row[i] or "") for i in kept] for row in rows
        ]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        excess = sum(widths) + len(GAP) * (len(widths) - 1) - self.width
        names = [i for i, name in enumerate(is_name) if name]

        def spare(column: int) -> int:
            """The first column of names says what a row is, so it gets twice the others' room."""
            is_detail = column != names[0] and widths[column] > _FAIR_WIDTH
            return widths[column] * (2 if is_detail else 1)

        for _ in range(excess if names else 0):
            widest = max(names, key=spare)
            if widths[widest] <= _MIN_WIDTH:
                break
            widths[widest] -= 1
        columns = [
            [shortened(title, width), *shortened_apart(column, width)]
            for (title, *column), width in zip(zip(*cells, strict=True), widths, strict=True)
        ]
        self.blank()
        for number, row in enumerate(zip(*columns, strict=True) if rows else []):
            parts = []
            for cell, width, name in zip(row, widths, is_name, strict=True):
                padding = " " * (width - cell_len(cell))
                parts.append(cell + padding if name else padding + cell)
            self.lines.append(Text(GAP.join(parts).rstrip(), "" if number else "bold"))

    def text(self) -> Text:
        return Text("\n").join(self.lines)
