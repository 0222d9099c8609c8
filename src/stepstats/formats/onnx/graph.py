"""An ONNX model's nodes and the values between them, without the weights' data."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from stepstats.dialects.onnx.tensors import TensorType, dtype_of_number
from stepstats.messages import GraphDef
from stepstats.messages._schema import onnx_pb2


class Names:
    """Gives each thing a name of its own that a GraphDef accepts."""

    def __init__(self) -> None:
        self._given: dict[Hashable, str] = {}
        self._taken: set[str] = set()

    def of(self, thing: Hashable, wanted: str) -> str:
        if thing not in self._given:
            name = stem = re.sub(r"[^A-Za-z0-9_./-]", "_", wanted).strip("/_-") or "node"
            copies = 0
            while name in self._taken:
                copies += 1
                name = f"{stem}_{copies}"
            self._given[thing] = name
            self._taken.add(name)
        return self._given[thing]


@dataclass(eq=False)
class Node:
    name: str
    op: str
    # One that is left out has an empty name.
    inputs: list[str]
    outputs: list[str]
    integers: dict[str, int]
    # The module, if the exporter noted one.
    noted_module: str | None
    graph: "Graph" = field(repr=False)
    # The branches of an If, the body of a Loop.
    bodies: list["Graph"] = field(default_factory=list)

    def outer_reads(self) -> list[str]:
        """The values that its bodies take from around it."""
        reads = [
            name
            for body in self.bodies
            for node in body.nodes
            for name in (*node.inputs, *node.outer_reads())
            if name and name not in body.defined
        ]
        return list(dict.fromkeys(reads))


@dataclass(eq=False)
class Graph:
    inputs: list[str]
    outputs: list[str]
    initializers: dict[str, TensorType]
    outer: "Graph | None" = field(repr=False)
    nodes: list[Node] = field(default_factory=list)
    defined: set[str] = field(default_factory=set)

    def home_of(self, value: str) -> "Graph":
        """The graph that defines a value which is visible here."""
        return self if value in self.defined or not self.outer else self.outer.home_of(value)

    def walk(self) -> Iterator["Graph"]:
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()

    def all_nodes(self) -> list[Node]:
        return [node for graph in self.walk() for node in graph.nodes]

    def node_names(self) -> Names:
        names = Names()
        for node in self.all_nodes():
            names.of(node, node.name or node.op)
        return names


def parse_model(data: bytes) -> onnx_pb2.Model:
    """Raises ValueError for anything else."""
    try:
        model = onnx_pb2.Model.FromString(data)
    except DecodeError:
        raise ValueError("it is damaged, or not an ONNX model") from None
    if not model.graph.output:
        raise ValueError("it has no ONNX graph")
    return model


def graph_of(message: onnx_pb2.Graph, outer: Graph | None = None) -> Graph:
    graph = Graph(
        inputs=[value.name for value in message.input],
        outputs=[value.name for value in message.output],
        initializers={
            tensor.name: TensorType(dtype_of_number(tensor.data_type), tuple(tensor.dims))
            for tensor in message.initializer
        },
        outer=outer,
    )
    graph.nodes = [
        Node(
            name=node.name,
            op=node.op_type,
            inputs=list(node.input),
            outputs=list(node.output),
            integers={item.name: item.i for item in node.attribute if item.HasField("i")},
            noted_module=_noted_module(node),
            graph=graph,
            bodies=[graph_of(item.g, graph) for item in node.attribute if item.HasField("g")],
        )
        for node in message.node
    ]
    graph.defined.update(graph.inputs, graph.initializers, *(n.outputs for n in graph.nodes))
    return graph


def as_graph_def(top: Graph) -> GraphDef:
    """The nodes of a graph and its bodies, with a Placeholder per input and a Const per weight."""
    names, message = top.node_names(), GraphDef()
    writers: dict[tuple[Graph, str], str] = {}
    for graph in top.walk():
        for value in dict.fromkeys([*graph.inputs, *graph.initializers]):
            name = writers[graph, value] = names.of((graph, value), value)
            message.node.add(
                name=name, op="Const" if value in graph.initializers else "Placeholder"
            )
        for node in graph.nodes:
            for slot, value in enumerate(node.outputs):
                writers[graph, value] = names.of(node, node.name) + (f":{slot}" if slot else "")
    for node in top.all_nodes():
        reads = [(node.graph.home_of(v), v) for v in (*node.inputs, *node.outer_reads()) if v]
        inputs = [writers[read] for read in reads if read in writers]
        message.node.add(name=names.of(node, node.name), op=node.op, input=inputs)
    return message


def _noted_module(node: onnx_pb2.Node) -> str | None:
    # PyTorch writes a list such as ['', 'encoder', 'encoder.fc', 'linear'], which ends in the op.
    for item in node.metadata_props:
        if item.key == "pkg.torch.onnx.name_scopes":
            scopes: list[str] = re.findall(r"'([^']*)'", item.value)
            return scopes[-2] or None if len(scopes) > 1 else None
    return None
