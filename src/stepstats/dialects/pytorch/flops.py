"""The columns `flops` and `moved_bytes` of PyTorch's products, convolutions, attention and LSTMs.

A mask saves nothing here, as in torch.utils.flop_counter.
"""

import polars as pl

from stepstats.dialects import calls
from stepstats.dialects.pytorch import formulas, signatures
from stepstats.trace import intervals


def with_flops(ops: pl.DataFrame, names: pl.Series, name_of: pl.Series) -> pl.DataFrame:
    """Add `flops` and `moved_bytes`. Of nested ops with a formula, the outermost has them.

    `name_of` has each op's place among the distinct `names`.
    """
    key = ["op", "input_shapes", "signature"]
    counts = pl.Series([bool(op and formulas.arithmetic_of(op)) for op in names], dtype=pl.Boolean)
    counted = ops.select("id", *key).filter(counts.gather(name_of))
    # A model has few distinct calls, however many ops it runs.
    distinct = counted.select(key).unique()
    costs = pl.DataFrame(
        [_figures(*call) for call in distinct.iter_rows()],
        schema={"flops": pl.Int64, "moved_bytes": pl.Int64},
        orient="row",
    )
    found = counted.join(distinct.hstack(costs), on=key, nulls_equal=True).drop_nulls("flops")
    has_flops = pl.repeat(False, len(ops), eager=True).scatter(found["id"], True)
    found = found.filter(~intervals.has_ancestor(ops["parent"], has_flops).gather(found["id"]))
    return ops.hstack(
        [found[name].clear(len(ops)).scatter(found["id"], found[name]) for name in costs.columns]
    )


def _figures(op: str, shapes: str, signature: str | None) -> tuple[int | None, int | None]:
    formula = formulas.formula_of(op)
    try:
        cost = formula and calls.applied(formula, signatures.to_call(op, shapes, signature))
    except calls.UNKNOWN:
        return None, None
    return (cost.flops, cost.moved_bytes) if cost else (None, None)
