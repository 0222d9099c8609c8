"""What the Python frames that with_stack=True records are: modules, or the user's functions."""

import polars as pl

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
