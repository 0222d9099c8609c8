"""`ranks` in a terminal."""

from stepstats.analysis.ranks import Group, Rank, Ranks
from stepstats.analysis.ranks.excess import BETWEEN_STEPS, Excess
from stepstats.dialects.gpu.short_names import short_kernel_name
from stepstats.trace import units
from stepstats.views.text import Screen, known

RANK_ROWS = 16
GROUP_ROWS = 8
EXPLAINED = 3


def show(screen: Screen, answer: Ranks) -> None:
    ranks = answer["ranks"]
    present = units.count(len(ranks), "rank")
    if answer["absent_ranks"]:
        present = f"{len(ranks):,} of {len(ranks) + answer['absent_ranks']:,} ranks"
    screen.heading(f"{present}, {units.count(len(answer['steps']), 'step')}. {verdict(answer)}")
    # Of many, those that stand out at either end.
    ordered = sorted(ranks, key=lambda row: (row["waiting_ns"] or 0, -(row["compute_ns"] or 0)))
    half = RANK_ROWS // 2
    shown = ranks if len(ranks) <= RANK_ROWS else ordered[:half] + ordered[-half:]
    screen.table(
        ["Rank", "Step", "Compute", "Exposed", "Overlapped", "Waiting", "Peak", "<"],
        [_row(row, row["rank"] in answer["late_ranks"]) for row in shown],
    )
    screen.blank()
    notes = ["Times are per step."]
    if any(row["communication_ns"] for row in shown):
        notes.append("Communication is exposed, or overlapped by compute.")
    if len(shown) < len(ranks):
        basis = "wait" if answer["matched_steps"] else "compute"
        notes.append(f"These are the ranks that {basis} least and most; --json has all.")
    if answer["matched_steps"]:
        notes.append("Waiting is communication before the last rank came, inferred.")
    if any("peak_bytes" in row["inferred"] for row in shown):
        notes.append("~ marks an inferred peak.")
    if any(row["peak_is_lower_bound"] for row in shown):
        notes.append("≥ marks a peak without what was held before the trace.")
    screen.say(" ".join(notes), "dim")
    groups = answer["groups"]
    if len(groups) > 1:
        _groups(screen, groups)
    elif groups and groups[0]["last_rank"] is not None and not answer["late_ranks"]:
        screen.say(f"On average, rank {groups[0]['last_rank']} arrives last.")
    _stages(screen, [row for row in shown if row["bubble_ns"] is not None])

    by_number = {row["rank"]: row for row in ranks}
    for rank in answer["late_ranks"][:EXPLAINED]:
        _explain(screen, by_number[rank])


def verdict(answer: Ranks) -> str:
    late, steps = answer["late_ranks"], answer["matched_steps"]
    if not steps:
        return "Whether there is a straggler is not known."
    if not late:
        among = " among these" if answer["absent_ranks"] else ""
        often = " step after step" if steps[1:] else ""
        return f"No straggler{among}: no rank is late by much{often}."
    stages = {rank for pipeline in answer["pipelines"] for rank in pipeline["stragglers"]}
    most_ns = next(row["late_ns"] for row in answer["ranks"] if row["rank"] == late[0]) or 0
    who = f"Rank{'s' if late[1:] else ''} {_listed(late)}"
    how_late = f"{'up to ' if late[1:] else ''}{units.duration(most_ns)} late"
    if late != answer["stragglers"]:
        return f"{who} came {how_late} in step {steps[0]}, which can be chance."
    if stages.issuperset(late):
        more_work = f"{'up to ' if late[1:] else ''}{units.duration(most_ns)} more work per step"
        return f"{who} {'are the slow stages' if late[1:] else 'is the slow stage'}: {more_work}."
    return f"{who} {'are the stragglers' if late[1:] else 'is the straggler'}, {how_late} per step."


def label(excess: Excess) -> str:
    if excess["by"] == "gap":
        return excess["name"] if excess["name"] == BETWEEN_STEPS else f"no op, {excess['name']}"
    name = short_kernel_name(excess["name"]) if excess["by"] == "op" else excess["name"]
    return f"{excess['by']} {name}{', on the accelerator' if excess['on'] != 'host' else ''}"


def _groups(screen: Screen, groups: list[Group]) -> None:
    worst = sorted(groups, key=lambda group: (not group["stragglers"], -group["waiting_ns"]))
    rows: list[list[str | None]] = [
        [
            "(inferred)" if group["inferred"] else group["name"],
            _listed(group["ranks"]),
            units.duration(group["waiting_ns"]),
            _listed(group["stragglers"]) or "none",
        ]
        for group in worst[:GROUP_ROWS]
    ]
    screen.table(["<Group", "<Ranks", "Mean waiting", "<Straggler"], rows)
    if more := len(groups[GROUP_ROWS:]):
        screen.say(f"{more:,} more groups; --json has all.", "dim")


def _stages(screen: Screen, stages: list[Rank]) -> None:
    if not stages:
        return
    rows: list[list[str | None]] = [
        [
            f"rank {row['rank']}",
            units.duration(row["work_ns"] or 0),
            units.duration(row["bubble_ns"] or 0),
            units.share(row["bubble_ns"] or 0, row["step_ns"] or 0),
        ]
        for row in stages
    ]
    screen.table(["<Pipeline stage", "Work", "Bubble", "Of the step"], rows)
    screen.blank()
    screen.say(
        "A bubble is time spent waiting for another stage, or with no work, inferred.", "dim"
    )


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8:,} more" if ranks[8:] else ""
    return ", ".join(map(str, ranks[:8])) + more


def _row(row: Rank, is_late: bool) -> list[str | None]:
    times = [
        row["step_ns"],
        row["compute_ns"],
        row["exposed_ns"],
        row["overlap_ns"],
        row["waiting_ns"],
    ]
    mark = "≥" * bool(row["peak_is_lower_bound"]) + "~" * ("peak_bytes" in row["inferred"])
    return [
        str(row["rank"]),
        *(known(units.duration, ns) for ns in times),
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
