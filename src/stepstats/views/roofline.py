"""`roofline` in a terminal."""

from math import prod

from stepstats.analysis.roofline import Ceiling, Rated, Roofline
from stepstats.analysis.roofline.collectives import Collective
from stepstats.analysis.roofline.rows import Row
from stepstats.dialects.ops import short_name
from stepstats.trace import dtypes, units, work
from stepstats.views import findings
from stepstats.views.kernels import told_apart
from stepstats.views.names import shortened
from stepstats.views.text import Screen, known

MAX_COLLECTIVES = 8
MIN_NAMED_SHARE, MAX_NAME_WIDTH = 0.02, 40
# A narrower screen has no room for both a row's time and its rate.
WIDE = 100


def show(screen: Screen, answer: Roofline) -> None:
    _headline(screen, answer)
    for ceiling in answer["ceilings"]:
        screen.say(_ceiling(ceiling))
    _rows(screen, answer)
    if answer["collectives"]:
        _collectives(screen, answer["collectives"])
    findings.show(screen, answer["findings"])


def names_of(answer: Rated) -> list[str]:
    names = [short_name(row["name"]) for row in answer["rows"]]
    return told_apart(names) if answer["time_on"] == "accelerator" else names


def shape_of(row: Row) -> str:
    """M, K and N for a product. For any other op, the few shapes that say most."""
    if sizes := row["sizes"]:
        batch = f"{sizes['batch']} of " if sizes["batch"] > 1 else ""
        return f"{batch}{sizes['m']}×{sizes['k']}×{sizes['n']}"
    shapes = [shape for shape in row["shapes"] or [] if shape]
    if row["work"] in (work.CONVOLUTION, work.ATTENTION):
        # The input and weights, or the queries and keys. A backward op has a gradient first.
        shapes = [shape for shape in shapes if len(shape) > 2][:3]
        shapes = shapes[-2:] if row["work"] == work.CONVOLUTION else [*shapes[:1], *shapes[2:]]
    elif row["work"] == work.ELEMENTWISE:
        shapes = sorted(shapes, key=prod, reverse=True)[:1]
    else:
        shapes = shapes[:1]
    return ", ".join(dict.fromkeys("×".join(map(str, shape)) for shape in shapes))


def _headline(screen: Screen, answer: Roofline) -> None:
    time_ns, excess_ns, unknown_ns = answer["time_ns"], answer["excess_ns"], answer["no_formula_ns"]
    what = "Kernels" if answer["time_on"] == "accelerator" else "Ops"
    span = units.count(answer["steps"], "step")
    span += f" on {answer['ranks']} ranks" if answer["ranks"] > 1 else ""
    above = ""
    if excess_ns is not None:
        about = "about" if answer["inferred"] else "at least" if unknown_ns else ""
        above = f", of which {about} {units.duration(excess_ns)} is excess".replace("  ", " ")
    screen.heading(f"{what} took {units.duration(time_ns)} in {span}{above}")
    if answer["step_ns"]:
        mfu = answer["mfu"]
        used = "" if mfu is None else f", at a model FLOPs utilisation of {units.fine_share(mfu)}"
        screen.say(f"A step takes {units.duration(answer['step_ns'])}{used}.")
    if not unknown_ns:
        screen.say("All of that work has a formula.")
        return
    largest = [op for op in answer["no_formula_ops"] if op["time_ns"] >= MIN_NAMED_SHARE * time_ns]
    names = told_apart([short_name(op["name"]) for op in largest])
    listed = ", ".join(
        f"{shortened(name, MAX_NAME_WIDTH)} {units.share(op['time_ns'], time_ns)}"
        for name, op in zip(names, largest, strict=True)
    )
    screen.say(
        f"No formula for {units.share(unknown_ns, time_ns)} of that work"
        + (f", such as {listed}." if listed else ".")
    )


def _ceiling(ceiling: Ceiling) -> str:
    rates = [
        f"{_mark(peak['inferred'])}{units.si(peak['flops_per_s'])}FLOP/s"
        + (f" in {peak['dtype']}" if peak["dtype"] else "")
        for peak in ceiling["peaks"]
    ]
    if ceiling["bytes_per_s"]:
        rates.append(f"{_mark(ceiling['inferred'])}{units.si(ceiling['bytes_per_s'])}B/s")
    return f"Ceilings of {ceiling['device']}: {', '.join(rates)}."


def _rows(screen: Screen, answer: Roofline) -> None:
    rows = answer["rows"]
    types = {_dtype(row) for row in rows}
    cells = [
        [
            name,
            shape_of(row) or None,
            _dtype(row) if len(types) > 1 else None,
            f"{row['count']:,}",
            units.duration(row["time_ns"]),
            _rate(row) if screen.width >= WIDE else None,
            row["bound"],
            _efficiency(row),
            known(units.duration, row["excess_ns"]),
        ]
        for name, row in zip(names_of(answer), rows, strict=True)
    ]
    header = ["<Op", "<Shapes", "Type", "Calls", "Time", "Rate", "Bound", "Eff.", "Excess"]
    screen.table(header, cells)
    notes = []
    if answer["omitted_rows"]:
        notes.append(f"{answer['omitted_rows']:,} more; --limit 0 shows all.")
    if any(row["bound"] for row in rows):
        notes.append(
            "Excess is the time beyond the least that the ceilings allow, and efficiency is that "
            "least time over the time taken."
        )
    if len(types) == 1 and None not in types:
        notes.append(f"These rows are all in {types.pop()}.")
    if any(row["sizes"] for row in rows):
        notes.append("A product's shape is M×K×N.")
    if any(row["inferred"] for row in rows):
        notes.append(
            "~ against the best rate seen in this trace, which is not the device's limit; "
            "--peak-flops and --peak-bandwidth give that."
        )
    reasons = {row["above_ceiling"] for row in rows}
    if "cache" in reasons:
        notes.append("* above the ceiling, by no more than the device's cache can explain.")
    if "unexplained" in reasons:
        notes.append("! above the ceiling, so that or the formula may be wrong.")
    if notes:
        screen.blank()
        screen.say(" ".join(notes), "dim")


def _dtype(row: Row) -> str | None:
    dtype = work.TF32 if row["tf32"] else row["dtype"]
    return dtype and dtypes.short_name(dtype)


def _rate(row: Row) -> str | None:
    if row["flops_per_s"] and row["bound"] != "memory":
        return f"{units.si(row['flops_per_s'])}FLOP/s"
    return known(_bandwidth, row["bytes_per_s"])


def _efficiency(row: Row) -> str | None:
    if row["efficiency"] is None:
        return None
    flag = {"cache": "*", "unexplained": "!", None: ""}[row["above_ceiling"]]
    return f"{_mark(row['inferred'])}{units.share(row['efficiency'], 1)}{flag}"


def _collectives(screen: Screen, rows: list[Collective]) -> None:
    screen.heading("Collectives")
    shown = rows[:MAX_COLLECTIVES]
    has_groups = len({row["group"] for row in rows}) > 1
    has_waits = any(row["waiting_ns"] is not None for row in shown)
    cells = []
    for row in shown:
        mark = "~" * ("group_size" in row["inferred"])
        is_split = row["waiting_ns"] is not None
        rate = row["transfer_bus_bytes_per_s" if is_split else "bus_bytes_per_s"]
        cells.append(
            [
                told_apart([row["name"]])[0],
                row["group"] if has_groups else None,
                None if row["group_size"] is None else f"{mark}{row['group_size']}",
                known(units.size, row["bytes"]),
                f"{row['count']:,}",
                units.duration(row["time_ns"]),
                units.duration(row["exposed_ns"]),
                known(units.duration, row["waiting_ns"]),
                None if rate is None else mark + _bandwidth(rate),
            ]
        )
    header = ["<Call", "<Group", "Of", "Size", "Calls", "Time", "Exposed", "~Waiting", "Bus rate"]
    screen.table(header, cells)
    notes = [f"{len(rows) - len(shown):,} more; --json has all."] if len(rows) > len(shown) else []
    notes.append("Exposed time has no compute beside it.")
    if has_waits:
        notes.append("Where the waiting for other ranks is known, the bus rate leaves it out.")
    else:
        notes.append(
            "Times and rates include waiting for other ranks, which only the traces of all ranks "
            "can tell from transfer."
        )
    if any(row["inferred"] for row in shown):
        notes.append("~ inferred, not stated in the trace.")
    screen.blank()
    screen.say(" ".join(notes), "dim")


def _mark(inferred: list[str]) -> str:
    return "~" if inferred else ""


def _bandwidth(bytes_per_s: float) -> str:
    return f"{units.si(bytes_per_s)}B/s"
