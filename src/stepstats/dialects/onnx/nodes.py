"""What the ops and names of ONNX Runtime's nodes mean."""

import re

# These hand on their first input's buffer, unless the output is a result of the graph.
VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "ExpandDims"}
# These run a graph of their own.
RUN_BODIES = {"If", "Loop", "Scan", "BeamSearch", "WhisperBeamSearch", "GreedySearch", "Sampling"}
# Nodes of this op get their names in an order that differs between two sessions of one model.
NAMED_BY_CHANCE = "ReorderOutput"
# What ONNX Runtime's optimisers add to the name of a node that they replace.
_ADDED = re.compile(r"^fused |(/\w+(Fusion|Transformer)/?)*(_token_\d+)?$")
# A node in the blocked NCHWc layout is named after the tensor that it first wrote.
BLOCKED = re.compile(r"(.+?)(_bn|_mul)?_nchwc(_token_\d+)?")


def as_exported(name: str) -> str:
    return _ADDED.sub("", name)


def is_scaling(name: str) -> bool:
    """Whether this is a batch normalisation or a Mul, which the NCHWc layout runs as a Conv."""
    match = BLOCKED.fullmatch(name)
    return bool(match and match[2])


def scope(name: str) -> str | None:
    return name.strip("/").rpartition("/")[0] or None
