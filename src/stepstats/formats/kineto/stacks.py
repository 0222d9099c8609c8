"""Modules and source lines, from the Python stacks that with_stack=True records."""

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.schema import is_host

FRAME_COLUMNS = ["lane", "module", "function"]


def placed(ops: pl.DataFrame, frames: pl.DataFrame) -> pl.DataFrame:
    """Add `module` to `ops` and fill in `line`, from the python_function events around each."""
    if frames.is_empty():
        return ops.with_columns(module=pl.lit(None, pl.String))
    modules = _with_paths(frames.drop_nulls("module"))
    functions = frames.drop_nulls("function").rename({"function": "value"})
    return ops.with_columns(
        module=_around(ops, modules), line=pl.col("line").fill_null(_around(ops, functions))
    )


def _with_paths(modules: pl.DataFrame) -> pl.DataFrame:
    """Add `value`: the classes from the outermost module down, as in "Model_0.Block_3.Linear_7"."""
    own = modules["module"]
    parent = ancestor = intervals.nest(modules, ["lane"])
    path = own
    for _ in range(64):
        if not ancestor.count():
            break
        path = (own.gather(ancestor) + ".").fill_null("") + path
        ancestor = parent.gather(ancestor)
    return modules.with_columns(value=path)


def _around(ops: pl.DataFrame, frames: pl.DataFrame) -> pl.Series:
    if frames.is_empty():
        return pl.repeat(None, len(ops), dtype=pl.String, eager=True)
    times = ("start_ns", "duration_ns")
    spans = [frames.select("lane", *times), ops.select(pl.when(is_host).then("lane"), *times)]
    parent = intervals.nest(pl.concat(spans), ["lane"])
    values = frames["value"].extend_constant(None, len(ops))
    return intervals.inherit(parent, values)[len(frames) :]
