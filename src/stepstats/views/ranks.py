"""`ranks` in a terminal."""

from stepstats.analysis.ranks import BETWEEN_STEPS, Excess, Rank, Ranks
from stepstats.dialects.gpu.short_names import short_kernel_name
from stepstats.trace import units
from stepstats.views.text import Screen

RANK_ROWS = 16
EXPLAINED = 3


def show(screen: Screen, answer: Ranks) -> None:
    ranks = answer["ranks"]
    screen.heading(
        f"{units.count(len(ranks), 'rank')}, {units.count(len(answer['steps']), 'step')}. "
        f"{verdict(answer)}"
    )
    # Of many, those that stand out at either end.
    ordered = sorted(ranks, key=lambda row: (row["waiting_ns"] or 0, -(row["compute_ns"] or 0)))
    half = RANK_ROWS // 2
    shown = ranks if len(ranks) <= RANK_ROWS else ordered[:half] + ordered[-half:]
    screen.table(
        ["Rank", "Step", "Compute", "Communication", "Overlap", "Waiting", "Peak", "<"],
        [_row(row, row["rank"] in answer["late_ranks"]) for row in shown],
    )
    screen.blank()
    notes = ["Times are per step."]
    if len(shown) < len(ranks):
        basis = "wait" if answer["matched_steps"] else "compute"
        notes.append(f"These are the ranks that {basis} least and most; --json has all.")
    if answer["matched_steps"]:
        notes.append("Waiting is the part of communication before the last rank came, inferred.")
    if any("peak_bytes" in row["inferred"] for row in shown):
        notes.append("~ marks an inferred peak.")
    if any(row["peak_is_lower_bound"] for row in shown):
        notes.append("≥ marks a peak without what was held before the trace.")
    screen.say(" ".join(notes), "dim")

    by_number = {row["rank"]: row for row in ranks}
    for rank in answer["late_ranks"][:EXPLAINED]:
        _explain(screen, by_number[rank])


def verdict(answer: Ranks) -> str:
    late, steps = answer["late_ranks"], answer["matched_steps"]
    if not steps:
        return "Whether there is a straggler is not known."
    if not late:
        return f"No straggler: no rank is late by much{' step after step' if steps[1:] else ''}."
    most_ns = next(row["late_ns"] for row in answer["ranks"] if row["rank"] == late[0]) or 0
    more = f" and {len(late) - 8:,} more" if late[8:] else ""
    who = f"Rank{'s' if late[1:] else ''} {', '.join(map(str, late[:8]))}{more}"
    how_late = f"{'up to ' if late[1:] else ''}{units.duration(most_ns)} late"
    if late != answer["stragglers"]:
        return f"{who} came {how_late} in step {steps[0]}, which can be chance."
    return f"{who} {'are the stragglers' if late[1:] else 'is the straggler'}, {how_late} per step."


def label(excess: Excess) -> str:
    if excess["by"] == "gap":
        return excess["name"] if excess["name"] == BETWEEN_STEPS else f"no op, {excess['name']}"
    name = short_kernel_name(excess["name"]) if excess["by"] == "op" else excess["name"]
    return f"{excess['by']} {name}{', on the accelerator' if excess['on'] != 'host' else ''}"


def _row(row: Rank, is_late: bool) -> list[str | None]:
    times = [
        row["step_ns"],
        row["compute_ns"],
        row["communication_ns"],
        row["overlap_ns"],
        row["waiting_ns"],
    ]
    mark = "≥" * bool(row["peak_is_lower_bound"]) + "~" * ("peak_bytes" in row["inferred"])
    return [
        str(row["rank"]),
        *(None if ns is None else units.duration(ns) for ns in times),
        None if row["peak_bytes"] is None else mark + units.size(row["peak_bytes"]),
        "late" if is_late else "",
    ]


def _explain(screen: Screen, row: Rank) -> None:
    if not row["excess"]:
        screen.blank()
        screen.say(f"Nothing that was recorded on rank {row['rank']} explains why it is late.")
        return
    screen.table(
        [f"<Where rank {row['rank']} takes longer", "It takes", "Typical"],
        [
            [label(part), units.duration(part["time_ns"]), units.duration(part["typical_ns"])]
            for part in row["excess"]
        ],
    )
