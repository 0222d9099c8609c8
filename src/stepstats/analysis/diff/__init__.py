"""What changed between two traces, and whether it is in budget. See docs/methods/diff.md."""

import math
from typing import TypedDict, cast

import polars as pl

from stepstats.analysis.diff import costs, limits
from stepstats.analysis.diff.budgets import (
    SHARED,
    Budget,
    PeakChange,
    RanOut,
    TimeChange,
    memory_budget,
    out_of_memory_budget,
    time_budget,
)
from stepstats.analysis.diff.costs import Memory, Side
from stepstats.analysis.diff.drift import ERRORS, MIN_STEPS, Drift, drift_between
from stepstats.analysis.diff.names import paired
from stepstats.analysis.failure import failures
from stepstats.analysis.measures import kinds, missing_kernels, op_costs, peaks
from stepstats.analysis.memory import NOT_RECORDED
from stepstats.errors import StepstatsError
from stepstats.trace.model import Trace
from stepstats.trace.schema import step_kind

GROUPINGS = ("module", "op", "node", "kind")
# Quartiles of a few steps can agree by luck, so a row's noise is never put below these shares.
ROW_FLOOR, STEP_FLOOR = 0.1, 0.005
MIN_SHARED_OPS = 0.1


class Change(TypedDict):
    """Per step, and without submodules. Times include the gaps."""

    name: str
    base_name: str | None
    status: str
    base_ns: int | None
    new_ns: int | None
    change_ns: int | None
    gap_change_ns: int | None
    noise_ns: int | None
    significant: bool | None
    base_held_bytes: int | None
    new_held_bytes: int | None
    base_allocated_bytes: int | None
    new_allocated_bytes: int | None
    time_share: float | None
    memory_share: float | None


class Diff(TypedDict):
    by: str
    out_of_memory: list[RanOut]
    time: TimeChange | None
    peak: PeakChange | None
    rows: list[Change]
    omitted_rows: int
    budgets: list[Budget]
    warnings: list[str]


def diff(
    base: Trace, new: Trace, *, by: str = "module", fail_over: limits.FailOver | None = None
) -> Diff:
    """Time and memory per step and group, worst first.

    `fail_over` holds budgets, such as {"time": 0.1, "memory": "8GiB"}: a fraction or "10%" limits
    the rise as a share, "+20ms" limits it as an amount, and "8GiB" limits the new figure itself.
    Each gets an entry in `budgets`; one that cannot be checked is an error.
    """
    if by not in GROUPINGS:
        raise StepstatsError(f"cannot compare by {by!r}: choose from {', '.join(GROUPINGS)}")
    wanted = limits.parsed(fail_over or {})
    warnings = [f"base: {text}" for text in base.warnings] + [f"new: {t}" for t in new.warnings]
    ran_out = [*_ran_out("base", base), *_ran_out("new", new)]
    if wanted and len(base.failures) and not len(new.failures):
        raise StepstatsError("cannot check a budget: the base run ran out of memory")
    missing = _missing_kernels(base, new)
    if missing and not ran_out and any(limit.name == "time" for limit in wanted):
        raise StepstatsError(f"cannot check the time budget: {missing[0]}")
    warnings += missing
    answer: Diff = {
        "by": by,
        "out_of_memory": ran_out,
        "time": None,
        "peak": None,
        "rows": [],
        "omitted_rows": 0,
        "budgets": [out_of_memory_budget(limit, ran_out[-1]) for limit in wanted if ran_out],
        "warnings": warnings,
    }
    if any(len(kinds.finished(trace)[0].failures) for trace in (base, new)):
        warnings.append("a step that ran out of memory is not whole, so nothing is compared")
        return answer

    by = answer["by"] = _grouping(base, new, by, warnings)
    sides = [costs.side(trace, by) for trace in _of_one_kind(base, new, warnings)]
    is_timed = all(side.step_ns and side.steps["ns"].median() for side in sides)
    drift = drift_between(*sides) if is_timed else None
    time = answer["time"] = _time(sides[0], sides[1], drift, warnings)
    if ran_out:
        warnings.append(
            "times are those of the steps that finished; the peaks are not compared, since a run "
            "that ran out of memory never reached its own"
        )
        memories = Memory(base, None), Memory(new, None)
    else:
        memories = _like_peaks(base, new, warnings)
        answer["peak"] = _peak(*memories, warnings)
    rows = _rows(sides, memories, by, time, answer["peak"], drift.machine if drift else 0)
    answer["rows"] = cast(list[Change], rows.to_dicts())
    if not ran_out:
        answer["budgets"] = [
            time_budget(time, drift, rows, limit, warnings)
            if limit.name == "time"
            else memory_budget(answer["peak"], rows, limit)
            for limit in wanted
        ]
    return answer


def _ran_out(run: str, trace: Trace) -> list[RanOut]:
    return [
        RanOut(
            run=run,
            rank=failure["rank"],
            step=failure["step"],
            requested_bytes=failure["requested_bytes"],
            held_bytes=failure["held_bytes"],
        )
        for failure in failures(trace)[:1]
    ]


def _missing_kernels(base: Trace, new: Trace) -> list[str]:
    before, after = (missing_kernels.warnings(trace) for trace in (base, new))
    if before == after:
        return [f"base and new: {text}" for text in before]
    return [f"base: {text}" for text in before] + [f"new: {text}" for text in after]


def _of_one_kind(base: Trace, new: Trace, warnings: list[str]) -> tuple[Trace, Trace]:
    """The steps of the base's main kind, or else of each trace's own."""
    base, new = (kinds.finished(trace)[0] for trace in (base, new))
    main, new_main = (kinds.main(trace)[0] for trace in (base, new))
    kind, new_kind = (t.steps.select(step_kind.first()).item() for t in (main, new_main))
    if kind is not None and new.steps.select((step_kind == kind).any()).item():
        new_main = new.select(kind=kind)
        if len(main.steps) < len(base.steps) or len(new_main.steps) < len(new.steps):
            warnings.append(f"times are those of the {kind} steps; --kind chooses another kind")
    elif not {kind, new_kind} & {"other", None}:
        warnings.append(f"new has no {kind} steps, so its {new_kind} steps are compared with them")
    return main, new_main


def _like_peaks(base: Trace, new: Trace, warnings: list[str]) -> tuple[Memory, Memory]:
    """Each trace's peak. Of two with inferred lifetimes, both use a counter or neither does."""
    found = [peaks.scarcest(peaks.by_step(trace)) for trace in (base, new)]
    first, second = found
    if first and second and first.inferred and second.inferred and first.counted != second.counted:
        plain = [peaks.scarcest(peaks.by_step(t, with_counters=False)) for t in (base, new)]
        if not any(peak and peak.is_lower_bound for peak in plain):
            found, lacking = plain, "new" if first.counted else "base"
            warnings.append(f"{lacking} has no counter of its peak, so neither trace's is used")
    return Memory(base, found[0]), Memory(new, found[1])


def _grouping(base: Trace, new: Trace, by: str, warnings: list[str]) -> str:
    first, second = (set(trace.ops["op"].unique()) for trace in (base, new))
    if by == "module" and len(first & second) < MIN_SHARED_OPS * min(len(first), len(second)):
        warnings.append("the traces share next to no op names, so they are compared by kind of op")
        return "kind"
    named = [t.ops["module"].count() + t._buffers.rows["module"].count() for t in (base, new)]
    if by == "module" and not all(named):
        warnings.append("a trace names no modules, so they are compared by op")
        return "op"
    return by


def _time(base: Side, new: Side, drift: Drift | None, warnings: list[str]) -> TimeChange | None:
    if drift is None:
        warnings.append("a trace has no timed ops, so times are not compared")
        return None
    if drift.step_noise is None:
        warnings.append(
            f"too few steps to tell change from noise ({len(base.steps)} and {len(new.steps)}), "
            f"so changes are taken at face value; record at least {MIN_STEPS} of each"
        )
    on = ["accelerator" if op_costs.on_accelerator(side.trace) else "host" for side in (base, new)]
    if on[0] != on[1]:
        warnings.append(f"rows have {on[0]} time for the base, and {on[1]} time for the new trace")
    base_ns, new_ns = (cast(int, side.step_ns) for side in (base, new))
    return {
        "base_ns": base_ns,
        "new_ns": new_ns,
        "noise_ns": None if drift.step_noise is None else round(drift.step_noise * base_ns),
        "drift": drift.typical_op,
        "probe_change": drift.probe,
        "net_change": drift.net,
        "base_steps": len(base.steps),
        "new_steps": len(new.steps),
    }


def _peak(base: Memory, new: Memory, warnings: list[str]) -> PeakChange | None:
    if not (base.peak and new.peak and base.peak.peak_bytes):
        warnings.append(f"{'new' if base.peak else 'base'}: {NOT_RECORDED}")
        return None
    basis = [_basis(peak) for peak in (base.peak, new.peak)]
    if set(basis) not in ({"measured"}, {"counted"}):
        warnings.append(
            f"the peaks are not both measured in full (base: {basis[0]}, new: {basis[1]})"
        )
    return {
        "base_bytes": base.peak.peak_bytes,
        "new_bytes": new.peak.peak_bytes,
        "base_device": base.peak.device,
        "new_device": new.peak.device,
        "base_basis": basis[0],
        "new_basis": basis[1],
    }


def _basis(peak: peaks.Peak) -> str:
    if peak.counter_doubt == "shared":
        return SHARED
    if peak.counted:
        return "counted"
    if peak.inferred:
        return "inferred lower bound" if peak.is_lower_bound else "inferred"
    return "lower bound" if peak.is_lower_bound else "measured"


def _joined(sides: list[Side], memories: tuple[Memory, Memory], by: str) -> pl.DataFrame:
    """A row per group, with each side's figures as `base_…` and `new_…`, or else zero."""
    left, right = (
        costs.times(side, by)
        .join(costs.sizes(memory, by), on="name", how="full", coalesce=True)
        .select(pl.all().name.prefix(prefix))
        for side, memory, prefix in zip(sides, memories, ("base_", "new_"), strict=True)
    )
    # A group that both runs have need not take time or hold memory in both.
    known = [costs.all_names(memory.trace, by) for memory in memories]
    if by in ("module", "node"):
        described = (
            pl.concat([side.ops.select("name", "op", "input_shapes"), names], how="diagonal")
            for side, names in zip(sides, known, strict=True)
        )
        pairs = paired(*described).select(base_name="name", new_name="name_new")
    else:
        pairs = known[0].join(known[1], on="name").select(base_name="name", new_name="name")
    rows = pairs.join(left, on="base_name", how="full", coalesce=True).join(
        right, on="new_name", how="full", coalesce=True
    )
    figures = pl.exclude("base_name", "new_name")
    return rows.filter(pl.any_horizontal(figures.is_not_null())).with_columns(figures.fill_null(0))


def _rows(
    sides: list[Side],
    memories: tuple[Memory, Memory],
    by: str,
    time: TimeChange | None,
    peak: PeakChange | None,
    machine: float,
) -> pl.DataFrame:
    def change(name: str) -> pl.Expr:
        return pl.col(f"new_{name}") - pl.col(f"base_{name}")

    def whole(value: pl.Expr, known: object) -> pl.Expr:
        return value.round().cast(pl.Int64) if known else pl.lit(None, pl.Int64)

    step_ns = time["base_ns"] if time else 1
    has_noise = time is not None and time["noise_ns"] is not None
    # Drift is taken out only as far as it explains a change: it never makes one.
    drift_ns = pl.col("base_ns") * machine
    own_ns = change("ns") - change("ns").clip(drift_ns.clip(None, 0), drift_ns.clip(0, None))
    noise_ns = pl.max_horizontal(
        ERRORS * (pl.col("base_variance") + pl.col("new_variance")).sqrt(),
        ROW_FLOOR * pl.col("base_ns"),
        STEP_FLOOR * step_ns,
    )
    significant = own_ns.abs() > noise_ns
    counted_ns = own_ns * significant if has_noise else own_ns

    # When the peak moves to another moment, rows that did not change hold other amounts at it.
    # So prefer rows whose own buffers changed, if those account for half of the peak's change.
    rise = peak["new_bytes"] - peak["base_bytes"] if peak else 0
    direct = change("held").clip(change("owned").clip(None, 0), change("owned").clip(0, None))
    explained = (direct * math.copysign(1, rise)).clip(0, None).sum() >= abs(rise) / 2
    counted_bytes = pl.when(explained).then(direct).otherwise(change("held"))

    unknown = pl.lit(None, pl.Float64)
    rows = _joined(sides, memories, by).select(
        name=pl.coalesce("new_name", "base_name"),
        base_name="base_name",
        status=pl.when(pl.col("base_name").is_null())
        .then(pl.lit("added"))
        .when(pl.col("new_name").is_null())
        .then(pl.lit("removed"))
        .otherwise(pl.lit("matched")),
        base_ns=whole(pl.col("base_ns"), len(sides[0].steps)),
        new_ns=whole(pl.col("new_ns"), len(sides[1].steps)),
        change_ns=whole(change("ns"), time),
        gap_change_ns=whole(change("gap_ns"), time),
        noise_ns=whole(noise_ns, has_noise),
        significant=significant if has_noise else pl.lit(None, pl.Boolean),
        base_held_bytes=whole(pl.col("base_held"), memories[0].peak),
        new_held_bytes=whole(pl.col("new_held"), memories[1].peak),
        base_allocated_bytes=whole(pl.col("base_allocated"), memories[0].peak),
        new_allocated_bytes=whole(pl.col("new_allocated"), memories[1].peak),
        time_share=counted_ns / step_ns if time else unknown,
        memory_share=counted_bytes / peak["base_bytes"] if peak else unknown,
    )
    # Rises, then falls, then what did not change by more than noise.
    return rows.sort(
        -pl.max_horizontal("time_share", "memory_share", 0),
        pl.min_horizontal("time_share", "memory_share", 0),
        pl.col("base_allocated_bytes") - pl.col("new_allocated_bytes"),
        -pl.col("change_ns"),
        "name",
        "status",
        nulls_last=True,
    )
