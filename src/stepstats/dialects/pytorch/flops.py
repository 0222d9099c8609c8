"""FLOPs and bytes moved by PyTorch's matrix products, convolutions, attention and LSTMs.

A multiply-add is two FLOPs. Bias, activation and softmax are not counted, and a causal mask saves
nothing, as in torch.utils.flop_counter.
"""

import json
from collections.abc import Callable
from math import prod
from typing import Any

import polars as pl

from stepstats.trace import intervals

Shape = list[int]
# From each argument's shape and value to multiply-adds and output elements.
Formula = Callable[[list[Shape], list[Any]], tuple[int, int | None]]

_ELEMENT_BYTES = {
    "double": 8,
    "float": 4,
    "c10::Half": 2,
    "c10::BFloat16": 2,
    "long int": 8,
    "int": 4,
    "bool": 1,
}


def _product(left: int, right: int) -> Formula:
    def formula(shapes: list[Shape], _: list[Any]) -> tuple[int, int]:
        a, b = shapes[left], shapes[right]
        columns = b[-1] if len(b) > 1 else 1
        return prod(a) * columns, prod(a[:-1]) * columns

    return formula


def _summed_product(shapes: list[Shape], _: list[Any]) -> tuple[int, int]:
    return prod(shapes[1]) * shapes[2][-1], shapes[1][1] * shapes[2][-1]


def _linear(weight: int) -> Formula:
    def formula(shapes: list[Shape], _: list[Any]) -> tuple[int, int]:
        features = shapes[weight][0]
        return prod(shapes[0]) * features, prod(shapes[0][:-1]) * features

    return formula


def _convolved(x: Shape, weight: Shape, stride: Shape, padding: Shape, dilation: Shape) -> int:
    """The positions of a plain convolution's output, over the whole batch."""
    return x[0] * prod(
        (size + 2 * _at(padding, i) - _at(dilation, i) * (kernel - 1) - 1) // _at(stride, i) + 1
        for i, (size, kernel) in enumerate(zip(x[2:], weight[2:], strict=True))
    )


def _at(values: Shape, axis: int) -> int:
    """One value can stand for every axis."""
    return values[axis if len(values) > 1 else 0]


def _convolution(shapes: list[Shape], values: list[Any]) -> tuple[int, int]:
    x, weight = shapes[:2]
    stride, padding, dilation, transposed, extra, groups = values[3:9]
    if not transposed:
        positions = _convolved(x, weight, stride, padding, dilation)
        return positions * prod(weight), positions * weight[0]
    sizes = (
        (size - 1) * _at(stride, i)
        - 2 * _at(padding, i)
        + _at(dilation, i) * (kernel - 1)
        + _at(extra, i)
        + 1
        for i, (size, kernel) in enumerate(zip(x[2:], weight[2:], strict=True))
    )
    return x[0] * prod(x[2:]) * prod(weight), x[0] * weight[1] * groups * prod(sizes)


def _fused_convolution(shapes: list[Shape], values: list[Any]) -> tuple[int, int]:
    padding, stride, dilation = values[3:6]
    positions = _convolved(shapes[0], shapes[1], stride, padding, dilation)
    return positions * prod(shapes[1]), positions * shapes[1][0]


def _convolution_backward(shapes: list[Shape], values: list[Any]) -> tuple[int, int]:
    gradient, x, weight = shapes[:3]
    transposed, (for_input, for_weight, for_bias) = values[7], values[10]
    spread = x if transposed else gradient
    each = spread[0] * prod(spread[2:]) * prod(weight)
    outputs = for_input * prod(x) + for_weight * prod(weight) + for_bias * gradient[1]
    return each * (for_input + for_weight), outputs


def _attention(shapes: list[Shape], _: list[Any]) -> tuple[int, int]:
    query, key, value = shapes[:3]
    rows = prod(query[:-1])
    return rows * key[-2] * (query[-1] + value[-1]), rows * value[-1]


def _attention_backward(shapes: list[Shape], _: list[Any]) -> tuple[int, int]:
    query, key, value = shapes[1:4]
    # The scores are computed again, and then come four products.
    scores = prod(query[:-1]) * key[-2]
    return scores * (3 * query[-1] + 2 * value[-1]), prod(query) + prod(key) + prod(value)


def _lstm(passes: int) -> Formula:
    def formula(shapes: list[Shape], _: list[Any]) -> tuple[int, None]:
        return passes * prod(shapes[0][:-1]) * (prod(shapes[1]) + prod(shapes[2])), None

    return formula


_ATTENTION = [
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
]
FORMULAS: dict[str, Formula] = {
    **{f"aten::{op}": _product(0, 1) for op in ("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm")},
    **{
        f"aten::{op}": _product(1, 2)
        for op in ("addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_", "_addmm_activation")
    },
    "aten::addbmm": _summed_product,
    "mkldnn::_linear_pointwise": _linear(1),
    "mkl::_mkl_linear": _linear(2),
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    "mkldnn::_convolution_pointwise": _fused_convolution,
    **{f"aten::_scaled_dot_product_{kind}": _attention for kind in _ATTENTION},
    **{f"aten::_scaled_dot_product_{kind}_backward": _attention_backward for kind in _ATTENTION},
    "aten::mkldnn_rnn_layer": _lstm(1),
    "aten::mkldnn_rnn_layer_backward": _lstm(2),
}


def with_flops(ops: pl.DataFrame) -> pl.DataFrame:
    """Add `flops` and `moved_bytes`. Of nested ops with a formula, the outermost has them."""
    key = ["op", "input_shapes", "input_types", "input_values"]
    counted = ops.select("id", *key).filter(pl.col("op").is_in(list(FORMULAS)))
    # A model has few distinct calls, however many ops it runs.
    calls = counted.select(key).unique()
    costs = pl.DataFrame(
        [_cost(*call) for call in calls.iter_rows()],
        schema={"flops": pl.Int64, "moved_bytes": pl.Int64},
        orient="row",
    )
    found = counted.join(calls.hstack(costs), on=key, nulls_equal=True).drop_nulls("flops")
    has_flops = pl.repeat(False, len(ops), eager=True).scatter(found["id"], True)
    found = found.filter(~intervals.has_ancestor(ops["parent"], has_flops).gather(found["id"]))
    return ops.hstack(
        [found[name].clear(len(ops)).scatter(found["id"], found[name]) for name in costs.columns]
    )


def _cost(
    op: str, shapes: str, types: str | None, values: str | None
) -> tuple[int | None, int | None]:
    try:
        dims = json.loads(shapes)
        products, outputs = FORMULAS[op](dims, [_value(v) for v in json.loads(values or "[]")])
        moved_bytes = _moved_bytes(dims, json.loads(types), outputs) if types and outputs else None
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError):
        return None, None  # The trace lacks shapes or values, or has another overload's.
    fits = all(isinstance(n, int) and 0 <= n < 2**61 for n in (products, moved_bytes or 0))
    return (2 * products, moved_bytes) if fits else (None, None)


def _moved_bytes(shapes: list[Shape], types: list[str], outputs: int) -> int | None:
    """Each input read once, and the outputs written once in the type of the first."""
    tensors = [(prod(shape), name) for shape, name in zip(shapes, types, strict=True) if shape]
    tensors.append((outputs, types[0]))
    if any(name not in _ELEMENT_BYTES for _, name in tensors):
        return None
    return sum(elements * _ELEMENT_BYTES[name] for elements, name in tensors)


def _value(text: str) -> Any:
    """Kineto writes a value as Python prints it, and a tensor as nothing."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return None
