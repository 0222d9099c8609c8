"""One graph for a whole step: the graphs of its functions and its eager ops, joined by value."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from stepstats.capture.tensorflow.observed import Dispatch, Graph, Line, Output, Value, Variable
from stepstats.dialects.tensorflow import scopes
from stepstats.dialects.tensorflow.dtypes import NAMES
from stepstats.dialects.tensorflow.ops import PASSES_ON, READ_ONLY_SHAPES, XLA_LAUNCH
from stepstats.messages import GraphDef

Port = tuple[int, int]  # A node, and one of its outputs.

# The op of a node that stands for a tensor or variable from before the step.
HELD = "_Held"
# As a category: a variable that is no weight, such as a metric's total or a random state.
BOOKKEEPING = "bookkeeping"


@dataclass
class Node:
    name: str
    op: str
    # The dispatch that it belongs to, and what the profiler calls it there.
    call: int | None = None
    kernel: str | None = None
    placement: str = "CPU:0"
    line: str | None = None
    inputs: list[Port] = field(default_factory=list)
    controls: list[int] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    # For what was held before the step.
    category: str | None = None
    # The name that gives its module and phase, if not its own.
    scope: str | None = None


class Program:
    def __init__(self, variables: Sequence[Variable], shortened: Callable[[str], str]) -> None:
        """`shortened` gives a source file as a recording shows it."""
        self.nodes: list[Node] = []
        # The Einsum nodes, whose FLOPs depend on an attribute.
        self.equations = GraphDef()
        # What the last dispatch returned.
        self.results: list[Port] = []
        self._shortened = shortened
        self._makers: dict[int, Port] = {}
        self._names: Counter[str] = Counter()
        slots = scopes.optimizer_slots(
            (v.name for v in variables if v.trainable),
            (v.name for v in variables if not v.trainable),
        )
        for name, value, trainable in variables:
            is_weight = trainable or (value.shape != () and "int" not in NAMES.get(value.dtype, ""))
            category = "parameter" if is_weight else BOOKKEEPING
            self._hold(value, name, "optimizer state" if name in slots else category)

    def add(self, call: int, dispatch: Dispatch, graph: tuple[Graph, GraphDef] | None) -> None:
        """Without a graph, the dispatch is one node."""
        inputs = [self._maker(value) for value in dispatch.inputs]
        if graph:
            self.results = self._add_graph(call, *graph, inputs)
        else:
            self.results = self._add_one(call, dispatch, inputs)
        for value, port in zip(dispatch.outputs, self.results, strict=False):
            self._makers[value.id] = port

    def passes_on(self, row: int) -> bool:
        return bool(PASSES_ON.fullmatch(self.nodes[row].op))

    def sources(self, consumer: int, ran: set[int]) -> Iterator[tuple[int | None, int, int, int]]:
        """Where a node's inputs can come from, looking through nodes that only pass them on.

        Each is an input's position (None for a control input), a node, its output, and 1 if the
        value comes from a loop's previous iteration. A Merge gives an input several sources.
        """
        node = self.nodes[consumer]
        todo: list[tuple[int | None, int, int, int]] = [
            *((position, *port, 0) for position, port in enumerate(node.inputs)),
            *((None, source, 0, 0) for source in node.controls),
        ]
        seen = set()
        while todo:
            if (found := todo.pop()) in seen:
                continue
            seen.add(found)
            position, source, slot, carried = found
            node = self.nodes[source]
            if source in ran or node.category:
                yield found
            if source in ran or not (node.category or self.passes_on(source)):
                continue
            carried |= node.op.endswith("NextIteration")
            passed = slot if node.op == "IdentityN" else 0
            if node.op in READ_ONLY_SHAPES:
                position = None
            for index, (before, output) in enumerate(node.inputs):
                is_data = position is not None and (index == passed or node.op.endswith("Merge"))
                todo.append(
                    (position, before, output, carried) if is_data else (None, before, 0, carried)
                )
            todo.extend((None, before, 0, carried) for before in node.controls)

    def _add_one(self, call: int, dispatch: Dispatch, inputs: list[Port]) -> list[Port]:
        op = dispatch.name
        if dispatch.is_function:
            op = XLA_LAUNCH if dispatch.is_compiled else "PartitionedCall"
        name = dispatch.scope + re.sub(r"^__inference_|_\d+$", "", dispatch.name)
        devices = [value.device for value in (*dispatch.outputs, *dispatch.inputs)]
        node = Node(self._unique(name), op, call, dispatch.name, _device(*devices))
        node.line, node.inputs = self.shown(dispatch.line), inputs
        node.outputs = [(v.dtype, None if v.is_handle else v.shape) for v in dispatch.outputs]
        self.nodes.append(node)
        if dispatch.equation:
            self._note_equation(node, dispatch.equation.encode())
        return [(len(self.nodes) - 1, slot) for slot in range(len(node.outputs))]

    def _add_graph(
        self, call: int, graph: Graph, optimised: GraphDef, arguments: list[Port]
    ) -> list[Port]:
        definitions = optimised.node
        rows = {node.name: row for row, node in enumerate(definitions, len(self.nodes))}
        results, metrics = {}, set(graph.metrics)
        for given in definitions:
            node = Node(self._unique(given.name), given.op, call, given.name, _device(given.device))
            node.line = self.shown(graph.lines.get(given.name))
            if given.name in metrics:
                node.scope = scopes.METRIC
            node.outputs = graph.outputs.get(given.name, [])
            for text in given.input:
                name, _, slot = text.partition(":")
                if name.startswith("^"):
                    node.controls.append(rows[name[1:]])
                else:
                    node.inputs.append((rows[name], int(slot or 0)))
            if given.op == "_Arg":
                node.inputs = [arguments[given.attr["index"].i]]
            elif given.op == "_Retval":
                results[given.attr["index"].i] = (len(self.nodes), 0)
            elif given.op in ("Const", "HostConst"):
                node.category = "constant"
            elif "Einsum" in given.op:
                self._note_equation(node, given.attr["equation"].s)
            self.nodes.append(node)
        return [results[index] for index in sorted(results)]

    def shown(self, line: Line | None) -> str | None:
        return None if line is None else f"{self._shortened(line[0])}:{line[1]}"

    def _note_equation(self, node: Node, equation: bytes) -> None:
        self.equations.node.add(name=node.name, op=node.op).attr["equation"].s = equation

    def _maker(self, value: Value) -> Port:
        if value.id not in self._makers:
            self._hold(
                value, *(("variable", "parameter") if value.is_handle else ("argument", "input"))
            )
        return self._makers[value.id]

    def _hold(self, value: Value, name: str, category: str) -> None:
        self._makers[value.id] = (len(self.nodes), 0)
        node = Node(name, HELD, placement=_device(value.device), category=category)
        node.outputs = [(value.dtype, value.shape)]
        self.nodes.append(node)

    def _unique(self, name: str) -> str:
        name = unique = valid_name(name)
        while self._names[unique]:
            unique = f"{name}_{self._names[name]}"
            self._names[name] += 1
        self._names[unique] += 1
        return unique


def valid_name(name: str) -> str:
    return re.sub(r"^[^A-Za-z0-9.]+", "", re.sub(r"[^\w./-]", "_", name, flags=re.ASCII)) or "op"


def _device(*names: str) -> str:
    return next((name.rpartition("device:")[2] for name in names if name), "CPU:0")
