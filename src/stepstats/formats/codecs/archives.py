"""Unpacking tar and zip archives, which are told by their content, within the size limits.

Only the content of regular files is copied, to paths that are built here. So no member's name,
link or mode can reach outside the folder.
"""

import errno
import io
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from stepstats.formats.source import MAX_EXPANDED_BYTES, Source, expands_too_far
from stepstats.trace import units

MAX_MEMBERS = 100_000
MAX_DEPTH = 64

# A tar file has no list of members. Past this many, the rest are counted before they are written.
_MANY_MEMBERS = 2000
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
# The record that ends a large zip file, up to its number of members.
_ZIP64_END = re.compile(rb"PK\x06\x06.{28}(.{8})", re.DOTALL)
# zipfile expands the other methods with no bound on memory.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)
_NOT_REGULAR = "it is a link or a device, and only regular files are read from an archive"
_BAD_TAR = (tarfile.TarError, ValueError, OverflowError, RecursionError)
_BAD_NAME = (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.EINVAL)


class _Member(NamedTuple):
    name: str
    # Opens its content, or says why it is not read.
    content: Callable[[], IO[bytes] | None] | str


def is_archive(source: Source) -> bool:
    try:
        return _is_zip(source) or bool(
            tarfile.TarInfo.frombuf(source.head[:512], "ascii", "ignore")
        )
    except tarfile.HeaderError:
        return False


def _is_zip(source: Source) -> bool:
    return not source.gzipped and source.head.startswith(_ZIP_STARTS)


class Unpacker:
    """The limits hold for all the archives that one of these unpacks, together."""

    def __init__(self, warnings: list[str]) -> None:
        self._warnings = warnings
        self._members = self._expanded_bytes = self._stored_bytes = 0

    def unpack(self, source: Source, folder: Path, is_nested: bool = False) -> None:
        """The size of an archive that came out of another earns it no more room."""
        self._stored_bytes += 0 if is_nested else source.stored_bytes
        folder.mkdir(parents=True)
        for name, content in self._of_zip(source) if _is_zip(source) else self._of_tar(source):
            # As tar does, drop what would lead out of the folder, and keep the rest of the path.
            parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")]
            if not parts or parts[-1].startswith(".") or "__MACOSX" in parts:
                continue
            cause = content if isinstance(content, str) else _copy(content, folder, parts)
            if cause:
                self._warnings.append(f"left out {source.path}/{'/'.join(parts)}: {cause}")

    def _refuse_too_many(self, source: Source, more_members: int) -> None:
        if self._members + more_members > MAX_MEMBERS:
            raise source.error(f"the archive has more members than the limit of {MAX_MEMBERS:,}")

    def _count(self, source: Source, members: int, size_bytes: int) -> None:
        self._refuse_too_many(source, members)
        self._members += members
        self._expanded_bytes += size_bytes
        if self._expanded_bytes > MAX_EXPANDED_BYTES:
            limit = units.size(MAX_EXPANDED_BYTES)
            raise source.error(f"the archive holds more than the limit of {limit}")
        if expands_too_far(self._expanded_bytes, self._stored_bytes):
            raise source.too_compressed("unpack")

    def _of_zip(self, source: Source) -> Iterator[_Member]:
        # zipfile lists every member before it returns, which takes long if there are millions.
        self._refuse_too_many(source, _stated_zip_members(source))
        try:
            archive = zipfile.ZipFile(source.path)
        except _BAD_ZIP as error:
            raise source.damaged("its list of members is missing or corrupt") from error
        with archive:
            # zipfile reads no more of a member than its stated size, so the sizes can be trusted.
            infos = archive.infolist()
            self._count(source, len(infos), sum(info.file_size for info in infos))
            for info in infos:
                if expands_too_far(info.file_size, info.compress_size):
                    raise source.too_compressed("unpack")
                if not info.filename.endswith(("/", "\\")):
                    yield _Member(info.filename, _zip_fault(info) or partial(archive.open, info))

    def _of_tar(self, source: Source) -> Iterator[_Member]:
        stream = _Forwards(source.chunks())
        try:
            with tarfile.open(fileobj=stream, mode="r:") as archive:
                for position, info in enumerate(archive):
                    if position == _MANY_MEMBERS:
                        self._refuse_too_many(source, _tar_members(source) - position)
                    self._count(source, 1, max(info.size, 0))
                    if info.isreg():
                        yield _Member(info.name, partial(archive.extractfile, info))
                    # A hard link is a second name for an earlier member, which is read once.
                    elif not (info.isdir() or info.islnk()):
                        yield _Member(info.name, _NOT_REGULAR)
            # tarfile stops in silence at a bad header, too. A whole archive ends in zeros.
            is_whole = stream.last_read == bytes(tarfile.BLOCKSIZE)
        except _BAD_TAR:
            is_whole = False
        stream.seek(MAX_EXPANDED_BYTES)  # Gzip has its checksum at the end.
        if not is_whole or source.cut_short:
            self._warnings.append(
                f"{source.path} ends early or is damaged; the files up to that point were read"
            )


def _tar_members(source: Source) -> int:
    """Counted up to the first damage, or to one past the limit."""
    count = 0
    with suppress(*_BAD_TAR), tarfile.open(fileobj=_Forwards(source.chunks()), mode="r:") as tar:
        while count <= MAX_MEMBERS and tar.next():
            count += 1
    return count


def _stated_zip_members(source: Source) -> int:
    """0 for a small zip file, which has at most 65,535."""
    with source.path.open("rb") as file:
        file.seek(max(source.stored_bytes - 128, 0))
        end = _ZIP64_END.search(file.read())
    return int.from_bytes(end[1], "little") if end else 0


def _zip_fault(info: zipfile.ZipInfo) -> str | None:
    if stat.S_ISLNK(info.external_attr >> 16):
        return _NOT_REGULAR
    if info.flag_bits & 1:
        return "it is encrypted; unpack the archive first"
    if info.compress_type not in _ZIP_METHODS:
        return "it is not compressed with deflate; unpack the archive first"
    return None


def _copy(content: Callable[[], IO[bytes] | None], folder: Path, parts: list[str]) -> str | None:
    """Write one member. Returns the cause if it is left out."""
    target = folder.joinpath(*parts)
    # On Windows, a part such as C: starts the path afresh.
    if len(parts) > MAX_DEPTH or not target.is_relative_to(folder):
        return "its path is not usable"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        copy = target.open("wb")
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno not in _BAD_NAME:
            raise
        return "its path is not usable"
    try:
        with copy, content() or io.BytesIO() as member:
            shutil.copyfileobj(member, copy)
    except (*_BAD_ZIP, tarfile.TarError):
        target.unlink()
        return "it is cut short or corrupt"
    return None


class _Forwards(io.BytesIO):
    """Chunks as a file for tarfile, which reads members in order and so seeks only forwards."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.last_read = b""
        self._chunks = chunks
        self._buffer = bytearray()
        self._position = 0

    def tell(self) -> int:
        return self._position

    def read(self, size: Any = -1) -> bytes:
        while len(self._buffer) < size and (chunk := next(self._chunks, b"")):
            self._buffer += chunk
        self.last_read = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._position += len(self.last_read)
        return self.last_read

    def seek(self, position: int, whence: int = 0) -> int:
        if position < self._position:
            raise tarfile.ReadError("a member points backwards")
        while self._position < position and self.read(min(position - self._position, 1 << 20)):
            pass
        return self._position
