"""How much of a change in step time is the machine's doing. docs/methods/diff.md has the rules."""

import math
from dataclasses import dataclass
from typing import cast

import polars as pl

from stepstats.analysis.diff.costs import Side, spread
from stepstats.analysis.measures import op_costs

MIN_STEPS = 3
MIN_CELLS = 5
# Standard errors that a change must pass. The step needs more, since it can fail a build.
ERRORS, STEP_ERRORS = 2, 3
# How far all ops can move together on an unchanged model, beyond what the probe shows.
LEEWAY, LEEWAY_WITHOUT_PROBE = 0.15, 0.2
# Calls in one cell do the same work, so a larger batch or one more call is never drift.
_CELL = ["module", "op", "input_shapes"]


@dataclass(frozen=True)
class Drift:
    """Relative changes from the base to the new run. Noise is null with too few steps."""

    typical_op: float | None
    probe: float | None
    # The part of the typical op's change that is put down to the machine.
    machine: float
    step_noise: float | None
    # The step's change without the machine's part.
    net: float
    net_noise: float | None


def drift_between(base: Side, new: Side) -> Drift:
    """Both sides must have timed steps."""
    cells = _cells(base), _cells(new)
    steps = [_paced(side, own) for side, own in zip((base, new), cells, strict=True)]
    typical_op = _typical_change(*cells)

    # The probe runs on the host, and says nothing of an accelerator.
    on_host = not any(op_costs.on_accelerator(side.trace) for side in (base, new))
    probed = on_host and all((rows["probe_ns"].fill_null(0) > 0).all() for rows in steps)
    probe = _change(steps, "paced_probe_ns") if probed else None
    if probed:
        leeway = max(LEEWAY, _noise(steps, "paced_probe_ns", ERRORS) or 0)
    else:
        leeway = max(LEEWAY_WITHOUT_PROBE, _noise(steps, "pace", STEP_ERRORS) or 0)
    machine = _machine(typical_op, probe or 0, leeway)

    step_noise, paced_noise = (_noise(steps, name, STEP_ERRORS) for name in ("ns", "paced_ns"))
    # A step that mostly waits does not follow its ops' pace, and is steadier as it is.
    steadier = "ns" if (step_noise or 0) <= (paced_noise or 0) else "paced_ns"
    return Drift(
        typical_op=typical_op,
        probe=probe,
        machine=machine,
        step_noise=step_noise,
        net=(1 + _change(steps, steadier)) / (1 + machine) - 1,
        net_noise=step_noise if steadier == "ns" else paced_noise,
    )


def _typical_change(base: pl.DataFrame, new: pl.DataFrame) -> float | None:
    before, after = (
        cells.group_by(_CELL).agg(pl.col("usual_ns").first(), pl.col("total_ns").sum())
        for cells in (base, new)
    )
    both = before.join(after, on=_CELL, nulls_equal=True)
    ratio = both.select(_typical(pl.col("usual_ns_right") / pl.col("usual_ns"))).item()
    # The few small ops that another batch size leaves alone do not speak for the rest.
    is_most = 2 * both["total_ns"].sum() >= before["total_ns"].sum()
    return ratio - 1 if ratio is not None and is_most else None


def _machine(typical_op: float | None, probe: float, leeway: float) -> float:
    if typical_op is None:
        return max(probe, 0)
    if abs((1 + typical_op) / (1 + probe) - 1) <= leeway:
        return typical_op
    # The probe accounts for a change that the ops show, and never makes one.
    return min(max(probe, min(typical_op, 0)), max(typical_op, 0))


def _cells(of: Side) -> pl.DataFrame:
    """Per cell and step, the `ns` of one call, and `usual_ns`: its median over steps."""
    calls = of.ops.filter(pl.col("work_ns") > 0).group_by(*_CELL, "step")
    return calls.agg(ns=pl.col("work_ns").mean(), total_ns=pl.col("work_ns").sum()).with_columns(
        usual_ns=pl.col("ns").median().over(_CELL)
    )


def _paced(of: Side, cells: pl.DataFrame) -> pl.DataFrame:
    """Per step: its `pace` against the run's usual one, and its times as at the usual pace."""
    paces = cells.group_by("step").agg(pace=_typical(pl.col("ns") / pl.col("usual_ns")))
    probes = of.trace.steps.group_by("step").agg(pl.col("probe_ns").mean())
    return (
        of.steps.join(paces, on="step", how="left")
        .join(probes, on="step", how="left")
        .with_columns(pl.col("pace").fill_null(1))
        .with_columns((pl.col("ns", "probe_ns") / pl.col("pace")).name.prefix("paced_"))
    )


def _typical(ratio: pl.Expr) -> pl.Expr:
    """A median over cells, with weights that no one large op can dominate."""
    weight = pl.col("usual_ns").sqrt()
    weight = pl.min_horizontal(weight, weight.top_k(MIN_CELLS).min()).sort_by(ratio)
    middle = ratio.sort().filter(weight.cum_sum() >= weight.sum() / 2).first()
    return pl.when(pl.len() >= MIN_CELLS).then(middle)


def _change(steps: list[pl.DataFrame], name: str) -> float:
    base, new = (cast(float, rows[name].median()) for rows in steps)
    return new / base - 1


def _noise(steps: list[pl.DataFrame], name: str, errors: int) -> float | None:
    """That many standard errors of `_change`."""
    if min(map(len, steps)) < MIN_STEPS:
        return None
    variance = sum(rows.select(spread(name, len(rows))).item() for rows in steps)
    return errors * math.sqrt(variance) / cast(float, steps[0][name].median())
