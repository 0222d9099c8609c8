"""Repeated layers, whose names differ only in a number, as in `blocks.0` and `blocks.1`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import polars as pl

from stepstats.trace.schema import is_host

# Two single layers that look alike, such as `fc1` and `fc2`, mostly have different jobs.
MIN_BLOCKS, MIN_SINGLE_LAYERS = 2, 3

# A layer's number is a whole part of a name, or ends one after an underscore. The 1 of `fc1` and
# the 2 of `conv2d` are not numbers of layers.
_NUMBER = re.compile(r"(?:^|(?<=[./_]))\d+(?=[./]|$)")
# `folded` also knows what the modules ran, so it can try any number that ends a part of a name.
_LAST_NUMBER = re.compile(r"\d+$")
_PARTS = re.compile(r" \(self\)$|[./]*[^./]+?(?=[./]| \(self\)$|$)|[./]+$")


def starred(module: str) -> str:
    """'blocks.*.mlp.*' for 'blocks.3.mlp.0'."""
    return _NUMBER.sub("*", module)


def outermost_starred(module: str) -> str:
    """'blocks.*.mlp.0' for 'blocks.3.mlp.0'."""
    return _NUMBER.sub("*", module, count=1)


def patterns(modules: pl.Series) -> pl.Series:
    """Each name `starred`. That runs in Python, so only once for each distinct name."""
    distinct = modules.drop_nulls().unique()
    stars = pl.Series([starred(name) for name in distinct], dtype=pl.String)
    return modules.replace(distinct, stars)


@dataclass(eq=False)
class _Module:
    """A node in the tree of names."""

    # The last part of its name, with the separator before it.
    part: str
    children: dict[str, "_Module"] = field(default_factory=dict)
    # What it and the modules in it run in the forward pass, and on which shapes.
    ops: set[str] = field(default_factory=set)
    shapes: set[str] = field(default_factory=set)
    label: str = ""

    @property
    def pattern(self) -> str:
        return _LAST_NUMBER.sub("*", self.part)


def folded(modules: pl.Series, ops: pl.DataFrame) -> pl.Series:
    """Each op's module, with a star for the number of a layer that repeats: `blocks.*.mlp`."""
    forward = pl.col("phase").is_in(["forward", "other"]).fill_null(True) & is_host
    ran = (
        ops.select(name=modules, op=pl.when(forward).then("op"), shapes="input_shapes")
        .drop_nulls("op")
        .group_by("name")
        .agg(pl.col("op").unique(), pl.col("shapes").drop_nulls().unique())
    )
    work = {name: (own_ops, shapes) for name, own_ops, shapes in ran.iter_rows()}
    root, nodes = _Module(""), {}
    for name in modules.unique():
        node, (own_ops, shapes) = root, work.get(name, ((), ()))
        for part in _PARTS.findall(name):
            node = node.children.setdefault(part, _Module(part))
            node.ops.update(own_ops)
        node.shapes.update(shapes)
        nodes[name] = node
    # Each entry has the modules that share one label.
    pending = [[root]]
    while pending:
        pending += _label_children(pending.pop())
    # A row that stands for one module keeps that module's name.
    members = Counter(node.label for node in nodes.values())
    return modules.replace({n: node.label for n, node in nodes.items() if members[node.label] > 1})


def _label_children(parents: list[_Module]) -> Iterable[list[_Module]]:
    children = [child for parent in parents for child in parent.children.values()]
    having_part = Counter(child.part for child in children)
    having_pattern = Counter(
        pattern for parent in parents for pattern in {c.pattern for c in parent.children.values()}
    )
    labelled = defaultdict(list)
    for parent in parents:
        repeated = _repeated(list(parent.children.values()))
        for child in parent.children.values():
            # PyTorch's profiler numbers each class through the whole model, so one place in a
            # block is `Linear_4` in the first and `Linear_10` in the second.
            is_renumbered = having_part[child.part] == 1 and having_pattern[child.pattern] > 1
            part = child.pattern if is_renumbered or child in repeated else child.part
            child.label = parent.label + part
            labelled[part].append(child)
    return labelled.values()


def _repeated(siblings: list[_Module]) -> set[_Module]:
    """Those that are one layer several times, and not unlike layers in a sequence."""
    alike = defaultdict(list)
    for module in siblings:
        if not module.children:
            likeness = frozenset(module.ops | module.shapes)
        elif module.part != starred(module.part) and not module.part.isdigit():
            # The members of a list, though the first or the last often does a little more.
            likeness = frozenset()
        else:
            likeness = frozenset(module.ops)
        alike[module.pattern, bool(module.children), likeness].append(module)
    return {
        module
        for (_, is_block, _), same in alike.items()
        if len(same) >= (MIN_BLOCKS if is_block else MIN_SINGLE_LAYERS)
        for module in same
    }


def stem(name: pl.Expr) -> pl.Expr:
    """A name without its digits, which stays the same when layers or nodes are renumbered."""
    return name.str.replace_all(r"[_.]?\d+", "")


def numerical_order(name: pl.Expr) -> pl.Expr:
    """A key that sorts `blocks.2` before `blocks.10`: each number is padded with zeros."""
    return name.str.replace_all(r"\d+", "00000000$0").str.replace_all(r"0*(\d{9})", "$1")
