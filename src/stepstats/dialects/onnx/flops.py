"""FLOPs of ONNX ops, from shapes. A multiply-add is two; biases and activations are not counted."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stepstats.dialects.onnx.tensors import TensorType

Types = Sequence[TensorType | None]


@dataclass
class _Op:
    inputs: Types
    outputs: Types
    integers: Mapping[str, int]

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def input(self, position: int) -> tuple[int, ...]:
        return _shape(self.inputs[position])

    def output(self, position: int = 0) -> tuple[int, ...]:
        return _shape(self.outputs[position])


def count(op: str, inputs: Types, outputs: Types, integers: Mapping[str, int]) -> int | None:
    """None if the op has no formula, or a shape that it needs is unknown."""
    try:
        return _FORMULAS[op](_Op(inputs, outputs, integers))
    except LookupError:
        return None


def count_without_graph(op: str, listed: Types, outputs: Types) -> int | None:
    """A profile lists no attributes, and leaves out pre-packed weights, which shifts the rest."""
    ranks = [len(tensor.shape) for tensor in listed if tensor]
    has_kernel = len(ranks) > 1 and ranks[0] == ranks[1]
    if _FORMULAS.get(op) in (_matmul, _gemm) or (op in ("Conv", "FusedConv") and has_kernel):
        return count(op, listed, outputs, {})
    return None


def _shape(tensor: TensorType | None) -> tuple[int, ...]:
    if tensor is None:
        raise LookupError
    return tensor.shape


def _matmul(op: _Op) -> int:
    return 2 * math.prod(op.output()) * op.input(0)[-1]


def _transposing_matmul(op: _Op) -> int:
    left = op.input(0)
    if not op.integers.get("transA") or len(left) == 1:
        return _matmul(op)
    return 2 * math.prod(op.output()) * left[0 if op.integers.get("transBatchA") else -2]


def _gemm(op: _Op) -> int:
    return 2 * math.prod(op.input(0)) * op.output()[-1]


def _conv(op: _Op, weight: int = 1) -> int:
    return 2 * math.prod(op.output()) * math.prod(op.input(weight)[1:])


def _conv_transpose(op: _Op) -> int:
    return 2 * math.prod(op.input(0)) * math.prod(op.input(1)[1:])


def _projecting_attention(op: _Op, past: int) -> int:
    """ONNX Runtime's own Attention, which also computes the queries, keys and values."""
    if op.integers.get("past_present_share_buffer"):
        raise LookupError  # The length in use is a value, not a shape.
    tokens, projected = math.prod(op.input(0)[:-1]), op.input(1)[1]
    value_width = op.output()[-1]
    query_width = (projected - value_width) // 2
    keys = op.input(0)[1] + (op.input(past)[-2] if op.has(past) else 0)
    return 2 * tokens * (op.input(0)[-1] * projected + keys * (query_width + value_width))


def _attention(op: _Op) -> int:
    if len(op.input(1)) == 2:
        return _projecting_attention(op, past=4)
    keys = op.input(1)[-2] + (op.input(4)[-2] if op.has(4) else 0)
    return 2 * keys * (math.prod(op.input(0)) + math.prod(op.output()))


def _multi_head_attention(op: _Op) -> int:
    if op.has(8):
        raise LookupError  # The cache is a buffer of which only a part is in use.
    query = op.input(0)
    if len(query) == 5:  # Queries, keys and values in one tensor.
        return 4 * query[1] * math.prod(op.output())
    key = op.input(1)
    keys = key[2 if len(key) == 4 else 1] + (op.input(6)[-2] if op.has(6) else 0)
    return 2 * keys * (math.prod(query) + math.prod(op.output()))


def _group_query_attention(op: _Op) -> int:
    keys = op.input(0)[1] + (op.input(3)[-2] if op.has(3) else 0)
    if op.has(3) and op.output(1)[-2] != keys:
        raise LookupError  # The cache is a buffer of which only a part is in use.
    return 4 * keys * math.prod(op.output())


_FORMULAS: dict[str, Callable[[_Op], int]] = {
    **dict.fromkeys(["MatMul", "GemmFastGelu", "MatMulNBits", "MatMulBnb4"], _matmul),
    **dict.fromkeys(["MatMulInteger", "MatMulInteger16", "MatMulIntegerToFloat"], _matmul),
    **dict.fromkeys(["QLinearMatMul", "DynamicQuantizeMatMul"], _matmul),
    **dict.fromkeys(
        ["FusedMatMul", "FusedMatMulActivation", "TransposeMatMul"], _transposing_matmul
    ),
    **dict.fromkeys(["Gemm", "FusedGemm", "QGemm", "GemmFloat8"], _gemm),
    **dict.fromkeys(["Conv", "FusedConv", "NhwcConv", "NhwcFusedConv", "ConvInteger"], _conv),
    "QLinearConv": lambda op: _conv(op, weight=3),
    **dict.fromkeys(["ConvTranspose", "ConvTransposeWithDynamicPads"], _conv_transpose),
    "Attention": _attention,
    "QAttention": lambda op: _projecting_attention(op, past=8),
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
}
