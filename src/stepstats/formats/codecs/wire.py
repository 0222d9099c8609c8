"""The little of protobuf's wire format that its library does not offer."""

import mmap
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar, cast

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError

T = TypeVar("T")


def mapped(path: Path) -> bytes:
    """A file for `spans`, of which only the parts that are looked at come from the disk.

    It is closed when the last reference to it goes.
    """
    with path.open("rb") as file:
        try:
            return cast(bytes, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError:  # Some network file systems cannot map.
            return file.read()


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


def spans(data: bytes, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field of the message at `data[start:end]`: its tag, and its content's start and end."""
    try:
        while start < end:
            tag, size = data[start], data[start + 1]
            # Nearly every field has a one-byte tag, and a length of one or two bytes.
            if tag & 0x87 == 2 and size < 0x80:
                first = start + 2
            elif tag & 0x87 == 2 and (high := data[start + 2]) < 0x80:
                first, size = start + 3, size & 0x7F | high << 7
            else:
                tag, first, size = _header(data, start)
            if (start := first + size) > end:
                raise IndexError
            yield tag, first, start
    except IndexError:
        raise ValueError("it is cut short or corrupt, and does not parse") from None


def pieces(
    data: bytes, start: int, end: int, size_bytes: int, opening: re.Pattern[bytes]
) -> Iterator[bytes]:
    """The message at `data[start:end]`, cut between its fields so that each piece is one too.

    To walk a million fields in Python takes half as long as to decode them. So a cut is tried where
    `opening` matches, and stands if the piece parses, which it cannot if it ends within a field.
    """
    least_bytes = size_bytes
    while start < end:
        found = opening.search(data, start + least_bytes, end)
        cut = found.start() if found else end
        piece = data[start:cut]
        if found and not _parses(piece):
            least_bytes = (cut - start) * 9 // 8 + 1
            continue
        yield piece
        _let_go(data, start, cut)
        start, least_bytes = cut, size_bytes


def batches(items: Iterable[T], most_bytes: int, size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Small messages are decoded together, as one alone is nearly all overhead."""
    batch: list[T] = []
    room = most_bytes
    for item in items:
        if batch and size_of(item) > room:
            yield batch
            batch, room = [], most_bytes
        room -= size_of(item)
        batch.append(item)
        # So that whoever takes the batch can free a large message early.
        del item
        if room <= 0:
            yield batch
            batch, room = [], most_bytes
    if batch:
        yield batch


def _parses(message: bytes) -> bool:
    try:
        Empty.FromString(message)
    except DecodeError:
        return False
    return True


def _let_go(data: object, start: int, end: int) -> None:
    """What has been read of a mapped file counts as our memory until then."""
    if isinstance(data, mmap.mmap) and hasattr(data, "madvise"):
        start -= start % mmap.PAGESIZE
        data.madvise(mmap.MADV_DONTNEED, start, end - start)


def _header(data: bytes, offset: int) -> tuple[int, int, int]:
    tag, offset = read_varint(data, offset)
    if tag & 7 in (1, 5):
        return tag, offset, 8 if tag & 7 == 1 else 4
    if tag < 8 or tag & 7 not in (0, 2):
        raise IndexError
    value, after = read_varint(data, offset)
    return (tag, after, value) if tag & 7 == 2 else (tag, offset, after - offset)


def split_delimited(stream: bytes) -> Iterator[bytes]:
    offset = 0
    while offset < len(stream):
        length, start = read_varint(stream, offset)
        offset = start + length
        if offset > len(stream):
            raise ValueError("it ends in the middle of a message")
        yield stream[start:offset]
