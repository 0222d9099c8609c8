"""Repeated layers, whose names differ only in a number, as in `blocks.0` and `blocks.1`."""

import re
from collections.abc import Callable

import polars as pl

# A layer's number is a whole part of a name, or ends one after an underscore. The 1 of `fc1` and
# the 2 of `conv2d` are not numbers of layers.
_NUMBER = re.compile(r"(?:^|(?<=[./_]))\d+(?=[./]|$)")


def starred(module: str) -> str:
    """'blocks.*.mlp.*' for 'blocks.3.mlp.0'."""
    return _NUMBER.sub("*", module)


def outermost_starred(module: str) -> str:
    """'blocks.*.mlp.0' for 'blocks.3.mlp.0'."""
    return _NUMBER.sub("*", module, count=1)


def inner_starred(module: str) -> str:
    """As `starred`, but a number that begins or ends the name stays.

    Such a number is mostly a place in a sequence of unlike layers, as in 'mlp.0' and 'mlp.1'.
    """
    return _NUMBER.sub(
        lambda number: "*" if number.start() > 0 and number.end() < len(module) else number[0],
        module,
    )


def patterns(modules: pl.Series, star: Callable[[str], str] = starred) -> pl.Series:
    """`star` of each name. It runs in Python, so only once for each distinct name."""
    distinct = modules.drop_nulls().unique()
    stars = pl.Series([star(name) for name in distinct], dtype=pl.String)
    return modules.replace(distinct, stars)


def stem(name: pl.Expr) -> pl.Expr:
    """A name without its digits, which stays the same when layers or nodes are renumbered."""
    return name.str.replace_all(r"[_.]?\d+", "")


def numerical_order(name: pl.Expr) -> pl.Expr:
    """A key that sorts `blocks.2` before `blocks.10`: each number is padded with zeros."""
    return name.str.replace_all(r"\d+", "00000000$0").str.replace_all(r"0*(\d{9})", "$1")
