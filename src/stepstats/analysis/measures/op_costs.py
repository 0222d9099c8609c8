"""What each op cost in time, memory and FLOPs, in a form that any grouping can sum."""

import polars as pl

from stepstats.analysis.measures import repeats
from stepstats.dialects.gpu import driver
from stepstats.trace import distinct, intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import end_ns, is_device_work, is_host, is_kernel
from stepstats.trace.scopes import module_or_phase

# The sum of each of these is null for a group in which no op has a value.
SUMMED = (
    "self_ns",
    "device_ns",
    "forward_ns",
    "backward_ns",
    "allocated_bytes",
    "flops",
    "moved_bytes",
    "flops_ns",
)


def on_accelerator(trace: Trace) -> bool:
    """Whether costs are an accelerator's times. Its copies alone say nothing of them."""
    return bool(trace.ops.select(is_kernel.any()).item())


def work_ns(trace: Trace) -> pl.Expr:
    """The column that says what an op cost: accelerator time if it has kernels, else host."""
    return pl.col("device_ns" if on_accelerator(trace) else "self_ns")


def owners(ops: pl.DataFrame) -> pl.Series:
    """For device work the op that launched it, and for any other row its own id.

    An annotation or a replayed graph can hold any work, so the kernels in it stand for themselves.
    """
    kind = pl.col("kind")
    if not ops.select(is_device_work.any()).item():
        return ops["id"]
    names_work = (kind == "op") | (kind == "range") & pl.col("phase").eq_missing("communication")
    replays = (kind == "launch") & driver.launches_graph(pl.col("op"))
    marks = ops.select(stops=kind.is_in(["op", "range"]) | replays, names_work=names_work)
    launcher = intervals.nearest(ops["parent"], marks["stops"])
    has_owner = is_device_work & marks["names_work"].gather(launcher)
    return ops.select(pl.when(has_owner).then(launcher).fill_null(pl.col("id"))).to_series()


def _host_ns(trace: Trace) -> pl.Series:
    """Self time on the host. A thread that only runs collectives works beside the step, so it
    counts only while no other thread runs an op, or waits for it."""
    ops = trace.ops
    self_ns = ops.select(pl.when(is_host).then("self_ns").otherwise(0)).to_series()
    if not (ops["kind"] == "transfer").any():
        return self_ns
    carries = (pl.col("kind") == "transfer") & pl.col("id").is_in(
        trace.collectives["op_id"].implode()
    )
    only_communicates = carries.any() & pl.col("phase").eq_missing("communication").all()
    spans = ops.filter(is_host).select(
        "id", "rank", "start_ns", end_ns, apart=only_communicates.over("rank", "lane")
    )
    beside = intervals.merged(spans.filter("apart"), ["rank"])
    if beside.is_empty():
        return self_ns
    hidden_ns = intervals.overlap_ns(beside, spans.filter(~pl.col("apart")), ["rank"])
    exposed_ns = beside["end_ns"] - beside["start_ns"] - hidden_ns
    return self_ns.scatter(spans.filter("apart")["id"], 0).scatter(beside["id"], exposed_ns)


def per_op(trace: Trace) -> pl.DataFrame:
    """A row per op with what it alone cost, so that rows can be summed in any grouping.

    `owner` is the op that launched the row's device work, and otherwise the row itself.
    """
    # Work from before the trace is no step's cost, so it counts for as little as a stream's wait.
    is_earlier = pl.col("step").is_null()
    ops = trace.ops
    if ops["step"].has_nulls():
        ops = ops.with_columns(kind=pl.when(is_earlier).then(pl.lit("wait")).otherwise("kind"))
    allocated = (
        trace._buffers.rows.drop_nulls(["op_id", "alloc_ns"])
        .group_by("op_id")
        .agg(pl.col("bytes").sum())
    )
    allocated_bytes = pl.repeat(
        None if trace.allocators.is_empty() else 0, len(ops), dtype=pl.Int64, eager=True
    ).scatter(allocated["op_id"], allocated["bytes"])
    device_ns = pl.when(on_accelerator(trace)).then(pl.col("duration_ns") * is_device_work)
    work, phase = work_ns(trace), pl.col("phase")
    has_formula = intervals.nearest(ops["parent"], ops["flops"].is_not_null()).is_not_null()
    return ops.select(
        "kind",
        "phase",
        "duration_ns",
        "flops",
        "moved_bytes",
        owner=owners(ops),
        self_ns=_host_ns(trace),
        device_ns=device_ns,
        allocated_bytes=allocated_bytes,
    ).with_columns(
        forward_ns=pl.when(phase == "forward").then(work).otherwise(0),
        backward_ns=pl.when(phase == "backward").then(work).otherwise(0),
        flops_ns=pl.when(has_formula).then(work),
        count=(pl.col("owner") == pl.int_range(pl.len())) & (pl.col("kind") != "wait"),
    )


def module_names(ops: pl.DataFrame) -> pl.Series:
    return distinct.each(ops, module=module_or_phase)["module"]


def folded_modules(ops: pl.DataFrame) -> pl.Series:
    """Each op's module, with a star for the number of a layer that repeats."""
    if not ops["module"].count():
        return ops["module"]
    return repeats.folded(ops["module"].fill_null(""), ops).replace("", None)


def by_name(costs: pl.DataFrame, names: pl.Series) -> pl.DataFrame:
    """The rows of `per_op`, summed by a `name` for each."""
    return (
        costs.with_columns(name=names).filter(pl.col("kind") != "wait").group_by("name").agg(sums())
    )


def sums() -> list[pl.Expr]:
    return [pl.col("count").sum(), *map(known_sum, SUMMED)]


def known_sum(column: str) -> pl.Expr:
    """Null if no row has a value."""
    return pl.when(pl.col(column).count() > 0).then(pl.col(column).sum())
