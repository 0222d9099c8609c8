"""Reading and editing a model's bytes, in a job that may have neither `onnx` nor `protobuf`.

Field numbers are ONNX's. `messages/_schema/onnx.proto` declares the same ones for the builder.
"""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# A model is given by its path or as bytes.
Model = str | bytes
# A protobuf field: its number, its value, and all its bytes.
_Field = tuple[int, memoryview, memoryview]

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

_MODEL_VERSION, _MODEL_GRAPH, _MODEL_OPSET, _OPSET_VERSION = 1, 7, 8, 2
_GRAPH_NODE, _GRAPH_NAME, _GRAPH_WEIGHT, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 2, 5, 11, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_OP, _NODE_ATTRIBUTE, _NODE_NOTE = 1, 2, 3, 4, 5, 9
_ATTRIBUTE_NAME, _ATTRIBUTE_INTEGER, _ATTRIBUTE_GRAPH, _ATTRIBUTE_TYPE = 1, 3, 6, 20
_TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_NAME = 1, 2, 8
_VALUE_NAME = _NOTE_KEY = 1
_INTEGER_TYPE = 2

_MODULE_NOTE = b"pkg.torch.onnx.name_scopes"
_DROPOUTS = {b"Dropout", b"BiasDropout", b"BitmaskDropout", b"BitmaskBiasDropout"}


@dataclass
class Outline:
    """A model that has lost its weights and constants, and says only what is connected to what."""

    data: bytes = b""
    node_count: int = 0
    # Whether a node runs a graph of its own, as Loop and If do.
    has_bodies: bool = False


def outline_of(model: Model) -> Outline | None:
    """None if it is gone or in another format, such as ONNX Runtime's own .ort."""
    outline = Outline()
    try:
        graph = _only(_view(model), _MODEL_GRAPH)
        outline.data = _sized(_MODEL_GRAPH, _outline_graph(graph, outline))
    except (OSError, ValueError):
        return None
    return outline if graph else None


def for_twin(model: Model, name_nodes: bool) -> Model:
    """Seed every dropout, and give every node a name of its own so that events can be joined to it.

    Without a seed of its own, a training dropout would draw from the process's one generator.
    """
    try:
        whole = _view(model)
        graph = _only(whole, _MODEL_GRAPH)
        edited = _edit_graph(graph, set() if name_nodes else None)
        return (
            model
            if edited is None
            else _without(whole, _MODEL_GRAPH) + _sized(_MODEL_GRAPH, edited)
        )
    except ValueError:
        return model


def empty_model() -> bytes:
    opset = _sized(_MODEL_OPSET, _integer(_OPSET_VERSION, 13))
    return _integer(_MODEL_VERSION, 7) + _sized(_MODEL_GRAPH, _sized(_GRAPH_NAME, b"empty")) + opset


def _outline_graph(graph: memoryview, outline: Outline) -> bytes:
    parts = []
    for number, value, _ in _fields(graph):
        if number == _GRAPH_NODE:
            parts.append(_sized(number, _outline_node(value, outline)))
        elif number == _GRAPH_WEIGHT:
            parts.append(_sized(number, _with(value, _TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_NAME)))
        elif number in (_GRAPH_INPUT, _GRAPH_OUTPUT):
            parts.append(_sized(number, _with(value, _VALUE_NAME)))
    return b"".join(parts)


def _outline_node(node: memoryview, outline: Outline) -> bytes:
    outline.node_count += 1
    is_constant = bytes(_only(node, _NODE_OP)) == b"Constant"
    parts: list[bytes | memoryview] = []
    for number, value, whole in _fields(node):
        if number in (_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_OP) or (
            number == _NODE_NOTE and _only(value, _NOTE_KEY) == _MODULE_NOTE
        ):
            parts.append(whole)
        elif number == _NODE_ATTRIBUTE and not is_constant:
            attribute = _with(value, _ATTRIBUTE_NAME, _ATTRIBUTE_INTEGER)
            if body := _only(value, _ATTRIBUTE_GRAPH):
                outline.has_bodies = True
                attribute += _sized(_ATTRIBUTE_GRAPH, _outline_graph(body, outline))
            parts.append(_sized(number, attribute))
    return b"".join(parts)


def _edit_graph(graph: memoryview, taken: set[bytes] | None) -> bytes | None:
    """None if nothing had to change. Nodes get names that are not yet `taken`, if that is given."""
    nodes = [value for number, value, _ in _fields(graph) if number == _GRAPH_NODE]
    edited = [_edit_node(node, index, taken) for index, node in enumerate(nodes)]
    if not any(edited):
        return None
    parts = [_sized(_GRAPH_NODE, new or bytes(old)) for new, old in zip(edited, nodes, strict=True)]
    return b"".join([*parts, _without(graph, _GRAPH_NODE)])


def _edit_node(node: memoryview, index: int, taken: set[bytes] | None) -> bytes | None:
    op, given_name = bytes(_only(node, _NODE_OP)), bytes(_only(node, _NODE_NAME))
    added = b""
    if taken is not None:
        name = given_name or b"%s_%d" % (op, index)
        while name in taken:
            name += b"_%d" % index
        taken.add(name)
        if name != given_name:
            added += _sized(_NODE_NAME, name)  # Of two values for one field, the last counts.

    fields = list(_fields(node))
    attributes = [value for number, value, _ in fields if number == _NODE_ATTRIBUTE]
    can_train = op in _DROPOUTS and sum(number == _NODE_INPUT for number, _, _ in fields) > 2
    if can_train and all(bytes(_only(value, _ATTRIBUTE_NAME)) != b"seed" for value in attributes):
        seed = _sized(_ATTRIBUTE_NAME, b"seed") + _integer(_ATTRIBUTE_INTEGER, index)
        added += _sized(_NODE_ATTRIBUTE, seed + _integer(_ATTRIBUTE_TYPE, _INTEGER_TYPE))

    bodies = [_edit_graph(_only(value, _ATTRIBUTE_GRAPH), taken) for value in attributes]
    if not added and not any(bodies):
        return None
    parts = [_without(node, _NODE_ATTRIBUTE)]
    for value, body in zip(attributes, bodies, strict=True):
        new = body and _without(value, _ATTRIBUTE_GRAPH) + _sized(_ATTRIBUTE_GRAPH, body)
        parts.append(_sized(_NODE_ATTRIBUTE, new or bytes(value)))
    return b"".join([*parts, added])


def _view(model: Model) -> memoryview:
    """A file is mapped, so that the weights which are skipped are never read."""
    if isinstance(model, bytes):
        view = memoryview(model)
    else:
        with Path(model).open("rb") as file:
            view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if bytes(view[4:8]) == b"ORTM":
        raise ValueError("not a protobuf")
    return view


def _only(message: memoryview, number: int) -> memoryview:
    """The value of a field that does not repeat. It is empty if the field is absent."""
    values = [value for found, value, _ in _fields(message) if found == number]
    return values[-1] if values else message[:0]


def _with(message: memoryview, *numbers: int) -> bytes:
    return b"".join(whole for number, _, whole in _fields(message) if number in numbers)


def _without(message: memoryview, unwanted: int) -> bytes:
    return b"".join(whole for number, _, whole in _fields(message) if number != unwanted)


def _fields(message: memoryview) -> Iterator[_Field]:
    end = 0
    while end < len(message):
        first = end
        tag, start = _read_varint(message, first)
        kind = tag & 7
        if kind == _VARINT:
            _, end = _read_varint(message, start)
        elif kind == _SIZED:
            size, start = _read_varint(message, start)
            end = start + size
        elif kind in _FIXED_BYTES:
            end = start + _FIXED_BYTES[kind]
        else:
            raise ValueError("not a protobuf")
        if end > len(message):
            raise ValueError("cut short")
        yield tag >> 3, message[start:end], message[first:end]


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("cut short")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _integer(number: int, value: int) -> bytes:
    return _varint(number << 3 | _VARINT) + _varint(value)


def _sized(number: int, value: bytes) -> bytes:
    return b"".join([_varint(number << 3 | _SIZED), _varint(len(value)), value])
