"""One trace's side of a comparison: what each op and each gap cost, and what held the peak."""

import re
from dataclasses import dataclass

import polars as pl

from stepstats.analysis.diff.names import op_kinds
from stepstats.analysis.measures import gaps, op_costs, peaks
from stepstats.analysis.measures.holders import buffers_of, live_after
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.trace import intervals, lifetimes
from stepstats.trace.labels import UNEXPLAINED
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, conform, end_ns, is_device_work, is_host

BETWEEN_OPS = "(between ops)"
BETWEEN_STEPS = "(between steps)"
HELD_BEFORE = "(held before the step)"
_OF_ANY_TRACE = (BETWEEN_OPS, BETWEEN_STEPS, HELD_BEFORE, f"({UNEXPLAINED})")
_SEPARATOR = re.compile(r"(?<=.)[./]")


@dataclass(frozen=True)
class Side:
    """`ops` has a row per op with its group's `name`, `work_ns`, and the `gap_ns` charged to it.

    `steps` has each step's `ns` on its slowest rank, the `between_ns` of that which lies outside
    its bounds, and its number of `ranks`. They are the steps of `trace`, which has one kind.
    """

    trace: Trace
    ops: pl.DataFrame
    steps: pl.DataFrame
    step_ns: int | None


@dataclass(frozen=True)
class Memory:
    """A peak in any kind of step of the whole `trace`."""

    trace: Trace
    peak: peaks.Peak | None


def side(trace: Trace, by: str) -> Side:
    times = StepTimes(trace)
    ops, bounds, owners = trace.ops, times.exclusive, op_costs.owners(trace.ops)
    names = _names(ops, by)
    if op_costs.on_accelerator(trace):
        working, work = ops.select(is_device_work).to_series(), pl.col("duration_ns")
    else:
        working, work = _host_work(ops), pl.col("self_ns")
    shapes = pl.col("input_shapes").gather(owners)
    costs = ops.select(
        "step", "module", "op", shapes, "kind", name=names, work_ns=work * working
    ).with_columns(
        _gaps(ops, working, bounds),
        gap_name=ops["gap_module"].fill_null(names) if by == "module" else names,
    )
    own = bounds.select(*STEP_KEY, own_ns=intervals.length_ns)
    steps = (
        times.timed.join(own, on=STEP_KEY)
        .group_by("step")
        .agg(
            ns=intervals.length_ns.max(),
            between_ns=(intervals.length_ns - pl.col("own_ns")).clip(0).mean(),
            ranks=pl.len(),
        )
    )
    return Side(trace, costs, steps, times.step_ns)


def _names(ops: pl.DataFrame, by: str) -> pl.Series:
    """The group of each op."""
    if by == "module":
        return op_costs.module_names(ops)
    if by == "kind":
        return op_kinds(ops)
    return ops[by].fill_null(f"(no {by})").gather(op_costs.owners(ops))


def all_names(trace: Trace, by: str) -> pl.DataFrame:
    """Each `name` that a row of this trace could have, whatever its steps happened to cost."""
    names = [*_names(trace.ops, by).unique(), *_OF_ANY_TRACE, f"(no {by})"]
    if by == "module":
        modules = pl.concat([trace.ops["gap_module"], trace._buffers.rows["module"]])
        names = [*names, *modules.drop_nulls().unique()]
        # A module that only calls others shows up just when a gap happens to fall in it.
        names += [name[: dot.start()] for name in names for dot in _SEPARATOR.finditer(name)]
    return pl.DataFrame({"name": names}, schema={"name": pl.String}).unique()


def _host_work(ops: pl.DataFrame) -> pl.Series:
    """All host ops but outer annotations, whose own time is better told as gaps between modules."""
    placed = pl.col("module").is_not_null() | pl.col("phase").is_in(["optimizer", "data"])
    solid = ops.select(is_host & ((pl.col("kind") != "range") | placed)).to_series()
    return intervals.nearest(ops["parent"], solid).is_not_null() & ops.select(is_host).to_series()


def _gaps(ops: pl.DataFrame, working: pl.Series, bounds: pl.DataFrame) -> pl.Series:
    """Time in which nothing ran, charged to the next op: Python prepares an op, then calls it.

    Where that op has no module, the gap goes to the op before, if that has one in the same phase.
    """
    work = ops.select(*STEP_KEY, "id", "start_ns", end_ns).filter(working)
    idle = gaps.in_steps(work, bounds)
    named, phase = ops["module"].is_not_null(), ops["phase"]
    after, before = idle["next"], idle["previous"]
    placed = named | ops["gap_module"].is_not_null()
    leaving = (
        named.gather(before) & ~placed.gather(after) & (phase.gather(before) == phase.gather(after))
    )
    charged = pl.when(leaving | after.is_null()).then("previous").otherwise("next")
    sums = idle.group_by(op_id=charged).agg(pl.col("gap_ns").sum()).drop_nulls()
    return intervals.by_row(sums["op_id"], sums["gap_ns"], len(ops))


def spread(name: str, steps: int) -> pl.Expr:
    """The variance of a median over steps, from quartiles so that one slow step does not count."""
    values = pl.col(name)
    deviation = (values.quantile(0.75, "linear") - values.quantile(0.25, "linear")) / 1.349
    return (1.253 * deviation) ** 2 / steps


def times(of: Side, by: str) -> pl.DataFrame:
    """Per name, medians over steps of the mean over ranks: `ns`, its `gap_ns`, and `variance`."""
    ops = of.ops.filter(pl.col("kind") != "wait")
    work = ops.group_by("name", "step").agg(pl.col("work_ns").sum())
    idle = (
        ops.filter(pl.col("gap_ns") > 0)
        .group_by("step", name="gap_name")
        .agg(pl.col("gap_ns").sum())
    )
    sums = pl.concat([work, idle], how="diagonal").group_by("name", "step").sum()
    if by != "module":
        between = sums.group_by("step").agg(pl.col("gap_ns").sum(), name=pl.lit(BETWEEN_OPS))
        parts = [sums.drop("gap_ns"), between.filter(pl.col("gap_ns") > 0)]
        sums = pl.concat(parts, how="diagonal")
    ranks = of.steps.select("step", "ranks")
    outside = of.steps.filter(pl.col("between_ns") > 0).select(
        "step", name=pl.lit(BETWEEN_STEPS), gap_ns=pl.col("between_ns") * pl.col("ranks")
    )
    sums = pl.concat([sums, outside], how="diagonal_relaxed")
    # A step in which a name did not run counts as zero for it.
    return (
        sums.select("name")
        .unique()
        .join(ranks, how="cross")
        .join(sums, on=["name", "step"], how="left")
        .with_columns(pl.col("work_ns", "gap_ns").fill_null(0) / pl.col("ranks"))
        .with_columns(ns=pl.col("work_ns") + pl.col("gap_ns"))
        .group_by("name")
        .agg(pl.col("ns", "gap_ns").median(), variance=spread("ns", max(len(ranks), 1)))
    )


def sizes(of: Memory, by: str) -> pl.DataFrame:
    """Per name, in the step and allocator of the peak: bytes held at it, allocated, and owned."""
    buffers = buffers_of(of.trace, of.peak.key) if of.peak else conform("allocations")
    maker, size = _names(of.trace.ops, by).gather(buffers["op_id"]), pl.col("bytes")
    unknown = (
        pl.when(lifetimes.held_before).then(pl.lit(HELD_BEFORE)).otherwise(pl.lit(f"(no {by})"))
    )
    own = [pl.col("module")] if by == "module" else []
    rows = (
        buffers.with_columns(name=pl.coalesce(*own, maker, unknown))
        .group_by("name")
        .agg(
            held=(size * live_after(of.peak.order if of.peak else None)).sum(),
            allocated=(size * ~lifetimes.held_before).sum(),
            owned=size.sum(),
        )
    )
    if not (of.peak and (rest := of.peak.unexplained_bytes)):
        return rows
    return pl.concat(
        [rows, pl.DataFrame([(f"({UNEXPLAINED})", rest, 0, rest)], rows.schema, orient="row")]
    )
