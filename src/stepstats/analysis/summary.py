"""One screen: where the time and the memory went."""

from typing import TypedDict, cast

import polars as pl

from stepstats.analysis import memory
from stepstats.analysis.failure import Failure, failures
from stepstats.analysis.findings import findings
from stepstats.analysis.findings.finding import Finding
from stepstats.analysis.generation import Generation, generation
from stepstats.analysis.measures import (
    communication,
    devices,
    kinds,
    missing_kernels,
    op_costs,
    peaks,
    repeats,
    unrecorded,
    utilisation,
)
from stepstats.analysis.measures.holders import Group, Holder, Place
from stepstats.analysis.measures.resident import Resident, resident
from stepstats.analysis.measures.step_times import StepKind
from stepstats.analysis.measures.timed import Timed
from stepstats.trace import distinct
from stepstats.trace.model import Trace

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
    counter_doubt: str | None
    by_category: list[Group]
    largest_holders: list[Holder]
    # True for one allocator: the accelerator's with the highest peak, or else the host's.
    scarcest: bool


class Times(TypedDict):
    """Sums over some steps."""

    steps: int
    devices: list[devices.Device]
    time_ns: int
    phases: list[Cost]
    modules: list[Cost]
    top_ops: list[Cost]
    # By class of kernel. Empty where the time is the host's.
    classes: list[Cost]
    communication: communication.Communication | None


class Summary(Times):
    format: str
    ranks: int
    ops: int
    step_ns: int | None
    step_kinds: list[StepKind]
    # Model FLOPs utilisation in the first of `step_kinds`. Null unless the device's peak is known.
    mfu: float | None
    # How the steps were told apart.
    boundaries: list[str]
    # With several kinds of step, or one that failed, the sums over the first of `step_kinds` alone.
    main_kind: Times | None
    generation: Generation | None
    wall_ns: int | None
    elapsed_ns: int | None
    kernels_missing: bool
    time_on: str
    peaks: list[Peak]
    resident: Resident
    out_of_memory: list[Failure]
    findings: list[Finding]
    warnings: list[str]


def summary(trace: Trace) -> Summary:
    """Step time, busy devices, the costliest phases and modules, memory peaks, and findings."""
    missing = missing_kernels.warnings(trace)
    whole = Timed(trace, has_kernels=not missing)
    ended, left_out = kinds.finished(trace)
    finished = whole.part(ended)
    step_kinds = finished.times.kinds
    by_kind = {
        one["kind"]: finished.part(ended.select(kind=one["kind"]) if len(step_kinds) > 1 else ended)
        for one in step_kinds
    }
    main = next(iter(by_kind.values()), whole)
    step_peaks = peaks.by_step(trace)
    scarcest = peaks.scarcest(step_peaks)
    found, of_logs = _with_the_runs(trace, findings(whole, by_kind, step_peaks))
    return {
        "format": trace.format,
        **_times(whole.part(kinds.usual(trace)[0])),
        "steps": trace.steps["step"].n_unique(),
        "ranks": trace.steps["rank"].n_unique(),
        "ops": len(trace.ops),
        "step_ns": finished.times.step_ns,
        "step_kinds": step_kinds,
        "mfu": utilisation.mfu(main),
        "boundaries": trace.steps["boundary"].drop_nulls().unique(maintain_order=True).to_list(),
        "main_kind": None if main is whole else _times(main),
        "generation": generation(trace, finished.times, scarcest),
        "wall_ns": whole.times.wall_ns,
        "elapsed_ns": whole.times.elapsed_ns,
        "kernels_missing": bool(missing),
        "time_on": "accelerator" if op_costs.on_accelerator(trace) else "host",
        "peaks": [_peak(trace, peak, peak == scarcest) for peak in peaks.highest(step_peaks)],
        "resident": resident(trace, step_peaks),
        "out_of_memory": failures(trace),
        "findings": found,
        "warnings": [
            *trace.warnings,
            *of_logs,
            *left_out,
            *(missing or finished.times.warnings),
            *unrecorded.warnings(trace, step_peaks),
        ],
    }


def _with_the_runs(trace: Trace, of_steps: list[Finding]) -> tuple[list[Finding], list[str]]:
    if not trace._logs:
        return of_steps, []
    from stepstats.analysis.history.findings import with_the_runs

    return with_the_runs(trace, of_steps)


def _times(timed: Timed) -> Times:
    trace, ops, costs = timed.trace, timed.trace.ops, timed.costs
    work = op_costs.work_ns(trace)
    counts = costs.select((pl.col("kind") != "wait") & (work != 0)).to_series()
    named = ops["module"].is_not_null().any()
    # Ops repeat, so each kind of op is summed once, and all the rankings are of those sums.
    traits = ops.select(
        *("op", "module", "phase", "kind", "kernel_class", "input_shapes"),
        owner=pl.col("op").gather(costs["owner"]),
        counts=counts,
    )
    firsts, places = distinct.numbered(traits)
    traits = traits[firsts]
    times = distinct.sums(costs.select("forward_ns", "backward_ns", time_ns=work), places)

    def ranked(names: pl.Series, limit: int | None = MODULE_ROWS) -> list[Cost]:
        rows = times.with_columns(name=names).filter(traits["counts"]).group_by("name").sum()
        rows = rows.filter(pl.col("time_ns") > 0)
        rows = rows.select(list(Cost.__annotations__)).sort(-pl.col("time_ns"), "name")
        return cast(list[Cost], rows[:limit].to_dicts())

    return {
        "steps": trace.steps["step"].n_unique(),
        "devices": devices.devices(trace, timed.times.observed, timed.gaps),
        "time_ns": costs.select(work.sum()).item(),
        "phases": ranked(traits["phase"].fill_null("other")),
        "modules": ranked(repeats.folded(op_costs.module_names(traits), traits)) if named else [],
        "top_ops": ranked(traits["owner"]),
        "classes": ranked(traits["kernel_class"], None) if op_costs.on_accelerator(trace) else [],
        "communication": communication.totals(trace),
    }


def _peak(trace: Trace, peak: peaks.Peak, is_scarcest: bool) -> Peak:
    allocator = memory.at_peak(trace, peak, HOLDER_ROWS)
    shared = {key: value for key, value in allocator.items() if key in Peak.__annotations__}
    return cast(Peak, {**shared, "largest_holders": allocator["holders"], "scarcest": is_scarcest})
