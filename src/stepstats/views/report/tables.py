"""One step's modules and ops, summed as the page's views need them."""

from typing import TypedDict, cast

import polars as pl

from stepstats.analysis import top
from stepstats.analysis.measures import missing_kernels, op_costs, own_flops, repeats
from stepstats.dialects.gpu.short_names import short_kernel_name
from stepstats.trace import distinct, scopes
from stepstats.trace.model import Trace
from stepstats.views.report.thinning import capped

MAX_MODULES = 5000
MAX_OP_ROWS = 5000


class Module(TypedDict):
    """A module with its submodules, in all and for each pass.

    `pattern` is its name with a star for the number of a repeated layer.
    """

    name: str
    parent: str
    pattern: str
    all_ns: int | None
    all_bytes: int | None
    forward_ns: int | None
    forward_bytes: int | None
    backward_ns: int | None
    backward_bytes: int | None


class OpRow(TypedDict):
    """`flops` are those that the row's own time did, and `flops_ns` is the part of it that did any.

    `call` is the op around it whose formula counted them. A row that `is_rest` sums an op's rows
    that were too many to list.
    """

    op: str
    label: str
    call: str | None
    module: str | None
    phase: str | None
    line: str | None
    input_shapes: str | None
    is_rest: bool
    count: int
    self_ns: int
    device_ns: int | None
    allocated_bytes: int | None
    flops: int | None
    flops_ns: int | None


def modules(trace: Trace, costs: pl.DataFrame, thinned: list[str]) -> list[Module]:
    if trace.ops["module"].is_null().all():
        return []
    figures = {}
    for phase in ("all", "forward", "backward"):
        counted = pl.lit(True) if phase == "all" else pl.col("phase").eq_missing(phase)
        figures[f"{phase}_ns"] = op_costs.work_ns(trace) * counted
        figures[f"{phase}_bytes"] = pl.col("allocated_bytes") * counted
    own = costs.select("kind", host_ns="self_ns", name=op_costs.module_names(trace.ops), **figures)
    summed = ["host_ns", *figures]
    own = own.filter(pl.col("kind") != "wait").group_by("name").agg(map(op_costs.known_sum, summed))
    rows = top.with_submodules(own, summed)
    rows = rows.sort(-pl.col("all_ns"), -pl.col("host_ns"), "name").drop("host_ns")
    parent = pl.col("name").str.replace(scopes.LAST_SEGMENT, "")
    rows = capped(rows, MAX_MODULES, "modules", thinned).with_columns(parent=parent)
    rows = rows.with_columns(pattern=patterns(trace, rows["name"]))
    return cast(list[Module], rows.to_dicts())


def patterns(trace: Trace, names: pl.Series) -> pl.Series:
    """Modules' names with a star for the number of a repeated layer, as the overview has them."""
    ran = trace.ops.select("module", "op", "phase", "kind", "input_shapes").drop_nulls("module")
    # A module that only holds others, or memory, has no op of its own.
    rows = pl.concat([names.to_frame("module"), distinct.rows_of(ran)], how="diagonal")
    return repeats.folded(rows["module"], rows).head(len(names))


def ops(trace: Trace, costs: pl.DataFrame, thinned: list[str]) -> list[OpRow]:
    """A row per op, module, phase, line and input shapes, worst first."""
    if missing_kernels.warnings(trace):
        costs = top.without_rates(costs)
    costs = own_flops.added(trace, costs)
    details = ["call", "module", "phase", "line", "input_shapes"]
    owners = trace.ops.with_columns(call=trace.ops["op"].gather(costs["call"]))
    costs = costs.with_columns(
        owners.select(pl.col("op", *details).gather(costs["owner"]))
    ).with_columns(pl.col("op").fill_null("(no op)"), is_rest=False)

    def summed(parts: pl.DataFrame) -> pl.DataFrame:
        keys = ["op", *details, "is_rest"]
        rows = own_flops.summed(parts, keys, op_costs.work_ns(trace))
        return rows.sort(-pl.col("device_ns"), -pl.col("self_ns"), *keys)

    rows = summed(costs)
    if len(rows) > MAX_OP_ROWS:
        thinned.append(
            f"the op table has modules, lines and shapes for only the {MAX_OP_ROWS:,} costliest "
            "rows of a step, and sums the others by op"
        )
        rows = rows.head(MAX_OP_ROWS)
        rest = costs.join(rows, on=["op", *details], how="anti", nulls_equal=True)
        rest = summed(rest.with_columns(pl.when(False).then(pl.col(details)), is_rest=True))
        rows = pl.concat([rows, capped(rest, MAX_OP_ROWS, "other ops", thinned)])
    rows = rows.with_columns(flops="self_flops", label="op").select(list(OpRow.__annotations__))
    labels = {name: short_kernel_name(name) for name in rows["op"].unique()}
    return cast(list[OpRow], rows.with_columns(pl.col("label").replace(labels)).to_dicts())
