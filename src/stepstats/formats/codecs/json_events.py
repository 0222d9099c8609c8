"""The events of a Chrome-style JSON trace, in batches, from files that may not be valid JSON.

Producers write names without escaping them, and jobs die mid-write. Text is decoded in large
batches, and where that fails an event at a time, so one bad event costs only itself.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Generic, TypeVar

import msgspec
import numpy as np
import polars as pl

from stepstats.formats.source import Source
from stepstats.trace import units

BATCH_BYTES = 2 << 20
MAX_EVENT_BYTES = 16 << 20
MAX_METADATA_BYTES = 64 << 20
# Levels of objects and lists in one event, itself included.
MAX_DEPTH = 500
# How many objects in a row one event can hold, in a list or a string, and still be read.
MAX_INNER_OBJECTS = 256

E = TypeVar("E")
B = TypeVar("B")

# Before msgspec 0.21, the second is not a kind of the first.
BAD_JSON = (ValueError, msgspec.DecodeError)
_BARE_LIST = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[")
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
# Between two events, though also between two objects inside one.
_GAP = re.compile(rb'\}\s*,\s*(?=\{\s*")')
_UNFINISHED_GAP = re.compile(rb"\}\s*,\s*\{?\s*\Z")
_PHASE = re.compile(rb'"ph"\s*:')
# Writers that put a comma after every item leave one here, or cover it with an empty object.
_LIST_END = re.compile(
    rb"(?:\}|\A)\s*(?:,\s*(?:\{\s*\}\s*)?)?\]"
    rb'(?=\s*(?:,\s*"[^"]*"\s*:|(?:(?:,\s*)?\}\s*)?\Z))'
)
_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def is_json(head: bytes) -> bool:
    return bool(re.match(rb"(?:\xef\xbb\xbf)?\s*[\[{]", head))


def is_chrome_trace(head: bytes) -> bool:
    return is_json(head) and bool(_EVENTS_KEY.search(head) or _PHASE.search(head))


def has_no_events(head: bytes) -> bool:
    return bool(re.search(_EVENTS_KEY.pattern + rb"\s*(?:\{\s*\}\s*)?\]", head))


def time_ns(micros: pl.Expr) -> pl.Expr:
    """From a column of JSON numbers as bytes. Through a float they would lose nanoseconds."""
    text = micros.cast(pl.String, strict=False).str.strip_chars('"')
    return text.cast(pl.Decimal(24, 3), strict=False).to_physical().cast(pl.Int64, strict=False)


class Events(Generic[E]):
    """Iterate once for the batches. `metadata` and `warnings` are complete after that."""

    def __init__(
        self, source: Source, event_type: type[E], mend: Callable[[bytes], bytes] = bytes
    ) -> None:
        """`mend` is applied to each event of a batch that is not valid JSON."""
        # The text outside the list of events.
        self.metadata = b""
        self._source, self._mend = source, mend
        # What has been read and is not yet decoded.
        self._text = b""
        self._many = msgspec.json.Decoder(list[event_type], strict=False)  # type: ignore[valid-type]
        self._one = msgspec.json.Decoder(event_type, strict=False)
        self._unreadable = 0
        self._has_read = self._ended = False

    def __iter__(self) -> Iterator[list[E]]:
        return self.decoded(self._as_list)

    def decoded(self, decode: Callable[[memoryview], B]) -> Iterator[B]:
        """The batches as `decode` makes them from the text of events, each with a comma after it.

        It must raise one of BAD_JSON if any event is bad, and is then given the good ones.
        """
        chunks = self._source.chunks()
        self._text = self._up_to_events(chunks)
        try:
            while self._read_more(chunks):
                if self._ended:
                    raise self._too_long("its metadata", MAX_METADATA_BYTES)
                yield from self._take_batch(decode) or map(decode, self._take_one_by_one(False))
                if len(self._text) > MAX_EVENT_BYTES and not self._ended:
                    raise self._too_long("an event", MAX_EVENT_BYTES)
            yield from self._take_batch(decode)
            yield from map(decode, self._take_one_by_one(is_last=True))
        except RecursionError as error:
            cause = f"its JSON is nested past the limit of {MAX_DEPTH} levels"
            raise self._source.error(cause) from error
        self.metadata += self._text
        if not self._has_read and (self._unreadable or not self._ended):
            raise self._source.damaged("none of its events can be read")

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self._unreadable:
            events = units.count(self._unreadable, "event")
            warnings.append(f"{events} could not be read, and the rest was")
        if not self._ended or self._source.cut_short:
            warnings.append("the file ends early; every whole event was read")
        return warnings

    def _up_to_events(self, chunks: Iterator[bytes]) -> bytes:
        text = bytearray()
        for chunk in chunks:
            searched = max(len(text) - 256, 0)
            text += chunk
            if opening := _BARE_LIST.match(text[:4096]) or _EVENTS_KEY.search(text, searched):
                self.metadata = bytes(text[: opening.start()])
                return bytes(text[opening.end() :])
            if len(text) > MAX_METADATA_BYTES:
                raise self._too_long("its metadata", MAX_METADATA_BYTES)
        if re.search(rb"\}\s*\Z", text[-256:]) and text.count(b"{") == text.count(b"}"):
            raise self._source.nothing_recorded()
        raise self._source.damaged("it ends before its first event")

    def _as_list(self, events: memoryview) -> list[E]:
        text = b"".join((b"[", events[:-1], b"]"))
        decoded: list[E] = self._many.decode(text)
        check_depth(text, MAX_DEPTH + 1)
        return decoded

    def _read_more(self, chunks: Iterator[bytes]) -> bool:
        """Whether there was a whole batch more, or more metadata than is allowed."""
        # Read well ahead, so that a long event is not scanned again for every batch.
        wanted_bytes = max(BATCH_BYTES, min(len(self._text), MAX_EVENT_BYTES // 4))
        if self._ended:
            wanted_bytes = MAX_METADATA_BYTES - len(self._text)
        parts = [self._text]
        while wanted_bytes > 0 and (chunk := next(chunks, b"")):
            parts.append(chunk)
            wanted_bytes -= len(chunk)
        self._text = b"".join(parts)
        return wanted_bytes <= 0

    def _take_batch(self, decode: Callable[[memoryview], B]) -> list[B]:
        """All the whole events as one batch, or nothing if any is bad."""
        text = self._text
        gaps = list(_GAP.finditer(text, max(len(text) - 8192, 0)))
        if self._ended or not gaps:
            return []
        end = text.index(b",", gaps[-1].start()) + 1
        try:
            batch = decode(memoryview(text)[:end])
        except BAD_JSON:
            return []
        self._text, self._has_read = text[gaps[-1].end() :], True
        return [batch]

    def _take_one_by_one(self, is_last: bool) -> list[memoryview]:
        """The good events as one text, if there are any."""
        text = _UNFINISHED_GAP.sub(b"}", self._text) if is_last else self._text
        gaps = list(_GAP.finditer(text))
        starts = [0, *(gap.end() for gap in gaps)]
        ends = [*(gap.start() + 1 for gap in gaps), len(text)]
        events: list[bytes] = []
        piece = 0
        while piece < len(starts) and not self._ended:
            start = starts[piece]
            event, pieces = self._shortest(text, start, ends[piece : piece + MAX_INNER_OBJECTS])
            at_end = piece + pieces == len(starts)
            if at_end and not is_last:
                self._text = text[start:]  # It may go on in text that is still to come.
                break
            end = ends[piece]
            if event is None and (ending := self._ending(text, start, ends[piece + pieces - 1])):
                event, end = ending
                self._ended = True
                self._text = self._text[end:]
            if event is not None:
                events.append(event)
            elif self._ended or not at_end:
                # Pieces from inside a bad event have no phase, and do not count again.
                self._unreadable += len(_PHASE.findall(text, start, end))
            piece += 1 if event is None else pieces
        if is_last and not self._ended:
            self._text = b""
        self._has_read |= bool(events)
        return [memoryview(b",".join([*events, b""]))] if events else []

    def _shortest(self, text: bytes, start: int, ends: list[int]) -> tuple[bytes | None, int]:
        """The event at `start`, or None, and how many pieces it took to find that out."""
        for pieces, end in enumerate(ends, 1):
            try:
                return self._event(text[start:end]), pieces
            except BAD_JSON as error:
                if not _is_truncated(error):
                    return None, pieces
        return None, len(ends)

    def _ending(self, text: bytes, start: int, end: int) -> tuple[bytes | None, int] | None:
        """If the list of events closes between these offsets, its last event and where it ends."""
        for closing in islice(_LIST_END.finditer(text[start:end]), MAX_INNER_OBJECTS):
            after = start + closing.end()
            try:
                return self._event(text[start : start + closing.start() + 1]), after
            except BAD_JSON as error:
                # A list inside a bad event looks the same, but what follows is not the file's end.
                if not _is_truncated(error) and _closes_file(text[after:]):
                    return None, after
        return None

    def _event(self, text: bytes) -> bytes:
        """Raises unless it is a sound event."""
        mended = self._mend(text)
        self._one.decode(mended)
        return mended

    def _too_long(self, what: str, limit_bytes: int) -> Exception:
        return self._source.error(f"{what} is longer than the limit of {units.size(limit_bytes)}")


def check_depth(valid_json: bytes, limit: int = MAX_DEPTH) -> None:
    """The decoder gives up too, but at a depth that varies with Python's version and stack."""
    if len(valid_json) <= 2 * limit:
        return
    if b"\\" in valid_json:
        valid_json = valid_json.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = np.frombuffer(valid_json.translate(_ONE_BRACKET, _NOT_STRUCTURE), np.int8)
    brackets = np.flatnonzero(structure != ord('"'))
    # After an odd number of quotes, a bracket is part of a string.
    in_string = (brackets - np.arange(len(brackets))) & 1
    opens = structure[brackets[in_string == 0]] == ord("[")
    if (2 * opens - 1).cumsum().max(initial=0) > limit:
        raise RecursionError


def _is_truncated(error: Exception) -> bool:
    return "truncated" in str(error)


def _closes_file(rest: bytes) -> bool:
    try:
        # The trace's own name comes last, and can be a Windows path.
        msgspec.json.decode(
            b'{"":0%b' % (rest.strip().replace(b"\\", b"/") or b"}"), type=msgspec.Raw
        )
    except BAD_JSON:
        return False
    return True
