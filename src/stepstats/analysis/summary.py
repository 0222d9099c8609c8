"""One screen: where the time and the memory went."""

from typing import TypedDict, cast

import polars as pl

from stepstats.analysis import memory, top
from stepstats.analysis.failure import Failure, failures
from stepstats.analysis.findings import findings
from stepstats.analysis.findings.finding import Finding
from stepstats.analysis.measures import devices, missing_kernels, step_times
from stepstats.analysis.measures.holders import Group, Holder, Place
from stepstats.trace import lifetimes
from stepstats.trace.model import Trace, must_be_loaded

MODULE_ROWS = 8
HOLDER_ROWS = 4


class Cost(TypedDict):
    """Time on the accelerator if the trace has one, else on the host, summed over steps."""

    name: str
    time_ns: int
    forward_ns: int
    backward_ns: int


class Peak(TypedDict):
    name: str
    device: str
    rank: int
    step: int
    peak_bytes: int
    baseline_bytes: int | None
    peak_op: Place | None
    inferred: list[str]
    by_category: list[Group]
    largest_holders: list[Holder]


class Summary(TypedDict):
    format: str
    steps: int
    ranks: int
    ops: int
    step_ns: int | None
    wall_ns: int | None
    elapsed_ns: int | None
    devices: list[devices.Device]
    kernels_missing: bool
    time_on: str
    time_ns: int
    phases: list[Cost]
    modules: list[Cost]
    top_ops: list[Cost]
    peaks: list[Peak]
    out_of_memory: list[Failure]
    findings: list[Finding]
    warnings: list[str]


def summary(trace: Trace) -> Summary:
    """Step time, busy devices, the costliest phases and modules, memory peaks, and findings."""
    must_be_loaded(trace)
    ops = trace.ops
    costs = top.op_costs(trace)
    work = top.work_ns(trace)
    ran = step_times.op_spans(ops)
    steps = step_times.measured(trace, ran)
    # Ranks run side by side, so a step takes as long as it does on the slowest.
    walls = step_times.step_walls(ran).group_by("step").agg(pl.col("wall_ns").max())
    spans = step_times.step_spans(trace, ran)
    missing = missing_kernels.warnings(trace)
    gaps = None if missing else devices.idle_gaps(trace, step_times.observed(steps))
    levels = lifetimes.levels(trace.allocations)
    peaks = memory.peaks(trace, levels)
    highest = peaks.unique(["rank", "allocator", "device"], keep="first", maintain_order=True)
    named = ops["module"].is_not_null().any()

    def ranked(names: pl.Series, merge_repeats: bool = False) -> list[Cost]:
        rows = top.own_costs(costs, names).select("name", "forward_ns", "backward_ns", time_ns=work)
        rows = (_with_repeats_merged(rows) if merge_repeats else rows).filter(pl.col("time_ns") > 0)
        rows = rows.select(list(Cost.__annotations__)).sort(-pl.col("time_ns"), "name")
        return cast(list[Cost], rows.head(MODULE_ROWS).to_dicts())

    return {
        "format": trace.format,
        "steps": trace.steps["step"].n_unique(),
        "ranks": trace.steps["rank"].n_unique(),
        "ops": len(ops),
        "step_ns": step_times.step_ns(steps) if len(walls) else None,
        "wall_ns": int(walls["wall_ns"].sum()) if len(walls) else None,
        "elapsed_ns": step_times.covered_ns(spans) if len(walls) else None,
        "devices": devices.devices(trace, step_times.observed(steps), gaps),
        "kernels_missing": bool(missing),
        "time_on": "accelerator" if top.on_accelerator(trace) else "host",
        "time_ns": costs.select(work.sum()).item(),
        "phases": ranked(ops["phase"].fill_null("other")),
        "modules": ranked(top.module_names(ops), merge_repeats=True) if named else [],
        "top_ops": ranked(ops["op"].gather(costs["owner"])),
        "peaks": [_peak(memory.at_peak(trace, levels, row)) for row in highest.to_dicts()],
        "out_of_memory": failures(trace),
        "findings": findings(
            trace,
            steps=steps,
            gaps=gaps,
            work_ns=costs.select(work).to_series(),
            levels=levels,
            peaks=peaks,
        ),
        "warnings": [*trace.warnings, *missing],
    }


def _with_repeats_merged(rows: pl.DataFrame) -> pl.DataFrame:
    """Make one row of `blocks.0.mlp` and `blocks.1.mlp`, named `blocks.*.mlp`."""
    name = pl.col("name")
    pattern = name.str.replace_all(r"([./_])\d+([./])", "$1*$2")
    return (
        rows.group_by(pattern=pattern)
        .agg(pl.exclude("name").sum(), name.first(), members=pl.len())
        .with_columns(name=pl.when(pl.col("members") > 1).then("pattern").otherwise(name))
    )


def _peak(allocator: memory.Allocator) -> Peak:
    shared = {key: value for key, value in allocator.items() if key in Peak.__annotations__}
    return cast(Peak, {**shared, "largest_holders": allocator["holders"][:HOLDER_ROWS]})
