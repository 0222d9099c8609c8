"""Whether a change in step time or in the peak is over its budget, and why."""

from typing import TypedDict

import polars as pl

from stepstats.errors import StepstatsError
from stepstats.trace import units
from stepstats.trace.schema import device_kind

# The most that a change shared by all ops is put down to the machine.
MAX_DRIFT = 0.2


class Time(TypedDict):
    """The median step. `drift` is the relative change of the typical op."""

    base_ns: int
    new_ns: int
    noise_ns: int | None
    drift: float | None
    base_steps: int
    new_steps: int


class Peak(TypedDict):
    """A basis is "measured", "inferred" or "lower bound"."""

    base_bytes: int
    new_bytes: int
    base_device: str
    new_device: str
    base_basis: str
    new_basis: str


class Budget(TypedDict):
    name: str
    limit: float
    change: float
    exceeded: bool
    cause: str | None
    reason: str


def time_budget(time: Time | None, rows: pl.DataFrame, limit: float, warnings: list[str]) -> Budget:
    if time is None:
        raise StepstatsError("cannot check the time budget: a trace has no timed ops")
    change_ns = time["new_ns"] - time["base_ns"]
    change, drift = change_ns / time["base_ns"], max(time["drift"] or 0, 0)
    over = change > limit
    reason = (
        f"step time {change:+.1%}, {'over' if over else 'within'} the budget of {limit * 100:g}%"
    )
    worst = rows.filter(pl.col("time_share") > 0).sort(-pl.col("time_share"), "name").head(1)
    # One row can be steady enough to prove what the noise of the whole step would hide.
    proven = worst["time_share"].sum() > limit
    # A quicker machine can hide a slower module, as a busier one can fake it.
    quicker = min(max(time["drift"] or 0, -MAX_DRIFT), 0)
    net = (1 + change) / (1 + quicker) - 1
    really_quicker = -change_ns > (time["noise_ns"] or 0)
    if not over and proven and not really_quicker and net > limit:
        over = True
        reason = (
            f"step time {change:+.1%}, or {net:+.1%} allowing for other ops that ran quicker, "
            f"over the budget of {limit * 100:g}%"
        )
    cause = doubt = None
    if over and not proven:
        if change_ns <= (time["noise_ns"] or 0):
            doubt = f"steps vary by more (±{units.duration(time['noise_ns'] or 0)}); record more"
        elif change <= MAX_DRIFT and (1 + change) / (1 + drift) - 1 <= limit:
            doubt = f"ops slowed alike ({drift:+.0%}), as on a busier machine; record both again"
    if doubt:
        reason += f", but not counted: {doubt}"
        warnings.append(reason)
    elif over and not proven and drift > change / 2:
        reason += f": ops slowed alike ({drift:+.0%}), so look for a cause that they share"
    elif over and len(worst):
        row = worst.row(0, named=True)
        cause = row["name"]
        reason += f": {cause} takes {units.duration(row['change_ns'])} more"
        if row["gap_change_ns"] > row["change_ns"] / 2:
            reason += ", mostly between ops"
    elif over:
        reason += ": no one row stands out"
    return {
        "name": "time",
        "limit": limit,
        "change": change,
        "exceeded": over and not doubt,
        "cause": cause,
        "reason": reason,
    }


def memory_budget(peak: Peak | None, rows: pl.DataFrame, limit: float) -> Budget:
    if peak is None:
        raise StepstatsError(
            "cannot check the memory budget: a trace has no memory records; `stepstats record` "
            "keeps them"
        )
    base = f"{peak['base_basis']}, {device_kind(peak['base_device'] or '')}"
    new = f"{peak['new_basis']}, {device_kind(peak['new_device'] or '')}"
    if base != new:
        raise StepstatsError(
            f"cannot check the memory budget: the peaks are not alike (base: {base}; new: {new})"
        )
    change = (peak["new_bytes"] - peak["base_bytes"]) / peak["base_bytes"]
    over = change > limit
    reason = (
        f"peak memory {change:+.1%}, {'over' if over else 'within'} the budget of {limit * 100:g}%"
    )
    cause = None
    if over:
        row = rows.sort(-pl.col("memory_share"), "name").row(0, named=True)
        cause = row["name"]
        more = units.size(row["new_held_bytes"] - row["base_held_bytes"])
        reason += f": {cause} holds {more} more at the peak"
    return {
        "name": "memory",
        "limit": limit,
        "change": change,
        "exceeded": over,
        "cause": cause,
        "reason": reason,
    }
