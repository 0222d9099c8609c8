"""TFRecord framing: a length and its checksum, then the content and its checksum."""

import re
import struct
from collections.abc import Iterable, Iterator

import google_crc32c

HEADER_BYTES = 12

_MASK = 0xA282EAD8
# A length under 4 GiB, and four bytes for its checksum. An empty record is of no use.
_LIKE_A_HEADER = re.compile(rb"(?!\0{4}).{4}\0{4}.{4}", re.DOTALL)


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
        buffer = self._buffer
        del buffer[:1]
        while self._fill(HEADER_BYTES):
            if found := _LIKE_A_HEADER.search(buffer):
                del buffer[: found.start()]
                if starts_with_header(buffer):
                    return
                del buffer[:1]
            else:
                del buffer[: 1 - HEADER_BYTES]
        buffer.clear()


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF)
