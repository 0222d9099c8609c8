"""Which of the ops that Dynamo traced each node of Inductor's graphs came from.

Dynamo knows each op's module, but Inductor's cache does not keep that. So each node starts with
all of Dynamo's ops as candidates, and loses those that cannot be its origin. A set of candidates
is an integer, with a bit for each op in the order in which they ran.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

from stepstats.dialects.pytorch.inductor import decompositions
from stepstats.dialects.pytorch.inductor.graph import Graph, Node

Origins = dict[Node, int]


class Traced:
    """Dynamo's graph of one region, as capture stored it."""

    def __init__(self, ops: list[dict[str, Any]]) -> None:
        self._by_text: dict[str | None, int] = defaultdict(int)
        by_op: dict[str, int] = defaultdict(int)
        # For each op, those that can get its result as it is.
        users = [0] * len(ops)
        for place, op in reversed(list(enumerate(ops))):
            self._by_text[op["text"]] |= 1 << place
            by_op[op["op"]] |= 1 << place
            passes_on = op["op"] not in decompositions.ALWAYS_COMPUTE
            for source in op["inputs"]:
                users[source] |= 1 << place | (users[place] if passes_on else 0)
        self._inputs = [
            (op["dimensions"], users[place])
            for place, op in enumerate(ops)
            if op["op"] == "placeholder"
        ]
        self._by_op = cache(
            lambda op: sum(by_op[one] for one in by_op if decompositions.can_come_from(op, one))
        )

    def origins(self, forward: Graph, backward: Graph | None) -> Origins:
        """For the nodes of `backward` if it is given, and else for those of `forward`.

        Raises ValueError if the graphs cannot have come from this one.
        """
        if [node.dimensions for node in forward.inputs] != [count for count, _ in self._inputs]:
            raise ValueError("the graphs take different inputs")
        users = {node.name: u for node, (_, u) in zip(forward.inputs, self._inputs, strict=True)}
        found = self._narrowed(forward, users, {})
        if backward is None:
            return found
        saved = {node.name: bits for node, bits in found.items()}
        return self._narrowed(backward, _carried_users(forward, users), saved)

    def _narrowed(self, graph: Graph, users: dict[str, int], saved: dict[str, int]) -> Origins:
        limits: Origins = defaultdict(lambda: -1)
        users = _carried_users(graph, users)
        for node in graph.nodes:
            for source in _operands(node):
                limits[node] &= users.get(source.name, -1)
        # The backward graph returns a gradient for each input, which one of its users computed.
        if gradients(graph) and len(graph.outputs) == len(self._inputs):
            for output, (_, own_users) in zip(graph.outputs, self._inputs, strict=True):
                for node in _with_what_it_carries(output):
                    limits[node] &= own_users
        possible = {node: saved[node.name] for node in graph.inputs if node.name in saved}
        for node in graph.nodes:
            if node.op != "placeholder" and (bits := self._by_op(node.op) & limits[node]):
                possible[node] = bits
        on_line = {
            node: bits & self._by_text.get(node.text, -1) or bits if _keeps_line(node) else bits
            for node, bits in possible.items()
        }
        # A cached graph has the lines of whichever script compiled it first, and a pass may have
        # moved work. Either shows as a contradiction, and then what it rests on is not used.
        return _in_order(graph, on_line) or _in_order(graph, possible) or possible


def gradients(graph: Graph) -> set[Node]:
    """The nodes that depend on a gradient. In a backward graph, the others redo forward work."""
    return _following(graph, {node for node in graph.inputs if node.name.startswith("tangents_")})


def variable(graph: Graph) -> set[Node]:
    """The nodes that are not constants, which unrelated ops share."""
    return _following(graph, set(graph.inputs))


def places(bits: int) -> Iterator[int]:
    while bits:
        yield (place := bits.bit_length() - 1)
        bits ^= 1 << place


def _operands(node: Node) -> list[Node]:
    """Inductor folds an addition into a matrix product, though they may be of different ops."""
    return node.inputs[1:] if node.op == "addmm" else node.inputs


def _keeps_line(node: Node) -> bool:
    """A product that took in an addition has the addition's line."""
    is_folded = node.op == "addmm" and any(one.viewed.inputs for one in node.inputs[:1])
    return node.text is not None and not is_folded


def _following(graph: Graph, found: set[Node]) -> set[Node]:
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _carried_users(graph: Graph, users: dict[str, int]) -> dict[str, int]:
    """A view or a cast of one of the region's inputs has that input's users."""
    users = {node.name: users[node.name] for node in graph.inputs if node.name in users}
    for node in graph.nodes:
        if node.op in decompositions.CARRIERS and node.inputs and node.inputs[0].name in users:
            users[node.name] = users[node.inputs[0].name]
    return users


def _with_what_it_carries(gradient: Node | None) -> Iterator[Node]:
    """A gradient, and what it is only a view or a cast of."""
    while gradient is not None:
        yield gradient
        is_carried = gradient.op in decompositions.CARRIERS and gradient.op != "getitem"
        gradient = gradient.inputs[0] if is_carried and gradient.inputs else None


def _in_order(graph: Graph, possible: Origins) -> Origins | None:
    """Values flow from earlier ops to later ones, and gradients flow back. None if they cannot."""
    found = dict(possible)
    flows_back, varies = gradients(graph), variable(graph)
    pairs = [
        (node, source) if source in flows_back else (source, node)
        for node in graph.nodes
        for source in _operands(node)
        if node in found and source in found and source in varies
    ]
    has_changed = True
    while has_changed:
        has_changed = False
        for earlier, later in pairs:
            before = found[earlier], found[later]
            first, last = before[0] & -before[0], 1 << before[1].bit_length() - 1
            found[earlier], found[later] = before[0] & (2 * last - 1), before[1] & -first
            if first > last:
                return None
            has_changed |= (found[earlier], found[later]) != before
        pairs.reverse()
    return found
