"""Input shapes, FLOPs and bytes moved of TensorFlow's ops, from the tensors around them.

A multiply-add is two FLOPs. A fused bias or activation is not counted. The formulas use the
output's shape in place of attributes such as strides, so only Einsum needs the graph.
"""

import json
import re
from collections.abc import Iterable
from math import prod

import numpy as np
import polars as pl

from stepstats.messages import GraphDef
from stepstats.trace import dtypes, intervals

Shape = list[int]

_FORMULA_OP = (
    r"^(?:_(?:Mkl(?:Native)?)?(?:PadWith)?(?:Fused)?)?"
    r"(?:(?:Batch)?MatMul|Einsum|(?:Conv[23]D|DepthwiseConv2dNative)(?:Backprop(?:Input|Filter))?)"
    r"(?:WithBias)?(?:V\d)?$"
)
_MAX_COUNT = 2**63


def has_formula(ops: pl.DataFrame) -> pl.Series:
    types = ops["op"].unique()
    return ops["op"].is_in(types.filter(types.str.contains(_FORMULA_OP)).implode())


def with_flops(
    ops: pl.DataFrame, edges: pl.DataFrame, tensors: pl.DataFrame, graphs: Iterable[GraphDef]
) -> pl.DataFrame:
    """Fill `input_shapes`, `flops` and `moved_bytes`. An op's edges must be in input order.

    An op gets figures only if all its inputs are accounted for. How many it has comes from an
    `arity` column of `ops`, else from `graphs`, else from the op's type.
    """
    if ops.is_empty() or edges.is_empty() or tensors.is_empty():
        return ops
    consumers = edges["consumer"].cast(pl.Int64).unique().sort()
    ops_seen = _described(ops.with_columns(id=pl.int_range(pl.len()))[consumers], graphs)
    involved = pl.concat([consumers, edges["producer"].cast(pl.Int64)]).implode()
    outputs = tensors.filter(pl.col("op_id").cast(pl.Int64).is_in(involved)).select(
        pl.col("op_id", "slot").cast(pl.Int64),
        pl.col("dtype").cast(pl.String),
        pl.col("shape").cast(pl.List(pl.Int64)),
    )
    text = pl.format("[{}]", pl.col("shape").cast(pl.List(pl.String)).list.join(", "))
    size = dtypes.size_bytes(pl.col("shape"), pl.col("dtype"))
    # Few tensors differ in type or shape, however many there are.
    kinds = outputs.select("dtype", "shape").unique().with_columns(text=text, bytes=size)
    outputs = outputs.join(kinds, on=["dtype", "shape"], how="left", nulls_equal=True)
    outputs = outputs.select("op_id", "slot", "text", "bytes")

    data = edges.filter(~pl.col("control")) if "control" in edges.columns else edges
    inputs = (
        data.select(id="consumer", op_id="producer", slot="slot")
        .cast(pl.Int64)
        .join(outputs, on=["op_id", "slot"], how="left", maintain_order="left")
        .group_by("id")
        .agg(
            "text",
            edge_count=pl.len(),
            shape_count=pl.col("text").count(),
            size_count=pl.col("bytes").count(),
            input_bytes=pl.col("bytes").sum(),
        )
    )
    arity = pl.col("arity")
    rows = (
        ops_seen.join(inputs, on="id")
        .filter(pl.col("edge_count") == arity, pl.col("shape_count") == arity)
        .with_columns(input_shapes=pl.format("[{}]", pl.col("text").list.join(", ")))
    )

    made = outputs.filter(pl.col("op_id").is_in(rows.filter("has_formula")["id"].implode()))
    counted = rows.join(
        made.group_by(id="op_id").agg(
            output_shape=pl.col("text").filter(pl.col("slot") == 0).first(),
            output_bytes=pl.col("bytes").sum(),
        ),
        on="id",
    ).drop_nulls("output_shape")
    key = ["op", "equation", "input_shapes", "output_shape"]
    distinct = counted.select(key).unique()
    flops = pl.Series("flops", [_flops(*row) for row in distinct.iter_rows()], dtype=pl.Int64)
    moved = pl.when(pl.col("size_count") == arity).then(
        pl.col("input_bytes") + pl.col("output_bytes")
    )
    counted = counted.join(distinct.with_columns(flops), on=key, nulls_equal=True)
    counted = counted.drop_nulls("flops").with_columns(moved_bytes=moved)

    known = [column.name for column in ops.select(pl.all().count()) if column.item()]

    def filled(found: pl.DataFrame, name: str) -> pl.Series:
        rows = np.full(len(ops), -1)
        rows[found["id"].to_numpy()] = np.arange(len(found))
        column = found[name].gather(intervals.as_links(rows))
        return column.fill_null(ops[name]) if name in known else column

    return ops.with_columns(
        filled(rows, "input_shapes"), filled(counted, "flops"), filled(counted, "moved_bytes")
    )


def _described(ops: pl.DataFrame, graphs: Iterable[GraphDef]) -> pl.DataFrame:
    """Each op's `id`, `op`, `has_formula`, `equation` and `arity`: its number of data inputs."""
    labelled = "arity" in ops.columns
    definitions = pl.DataFrame(
        [
            (
                node.name,
                sum(not name.startswith("^") for name in node.input),
                node.attr["equation"].s.decode(errors="replace") if "Einsum" in node.op else None,
            )
            for graph in graphs
            for nodes in (graph.node, *(function.node_def for function in graph.library.function))
            for node in nodes
            if not labelled or "Einsum" in node.op
        ],
        schema={"node": pl.String, "arity": pl.Int64, "equation": pl.String},
        orient="row",
    )
    # Functions reuse names. One that has two meanings has none.
    definitions = definitions.unique().unique("node", keep="none")
    op = pl.col("op")
    types = ops.select(op.unique()).with_columns(
        has_formula=op.str.contains(_FORMULA_OP),
        usual_arity=pl.when(op.str.contains(_FORMULA_OP) & ~op.str.contains("Fused|With")).then(
            2 + op.str.contains("Backprop").cast(pl.Int64)
        ),
    )
    stated = (pl.col("arity") if labelled else pl.lit(None)).cast(pl.Int64)
    return (
        ops.select("id", "node", "op", stated=stated)
        .join(types, on="op")
        .join(definitions, on="node", how="left")
        .select(
            "id",
            "op",
            "has_formula",
            "equation",
            arity=pl.coalesce("stated", "arity", "usual_arity"),
        )
    )


def _flops(op: str, equation: str | None, input_shapes: str, output_shape: str) -> int | None:
    inputs, output = json.loads(input_shapes), json.loads(output_shape)
    if len(inputs) < 2 or any(size < 0 for shape in (*inputs, output) for size in shape):
        return None
    if "Einsum" in op:
        count = _einsum(equation or "", inputs[0], inputs[1], output)
    elif "MatMul" in op:
        count = _product(inputs[0], inputs[1], output)
    else:
        count = _convolution(op, inputs, output)
    return None if count is None or 2 * count >= _MAX_COUNT else 2 * count


def _product(left: Shape, right: Shape, output: Shape) -> int | None:
    if min(len(left), len(right), len(output)) < 2 or output[-2] not in left[-2:]:
        return None
    # Transposed or not, the left matrix has the output's rows and the summed dimension.
    summed = left[-1] if left[-2] == output[-2] else left[-2]
    return prod(output) * summed


def _convolution(op: str, inputs: list[Shape], output: Shape) -> int | None:
    """Both gradients take as many multiply-adds as the convolution itself."""
    if "Backprop" not in op:
        kernel, result = inputs[1], output
    elif len(inputs) >= 3:
        kernel, result = output if "Filter" in op else inputs[1], inputs[2]
    else:
        return None
    # Old oneDNN ops pass flat buffers in layouts of their own, which say nothing of the work.
    if not len(kernel) == len(result) == (5 if "3D" in op else 4):
        return None
    return prod(result) * prod(kernel[:-2] if "Depthwise" in op else kernel[:-1])


def _einsum(equation: str, left: Shape, right: Shape, output: Shape) -> int | None:
    """Each output element is a sum over the labels that only the two operands share."""
    match = re.fullmatch(r"([^,]*),([^,]*)->(.*)", equation.replace(" ", ""))
    if not match:
        return None
    kept: set[str | int] = set(match[3])
    if "..." in match[3]:
        kept.update(range(len(output)))
    first, second = _sizes(match[1], left), _sizes(match[2], right)
    summed = (first.keys() & second.keys()) - kept
    return prod(output) * prod(min(first[k], second[k]) for k in summed) if summed else None


def _sizes(labels: str, shape: Shape) -> dict[str | int, int]:
    """The dimensions under an ellipsis are numbered from the right, as broadcasting pairs them."""
    before, _, after = labels.partition("...")
    unnamed = reversed(range(len(shape) - len(before) - len(after)))
    names: list[str | int] = [*before, *unnamed, *after]
    return dict(zip(names, shape, strict=False))
