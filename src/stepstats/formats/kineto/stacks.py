"""Modules and source lines, from the Python stacks that with_stack=True records."""

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.schema import is_host

FRAME_COLUMNS = ["lane", "module", "function"]

_MODULE = "nn.Module: "
_FRAME = r"^(.+)\((\d+)\): (.+)$"
# Paths are written from the root of sys.path, so the standard library's have no folder.
_NOT_USERS = (
    r"^<(built-in|frozen|eval_with_key)|(^|/)torch/|torchinductor|/python3[.\d]*/\w+\.py"
    r"|^(threading|contextlib|runpy|queue|functools|typing|enum|abc|copy|inspect|weakref)\.py"
)


def with_places(calls: pl.DataFrame) -> pl.DataFrame:
    """Add the `module` or user's `function` that a frame names, and the `line` of an op's stack."""
    name = pl.col("op")
    # Such an event names the line where its function starts, not the one that was running.
    is_users = name.str.contains(_FRAME) & ~name.str.contains(_NOT_USERS)
    # Files from 2021 have each op's own stack instead, innermost first.
    frame = pl.element().str.strip_chars()
    users = pl.element().filter(frame.str.contains(_FRAME) & ~frame.str.contains(_NOT_USERS))
    stacks = calls.select(pl.col("call_stack").unique().drop_nulls()).with_columns(
        line=pl.col("call_stack")
        .str.split(";")
        .list.eval(users)
        .list.first()
        .str.strip_chars()
        .str.replace(_FRAME, "$1:$2")
    )
    calls = calls.join(stacks, on="call_stack", how="left", maintain_order="left").with_columns(
        module=pl.when(name.str.starts_with(_MODULE)).then(name.str.strip_prefix(_MODULE)),
        function=pl.when(is_users).then(name).str.replace(_FRAME, "$1:$2 ($3)"),
    )
    return calls.with_columns(pl.col("line", "function").str.replace("^.*-packages/", ""))


def placed(ops: pl.DataFrame, frames: pl.DataFrame) -> pl.DataFrame:
    """Add `module` to `ops` and fill in `line`, from the python_function events around each."""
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
