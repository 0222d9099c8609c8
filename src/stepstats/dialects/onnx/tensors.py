"""A tensor's type and shape, from the ways that ONNX and ONNX Runtime spell them."""

import math
import re
from typing import NamedTuple

# By ONNX's number for the element type.
_DTYPES = dict(
    enumerate(
        [
            *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
            *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
            *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
            *("uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2"),
        ],
        start=1,
    )
)
_BY_SPELLING = {name.replace("_", ""): name for name in _DTYPES.values()} | {
    "float": "float32",
    "double": "float64",
    "mlfloat16": "float16",
    "int4x2": "int4",
    "uint4x2": "uint4",
}


class TensorType(NamedTuple):
    dtype: str | None
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int | None:
        """None for types with no fixed size, such as string."""
        bits = re.search(r"\d+", "8" if self.dtype == "bool" else self.dtype or "")
        return (self.elements * int(bits[0]) + 7) // 8 if bits else None


def dtype_of_number(number: int) -> str | None:
    return _DTYPES.get(number)


def dtype_of_name(name: str) -> str | None:
    """NumPy's spelling of a name such as 'float' or 'MLFloat16'."""
    return _BY_SPELLING.get(name.lower().replace("_", ""))
