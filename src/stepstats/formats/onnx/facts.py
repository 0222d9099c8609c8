"""The `inputs` and `counters` of ONNX Runtime's executions."""

from functools import partial

import polars as pl

from stepstats.dialects import inputs
from stepstats.dialects.onnx.tensors import TensorType
from stepstats.formats import counters
from stepstats.formats.onnx.events import Execution
from stepstats.trace.tables import Table

_Signature = tuple[TensorType | None, ...]


def to_tables(executions: list[Execution], step: pl.Series) -> dict[str, Table]:
    """Both are built on first use, from columns: the executions themselves take much memory."""
    places: dict[_Signature, int] = {}
    of_op = [places.setdefault(tuple(one.inputs), len(places)) for one in executions]
    arena = pl.DataFrame(
        {
            "step": step,
            "device": pl.Series([one.memory_device for one in executions], dtype=pl.String),
            "time_ns": pl.Series([one.end_ns for one in executions], dtype=pl.Int64),
            "reserved_bytes": pl.Series([e.arena_held_bytes for e in executions], dtype=pl.Int64),
        }
    )
    return {
        "inputs": partial(_inputs, pl.Series(of_op, dtype=pl.UInt32), list(places)),
        "counters": partial(counters.reserved, arena.drop_nulls()),
    }


def _inputs(of_op: pl.Series, signatures: list[_Signature]) -> pl.DataFrame:
    known = [[inputs.Input(at, *one) for at, one in enumerate(s) if one] for s in signatures]
    return inputs.from_signatures(of_op, known)
