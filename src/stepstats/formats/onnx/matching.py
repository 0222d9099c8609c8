"""Whether a model that the user gave is the graph that a run executed, node for node."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from stepstats.formats.onnx.dataflow import Dataflow
from stepstats.formats.onnx.events import Execution, Run
from stepstats.formats.onnx.graph import Graph


class Model(NamedTuple):
    path: Path
    graph: Graph


def name_nodes(graph: Graph, runs: list[Run]) -> None:
    """Give nameless nodes the names that ONNX Runtime made up for them, if that is certain.

    It calls one "Relu_7" after its position in the model that it loaded, but saves a model in
    the order of execution. The file could be either, so where both fit they must agree.
    """
    if all(node.name for node in graph.nodes):
        return
    tops = ([one for one in run.executions if one.parent is None] for run in runs)
    ran = next((top for top in tops if len(top) == len(graph.nodes)), None)
    if ran is None or len({one.thread for one in ran}) > 1:
        return
    executed = {(one.name, one.op) for one in ran}
    by_position = [node.name or f"{node.op}_{n}" for n, node in enumerate(graph.nodes)]
    by_order = [
        node.name or (one.name if one.name.startswith(f"{one.op}_") else "")
        for node, one in zip(graph.nodes, ran, strict=True)
    ]
    ops = [node.op for node in graph.nodes]
    fitting = set()
    if set(zip(by_position, ops, strict=True)) == executed:
        fitting.add(tuple(by_position))
    if list(zip(by_order, ops, strict=True)) == [(one.name, one.op) for one in ran]:
        fitting.add(tuple(by_order))
    if len(fitting) == 1:
        for node, name in zip(graph.nodes, fitting.pop(), strict=True):
            node.name = name


def mismatch(graph: Graph, run: Run) -> str | None:
    """Why the graph would give wrong lifetimes for this run, or None if it is the one that ran."""
    executions = [replace(one) for one in run.executions]
    if not any(one.listed_outputs for one in executions):
        return "the profile has no tensor shapes"
    flow = Dataflow(executions, graph, {})
    if stranger := next((one for one in executions if one.node is None), None):
        if any(not node.name and node.op == stranger.op for node in graph.all_nodes()):
            return f"its nodes have no names, and {stranger.name} cannot be told from the others"
        return f"it has no {stranger.op} named {stranger.name}"
    ran = [one.node for one in executions if one.parent is None]
    if idle := set(graph.nodes).difference(ran):
        node = min(idle, key=graph.nodes.index)
        fate = "comes after the profile's end" if run.is_cut else "did not run"
        return f"its {node.op} {node.name} {fate}"
    if len(ran) > len(graph.nodes) or not flow.complete:
        return "its nodes ran in an order that its edges do not allow"
    if odd := next((one for one in executions if not _reads_as_listed(one)), None):
        return f"{odd.name} read tensors of other shapes"
    return None


def _reads_as_listed(execution: Execution) -> bool:
    """The profile lists some of the inputs, in order: it leaves out pre-packed weights."""
    inputs = iter(execution.inputs)
    return all(
        any(known is None or known.shape == listed.shape for known in inputs)
        for listed in execution.listed_inputs
    )
