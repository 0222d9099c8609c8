"""Names for the nameless nodes of an optimised graph, so that a run's events can be joined to it.

ONNX Runtime calls such a node "Relu_7" in its profile, after its position in the model that it
loaded. It saves the optimised graph without those names, in the order of execution.
"""

from collections import Counter, defaultdict

from stepstats.dialects.onnx.nodes import NAMED_BY_CHANCE
from stepstats.formats.onnx.events import Execution, Run
from stepstats.formats.onnx.graph import Graph, Node

# A node's op and outputs, which most optimisations leave alone.
_Key = tuple[str, ...]


def name_as_profiled(graph: Graph, source: Graph | None, run: Run, in_saved_order: bool) -> None:
    """Name the nodes of `graph` where that is certain, and all those of `source`."""
    made_up = _name_by_position(source) if source else {}
    if all(node.name for node in graph.all_nodes()):
        return
    children: dict[int | None, dict[str, int]] = defaultdict(dict)
    for row, one in enumerate(run.executions):
        children[one.parent].setdefault(one.name, row)

    def ran_under(parent: int | None) -> list[Execution]:
        return [run.executions[row] for row in children[parent].values()]

    _name(graph, ran_under(None), made_up, in_saved_order)
    # By row, the graphs that the ops under it are in. A parent comes before its children.
    graphs: dict[int | None, list[Graph]] = {None: [graph]}
    for row, one in enumerate(run.executions):
        if row not in children:
            continue
        owners = [n for g in graphs[one.parent] for n in g.nodes if n.name == one.name]
        graphs[row] = [body for owner in owners for body in owner.bodies]
        if one.op == "If":
            ops = Counter(child.op for child in ran_under(row))
            graphs[row] = [g for g in graphs[row] if Counter(n.op for n in g.nodes) == ops]
        for body in graphs[row]:
            _name(body, ran_under(row), made_up, in_saved_order)


def rename_by_dataflow(graph: Graph, run: Run) -> None:
    """For a graph that another session saved, in which some nodes have each other's names.

    An execution is that of a node whose input is ready and has its shape. Of several, it is the
    one whose output is needed first.
    """
    nodes = [node for node in graph.nodes if node.op == NAMED_BY_CHANCE]
    rows = {one.name: row for row, one in enumerate(run.executions) if one.parent is None}
    never = len(run.executions)
    written_at = {v: rows.get(node.name, never) for node in graph.nodes for v in node.outputs}
    read_at: dict[str, int] = defaultdict(lambda: never)
    for node in graph.nodes:
        for value in (*node.inputs, *node.outer_reads()):
            read_at[value] = min(read_at[value], rows.get(node.name, never))

    names: dict[Node, str] = {}
    for name, row in rows.items():
        if (one := run.executions[row]).op != NAMED_BY_CHANCE:
            continue
        ready = [
            (read_at[node.outputs[0]], -at, number)
            for number, node in enumerate(nodes)
            if node not in names
            and (at := written_at.get(node.inputs[0], never)) < row
            and run.executions[at].listed_outputs[:1] == one.listed_inputs[:1]
        ]
        if not ready:
            return
        names[nodes[min(ready)[-1]]] = name
    # A run that failed did not reach them all.
    spare = [node.name for node in nodes if node.name not in names.values()]
    for node in nodes:
        node.name = names.get(node) or spare.pop()


def _name_by_position(source: Graph) -> dict[_Key, str]:
    """Return the names that were made up, for the nodes that their key tells apart."""
    names: dict[_Key, list[str]] = defaultdict(list)
    for graph in source.walk():
        # A Constant becomes a weight as the model is loaded, and takes no position.
        for position, node in enumerate(n for n in graph.nodes if n.op != "Constant"):
            if not node.name:
                node.name = f"{node.op}_{position}"
                names[_key(node)].append(node.name)
    return {key: found[0] for key, found in names.items() if len(found) == 1}


def _name(graph: Graph, ran: list[Execution], made_up: dict[_Key, str], in_order: bool) -> None:
    taken = {node.name for node in graph.nodes}
    unclaimed = {one.name: one for one in ran if one.name not in taken}
    left: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if not node.name and (one := unclaimed.pop(made_up.get(_key(node), ""), None)):
            node.name = one.name
        elif not node.name:
            left[node.op].append(node)
    for op, nodes in left.items():
        same_op = [one for one in unclaimed.values() if one.op == op]
        # Each device works through its own nodes, so the order holds only within one.
        is_certain = len(nodes) == 1 or (in_order and len({one.placement for one in same_op}) == 1)
        if is_certain and len(same_op) <= len(nodes):
            # A run that failed did not reach the last ones.
            for node, one in zip(nodes, same_op, strict=False):
                node.name = one.name


def _key(node: Node) -> _Key:
    return (node.op, *node.outputs)
