"""The FLOPs and the bytes of a trace's ops. docs/methods/formulas.md says how they are counted."""

import json
from math import prod
from typing import Any

import polars as pl

from stepstats.dialects import calls, distinct_calls, graph_formulas
from stepstats.dialects.calls import Call
from stepstats.dialects.gpu import copies, precision, winograd
from stepstats.dialects.pytorch import formulas
from stepstats.trace import distinct, intervals, work
from stepstats.trace.model import Trace
from stepstats.trace.schema import Flag, Int, Text, is_device_work, is_on_accelerator

_FIGURES = {
    "work": Text,
    "dtype": Text,
    **dict.fromkeys(["flops", "model_flops", "moved_bytes", "written_bytes"], Int),
    **dict.fromkeys(calls.Sizes._fields, Int),
}
COLUMNS = {"op_id": Int, **_FIGURES, "maybe_tf32": Flag}
_op, _work = pl.col("op"), pl.col("work")
# XLA's instructions have their figures in their signatures.
_states_cost = pl.col("signature").str.starts_with('{"work":').fill_null(False)


def of(trace: Trace, products_only: bool = False) -> pl.DataFrame:
    """A row for each op that has a formula, but none that is inside another.

    `work` is one of the words in `trace.work`, and `dtype` is the type that it computed in. If that
    is float32, `maybe_tf32` says whether tensor cores may have run it. `flops` are those that its
    kernels must do, and `model_flops` those that the model asks for. A product is `batch` times
    `m` x `n`, summed over `k`. With `products_only`, only rows with FLOPs are made.
    """
    ops = trace.ops
    leaders = _leaders(ops)
    chosen = ops.select(_may_have_cost(ops, products_only)).to_series() & (leaders == ops["id"])
    if not chosen.any():
        return pl.DataFrame(schema=COLUMNS)
    columns = ["id", "op", "input_shapes", "signature", "flops", "moved_bytes", "kernel_class"]
    rows = ops.select(*columns, "device", "placement").filter(chosen)
    rows = rows.join(_kernels(ops, leaders, chosen), on="id", how="left", maintain_order="left")
    numbers, samples = distinct_calls.numbered(trace, rows)
    figures = pl.DataFrame([_figures(*one) for one in samples], COLUMNS, strict=False)
    rows = figures[numbers].with_columns(
        op_id=rows["id"],
        maybe_tf32=pl.col("maybe_tf32")
        & rows.select(is_on_accelerator(pl.coalesce("placement", "device"))).to_series(),
    )
    rows = rows.filter(pl.col("flops").is_not_null() | pl.col("moved_bytes").is_not_null())
    rows = _outermost(ops, _without_transfers(ops, rows))
    return rows.drop_nulls("flops") if products_only else rows


def counted_by(trace: Trace, rows: pl.DataFrame) -> pl.Series:
    """For each of the trace's ops, the `op_id` of the one of `rows` whose time it is, or null."""
    ops = trace.ops
    owner = intervals.nearest(ops["parent"], _marks(ops, rows["op_id"]))
    return owner.gather(_leaders(ops)).alias("op_id")


def _marks(ops: pl.DataFrame, ids: pl.Series) -> pl.Series:
    return pl.repeat(False, len(ops), eager=True).scatter(ids, True)


def _may_have_cost(ops: pl.DataFrame, products_only: bool) -> pl.Expr:
    firsts, name_of = distinct.numbered(ops.select("op"))
    names = ops["op"].gather(firsts).fill_null("")
    has_flops = pl.col("flops").is_not_null()
    if products_only:
        known = [bool(_arithmetic_of(op)) for op in names]
        stated = has_flops | _states_cost & pl.col("signature").str.contains('"flops":\\d')
    else:
        known = [bool(formulas.formula_of(op) or graph_formulas.formula_of(op)) for op in names]
        has_bytes = pl.col("moved_bytes").is_not_null() & (pl.col("kind") == "kernel")
        stated = has_flops | has_bytes | _states_cost
    works = pl.col("kind").is_in(["op", "launch", "kernel", "copy", "memset"])
    is_known = pl.lit(pl.Series(known, dtype=Flag).gather(name_of))
    return (works & (is_known | stated)).fill_null(False)


def _arithmetic_of(op: str) -> str | None:
    return formulas.arithmetic_of(op) or graph_formulas.arithmetic_of(op[:100])


def _leaders(ops: pl.DataFrame) -> pl.Series:
    """One of XLA's instructions can launch several kernels in a row, and one of them stands for
    them all. For each of those this is that one's id, and for any other op its own."""
    is_instruction = is_device_work & (pl.col("input_shapes").is_not_null() | _states_cost)
    if not ops.select(is_instruction.any()).item():
        return ops["id"]
    same = pl.struct("rank", "step", "device", "lane", "node", "input_shapes")
    rows = (
        ops.filter(is_device_work)
        .sort("rank", "device", "lane", "start_ns")
        .with_columns(run=same.rle_id())
        .filter(is_instruction)
    )
    # The next call starts with the same kernel again. Only a convolution repeats kernels in one.
    repeats = (_op == _op.first().over("run")) & ~pl.col("node").str.contains("conv(?:[^e]|$)")
    rows = rows.with_columns(call=repeats.fill_null(True).cum_sum())
    with_flops = pl.col("id").filter(pl.col("flops").is_not_null())
    leader = pl.coalesce(with_flops.first(), pl.col("id").first()).over("run", "call")
    return ops["id"].clone().scatter(rows["id"], rows.select(leader).to_series())


def _kernels(ops: pl.DataFrame, leaders: pl.Series, chosen: pl.Series) -> pl.DataFrame:
    """By `id`, the names of the `kernels` that each chosen op launched, from any depth."""
    launched = ops.select("op", id=leaders).filter(ops["kind"].is_in(["kernel", "collective"]))
    around = intervals.nearest(ops["parent"], chosen) if len(launched) else ops["id"]
    levels = [launched.with_columns(id=around.gather(launched["id"])).drop_nulls()]
    while len(levels[-1]):
        outer = around.gather(ops["parent"].gather(levels[-1]["id"]))
        levels.append(levels[-1].with_columns(id=outer).drop_nulls())
    return pl.concat(levels).group_by("id").agg(kernels=_op)


def _figures(call: Call | None, row: dict[str, Any]) -> dict[str, Any]:
    """What the file or its reader has stated counts where a formula cannot be applied."""
    op, stated_flops = row["op"], row["flops"]
    formula = formulas.formula_of(op) or graph_formulas.formula_of(op)
    found = _stated(row["signature"])
    if not found and call and formula and (cost := calls.applied(formula, call)):
        found = calls.figures(cost)
    if not found:
        what = _arithmetic_of(op) or row["kernel_class"] or work.OTHER
        # A TPU's profile also counts the FLOPs of elementwise work.
        flops = stated_flops if what in (*work.ARITHMETIC, work.OTHER) else None
        tensors = call.tensors() if call else []
        dtype = tensors[0].dtype if tensors else None
        found = {"work": what, "dtype": dtype, "flops": flops, "model_flops": flops}
    if row["moved_bytes"] is not None:
        found["moved_bytes"] = row["moved_bytes"]
    if found["work"] not in work.ARITHMETIC:
        return found | {"maybe_tf32": False}
    if found["work"] == work.CONVOLUTION and found.get("flops"):
        one_pass = 2 * prod(found.get(size) or 0 for size in calls.Sizes._fields)
        passes = found["flops"] // one_pass if one_pass else 1
        found["flops"] = round(found["flops"] * winograd.share_done(row["kernels"] or (), passes))
    named = precision.of_arithmetic(row["kernels"] or ())
    if found.get("dtype") is None or (found["dtype"], named) == ("float32", work.TF32):
        found["dtype"] = named
    return found | {"maybe_tf32": found["dtype"] == "float32" and named != "float32"}


def _stated(signature: str | None) -> dict[str, Any]:
    try:
        stated = json.loads(signature or "{}")
        return {name: stated.get(name) for name in _FIGURES} if "work" in stated else {}
    except calls.UNKNOWN:
        return {}


def _without_transfers(ops: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """A copy to or from another device is held up by the link, and not by this one's memory."""
    crosses = ops.select("id", "kind", "op").filter(kind="copy").filter(copies.leaves_device)["id"]
    if crosses.is_empty():
        return rows
    callers = intervals.nearest(ops["parent"], _marks(ops, rows["op_id"])).gather(crosses)
    only_copies = _work.is_in([work.COPY, work.ELEMENTWISE])
    return rows.filter(~(only_copies & pl.col("op_id").is_in(callers.drop_nulls().implode())))


def _outermost(ops: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    names = ops["op"].gather(rows["op_id"])
    wraps = names.is_in([op for op in names.unique().drop_nulls() if formulas.is_wrapper(op)])
    if wraps.any():
        # The ops inside a wrapper know more than it does.
        around = intervals.nearest(ops["parent"], _marks(ops, rows["op_id"].filter(wraps)))
        holders = around.gather(rows.filter(~wraps).drop_nulls("flops")["op_id"]).drop_nulls()
        rows = rows.filter(~pl.col("op_id").is_in(holders.implode()))
    is_inner = intervals.has_ancestor(ops["parent"], _marks(ops, rows["op_id"]))
    return rows.filter(~is_inner.gather(rows["op_id"]))
