"""TFRecord framing: a length and its checksum, then the content and its checksum."""

import struct
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

HEADER_BYTES = 12

_ALL_BITS = 0xFFFFFFFF
_MASK = 0xA282EAD8
# Long content is cut into rows, which NumPy checksums side by side.
_ROW_BYTES = 256
_MIN_ROWS, _MAX_ROWS = 64, 4096
_SEARCH_BYTES = 1024


def _table() -> NDArray[np.uint32]:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)
    return table


_TABLE = _table()
_TABLE_LIST: list[int] = _TABLE.tolist()


def crc32c(data: bytes) -> int:
    state, done = _ALL_BITS, 0
    while (count := min((len(data) - done) // _ROW_BYTES, _MAX_ROWS)) >= _MIN_ROWS:
        rows = np.frombuffer(data, np.uint8, count * _ROW_BYTES, done).reshape(count, _ROW_BYTES)
        a, b, c, d = _past_a_row()
        # A CRC is linear: the state after a row is the row's own, plus the old one carried past it.
        for own in _fed(np.zeros(count, np.uint32), rows).tolist():
            state = (
                own ^ a[state & 255] ^ b[state >> 8 & 255] ^ c[state >> 16 & 255] ^ d[state >> 24]
            )
        done += rows.size
    for byte in data[done:]:
        state = _TABLE_LIST[state & 255 ^ byte] ^ state >> 8
    return state ^ _ALL_BITS


def record(content: bytes) -> bytes:
    length = struct.pack("<Q", len(content))
    return length + _checksum(length) + content + _checksum(content)


def starts_with_header(data: bytes | bytearray) -> bool:
    return _checksum(bytes(data[:8])) == data[8:HEADER_BYTES]


class Records:
    """Iterate once for each sound record's content. The counts are complete after that."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self.damaged = 0
        self.cut_short = False
        self._chunks = iter(chunks)
        self._buffer = bytearray()

    def __iter__(self) -> Iterator[bytes]:
        buffer = self._buffer
        while self._fill(HEADER_BYTES):
            if not starts_with_header(buffer):
                self.damaged += 1
                self._skip_to_header()
                continue
            end = HEADER_BYTES + int.from_bytes(buffer[:8], "little")
            if not self._fill(end + 4):
                break
            content, checksum = bytes(buffer[HEADER_BYTES:end]), buffer[end : end + 4]
            del buffer[: end + 4]
            if _checksum(content) == checksum:
                yield content
            else:
                self.damaged += 1
        self.cut_short = bool(buffer)

    def _fill(self, size_bytes: int) -> bool:
        while len(self._buffer) < size_bytes and (chunk := next(self._chunks, b"")):
            self._buffer += chunk
        return len(self._buffer) >= size_bytes

    def _skip_to_header(self) -> None:
        """With a length lost, the next record is wherever a length's checksum is right."""
        while self._fill(_SEARCH_BYTES) or len(self._buffer) >= HEADER_BYTES:
            window = np.frombuffer(self._buffer[:_SEARCH_BYTES], np.uint8)
            headers = np.lib.stride_tricks.sliding_window_view(window, HEADER_BYTES)
            crcs = ~_fed(np.full(len(headers), _ALL_BITS, np.uint32), headers[:, :8])
            stored = headers[:, 8:].copy().view("<u4")[:, 0]
            found = np.flatnonzero((crcs >> 15 | crcs << 17) + np.uint32(_MASK) == stored)
            if len(found):
                del self._buffer[: found[0]]
                return
            del self._buffer[: len(headers)]
        self._buffer.clear()


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK) & _ALL_BITS)


def _fed(states: NDArray[np.uint32], rows: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Each state, after its row of bytes."""
    for column in rows.T:
        states = _TABLE.take(states.astype(np.uint8) ^ column) ^ states >> 8
    return states


@cache
def _past_a_row() -> list[list[int]]:
    """What each of a state's four bytes becomes after a row of zeros."""
    shifts = np.arange(0, 32, 8, dtype=np.uint32)
    states = (np.arange(256, dtype=np.uint32) << shifts[:, None]).astype(np.uint32).ravel()
    carried = _fed(states, np.zeros((len(states), _ROW_BYTES), np.uint8))
    tables: list[list[int]] = carried.reshape(4, 256).tolist()
    return tables
