"""Inductor's graph after its passes, from the text that it prints."""

import re
from dataclasses import dataclass, field

from stepstats.dialects.pytorch.inductor.decompositions import VIEWS

# The text is not always valid Python, so it is read line by line.
_SIGNATURE = re.compile(r" +def forward\(self(.*)\):$")
_PARAMETER = re.compile(r', (\w+)(?:: "([^"]*)")?')
_ASSIGNMENT = re.compile(r' +(\w+)(?:: "([^"]*)")? = ([^;]*)')
_SOURCE = re.compile(r" +#.*(?: File: .*?, code: (.*)|No stacktrace)")
_OP = re.compile(r"torch\.ops\.\w+\.(\w+)")
# A name that is no attribute, keyword or string.
_VARIABLE = re.compile(r"(?<![\w.'])[A-Za-z_]\w*(?![\w.('])(?! =)")
_SHAPE = re.compile(r"\w+\[([^\]]*)\]")


@dataclass(eq=False)
class Node:
    name: str
    op: str
    # Tensors only, in the order of the arguments.
    inputs: list["Node"] = field(default_factory=list)
    # The line of source that it came from.
    text: str | None = None
    # Of an input to the graph. None if that is a number.
    dimensions: int | None = None

    @property
    def viewed(self) -> "Node":
        """The node that computed the memory behind this one."""
        node = self
        while node.op in VIEWS and node.inputs:
            node = node.inputs[0]
        return node


@dataclass(eq=False)
class Graph:
    inputs: list[Node]
    # With the inputs, in order.
    nodes: list[Node]
    outputs: list[Node | None]


def parse(text: str) -> Graph:
    tensors: dict[str, Node] = {}
    inputs: list[Node] = []
    source = None
    for line in text.splitlines():
        if signature := _SIGNATURE.match(line):
            for name, kind in _PARAMETER.findall(signature[1]):
                inputs.append(Node(name, "placeholder", dimensions=_dimensions(kind)))
            tensors = {node.name: node for node in inputs if node.dimensions is not None}
        elif comment := _SOURCE.match(line):
            source = comment[1] and comment[1].strip()
        elif line.lstrip().startswith("return "):
            results = line.strip().removeprefix("return ").strip("()[], ").split(",")
            return Graph(inputs, [*tensors.values()], [tensors.get(r.strip()) for r in results])
        elif (assignment := _ASSIGNMENT.match(line)) and "Sym(" not in (assignment[2] or ""):
            name, value = assignment[1], assignment[3]
            used = [tensors[one] for one in _VARIABLE.findall(value) if one in tensors]
            op = found[1] if (found := _OP.match(value)) else "getitem" if used else "constant"
            tensors[name] = Node(name, op, used, source)
    raise ValueError("the graph has no end")


def _dimensions(kind: str) -> int | None:
    if shape := _SHAPE.match(kind):
        # A symbolic size can have commas of its own, as in Max(1, s0).
        sizes = shape[1]
        while "(" in sizes and (plainer := re.sub(r"\([^()]*\)", "s", sizes)) != sizes:
            sizes = plainer
        return sizes.count(",") + 1 if sizes else 0
    return None
