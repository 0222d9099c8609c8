"""Which nodes of a graph each of its wrapper's calls computes.

The wrapper's comments say so only for some calls, in names that a cached graph took from another
script. So this follows the buffers: a kernel computes what lies between those that it reads and
those that it writes.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable

from stepstats.dialects.pytorch.inductor.graph import Graph, Node
from stepstats.dialects.pytorch.inductor.wrapper import Call, Value, Wrapper


class Fusion:
    def __init__(self, graph: Graph, wrapper: Wrapper) -> None:
        if (len(graph.inputs), len(graph.outputs)) != (len(wrapper.inputs), len(wrapper.outputs)):
            raise ValueError("the wrapper does not run this graph")
        self.computed: dict[Call, set[Node]] = {}
        self.held: dict[Value, set[Node]] = defaultdict(set)
        ends = zip(
            (*wrapper.inputs, *wrapper.outputs), (*graph.inputs, *graph.outputs), strict=True
        )
        for value, node in ends:
            if value and node:
                self.held[value].add(node.viewed)
        self._inputs = dict(zip(graph.inputs, wrapper.inputs, strict=True))
        # An input that the graph changes, such as a running mean.
        self._changes: dict[Value, set[Node]] = defaultdict(set)
        for node in graph.nodes:
            if node.op == "copy_" and node.inputs and node.inputs[0] in self._inputs:
                self._changes[self._inputs[node.inputs[0]]].add(node)

        library = self._paired(graph, [call for call in wrapper.calls if call.op])
        for call, node in library.items():
            self.computed[call] = {node}
            for value in call.writes:
                self.held[value].add(node)
            if len(call.reads) == len(node.inputs):
                for value, source in zip(call.reads, node.inputs, strict=True):
                    self.held[value].add(source.viewed)
        # No kernel computes these, so one that needs them has to read them.
        self._stored = {*graph.inputs, *library.values()}
        readers: dict[Value, set[Node]] = defaultdict(set)
        # From the last, since a kernel shows what is in the buffers that it reads.
        for call in reversed(wrapper.calls):
            if not call.op:
                self.computed[call] = self._between_buffers(call, readers)
            for value in call.reads:
                readers[value] |= self.computed.get(call, set())

    def _paired(self, graph: Graph, calls: list[Call]) -> dict[Call, Node]:
        """The calls of an op are its nodes, in order. Where Inductor has written kernels for some
        of those nodes, the same holds among the ones that take the same inputs of the graph."""
        given = set(self._inputs.values())

        def direct(call: Call) -> Hashable:
            return call.op, frozenset(given.intersection(call.reads))

        def direct_of(node: Node) -> Hashable:
            sources = (self._inputs.get(source.viewed) for source in node.inputs)
            return node.op, frozenset(filter(None, sources))

        return _in_turn(calls, direct, graph.nodes, direct_of) | _in_turn(
            calls, lambda call: call.op, graph.nodes, lambda node: node.op
        )

    def _between_buffers(self, kernel: Call, readers: dict[Value, set[Node]]) -> set[Node]:
        sources = [value for value in kernel.reads if value.writers != [kernel]]
        read = {node for value in sources for node in self.held[value]}
        unknown = [value for value in sources if not self.held[value]]
        written = {node for value in kernel.writes for node in self.held[value]}
        written |= {node for value in kernel.writes for node in self._changes[value]}
        found: set[Node] = set()
        pending = list(written - self._stored)
        while pending:
            node = pending.pop()
            if node in found or node in self._stored or (node in read and node not in written):
                continue
            needs = {source.viewed for source in node.inputs}
            if unknown and node not in written and needs & self._stored - read:
                # It needs what this kernel does not read, so an earlier kernel computed it.
                for value in unknown:
                    self.held[value].add(node)
            else:
                found.add(node)
                pending += needs
        # A kernel that only rearranges a buffer, or computes part of a result, serves its readers.
        for value in kernel.writes:
            if not self._changes[value] and self.held[value] <= self._stored:
                found |= readers[value]
        return found


def _in_turn(
    calls: list[Call],
    key_of_call: Callable[[Call], Hashable],
    nodes: list[Node],
    key_of_node: Callable[[Node], Hashable],
) -> dict[Call, Node]:
    groups: dict[Hashable, tuple[list[Call], list[Node]]] = defaultdict(lambda: ([], []))
    for call in calls:
        groups[key_of_call(call)][0].append(call)
    for node in nodes:
        groups[key_of_node(node)][1].append(node)
    pairs: dict[Call, Node] = {}
    for own_calls, own_nodes in groups.values():
        numbers = {call.number for call in own_calls} - {None}
        if len(own_calls) == len(own_nodes) and len(own_calls) in (1, len(numbers)):
            pairs |= zip(
                sorted(own_calls, key=lambda call: call.number or 0), own_nodes, strict=True
            )
    return pairs
