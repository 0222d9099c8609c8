"""The `inputs` table, from the ways in which runtimes write an op's shapes and types."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import polars as pl

from stepstats.dialects.tensorflow.dtypes import RENAMED
from stepstats.trace.schema import TABLES, Int, Text

# TensorFlow's profiler writes "(half[4,384];int32[])".
_TYPED_SHAPE = re.compile(r"(\w+)\[([\d,]*)\]")


class Input(NamedTuple):
    position: int
    dtype: str | None
    shape: Sequence[int]
    # Its place in an argument that is a list of tensors.
    item: int | None = None


def from_signatures(of_op: pl.Series, signatures: Sequence[Sequence[Input]]) -> pl.DataFrame:
    """A signature is all the inputs of a call. `of_op` has each op's place in `signatures`."""
    columns = {name: TABLES["inputs"][name] for name in Input._fields}
    rows = [
        (at, one.position, one.dtype, list(one.shape), one.item)
        for at, ones in enumerate(signatures)
        for one in ones
    ]
    distinct = pl.DataFrame(rows, {"signature": Int, **columns}, orient="row")
    ops = of_op.cast(Int).to_frame("signature").with_columns(op_id=pl.int_range(pl.len()))
    return ops.join(distinct, on="signature", maintain_order="left_right").drop("signature")


def from_texts(shapes: pl.Series, dtypes: pl.Series | None) -> pl.DataFrame:
    """From each op's `input_shapes`, and a JSON list of the types that go with them if known."""
    texts = shapes.to_frame("shapes").with_columns(
        dtypes=pl.lit(None, Text) if dtypes is None else dtypes.cast(Text)
    )
    # A model has few distinct calls, however many ops it runs.
    distinct = texts.unique()
    of_op = texts.join(
        distinct.with_row_index(), on=texts.columns, nulls_equal=True, maintain_order="left"
    )["index"]
    return from_signatures(of_op, [list(_parsed(*call)) for call in distinct.iter_rows()])


def _parsed(shapes: str | None, dtypes: str | None) -> Iterator[Input]:
    if shapes is None:
        return
    if shapes.startswith("("):
        yield from _with_types(shapes)
        return
    try:
        arguments = json.loads(shapes)
    except (ValueError, RecursionError):
        return
    if not isinstance(arguments, list):
        return
    for position, (shape, dtype) in enumerate(zip_longest(arguments, json.loads(dtypes or "[]"))):
        if _is_shape(shape):
            # PyTorch also writes [] for an argument that is no tensor. Only a type tells which.
            if shape or dtype:
                yield Input(position, dtype, shape)
        elif isinstance(shape, list):
            yield from (Input(position, None, s, at) for at, s in enumerate(shape) if _is_shape(s))


def _with_types(text: str) -> Iterator[Input]:
    for position, argument in enumerate(text.strip("()").split(";")):
        if match := _TYPED_SHAPE.fullmatch(argument):
            shape = [int(size) for size in re.findall(r"\d{1,19}", match[2])]
            if _is_shape(shape):
                yield Input(position, RENAMED.get(match[1], match[1]), shape)


def _is_shape(value: object) -> bool:
    """A size of -1 is one that the runtime did not know."""
    return isinstance(value, list) and all(type(n) is int and -1 <= n < 2**63 for n in value)
