"""The distinct calls among a trace's ops, each with all that the tables say about it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import polars as pl

from stepstats.dialects import calls, graph_formulas
from stepstats.dialects.calls import Call, Tensor
from stepstats.dialects.gpu import precision
from stepstats.dialects.pytorch import formulas, signatures
from stepstats.trace import work
from stepstats.trace.model import Trace


def numbered(trace: Trace, ops: pl.DataFrame) -> tuple[pl.Series, list[tuple[Call | None, Any]]]:
    """For each of `ops` the number of its call, and for each call a Call and one op's row.

    `ops` has a list of `kernels` for each. A model has few distinct calls, however many ops it
    runs, so only these are worked on in Python.
    """
    names = ops["op"].unique()
    is_graph = ~pl.col("op").is_in([op for op in names if formulas.formula_of(op)])
    in_graph = ops.filter(is_graph & pl.col("signature").is_null())["id"]
    given, made = _graph_tensors(trace, in_graph)
    if made.is_empty() and (fills := [op for op in names if graph_formulas.only_writes(op)]):
        made = _allocated(trace, ops.filter(pl.col("op").is_in(fills))["id"])
    ops = ops.with_columns(is_graph=is_graph)
    for name, rows in (("given", given), ("made", made)):
        digest = pl.struct("position", "dtype", pl.col("shape").hash()).hash() // 2**16
        digests = rows.group_by(id="op_id").agg(digest.sum().alias(name))
        ops = ops.join(digests, on="id", how="left", maintain_order="left")
    key = ["op", "input_shapes", "signature", "flops", "moved_bytes", "given", "made"]
    first = ops.select(pl.col("id").first().over(*key, pl.col("kernels").hash())).to_series()
    distinct = ops.filter(pl.col("id") == first)
    inputs, results = (_by_op(rows, distinct["id"]) for rows in (given, made))

    samples = distinct.to_dicts()
    found = [_call(row, inputs[row["id"]], results[row["id"]]) for row in samples]
    types = _Types(trace, [call for call in found if call])
    completed = [call and types.filled(call) for call in found]
    return distinct["id"].search_sorted(first), list(zip(completed, samples, strict=True))


def _graph_tensors(trace: Trace, ids: pl.Series) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The inputs and the results of these ops. An op with no `inputs` can still have edges."""
    columns = {"op_id": pl.Int64, "position": pl.Int64, "dtype": pl.String}
    if ids.is_empty():
        empty = pl.DataFrame(schema={**columns, "shape": pl.List(pl.Int64)})
        return empty, empty
    wanted = pl.col("op_id").is_in(ids.implode())
    given = trace.inputs.filter(wanted).select(*columns, "shape")
    reached = (
        trace.edges.filter(~pl.col("control"))
        .select("producer", "slot", op_id="consumer")
        .filter(wanted, ~pl.col("op_id").is_in(given["op_id"].implode()))
        .with_columns(position=pl.int_range(pl.len()).over("op_id"))
        .join(trace.tensors.rename({"op_id": "producer"}), on=["producer", "slot"])
    )
    made = trace.tensors.filter(wanted).rename({"slot": "position"})
    return pl.concat([given, reached.select(given.columns)]), made.select(given.columns)


def _allocated(trace: Trace, ids: pl.Series) -> pl.DataFrame:
    """TensorFlow's own profile has no results. An op that only writes one allocates just that."""
    buffers = trace._buffers.rows.filter(pl.col("op_id").is_in(ids.implode()))
    sizes = buffers.group_by("op_id").agg(pl.col("bytes").max())
    position, shape = pl.lit(0, pl.Int64), pl.concat_list("bytes")
    return sizes.select("op_id", position=position, dtype=pl.lit("bits8"), shape=shape)


def _by_op(rows: pl.DataFrame, ids: pl.Series) -> dict[int, dict[int, Tensor]]:
    found: dict[int, dict[int, Tensor]] = defaultdict(dict)
    rows = rows.filter(pl.col("op_id").is_in(ids.implode())).drop_nulls("shape")
    for op_id, position, dtype, shape in rows.sort("position").iter_rows():
        is_known = None not in shape and min(shape, default=0) >= 0
        if dtype != "resource" and is_known and position < 10_000:
            found[op_id][position] = Tensor(dtype, tuple(shape))
    return found


def _call(row: dict[str, Any], inputs: dict[int, Tensor], made: dict[int, Tensor]) -> Call | None:
    if row["is_graph"]:
        arguments = [inputs.get(position) for position in range(max(inputs, default=-1) + 1)]
        call = Call(row["op"], arguments, results=list(made.values()))
    else:
        try:
            call = signatures.to_call(row["op"], row["input_shapes"], row["signature"])
        except calls.UNKNOWN:
            return None
    return replace(call, kernels=row["kernels"] or (), flops=row["flops"])


def _tensors(call: Call) -> Iterator[Tensor]:
    for argument in call.arguments:
        yield from argument if isinstance(argument, list) else filter(None, [argument])


class _Types:
    """Types for the tensors that have none: those in PyTorch's lists, and all in older files."""

    def __init__(self, trace: Trace, known: list[Call]) -> None:
        self._trace, self._known = trace, known

    def filled(self, call: Call) -> Call:
        if all(tensor.dtype for tensor in _tensors(call)):
            return call
        multiplies = formulas.arithmetic_of(call.op)
        named = (precision.of_arithmetic if multiplies else precision.of_lists)(call.kernels)
        named = "float32" if named == work.TF32 else named

        def typed(one: Any) -> Any:
            if isinstance(one, list):
                # The tensors of one list nearly always have one type.
                shared = {self._of_size(tensor.elements) for tensor in one} - {None}
                dtype = named or (shared.pop() if len(shared) == 1 else None)
                return [tensor._replace(dtype=dtype) for tensor in one]
            return one and one._replace(dtype=one.dtype or named or self._of_size(one.elements))

        return replace(call, arguments=[typed(argument) for argument in call.arguments])

    def _of_size(self, elements: int) -> str | None:
        """The type that every tensor with so many elements has, wherever the trace states one."""
        by_size, otherwise = self._by_size
        dtypes = by_size.get(elements, otherwise)
        return next(iter(dtypes)) if len(dtypes) == 1 else None

    @cached_property
    def _by_size(self) -> tuple[dict[int, set[str]], set[str]]:
        seen = [t for call in self._known for t in _tensors(call) if t.dtype and t.shape]
        floats: set[str] = set()
        if not seen:
            rows = self._trace.tensors.select("dtype", "shape").drop_nulls().unique()
            seen = [Tensor(dtype, tuple(shape)) for dtype, shape in rows.iter_rows() if shape]
            floats = {t.dtype for t in seen if t.dtype and calls.is_float(t.dtype)}
            # These are only the results of outermost ops, so casts inside them go unseen.
            if len(floats) > 1:
                return {}, set()
        by_size = defaultdict(set)
        for tensor in seen:
            by_size[tensor.elements].add(str(tensor.dtype))
        return dict(by_size), floats
