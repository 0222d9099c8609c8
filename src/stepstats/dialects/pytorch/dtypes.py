"""PyTorch's names for element types, as NumPy and ml_dtypes spell them."""

import json

# The profiler writes C++ names for an op's inputs, and those of ScalarType for a collective.
_SPELLINGS = {
    "float64": ["double"],
    "float32": ["float"],
    "float16": ["half"],
    "bfloat16": ["bfloat16"],
    "int64": ["long", "long int", "long long", "long long int", "__int64"],
    "int32": ["int"],
    "int16": ["short", "short int"],
    "int8": ["char", "signed char"],
    "uint64": ["uint64", "unsigned long", "long unsigned int", "unsigned long long"],
    "uint32": ["uint32", "unsigned int"],
    "uint16": ["uint16", "unsigned short", "short unsigned int"],
    "uint8": ["byte", "unsigned char"],
    "bool": ["bool"],
    "complex64": ["complexfloat", "complex<float>"],
    "complex128": ["complexdouble", "complex<double>"],
}
_DTYPES = {spelling: dtype for dtype, spellings in _SPELLINGS.items() for spelling in spellings}


def dtype_of(name: object) -> str | None:
    """ "float16" for "c10::Half" and for "Half". None for what is no element type."""
    plain = str(name).lower().removeprefix("struct ").removeprefix("c10::")
    return plain if plain.startswith(("float8_", "float4_")) else _DTYPES.get(plain)


def input_dtypes(input_types: str) -> str | None:
    """An event's "Input type" with our names, as JSON. An argument that is no tensor is null."""
    try:
        names = json.loads(input_types)
    except ValueError:
        return None
    if not isinstance(names, list):
        return None
    # Old versions write "Int" or "Double" for a number, and "int" or "double" for a tensor.
    return json.dumps([None if str(name)[:1].isupper() else dtype_of(name) for name in names])
