"""`top` in a terminal."""

import re
from collections.abc import Iterator

from stepstats.analysis.top import Row, Top
from stepstats.trace import units
from stepstats.trace.scopes import LAST_SEGMENT
from stepstats.views.kernels import told_apart
from stepstats.views.text import Screen, known


def show(screen: Screen, answer: Top) -> None:
    total, by = answer["total"], answer["by"]
    if total["self_ns"] is None:
        screen.say("No ops were recorded.")
        return
    on_device = total["device_ns"] is not None
    times = f"{units.duration(total['self_ns'] or 0)} on the host"
    if on_device:
        times = f"{units.duration(total['device_ns'] or 0)} on accelerators, {times}"
    screen.heading(f"{times}, over {units.count(answer['steps'], 'step')}")

    is_tree = by == "module"
    names = [row["name"] for row in answer["rows"]]
    labels = told_apart(names) if on_device and by in ("kernel", "op") else names
    named = _tree(answer["rows"]) if is_tree else zip(labels, answer["rows"], strict=True)
    whole_ns = total["device_ns" if on_device else "self_ns"] or 0
    rows = []
    for name, row in named:
        # A kernel with a row of its own has no time on the host.
        self_ns = None if row["device_ns"] and not row["self_ns"] else row["self_ns"]
        cost_ns = row["device_ns" if on_device else "total_ns" if is_tree else "self_ns"] or 0
        rows.append(
            [
                name,
                units.share(cost_ns, whole_ns),
                known(units.duration, row["device_ns"]),
                None if is_tree else known(units.duration, self_ns),
                known(units.duration, row["total_ns"]) if is_tree or not on_device else None,
                known(units.duration, row["forward_ns"] or None) if is_tree else None,
                known(units.duration, row["backward_ns"] or None) if is_tree else None,
                None if is_tree else f"{row['count']:,}",
                known(units.size, row["allocated_bytes"] or None),
                known(units.si, row["flops_per_s"]),
            ]
        )
    allocated = "~Allocated" if answer["inferred"] else "Allocated"
    header = [f"<{by.title()}", "Share", "Device", "Host" if on_device else "Self"]
    header += [
        "Host" if on_device else "Total",
        "Forward",
        "Backward",
        "Count",
        allocated,
        "FLOP/s",
    ]
    screen.table(header, rows)

    screen.blank()
    if answer["omitted_rows"]:
        screen.say(f"{answer['omitted_rows']:,} more; --limit 0 shows all.", "dim")
    if rows and total["flops"] and total["flops_per_s"]:
        is_mixed = by in ("module", "phase", "line")
        screen.say(
            f"{units.si(total['flops'])}FLOPs at {units.si(total['flops_per_s'])}FLOP/s, in ops "
            f"that take {units.share(answer['flops_coverage'] or 0, 1)} of the time. Others have "
            "no formula" + (", and no row's rate counts their time." if is_mixed else "."),
            "dim",
        )
    if answer["inferred"]:
        screen.say("~ inferred from the graph, not measured.", "dim")


def _tree(rows: list[Row]) -> Iterator[tuple[str, Row]]:
    """Rows under their parents, keeping the order of siblings, each with its drawn label."""
    names = {row["name"] for row in rows}
    children: dict[str, list[Row]] = {}
    for row in rows:
        parent = re.sub(LAST_SEGMENT, "", row["name"], count=1)
        children.setdefault(parent if parent in names else "", []).append(row)
    pending = [("", "", "", row) for row in reversed(children.get("", []))]
    while pending:
        parent, branch, trunk, row = pending.pop()
        yield branch + (row["name"][len(parent) + 1 :] if parent else row["name"]), row
        for place, child in enumerate(reversed(children.get(row["name"], []))):
            drawn = ("└ ", "  ") if place == 0 else ("├ ", "│ ")
            pending.append((row["name"], trunk + drawn[0], trunk + drawn[1], child))
