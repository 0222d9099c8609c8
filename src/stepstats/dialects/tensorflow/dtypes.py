"""A tensor's type and shape: NumPy's names and plain lists, against TensorFlow's messages."""

import polars as pl

from stepstats.messages import DataType

RENAMED = {"float": "float32", "double": "float64", "half": "float16"}

# Reference types (_REF) read as their plain type.
NAMES: dict[int, str] = {
    number: RENAMED.get(name, name)
    for enum_name, number in DataType.items()
    if (name := enum_name.removeprefix("DT_").removesuffix("_REF").lower()) != "invalid"
}
NUMBERS = {name: number for number, name in reversed(NAMES.items())}

# The `dtype` and `shape` columns of the tensors table, as DataType and TensorShapeProto.
as_data_type = pl.col("dtype").replace_strict(NUMBERS, default=0, return_dtype=pl.Int32)
as_shape_proto = pl.struct(
    dim=pl.col("shape").list.eval(pl.struct(size=pl.element())),
    unknown_rank=pl.col("shape").is_null(),
)
