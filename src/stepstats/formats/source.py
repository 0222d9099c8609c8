"""A file to be read: gzipped or not, within limits, with errors that name it."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from stepstats.errors import StepstatsError
from stepstats.formats.progress import Progress
from stepstats.trace import units

CHUNK_BYTES = 1 << 16
# A file that is smaller than this is read in silence, however slow the machine.
PROGRESS_BYTES = 256 << 20
MAX_EXPANDED_BYTES = 64 << 30
# Real traces shrink 10 to 40 times under gzip. Small files are exempt: they do no harm.
MAX_EXPANSION = 200
EXEMPT_BYTES = 64 << 20
# Here, so that arranging a folder's traces need not import that reader.
NSIGHT_FORMAT = "Nsight Systems"


class UnreadableError(StepstatsError):
    """A file that gives no trace."""


class NotATraceError(UnreadableError):
    """No reader recognises the file. In a folder, such files are passed over."""


class BlankError(NotATraceError):
    """A file with no content of its own: empty, NULs, a Git LFS pointer or a broken link."""


class UnknownProducerError(NotATraceError):
    """A profiler's file that has no reader, such as the Chrome trace beside an XSpace."""


class NothingRecordedError(UnreadableError):
    """A sound file with no events. In a folder that has traces, it is passed over."""


class ClaimedStep(NamedTuple):
    number: int
    # Its start and end. Steps that state none are taken to have run one after another.
    span_ns: tuple[int, int] | None = None


class Claim(NamedTuple):
    """What a file of one rank says that it holds, in a place that is quick to read."""

    rank: int
    # None if only reading the whole file can tell.
    steps: list[ClaimedStep] | None = None


def expands_too_far(expanded_bytes: int, stored_bytes: int) -> bool:
    return expanded_bytes > max(EXEMPT_BYTES, MAX_EXPANSION * stored_bytes)


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.stored_bytes = path.stat().st_size
        # Set once `chunks` has met the end of a gzip stream that was never finished.
        self.cut_short = False
        with path.open("rb") as file:
            self.gzipped = file.read(2) == b"\x1f\x8b"

    def error(self, cause: str) -> UnreadableError:
        return UnreadableError(f"{self.path}: {cause}")

    def nothing_recorded(self, advice: str = "") -> NothingRecordedError:
        cause = "; ".join(filter(None, ["the trace has nothing recorded in it", advice]))
        return NothingRecordedError(f"{self.path}: {cause}")

    def damaged(self, cause: object) -> UnreadableError:
        first_line = str(cause).strip().partition("\n")[0]
        return self.error(f"the file is damaged: {first_line[:200]}")

    def too_compressed(self, verb: str) -> UnreadableError:
        return self.error(
            f"the file expands past the limit of {MAX_EXPANSION} times its size; if it is a real "
            f"trace, {verb} it first"
        )

    @cached_property
    def head(self) -> bytes:
        """Enough of the start to recognise the format by."""
        head = b""
        for chunk in self.chunks():
            head += chunk
            if len(head) >= CHUNK_BYTES:
                break
        return head

    def chunks(self) -> Iterator[bytes]:
        read_bytes = 0
        with self.path.open("rb") as stored, closing(Progress()) as progress:
            file = gzip.GzipFile(fileobj=stored) if self.gzipped else stored
            try:
                while chunk := file.read1(CHUNK_BYTES):
                    read_bytes += len(chunk)
                    self._check_size(read_bytes, stored.tell())
                    if read_bytes > PROGRESS_BYTES:
                        progress.show(f"{stored.tell() / self.stored_bytes:.0%} of the file")
                    yield chunk
            except EOFError:
                self.cut_short = True
            except (gzip.BadGzipFile, zlib.error) as error:
                raise self.damaged(f"bad gzip data ({error})") from error

    def _check_size(self, read_bytes: int, consumed_bytes: int) -> None:
        if max(read_bytes, self.stored_bytes) > MAX_EXPANDED_BYTES:
            limit = units.size(MAX_EXPANDED_BYTES)
            raise self.error(f"the file is larger than the limit of {limit}")
        # Against what was consumed so far, so that a large bomb is refused as soon as a small one.
        if expands_too_far(read_bytes, consumed_bytes):
            raise self.too_compressed("gunzip")

    def read(self) -> bytes:
        """The whole content, for formats that cannot be read in part."""
        if not self.gzipped and self.stored_bytes <= MAX_EXPANDED_BYTES:
            return self.path.read_bytes()
        content = b"".join(self.chunks())
        if self.cut_short:
            raise self.damaged("its gzip data ends early")
        return content
