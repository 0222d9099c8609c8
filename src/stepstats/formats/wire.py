"""The little of protobuf's wire format that its library does not offer."""

from collections.abc import Iterator


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """The value at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError("it ends in the middle of a number")


def field(number: int, content: bytes) -> bytes:
    """One length-delimited field. Appending it to a message adds that field to it."""
    return varint(number << 3 | 2) + varint(len(content)) + content


def first_fields(head: bytes) -> Iterator[tuple[int, bytes]]:
    """A message's first field, that field's first field and so on, while they have a length.

    Each comes as its number and as much of its content as `head` has.
    """
    room = 1 << 63
    try:
        while True:
            tag, offset = read_varint(head, 0)
            length, offset = read_varint(head, offset)
            if tag & 7 != 2 or offset + length > room:
                return
            head, room = head[offset : offset + length], length
            yield tag >> 3, head
    except ValueError:
        return


def split_delimited(stream: bytes) -> Iterator[bytes]:
    offset = 0
    while offset < len(stream):
        length, start = read_varint(stream, offset)
        offset = start + length
        if offset > len(stream):
            raise ValueError("it ends in the middle of a message")
        yield stream[start:offset]
