"""Which ops, modules, phases, lines, kernels or classes of kernel took the time."""

from typing import TypedDict, cast

import polars as pl

from stepstats.analysis.measures import kinds, missing_kernels, op_costs, own_flops
from stepstats.errors import StepstatsError
from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import is_device_work, is_host
from stepstats.trace.scopes import LAST_SEGMENT

GROUPINGS = ("op", "node", "module", "phase", "line", "kernel", "class")
# The groupings of an accelerator's work alone, and the column that each goes by.
_OF_KERNELS = {"kernel": "op", "class": "kernel_class"}

_NO_KERNELS = "the trace has no accelerator kernels; record on an accelerator, or use --by op"
NOT_RECORDED = {
    "module": "the trace names no modules; `stepstats record` does, as does PyTorch's profiler "
    "with with_stack=True, and TensorFlow and JAX have name scopes",
    "line": "the trace has no source lines; `stepstats record` keeps them, as does PyTorch's "
    "profiler with with_stack=True",
    "kernel": _NO_KERNELS,
    "class": _NO_KERNELS,
}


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
    self_flops: int | None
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
    if by not in GROUPINGS:
        raise StepstatsError(f"cannot group by {by!r}: choose from {', '.join(GROUPINGS)}")
    if limit < 0:
        raise StepstatsError("the limit cannot be negative")
    if trace.ops.is_empty():
        return _without_ops(trace, by)
    trace, notes = kinds.usual(trace)
    missing = missing_kernels.warnings(trace)
    costs = without_rates(op_costs.per_op(trace)) if missing else op_costs.per_op(trace)
    if by in _OF_KERNELS and not op_costs.on_accelerator(trace):
        costs = costs.with_columns(device_ns=pl.when(is_device_work).then("duration_ns"))
    rows = grouped(trace, costs, by)
    total = _with_rate_of_part(
        costs.select(*op_costs.sums(), name=pl.lit("total"), total_ns=pl.col("self_ns").sum())
    ).select(list(Row.__annotations__))
    timed_ns = costs.select(op_costs.work_ns(trace).sum()).item()
    covered_ns = costs["flops_ns"].sum()
    unrecorded = (
        rows.is_empty() and not missing if by in _OF_KERNELS else trace.ops[by].is_null().all()
    )
    shown = rows.head(min(limit, len(rows))) if limit else rows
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
            *notes,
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


def without_rates(costs: pl.DataFrame) -> pl.DataFrame:
    """For a trace that lacks kernels: the time that it takes to launch one gives no rate."""
    return costs.with_columns(flops_ns=pl.lit(None, pl.Int64))


def grouped(trace: Trace, costs: pl.DataFrame, by: str) -> pl.DataFrame:
    """The rows of `top`, worst first."""
    ops, own_ns = trace.ops, op_costs.work_ns(trace)
    if by in _OF_KERNELS:
        kernels = own_flops.added(trace, costs).with_columns(name=ops[_OF_KERNELS[by]], count=True)
        rows = own_flops.summed(kernels.filter(is_device_work), ["name"], own_ns).with_columns(
            self_ns=None, total_ns=None, allocated_bytes=None
        )
    elif by == "module":
        own = op_costs.by_name(costs, op_costs.module_names(ops))
        summed = [name for name in ("count", "total_ns", *op_costs.SUMMED) if name != "self_ns"]
        rows = with_submodules(own.with_columns(total_ns="self_ns"), summed)
        rows = _with_rate_of_part(rows.with_columns(pl.col("self_ns").fill_null(0)))
    elif by in ("op", "node"):
        named = _named(ops, costs, ops[by].fill_null(f"(no {by})").gather(costs["owner"]))
        rows = own_flops.summed(own_flops.added(trace, named), ["name"], own_ns, "total_ns")
    else:
        named = _named(ops, costs, ops[by].fill_null(f"(no {by})")).filter(pl.col("kind") != "wait")
        sums = named.group_by("name").agg(*op_costs.sums(), pl.col("total_ns").sum())
        rows = _with_rate_of_part(sums)
    host_ns = pl.col("total_ns" if by == "module" else "self_ns")
    return rows.select(list(Row.__annotations__)).sort(-pl.col("device_ns"), -host_ns, "name")


def _named(ops: pl.DataFrame, costs: pl.DataFrame, names: pl.Series) -> pl.DataFrame:
    # An op inside another of its own group is already in that one's total.
    counted = is_host & ~intervals.repeats_ancestor(ops["parent"], names)
    return costs.with_columns(name=names, total_ns=pl.col("duration_ns") * counted)


def with_submodules(own: pl.DataFrame, summed: list[str]) -> pl.DataFrame:
    """For a row of each module's `name`: add its `summed` columns to those of all above it."""
    above = pl.col("name").str.replace(LAST_SEGMENT, "")
    rows = added = own.with_columns(above=above)
    # Modules that ran no op of their own get a row too.
    while len(added):
        added = added.select(name=pl.col("above").unique()).filter(pl.col("name") != "")
        added = added.join(rows, on="name", how="anti").with_columns(above=above)
        rows = pl.concat([rows, added], how="diagonal")
    places = rows.select(above="name", parent=pl.int_range(pl.len())).filter(pl.col("above") != "")
    parent = rows.join(places, on="above", how="left", maintain_order="left")["parent"]
    return rows.drop("above").with_columns(*intervals.subtree_sums(parent, rows.select(summed)))


def _with_rate_of_part(rows: pl.DataFrame) -> pl.DataFrame:
    """For rows of unlike ops: the rate of those among them that have a formula."""
    rate = pl.when(pl.col("flops_ns") > 0).then(pl.col("flops") / pl.col("flops_ns") * 1e9)
    return rows.with_columns(flops_per_s=rate, self_flops=pl.lit(None, pl.Int64))
