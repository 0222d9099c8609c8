"""A rank that falls behind the others.

Ranks that wait for each other all take equally long, so parts of the step are compared too: those
in which a rank cannot be waiting for another.
"""

from typing import NamedTuple

import numpy as np

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import Ranked, ranked
from stepstats.analysis.history import curves
from stepstats.analysis.history.curves import Floats, Ints
from stepstats.analysis.history.steps import Steps
from stepstats.trace import units

STEPS_A_BLOCK, MIN_BLOCKS = 5, 6
# The rank's extra time must be this share of a step, and this share of the others' time in it.
MIN_SHARE_OF_STEP, MIN_SHARE_OF_PART, MIN_NS = 0.15, 0.5, 10**6
MIN_SHARE_OF_WHOLE_STEPS = 0.3

# In this order, since a later part includes an earlier one.
_PARTS = {
    "input": ("waiting for input", "Look at that rank's share of the data, and at its disk."),
    "gc": ("in Python's garbage collector", "Find the objects that pile up on that rank."),
    "forward": ("before its backward pass", ""),
    "computing": ("computing", ""),
    "step": ("on a step", ""),
}
# These parts have no wait for a core in them.
_EXACT = {"step", "computing"}
_OTHERWISE = (
    "Look at what only that rank does, at the sizes of its batches and at its machine. `stepstats "
    "ranks` compares the ranks' ops in the recorded windows."
)


class Pace(NamedTuple):
    """One rank's time in each part, for blocks of steps that begin at `steps`."""

    rank: int
    kind: str
    steps: Ints
    parts: dict[str, Floats]


def pace_of(steps: Steps) -> Pace:
    edges = curves.block_edges(len(steps), STEPS_A_BLOCK)
    parts = {"input": steps.input, "gc": steps.gc, "step": steps.own}
    # With a device, a host that waits for another rank spins, and does so anywhere in the step.
    if not steps.runs_ahead:
        parts |= {"forward": steps.forward, "computing": steps.cpu}
    medians = {
        name: curves.block_medians(ns, edges) for name, ns in parts.items() if ns is not None
    }
    # The wait for a core may have fallen in any part that is timed by the clock.
    queued = curves.block_medians(steps.queued, edges)
    bounds = {f"least {name}": medians[name] - queued for name in medians.keys() - _EXACT}
    return Pace(steps.log.rank, steps.kind, steps.numbers[edges[:-1]], medians | bounds)


def among(paces: list[Pace]) -> Ranked | None:
    """`paces` are of one kind of step."""
    if len(paces) < 2:
        return None
    last = min(pace.steps[-1] for pace in paces)
    grid = paces[0].steps[paces[0].steps <= last]
    if len(grid) < MIN_BLOCKS:
        return None

    def of_all(name: str) -> Floats:
        return np.array([np.interp(grid, pace.steps, pace.parts[name]) for pace in paces])

    step = np.median(of_all("step"), axis=0)
    for part in _PARTS:
        if not all(part in pace.parts for pace in paces):
            continue
        times = of_all(part)
        # The lower median, so that of two ranks the quicker is the measure.
        usual = np.sort(times, axis=0)[(len(paces) - 1) // 2]
        extra = (times if part in _EXACT else of_all(f"least {part}")) - usual
        share = MIN_SHARE_OF_WHOLE_STEPS if part == "step" else MIN_SHARE_OF_PART
        is_behind = extra >= np.maximum(MIN_SHARE_OF_STEP * step, share * usual).clip(MIN_NS)
        # For each rank, the start that leaves most blocks behind and fewest not, up to the end.
        scores = np.cumsum(np.where(is_behind, 1, -3)[:, ::-1], axis=1)[:, ::-1]
        worst, first = np.unravel_index(scores.argmax(), scores.shape)
        if scores[worst, first] >= max(MIN_BLOCKS, len(grid) / 20):
            own_ns, others_ns, step_ns = (
                round(np.median(each[first:])) for each in (times[worst], usual, step)
            )
            found = evidence.Straggler(
                rank=paces[worst].rank,
                from_step=int(grid[first]),
                part=part,
                own_ns=own_ns,
                others_ns=others_ns,
                step_ns=step_ns,
            )
            return _finding(found).of_kind(paces[0].kind)
    return None


def _finding(found: evidence.Straggler) -> Ranked:
    extra_ns = found["own_ns"] - found["others_ns"]
    doing, change = _PARTS[found["part"]]
    return ranked(
        min(extra_ns / found["step_ns"], 1),
        "straggler",
        f"Rank {found['rank']} falls behind from about step {found['from_step']:,}: it spends "
        f"{units.duration(found['own_ns'])} {doing}, and the others "
        f"{units.duration(found['others_ns'])}",
        found,
        change or _OTHERWISE,
        saving_ns=extra_ns,
    )
