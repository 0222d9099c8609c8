"""`diff` in a terminal, and as Markdown."""

import re
from collections.abc import Callable

from stepstats.analysis.diff import Change, Diff
from stepstats.analysis.diff.budgets import ran_out_in_words
from stepstats.trace import units
from stepstats.views.text import MISSING, Screen, known, printable

HEADER = ["Base", "New", "Change", "In gaps", "At peak", "Allocated"]
_MARKS = {"added": "+ ", "removed": "- ", "renumbered": "~ "}


def show(screen: Screen, answer: Diff) -> None:
    for line in _headlines(answer):
        screen.say(line, "bold")
    if not answer["rows"] and answer["out_of_memory"]:
        return
    # A mark, where Markdown has a word, leaves the names their room.
    remarks = [_remark(row) for row in answer["rows"]]
    rows = [
        [_MARKS.get(remark, "") + row["name"], *_figures(row)]
        for row, remark in zip(answer["rows"], remarks, strict=True)
    ]
    screen.table([f"<{answer['by'].title()}", *HEADER], rows)
    screen.blank()
    if legend := [mark + remark for remark, mark in _MARKS.items() if remark in remarks]:
        screen.say(", ".join(legend) + ".", "dim")
    for line in _footnotes(answer):
        screen.say(line, "dim")
    # An exceeded budget goes to standard error, and a doubtful one is a warning.
    for budget in answer["budgets"]:
        if not budget["exceeded"] and budget["reason"] not in answer["warnings"]:
            screen.say(f"Passed: {budget['reason']}.")


def as_markdown(answer: Diff) -> str:
    blocks = [
        f"**{'Failed' if budget['exceeded'] else 'Passed'}:** "
        + _reason(budget["reason"], budget["cause"])
        for budget in answer["budgets"]
    ]
    blocks += _headlines(answer)
    table = [[answer["by"].title(), *HEADER], [":--", *["--:"] * len(HEADER)]]
    for row in answer["rows"]:
        # A table is split at its pipes before code is looked for.
        name = _code(row["name"]).replace("|", r"\|")
        name += f" ({remark})" if (remark := _remark(row)) else ""
        table.append([name, *(MISSING if cell is None else cell for cell in _figures(row))])
    if answer["rows"] or not answer["out_of_memory"]:
        blocks += ["\n".join(f"| {' | '.join(cells)} |" for cells in table), *_footnotes(answer)]
    reasons = [budget["reason"] for budget in answer["budgets"]]
    blocks += [f"Warning: {_code(text)}" for text in answer["warnings"] if text not in reasons]
    return "\n\n".join(blocks)


def _code(text: str) -> str:
    """A code span, in which no markup, link or mention is live."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return (
        f"{fence}{text}{fence}"
        if re.fullmatch(r"[^` ](.*[^` ])?", text)
        else f"{fence} {text} {fence}"
    )


def _reason(reason: str, cause: str | None) -> str:
    return reason if cause is None else reason.replace(f": {cause}", f": {_code(cause)}", 1)


def _headlines(answer: Diff) -> list[str]:
    lines = [f"T{ran_out_in_words(failure)[1:]}." for failure in answer["out_of_memory"]]
    if time := answer["time"]:
        notes = [f"{time['new_ns'] / time['base_ns'] - 1:+.1%}"]
        if time["noise_ns"] is not None:
            notes.append(f"noise ±{time['noise_ns'] / time['base_ns']:.1%}")
        before, after = units.duration(time["base_ns"]), units.duration(time["new_ns"])
        lines.append(f"Median step {before} → {after} ({', '.join(notes)})")
        signs = {"typical op": time["drift"], "machine's probe": time["probe_change"]}
        if stated := [f"{name} {part:+.1%}" for name, part in signs.items() if part is not None]:
            lines.append(f"Without drift {time['net_change']:+.1%} ({', '.join(stated)})")
    if peak := answer["peak"]:
        before, after = units.size(peak["base_bytes"]), units.size(peak["new_bytes"])
        note = ", inferred" if "inferred" in peak["base_basis"] + peak["new_basis"] else ""
        change = peak["new_bytes"] / peak["base_bytes"] - 1
        lines.append(f"Peak {before} → {after} ({change:+.1%}{note})")
    return lines


def _footnotes(answer: Diff) -> list[str]:
    lines = ["Figures are per step. The last three columns are changes."]
    if any(row["significant"] is False and row["change_ns"] for row in answer["rows"]):
        lines.append("A change in brackets is within noise or drift.")
    if answer["omitted_rows"]:
        lines.append(f"{answer['omitted_rows']:,} more; --limit 0 shows all.")
    return [" ".join(lines)]


def _remark(row: Change) -> str:
    if row["status"] != "matched":
        return row["status"]
    return "" if row["base_name"] == row["name"] else "renumbered"


def _figures(row: Change) -> list[str | None]:
    change = _signed(units.duration, 0, row["change_ns"])
    doubtful = row["significant"] is False
    return [
        known(units.duration, row["base_ns"]),
        known(units.duration, row["new_ns"]),
        f"({change})" if doubtful and change else change,
        _signed(units.duration, 0, 0 if doubtful else row["gap_change_ns"]),
        _signed(units.size, row["base_held_bytes"], row["new_held_bytes"]),
        _signed(units.size, row["base_allocated_bytes"], row["new_allocated_bytes"]),
    ]


def _signed(format_: Callable[[float], str], base: int | None, new: int | None) -> str | None:
    if base is None or new is None:
        return None
    return "" if new == base else ("+" if new > base else "") + format_(new - base)
