"""A graph that one session saved, joined to the profile of another."""

from itertools import permutations

import pytest

from stepstats.dialects.onnx.tensors import TensorType
from stepstats.formats.onnx import naming
from stepstats.formats.onnx.events import Execution, Run
from stepstats.formats.onnx.graph import Graph, Node

# In the order in which they ran: a name, an op, inputs, the output, and its size.
RAN = [
    ("one", "Conv", ["x"], "a", 8),
    ("two", "Conv", ["a"], "b", 8),
    ("three", "Conv", ["b"], "c", 4),
    ("r0", "ReorderOutput", ["a"], "plain_a", 8),
    ("r1", "ReorderOutput", ["c"], "plain_c", 4),
    ("join", "Concat", ["plain_a", "plain_c"], "y", 12),
    ("r2", "ReorderOutput", ["b"], "z", 8),
]


@pytest.mark.parametrize("names", list(permutations(["r0", "r1", "r2"])))
def test_nodes_that_have_each_others_names_get_their_own_back(names):
    types = {row[3]: TensorType("float32", (row[4],)) for row in [(0, 0, 0, "x", 8), *RAN]}
    saved = dict(zip(["r0", "r1", "r2"], names, strict=True))
    graph, run = Graph(["x"], ["y", "z"], {}, None), Run(0, len(RAN))
    for at, (name, op, inputs, output, _) in enumerate(RAN):
        graph.nodes.append(Node(saved.get(name, name), op, inputs, [output], {}, None, graph))
        listed = [types[value] for value in inputs], [types[output]]
        run.executions.append(Execution(name, op, "CPU:0", "1", at, at + 1, *listed))
    naming.rename_by_dataflow(graph, run)
    assert [node.name for node in graph.nodes] == [row[0] for row in RAN]
