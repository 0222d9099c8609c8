"""What the recorded windows add to the log: the line that leaks, and the module that slowed."""

from collections import Counter
from typing import NamedTuple

import polars as pl

from stepstats.analysis.diff import costs
from stepstats.analysis.diff.drift import drift_between
from stepstats.analysis.findings.growth import MIN_GROWTH_STEPS, could_leak, with_window
from stepstats.analysis.measures import missing_kernels
from stepstats.dialects.allocators import holds_host_memory
from stepstats.trace import lifetimes
from stepstats.trace.model import Trace, with_steps
from stepstats.trace.schema import is_on_accelerator, step_kind

# A module is named if it has this share of the extra time, if that is this share of the earlier
# step, and if it slowed by this factor more than the rest of the step did.
MIN_SHARE_OF_EXTRA, MIN_SHARE_OF_STEP, MIN_FACTOR = 0.6, 0.1, 1.5
_CALL = ["name", "line", "op", "input_shapes"]


class Holder(NamedTuple):
    module: str | None
    line: str | None
    # Per step.
    bytes: float


class Slowed(NamedTuple):
    """A part of the step, and its time in the first window and in the late one's `steps`."""

    module: str | None
    line: str | None
    before_ns: int
    after_ns: int
    step_before_ns: int
    step_after_ns: int
    steps: list[int]


def growing_lines(
    trace: Trace, rank: int, kind: str | None, from_step: int, device: str
) -> list[Holder]:
    """The lines whose buffers pile up in the last window since `from_step`, the worst first."""
    # An evaluation collects its outputs for a while, which says nothing of a leak in other steps.
    is_relevant = pl.lit(kind == "eval") | (step_kind != "eval")
    late = [
        steps
        for steps in _windows(trace.steps.filter(is_relevant, rank=rank))
        if len(steps) >= MIN_GROWTH_STEPS and steps[-1] >= from_step
    ]
    if not late or trace.allocators["inferred"].any():
        return []
    on_host = holds_host_memory(pl.col("allocator"), pl.col("device"))
    there = pl.when(is_on_accelerator(pl.lit(device))).then(~on_host).otherwise(on_host)
    buffers = trace._buffers.where(could_leak & there)
    # Buffers from before a window have no line. From its second step on, any that a step hands
    # to the next has one, and so counts the same at both ends.
    first, last = late[-1][1], late[-1][-1]
    held = [
        buffers.in_step(rank, step)
        .filter(lifetimes.held_before)
        .select("module", "line", pl.col("bytes") * sign / (last - first))
        for step, sign in ((first, -1), (last, 1))
    ]
    rises = pl.concat(held).group_by("module", "line").sum()
    # What replaces buffers from before the window, as in a queue of results, is no growth.
    if rises["bytes"].sum() < rises["bytes"].clip(0).sum() / 2:
        return []
    rises = rises.filter(pl.col("bytes") > 0).sort(-pl.col("bytes"), "line", "module")
    return [Holder(*row) for row in rises.iter_rows()]


def slowed(trace: Trace, rank: int, kind: str, from_step: int) -> Slowed | None:
    """What is slower in the last window since `from_step` than in the first, if one thing is."""
    steps = trace.steps.filter(step_kind == kind, rank=rank)
    windows = _windows(steps)
    if len(windows) < 2 or not windows[0][-1] < from_step <= windows[-1][0]:
        return None
    if missing_kernels.warnings(trace):
        return None
    sides = [
        costs.side(with_steps(trace, steps.filter(pl.col("step").is_in(window))), "module")
        for window in (windows[0], windows[-1])
    ]
    if not all(side.step_ns and len(side.ops) for side in sides):
        return None
    before, after = map(_least_times, sides)
    # The probe is left out: whatever slowed all ops alike, it points at no module.
    pace = 1 + (drift_between(*sides).typical_op or 0)
    rows = (
        before.join(after, on=["name", "line"], how="full", coalesce=True, nulls_equal=True)
        .select("name", "line", pl.col("^.*ns.*$").fill_null(0))
        .with_columns(
            extra=pl.col("ns_right") - pace * pl.col("ns"),
            extra_work=pl.col("work_ns_right") - pace * pl.col("work_ns"),
        )
    )
    return _culprit(rows, windows[-1])


def _windows(steps: pl.DataFrame) -> list[list[int]]:
    windows = with_window(steps).group_by("window", maintain_order=True).agg("step")
    return windows["step"].to_list()


def _least_times(side: costs.Side) -> pl.DataFrame:
    """Per name and line, a step's `ns` and the `work_ns` in that, if each call is at its quickest.

    A busy machine interrupts most steps, but seldom the same call in all of them.
    """
    ops = side.ops.with_columns(side.trace.ops["line"]).filter(pl.col("kind") != "wait")
    gaps = ops.with_columns(name="gap_name", ns="gap_ns", work_ns=0).filter(pl.col("ns") > 0)
    parts = [ops.with_columns(ns="work_ns", is_gap=False), gaps.with_columns(is_gap=True)]
    return (
        pl.concat(parts, how="diagonal_relaxed")
        .with_columns(call=pl.int_range(pl.len()).over(*_CALL, "is_gap", "step"))
        .group_by(*_CALL, "is_gap", "call")
        .agg(pl.col("ns", "work_ns").min(), steps=pl.len())
        .filter(2 * pl.col("steps") > len(side.steps))
        .group_by("name", "line")
        .agg(pl.col("ns", "work_ns").sum())
    )


def _culprit(rows: pl.DataFrame, steps: list[int]) -> Slowed | None:
    by_name = rows.group_by("name").agg(pl.col("extra").sum())
    least_ns = max(
        MIN_SHARE_OF_EXTRA * float(by_name["extra"].clip(0).sum()),
        MIN_SHARE_OF_STEP * float(rows["ns"].sum()),
    )
    extra_ns: Counter[str] = Counter()
    for name, own_ns in by_name.iter_rows():
        extra_ns.update(dict.fromkeys(_with_parents(name), own_ns))
    module = max((name for name in extra_ns if extra_ns[name] >= least_ns), key=len, default=None)
    if module is None:
        return None
    inside = [name for name in by_name["name"] if module in _with_parents(name)]
    own = rows.filter(pl.col("name").is_in(inside))
    before_ns, after_ns, step_before_ns, step_after_ns = (
        int(part[name].sum()) for part in (own, rows) for name in ("ns", "ns_right")
    )
    rest_factor = max(step_after_ns - after_ns, 1) / max(step_before_ns - before_ns, 1)
    if after_ns < MIN_FACTOR * rest_factor * before_ns:
        return None
    # A gap is charged to the op after it, whose line is not what took the time.
    lines = own.group_by("line").agg(pl.col("extra_work").sum()).drop_nulls()
    lines = lines.filter(pl.col("extra_work") >= MIN_SHARE_OF_EXTRA * extra_ns[module])
    line = lines.sort("extra_work")["line"][-1] if len(lines) else None
    # Work outside any module goes by its phase, in brackets.
    named = None if module.startswith("(") else module
    if not (named or line):
        return None
    return Slowed(named, line, before_ns, after_ns, step_before_ns, step_after_ns, steps)


def _with_parents(module: str) -> list[str]:
    return [module[:end] for end, letter in enumerate(module + ".") if letter in "./" and end]
