"""`ops.signature`: what the formulas need of a call besides its shapes. And the call, from both.

It is a JSON object. `dtypes`, `values` and `strides` have an entry for each argument. Some ops are
told too little themselves. Their `forward` or `backward` is the name, shapes and signature of the
op that autograd pairs them with.
"""

import json
import re
from typing import Any

import polars as pl

from stepstats.dialects.calls import Call, Tensor
from stepstats.dialects.pytorch import formulas
from stepstats.dialects.pytorch.formulas import embedding_tables
from stepstats.trace import intervals
from stepstats.trace.schema import end_ns

_op = pl.col("op")
_WHOLE = re.compile(r"-?\d+|True|False|\[[-\d,TrueFals]*\]")


def of_calls(calls: pl.DataFrame) -> pl.Series:
    """From `op`, and `input_dtypes`, `input_values` and `input_strides` as JSON lists.

    Only ops with a formula get one. It has no more than the formula can use, so no learning rate
    or other number of the job's ends up in a recording.
    """
    names = [op for op in calls["op"].unique().drop_nulls() if formulas.formula_of(op)]
    with_values = [op for op in names if formulas.needs_values(op)]
    values = pl.col("input_values").str.replace_all(r'"[^"]*\.[^"]*"', '""')
    strides = pl.col("input_strides")
    parts = [
        '"dtypes":' + pl.col("input_dtypes").cast(pl.String),
        pl.when(_op.is_in(with_values)).then('"values":' + values),
        pl.when(strides.str.contains(r"\b0\b")).then('"strides":' + strides),
    ]
    text = pl.concat_str(parts, separator=",", ignore_nulls=True).str.replace_all(r"\s", "")
    has_one = _op.is_in(names) & pl.col("input_dtypes").is_not_null()
    return calls.select(signature=pl.when(has_one).then("{" + text + "}")).to_series()


def linked(ops: pl.DataFrame, names: pl.Series, name_of: pl.Series) -> pl.Series:
    """The signatures, with `forward` and `backward` where they are needed. `ops` has `forward`.

    `name_of` has each op's place among the distinct `names`.
    """
    signatures = ops["signature"]
    needs = pl.Series([bool(op and formulas.needs_forward(op)) for op in names], dtype=pl.Boolean)
    if not (needs.any() and signatures.count()):
        return signatures
    forward = intervals.inherit(ops["parent"], ops["forward"])
    pairs = pl.DataFrame({"backward": ops["id"], "forward": forward})
    pairs = _checked(ops, pairs.filter(needs.gather(name_of)).drop_nulls())
    calls = ops.select("op", "input_shapes", "signature")
    linked = signatures.clone()
    for own, other in (("backward", "forward"), ("forward", "backward")):
        rows = pairs.unique(own, keep="first", maintain_order=True)
        described = pl.format(',"{}":["{}",{},{}]', pl.lit(other), *calls.columns)
        ending = calls[rows[other]].select(described).to_series().fill_null("")
        linked.scatter(rows[own], signatures[rows[own]].str.head(-1) + ending + "}")
    return linked


def _checked(ops: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
    """A backward op is named after its forward op, unless that is a Function written in C++."""
    names = ops["op"]
    backward, forward = (pl.lit(names[pairs[side]]) for side in ("backward", "forward"))
    joins = backward.is_in(formulas.CAT_BACKWARD) & (forward == "aten::cat")
    is_named = backward.str.starts_with(forward) | joins
    of_tables = pairs.filter(names[pairs["backward"]].str.starts_with(embedding_tables.BACKWARD))
    if of_tables.is_empty():
        return pairs.filter(is_named)
    # Such a Function has no number, so its pair is an op just before it.
    lookups = ops.filter(_op.str.contains(embedding_tables.FORWARD)).select("id", "lane", end_ns)
    before = ops.select("lane", end_ns="start_ns")[of_tables["forward"]].hstack(of_tables)
    found = before.sort("end_ns").join_asof(
        lookups.sort("end_ns"), on="end_ns", by="lane", strategy="forward", check_sortedness=False
    )
    return pl.concat([pairs.filter(is_named), found.select("backward", forward="id").drop_nulls()])


def to_call(op: str, shapes: str, signature: str | None) -> Call:
    """It raises one of `calls.UNKNOWN` if either text is not as PyTorch writes it."""
    return _call(op, json.loads(shapes), json.loads(signature or "{}"))


def _call(op: str, shapes: list[Any], stated: dict[str, Any]) -> Call:
    dtypes, strides = (stated.get(key) or [None] * len(shapes) for key in ("dtypes", "strides"))
    arguments = [_argument(*each) for each in zip(shapes, dtypes, strides, strict=True)]
    values = [_value(text) for text in stated.get("values", ())]
    forward, backward = (stated.get(key) and _call(*stated[key]) for key in ("forward", "backward"))
    # The gradient that a backward op is given is like the forward op's result.
    results = backward.tensors()[:1] if backward else []
    return Call(op, arguments, values, results, forward)


def _argument(shape: list[Any], dtype: str | None, strides: list[Any] | None) -> Any:
    if shape and isinstance(shape[0], list):
        each = strides if strides and len(strides) == len(shape) else [()] * len(shape)
        return [_tensor(None, one, own) for one, own in zip(shape, each, strict=True)]
    # PyTorch also writes [] for an argument that is no tensor. Only a type tells which.
    return _tensor(dtype, shape, strides) if shape or dtype else None


def _tensor(dtype: str | None, shape: Any, strides: Any) -> Tensor:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("not a shape")
    return Tensor(dtype, tuple(shape), tuple(strides or ()))


def _value(text: str) -> Any:
    """Kineto writes a value as Python prints it, and a tensor as nothing."""
    return json.loads(text.lower()) if _WHOLE.fullmatch(text) else None
