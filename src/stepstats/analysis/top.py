"""Which ops, modules, phases, lines or kernels took the time."""

from typing import TypedDict, cast

import polars as pl

from stepstats.analysis.measures import missing_kernels
from stepstats.errors import StepstatsError
from stepstats.trace import intervals
from stepstats.trace.model import Trace, must_be_loaded
from stepstats.trace.schema import is_device_work, is_host, is_kernel
from stepstats.trace.scopes import LAST_SEGMENT, module_or_phase

GROUPINGS = ("op", "node", "module", "phase", "line", "kernel")

NOT_RECORDED = {
    "module": "the trace names no modules; `stepstats record` does, as does PyTorch's profiler "
    "with with_stack=True, and TensorFlow and JAX have name scopes",
    "line": "the trace has no source lines; `stepstats record` keeps them, as does PyTorch's "
    "profiler with with_stack=True",
    "kernel": "the trace has no accelerator kernels; record on an accelerator, or use --by op",
}
# Each of these is null for a row where no op has a value.
_SUMS = (
    "self_ns",
    "device_ns",
    "forward_ns",
    "backward_ns",
    "allocated_bytes",
    "flops",
    "moved_bytes",
    "flops_ns",
)


class Row(TypedDict):
    name: str
    count: int
    self_ns: int | None
    total_ns: int | None
    device_ns: int | None
    forward_ns: int | None
    backward_ns: int | None
    allocated_bytes: int | None
    flops: int | None
    moved_bytes: int | None
    flops_per_s: float | None


class Top(TypedDict):
    by: str
    steps: int
    rows: list[Row]
    omitted_rows: int
    total: Row
    flops_coverage: float | None
    inferred: list[str]
    warnings: list[str]


def top(trace: Trace, by: str = "op", *, limit: int = 0) -> Top:
    """Time, memory and FLOPs per group, summed over steps, worst first. A `limit` of 0 is all."""
    must_be_loaded(trace)
    if by not in GROUPINGS:
        raise StepstatsError(f"cannot group by {by!r}: choose from {', '.join(GROUPINGS)}")
    if limit < 0:
        raise StepstatsError("the limit cannot be negative")
    if trace.ops.is_empty():
        return _without_ops(trace, by)
    costs = op_costs(trace)
    missing = missing_kernels.warnings(trace)
    if missing:
        # The time that it takes to launch a kernel gives no rate.
        costs = costs.with_columns(flops_ns=pl.lit(None, pl.Int64))
    if by == "kernel" and not on_accelerator(trace):
        costs = costs.with_columns(device_ns=pl.when(is_device_work).then("duration_ns"))
    rows = grouped(trace, costs, by)
    total = _finished(
        costs.select(*_sums(), name=pl.lit("total"), total_ns=pl.col("self_ns").sum())
    )
    timed_ns = costs.select(work_ns(trace).sum()).item()
    covered_ns = costs["flops_ns"].sum()
    unrecorded = (
        rows.is_empty() and not missing if by == "kernel" else trace.ops[by].is_null().all()
    )
    shown = rows.head(limit) if limit else rows
    return {
        "by": by,
        "steps": trace.steps["step"].n_unique(),
        "rows": cast(list[Row], shown.to_dicts()),
        "omitted_rows": len(rows) - len(shown),
        "total": cast(Row, total.row(0, named=True)),
        "flops_coverage": covered_ns / timed_ns if covered_ns else None,
        "inferred": ["allocated_bytes"] if trace.allocators["inferred"].any() else [],
        "warnings": [
            *trace.warnings,
            *missing,
            *([NOT_RECORDED[by]] if unrecorded and by in NOT_RECORDED else []),
        ],
    }


def _without_ops(trace: Trace, by: str) -> Top:
    total = dict.fromkeys(Row.__annotations__) | {"name": "total", "count": 0}
    return {
        "by": by,
        "steps": trace.steps["step"].n_unique(),
        "rows": [],
        "omitted_rows": 0,
        "total": cast(Row, total),
        "flops_coverage": None,
        "inferred": [],
        "warnings": [*trace.warnings, "the trace has memory and no ops; see `stepstats memory`"],
    }


def on_accelerator(trace: Trace) -> bool:
    """Whether costs are an accelerator's times. Its copies alone say nothing of them."""
    return bool(trace.ops.select(is_kernel.any()).item())


def work_ns(trace: Trace) -> pl.Expr:
    """The column that says what an op cost: accelerator time if it has kernels, else host."""
    return pl.col("device_ns" if on_accelerator(trace) else "self_ns")


def owners(ops: pl.DataFrame) -> pl.Series:
    """For device work the op that launched it, and for any other row its own id."""
    launcher = intervals.nearest(ops["parent"], ops["kind"].is_in(["op", "range"]))
    return ops.select(pl.when(is_device_work).then(launcher).fill_null(pl.col("id"))).to_series()


def op_costs(trace: Trace) -> pl.DataFrame:
    """A row per op with what it alone cost, so that rows can be summed in any grouping.

    `owner` is the op that launched the row's device work, and otherwise the row itself.
    """
    ops = trace.ops
    allocated = (
        trace.allocations.drop_nulls(["op_id", "alloc_ns"])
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
        self_ns=pl.when(is_host).then("self_ns").otherwise(0),
        device_ns=device_ns,
        allocated_bytes=allocated_bytes,
    ).with_columns(
        forward_ns=pl.when(phase == "forward").then(work).otherwise(0),
        backward_ns=pl.when(phase == "backward").then(work).otherwise(0),
        flops_ns=pl.when(has_formula).then(work),
        count=(pl.col("owner") == pl.int_range(pl.len())) & (pl.col("kind") != "wait"),
    )


def module_names(ops: pl.DataFrame) -> pl.Series:
    return ops.select(module_or_phase).to_series()


def grouped(trace: Trace, costs: pl.DataFrame, by: str) -> pl.DataFrame:
    """The rows of `top`, worst first."""
    ops = trace.ops
    if by == "kernel":
        kernels = costs.with_columns(name=ops["op"], count=True).filter(is_device_work)
        rows = (
            kernels.group_by("name")
            .agg(_sums())
            .with_columns(self_ns=None, total_ns=None, allocated_bytes=None)
        )
    elif by == "module":
        rows = _with_submodules(own_costs(costs, module_names(ops)))
    else:
        names = ops[by].fill_null(f"(no {by})")
        if by in ("op", "node"):
            names = names.gather(costs["owner"])
            costs = costs.with_columns(flops_ns=_with_nested(ops, costs))
        # An op inside another of its own group is already in that one's total.
        counted = is_host & ~intervals.repeats_ancestor(ops["parent"], names)
        costs = costs.with_columns(name=names, total_ns=pl.col("duration_ns") * counted)
        rows = (
            costs.filter(pl.col("kind") != "wait")
            .group_by("name")
            .agg(*_sums(), pl.col("total_ns").sum())
        )
    host_ns = pl.col("total_ns" if by == "module" else "self_ns")
    return _finished(rows).sort(-pl.col("device_ns"), -host_ns, "name")


def by_keys(trace: Trace, costs: pl.DataFrame, keys: pl.DataFrame) -> pl.DataFrame:
    """Like `grouped`, by any columns with a value per op, and without totals."""
    rows = costs.drop(keys.columns, strict=False).hstack(keys)
    rows = rows.with_columns(flops_ns=_with_nested(trace.ops, costs)).filter(
        pl.col("kind") != "wait"
    )
    sums = rows.group_by(keys.columns).agg(_sums()).with_columns(name=None, total_ns=None)
    rows = sums.select(keys.columns).hstack(_finished(sums))
    return rows.sort(-pl.col("device_ns"), -pl.col("self_ns"), *keys.columns)


def own_costs(costs: pl.DataFrame, names: pl.Series) -> pl.DataFrame:
    return (
        costs.with_columns(name=names)
        .filter(pl.col("kind") != "wait")
        .group_by("name")
        .agg(_sums())
    )


def _sums() -> list[pl.Expr]:
    known = (pl.when(pl.col(name).count() > 0).then(pl.col(name).sum()) for name in _SUMS)
    return [pl.col("count").sum(), *known]


def _with_nested(ops: pl.DataFrame, costs: pl.DataFrame) -> pl.Series:
    """Move the time of all that ran inside an op with a formula onto that op, for its rate."""
    counted_by = intervals.nearest(ops["parent"], ops["flops"].is_not_null())
    sums = costs.group_by(by=counted_by).agg(pl.col("flops_ns").sum()).drop_nulls("by")
    return ops["flops"].clear(len(ops)).scatter(sums["by"], sums["flops_ns"])


def _with_submodules(own: pl.DataFrame) -> pl.DataFrame:
    """Add each module's figures to all those above it. Only `self_ns` stays its own."""
    above = pl.col("name").str.replace(LAST_SEGMENT, "")
    rows = added = own.with_columns(total_ns="self_ns", above=above)
    # Modules that ran no op of their own get a row too.
    while len(added):
        added = added.select(name=pl.col("above").unique()).filter(pl.col("name") != "")
        added = added.join(rows, on="name", how="anti").with_columns(above=above)
        rows = pl.concat([rows, added], how="diagonal")
    places = rows.select(above="name", parent=pl.int_range(pl.len())).filter(pl.col("above") != "")
    parent = rows.join(places, on="above", how="left", maintain_order="left")["parent"]
    summed = [name for name in ("count", "total_ns", *_SUMS) if name != "self_ns"]
    return rows.drop("above").with_columns(
        pl.col("self_ns").fill_null(0), *intervals.subtree_sums(parent, rows.select(summed))
    )


def _finished(rows: pl.DataFrame) -> pl.DataFrame:
    rate = pl.when(pl.col("flops_ns") > 0).then(pl.col("flops") / pl.col("flops_ns") * 1e9)
    return rows.with_columns(flops_per_s=rate).select(list(Row.__annotations__))
