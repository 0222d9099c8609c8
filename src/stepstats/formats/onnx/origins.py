"""What a node of the optimised graph was in the model as its author exported it."""

import re

from stepstats.formats.onnx.graph import Graph, Node
from stepstats.formats.onnx.tensors import TensorType

# What ONNX Runtime's optimisers add to the name of a node that they replace.
_ADDED = re.compile(r"^fused |(/\w+(Fusion|Transformer)/?)*(_token_\d+)?$")
# A node in the blocked NCHWc layout is named after the tensor that it first wrote.
_BLOCKED = re.compile(r"(.+?)(_bn|_mul)?_nchwc(_token_\d+)?")


class Origins:
    def __init__(self, source: Graph | None) -> None:
        nodes = source.all_nodes() if source else []
        self._by_name = {node.name: node for node in nodes}
        self._by_output = {value: node for node in nodes for value in node.outputs if value}

    def module(self, name: str, op: str, node: Node | None) -> str | None:
        name = _ADDED.sub("", name)
        origin = self._by_name.get(name) or self._before_blocking(name, op)
        if origin is None and node and "/" not in name:
            origin = next((self._by_output[v] for v in node.outputs if v in self._by_output), None)
        if origin is None:
            return _scope(name)
        return origin.noted_module or _scope(origin.name)

    def unpadded_weight(self, name: str, op: str) -> TensorType | None:
        """An NCHWc convolution's weight, before its channels were padded to whole blocks."""
        conv = self._before_blocking(name, op)
        if conv is None or conv.op != "Conv":
            return None
        return conv.graph.home_of(conv.inputs[1]).initializers.get(conv.inputs[1])

    def _before_blocking(self, name: str, op: str) -> Node | None:
        match = _BLOCKED.fullmatch(name)
        node = self._by_output.get(match[1]) if match else None
        if match and op == "Conv" and not match[2]:
            # That tensor may be the output of a normalisation or activation that was fused in.
            while node and node.op != "Conv":
                writers = (self._by_output[v] for v in node.inputs if v in self._by_output)
                node = next((writer for writer in writers if writer.op != "Constant"), None)
        return node


def is_scaling(name: str) -> bool:
    """Whether this is a batch normalisation or a Mul, which the NCHWc layout runs as a Conv."""
    match = _BLOCKED.fullmatch(name)
    return bool(match and match[2])


def _scope(name: str) -> str | None:
    return name.strip("/").rpartition("/")[0] or None
