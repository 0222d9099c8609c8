"""What a node of the optimised graph was in the model as its author exported it."""

from stepstats.dialects.onnx import nodes
from stepstats.dialects.onnx.tensors import TensorType
from stepstats.formats.onnx.graph import Graph, Node


class Origins:
    def __init__(self, source: Graph | None) -> None:
        known = source.all_nodes() if source else []
        self._by_name = {node.name: node for node in known}
        self._by_output = {value: node for node in known for value in node.outputs if value}

    def module(self, name: str, op: str, node: Node | None) -> str | None:
        name = nodes.as_exported(name)
        origin = self._by_name.get(name) or self._before_blocking(name, op)
        if origin is None and node and "/" not in name:
            origin = next((self._by_output[v] for v in node.outputs if v in self._by_output), None)
        if origin is None:
            return nodes.scope(name)
        return origin.noted_module or nodes.scope(origin.name)

    def unpadded_weight(self, name: str, op: str) -> TensorType | None:
        """An NCHWc convolution's weight, before its channels were padded to whole blocks."""
        conv = self._before_blocking(name, op)
        if conv is None or conv.op != "Conv":
            return None
        return conv.graph.home_of(conv.inputs[1]).initializers.get(conv.inputs[1])

    def _before_blocking(self, name: str, op: str) -> Node | None:
        match = nodes.BLOCKED.fullmatch(name)
        node = self._by_output.get(match[1]) if match else None
        if match and op == "Conv" and not match[2]:
            # That tensor may be the output of a normalisation or activation that was fused in.
            while node and node.op != "Conv":
                writers = (self._by_output[v] for v in node.inputs if v in self._by_output)
                node = next((writer for writer in writers if writer.op != "Constant"), None)
        return node
