"""Taking the job's values out of a serialised XLA program, with no protobuf library at hand."""

from collections.abc import Iterator

# In an HloModuleProto: computations, instructions, literal.
_LITERAL = (3, 2, 8)
_MODULE_ID = 5
_VARINT, _HAS_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def without_constants(module: bytes) -> bytes:
    """An array that a function closes over, such as a weight, is compiled into it."""
    return _without(memoryview(module), _LITERAL)


def module_id(module: bytes) -> int:
    """The number by which a profile knows the program."""
    content = field(module, _MODULE_ID)
    return _read_varint(memoryview(content), 0)[0] if content else 0


def field(message: bytes, number: int) -> bytes:
    """The content of one field, which is empty if the message lacks it."""
    return b"".join(content for at, _, content in _fields(memoryview(message)) if at == number)


def _without(message: memoryview, path: tuple[int, ...]) -> bytes:
    parts: list[bytes | memoryview] = []
    for number, whole, content in _fields(message):
        if number != path[0]:
            parts.append(whole)
        elif len(path) > 1:
            inner = _without(content, path[1:])
            parts += [_varint(number << 3 | _HAS_LENGTH), _varint(len(inner)), inner]
    return b"".join(parts)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, all its bytes, and those of its content."""
    end = 0
    while end < len(message):
        start = end
        tag, first = _read_varint(message, start)
        if tag & 7 == _VARINT:
            _, end = _read_varint(message, first)
        elif tag & 7 == _HAS_LENGTH:
            length, first = _read_varint(message, first)
            end = first + length
        else:
            end = first + _FIXED_BYTES[tag & 7]
        yield tag >> 3, message[start:end], message[first:end]


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    value = shift = 0
    while data[offset] & 0x80:
        value |= (data[offset] & 0x7F) << shift
        offset, shift = offset + 1, shift + 7
    return value | data[offset] << shift, offset + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
