"""Repeated layers, whose names differ only in a number, as in `blocks.0` and `blocks.1`."""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stepstats.analysis.measures.name_tree import NameTree
from stepstats.trace import distinct
from stepstats.trace.distinct import Ints
from stepstats.trace.schema import is_host

Flags = NDArray[np.bool_]
# Two single layers that look alike, such as `fc1` and `fc2`, mostly have different jobs.
MIN_BLOCKS, MIN_SINGLE_LAYERS = 2, 3

# A layer's number is a whole part of a name, or ends one after an underscore. The 1 of `fc1` and
# the 2 of `conv2d` are not numbers of layers.
_NUMBER = re.compile(r"(?:^|(?<=[./_]))\d+(?=[./]|$)")


def starred(module: str) -> str:
    """'blocks.*.mlp.*' for 'blocks.3.mlp.0'."""
    return _NUMBER.sub("*", module)


def outermost_starred(module: str) -> str:
    """'blocks.*.mlp.0' for 'blocks.3.mlp.0'."""
    return _NUMBER.sub("*", module, count=1)


def patterns(modules: pl.Series) -> pl.Series:
    """Each name `starred`. That runs in Python, so only once for each distinct name."""
    names = modules.drop_nulls().unique()
    return modules.replace(names, pl.Series(map(starred, names), dtype=pl.String))


def folded(modules: pl.Series, ops: pl.DataFrame) -> pl.Series:
    """Each op's module, with a star for the number of a layer that repeats: `blocks.*.mlp`."""
    firsts, of_name = distinct.numbered(modules.to_frame())
    names = modules[firsts]
    if not names.str.contains(r"\d").any():
        return modules
    forward = pl.col("phase").is_in(["forward", "other"]).fill_null(True) & is_host
    ran = ops.select("op", "input_shapes", name=of_name, counts=forward)
    ran = ran.filter("counts").drop_nulls("op")
    tree = NameTree(names)
    labels, shown = _labels(tree, _repeated(tree, ran))
    # A row that stands for one module keeps that module's name.
    examples, places = distinct.numbered_keys(labels[tree.of_name])
    is_shared = np.bincount(places) > 1
    texts = tree.spelled(examples[is_shared], shown)
    rows = np.flatnonzero(is_shared[places])
    names.scatter(rows, texts.gather(np.cumsum(is_shared)[places[rows]] - 1))
    return names.gather(of_name)


def _labels(tree: NameTree, is_repeated: Flags) -> tuple[Ints, Ints]:
    """For each node, a number that those with one label share, and the word that ends its label."""
    labels, shown = np.zeros(tree.size, np.int64), tree.part.copy()
    word_count = len(tree.words)
    for level in tree.levels[1:]:
        parent, part, pattern = tree.parent[level], tree.part[level], tree.pattern[level]
        outer = labels[parent] * word_count
        firsts, _ = distinct.numbered_keys(parent * word_count + pattern)
        # PyTorch's profiler numbers each class through the whole model, so one place in a block
        # is `Linear_4` in the first and `Linear_10` in the second.
        is_renumbered = (_alike(outer + part) == 1) & (_alike(outer + pattern, firsts) > 1)
        shown[level] = np.where(is_renumbered | is_repeated[level], pattern, part)
        labels[level] = distinct.numbered_keys(outer + shown[level])[1].astype(int) + level.start
    return labels, shown


def _alike(keys: Ints, among: distinct.Rows | slice = slice(None)) -> Ints:
    """For each key, how many of those `among` are the same."""
    firsts, places = distinct.numbered_keys(keys)
    return np.bincount(places[among], minlength=len(firsts))[places]


def _repeated(tree: NameTree, ran: pl.DataFrame) -> Flags:
    """Which nodes are one layer several times, and not unlike layers in a sequence.

    `ran` has the forward pass: each `op` and its `input_shapes`, with the place of its `name`.
    """

    def pairs_of(texts: pl.Series) -> pl.DataFrame:
        nodes = tree.of_name[ran["name"].to_numpy()]
        pairs = pl.DataFrame({"node": nodes, "text": texts.hash().reinterpret(signed=True)})
        return distinct.rows_of(pairs.filter(texts.is_not_null()))

    def as_sets(pairs: pl.DataFrame) -> Ints:
        """For each node, a number that stands for the set of its texts."""
        sums = np.zeros(tree.size, np.int64)
        np.add.at(sums, pairs["node"].to_numpy(), pairs["text"].to_numpy())
        return sums

    # A module also runs what those inside it do.
    found = [pairs_of(ran["op"])]
    while len(inner := found[-1].filter(pl.col("node") > 0)):
        found.append(
            distinct.rows_of(inner.with_columns(node=tree.parent[inner["node"].to_numpy()]))
        )
    ops = as_sets(distinct.rows_of(pl.concat(found)))
    shapes = as_sets(pairs_of(ran["input_shapes"]))
    is_block = np.bincount(tree.parent[1:], minlength=tree.size) > 0
    # The members of a list count as alike, though the first or the last often does a little more.
    is_member = tree.words.str.contains(r"[./_]\d+$").to_numpy()[tree.part]
    likeness = np.where(is_block, ops * ~is_member, ops + shapes)
    traits = pl.DataFrame([tree.parent, tree.pattern, is_block.astype(int), likeness], orient="col")
    return _alike(distinct.codes(traits)) >= np.where(is_block, MIN_BLOCKS, MIN_SINGLE_LAYERS)


def stem(name: pl.Expr) -> pl.Expr:
    """A name without its digits, which stays the same when layers or nodes are renumbered."""
    return name.str.replace_all(r"[_.]?\d+", "")


def numerical_order(name: pl.Expr) -> pl.Expr:
    """A key that sorts `blocks.2` before `blocks.10`: each number is padded with zeros."""
    return name.str.replace_all(r"\d+", "00000000$0").str.replace_all(r"0*(\d{9})", "$1")
