"""JSON events to columns, without parsing each event.

The events of a trace differ mostly in their numbers, such as times and ids. With zeros for their
digits an event is a form, and a model has few forms however long it runs. Only a new form is parsed
as JSON, with a marker for each number. Where the markers turn up says which column each number is
for, and every event of that form has its digits at the same offsets.
"""

import io
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from itertools import accumulate, count, repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from stepstats.formats.codecs import json_events, json_numbers
from stepstats.formats.codecs.json_numbers import Text
from stepstats.trace.distinct import Ints

# In a trace where nothing repeats, what is remembered would outgrow the file.
MAX_REMEMBERED_BYTES = 32 << 20
# About what Python needs to remember something, besides its text.
_ENTRY_BYTES = 100

# Any number would do that fits in 64 bits and is unlikely to be in a name.
_FIRST_MARKER = 7_319_452_806 * 10**8
_MARKER = re.compile(r"7319452806\d{8}")
_MARKER_DIGITS = len(str(_FIRST_MARKER))
_NULL = -(2**63)
# Numbers that are read by whole columns. Any other is read by itself.
_PLAIN = re.compile(rb"(-?)(0{1,18})(?:\.(0{1,8}))?")
_POWERS = 10.0 ** np.arange(9)


class Table:
    """Collects rows. Each has times and integers of its own, and shares the rest with others."""

    def __init__(self, times: Sequence[str], integers: Sequence[str] = ()) -> None:
        """Times are microseconds in the JSON, and nanoseconds in the table."""
        self.names = [*times, *integers]
        self.are_times = [name in times for name in self.names]
        self.shared: dict[Any, int] = defaultdict(count().__next__)
        self._columns = [bytearray() for _ in range(len(self.names) + 1)]

    def add(self, columns: list[Ints]) -> None:
        for held, values in zip(self._columns, columns, strict=True):
            held += values.data

    def take(self, place_name: str) -> tuple[pl.DataFrame, list[Any]]:
        """The rows, and what they share. Column `place_name` has each row's place in the latter."""
        columns = []
        for name in self.names:
            column = pl.Series(name, np.frombuffer(self._columns.pop(0), np.int64))
            columns.append(column.set(column == _NULL, None))
        places = pl.Series(place_name, np.frombuffer(self._columns.pop(), np.int64), pl.UInt32)
        return pl.DataFrame([*columns, places]), list(self.shared)


class Row(NamedTuple):
    table: Table
    # Texts, bytes and integers, in a tuple.
    shared: Hashable
    # The table's times as they are in the JSON, then its integers.
    numbers: Sequence[msgspec.Raw | int | None]


RowOf = Callable[[bytes], Row | None]


class Decoder:
    """Adds events to tables. `row_of` parses one event, and gives None if it is of no use.

    It is called only for some events, and with other numbers in them. So it may move the numbers
    about, but must not compute with them.
    """

    def __init__(self, row_of: RowOf) -> None:
        self._row_of, self._forms = row_of, _Forms(row_of)

    def add(self, events: memoryview) -> None:
        """Each of `events` has a comma after it. If one is bad, this raises and adds none."""
        if self._forms.size_bytes > MAX_REMEMBERED_BYTES:
            self._forms = _Forms(self._row_of)
        try:
            parts = self._forms.parts(events)
        except json_events.BAD_JSON:
            # What seemed to start an event may have been inside one.
            texts = msgspec.json.decode(b"[%b]" % bytes(events[:-1]), type=list[msgspec.Raw])
            ends = np.cumsum([len(text) + 1 for text in texts[:-1]], dtype=int)
            parts = self._forms.parts(memoryview(b",".join([*texts, b""])), np.append(0, ends))
        for table, columns in parts.items():
            table.add(columns)


class _Events(NamedTuple):
    """Those of a batch that are for one table."""

    text: Text
    starts: Ints
    ends: Ints
    first_numbers: Ints


class _Rows:
    """Integers that are added a few at a time, and looked up by whole columns."""

    def __init__(self, width: int) -> None:
        self._width, self._values = width, array("q")
        self.add = self._values.extend

    def __len__(self) -> int:
        return len(self._values) // self._width

    def __getitem__(self, rows: Ints) -> Ints:
        """The columns of those rows."""
        return np.frombuffer(self._values, np.int64).reshape(-1, self._width).take(rows, axis=0).T


class _Shapes(dict[bytes, int]):
    """Gives each shape of number, such as b"-00.000", its row of `facts`."""

    def __init__(self) -> None:
        # The length, the digits before and after the point, and the sign. That is 0 unless plain.
        self.facts = _Rows(4)
        # These are no numbers in JSON, but may be parts of strings.
        self.doubtful: set[bytes] = set()
        # Stands for a number that is not in the text.
        self[b""] = 0
        self.facts.add((0, 0, 0, 1))

    def __missing__(self, zeros: bytes) -> int:
        if plain := _PLAIN.fullmatch(zeros):
            sign, whole, fraction = plain.groups(b"")
            self.facts.add((len(zeros), len(whole), len(fraction), -1 if sign else 1))
        else:
            self.facts.add((len(zeros), 0, 0, 0))
            self.doubtful.add(zeros)
        number = self[zeros] = len(self)
        return number


class _Forms(dict[bytes, int]):
    """Numbers the forms. Those that differ only in their numbers' shapes have one meaning."""

    def __init__(self, row_of: RowOf) -> None:
        self.size_bytes = 0
        self._row_of = row_of
        self._zeroed = io.BytesIO()
        self._tables: dict[Table | None, int] = defaultdict(count().__next__)
        self._shapes = _Shapes()
        # From the text around a form's numbers to its table, and its range of `_uses`.
        self._meanings: dict[tuple[bytes, ...], tuple[int, int, int]] = {}
        # For each column and then each shared number: which of the form's numbers it is, counted
        # from 1, or else 0 and its value.
        self._uses = _Rows(2)
        # For each form: its meaning, and where its numbers are in the two below.
        self._facts = _Rows(4)
        self._number_ends, self._number_shapes = _Rows(1), _Rows(1)
        # From the hash of a meaning and its shared numbers to a place in `Table.shared`.
        self._places: dict[int, int] = {}

    def __missing__(self, form: bytes) -> int:
        # Each third piece is a number. An empty one stands in front, for number 0.
        pieces = [b"", *json_numbers.NUMBER.split(form)]
        numbers, ends = pieces[::3], list(accumulate(map(len, pieces)))[::3]
        shapes = list(map(self._shapes.__getitem__, numbers))
        if not self._shapes.doubtful.isdisjoint(numbers):
            # This raises for a bad number. None may start with a zero.
            msgspec.json.decode(_without_comma(form).replace(b"0", b"1"), type=msgspec.Raw)
        del pieces[::3]
        meaning = self._meanings.get(around := tuple(pieces)) or self._learn(around)
        self._facts.add((*meaning, len(self._number_ends)))
        self._number_ends.add(ends)
        self._number_shapes.add(shapes)
        self.size_bytes += len(form) + 16 * len(ends) + _ENTRY_BYTES
        number = self[form] = len(self)
        return number

    def _learn(self, around: tuple[bytes, ...]) -> tuple[int, int, int]:
        """A number goes after each second piece of `around`."""
        markers = range(_FIRST_MARKER + 1, _FIRST_MARKER + 1 + len(around) // 2)
        pieces = map(b"%b%b%d".__mod__, zip(around[::2], around[1::2], markers, strict=False))
        marked = _without_comma(b"".join([*pieces, around[-1]]))
        row, first = self._row_of(marked), len(self._uses)
        json_events.check_depth(marked)
        if row:
            for number in row.numbers:
                self._uses.add((0, _NULL) if number is None else _use_of(number, markers))
            for marker in map(int, _MARKER.findall(repr(row.shared))):
                if marker in markers:
                    self._uses.add((marker - _FIRST_MARKER, 0))
        self.size_bytes += len(marked) + len(around) * _ENTRY_BYTES // 2
        self._meanings[around] = self._tables[row and row.table], first, len(self._uses)
        return self._meanings[around]

    def parts(self, events: memoryview, starts: Ints | None = None) -> dict[Table, list[Ints]]:
        text = np.frombuffer(events, np.uint8)
        forms, edges = self._numbered(text, starts)
        facts = self._facts[forms]
        parts = {}
        for table, number in self._tables.items():
            if table and len(rows := np.flatnonzero(facts[0] == number)):
                _, first_use, end_use, first_number = facts.take(rows, axis=1)
                found = _Events(text, edges[rows], edges[rows + 1], first_number)
                parts[table] = [
                    self._column(found, first_use + at, is_time)
                    for at, is_time in enumerate(table.are_times)
                ]
                parts[table].append(self._shared(found, first_use + len(table.names), end_use))
        return parts

    def _numbered(self, text: Text, starts: Ints | None) -> tuple[Ints, Ints]:
        """The form of each event, and the offsets between them."""
        # Reading from a file in memory is the quickest way that Python has to cut bytes up.
        if self._zeroed.seek(0, io.SEEK_END) < len(text):
            self._zeroed = io.BytesIO(bytes(len(text) + len(text) // 8))
        likely = json_numbers.zeroed(text, np.frombuffer(self._zeroed.getbuffer(), np.uint8))
        edges = np.append(likely if starts is None else starts, len(text))
        self._zeroed.seek(0)
        forms = map(self._zeroed.read, np.diff(edges).tolist())
        return np.fromiter(map(self.__getitem__, forms), np.int64, len(edges) - 1), edges

    def _column(self, events: _Events, uses: Ints, is_time: bool) -> Ints:
        numbers, constants = self._uses[uses]
        if not numbers.any():
            return np.ascontiguousarray(constants)
        numbers = numbers + events.first_numbers
        ends = events.starts + self._number_ends[numbers][0]
        lengths, digits, decimals, signs = self._shapes.facts[self._number_shapes[numbers][0]]
        values = json_numbers.integers(events.text, ends - decimals - (decimals > 0), digits)
        if is_time:
            is_odd = values >= 2**63 // 1000
            values *= 1000
            if decimals.any():
                fractions = json_numbers.integers(events.text, ends, decimals)
                values += np.rint(fractions * 1000 / _POWERS.take(decimals)).astype(np.int64)
        else:
            is_odd = decimals > 0
        values *= signs
        values += constants
        for at in np.flatnonzero(is_odd | (signs == 0)).tolist():
            text = events.text[ends[at] - lengths[at] : ends[at]].tobytes()
            values[at] = _time_ns(text) if is_time else _integer(text)
        return values

    def _shared(self, events: _Events, first_uses: Ints, end_uses: Ints) -> Ints:
        """Each event's place in `Table.shared`. One event is parsed for each that is new."""
        counts = end_uses - first_uses
        totals = counts.cumsum()
        uses = np.repeat(end_uses - totals, counts) + np.arange(totals[-1])
        numbers = self._uses[uses][0] + np.repeat(events.first_numbers, counts)
        ends = np.repeat(events.starts, counts) + self._number_ends[numbers][0]
        lengths = self._shapes.facts[self._number_shapes[numbers][0]][0]
        hashes = json_numbers.hashes(events.text, ends, lengths, seeds=uses)
        sums = np.append(np.uint64(0), hashes.cumsum())
        keys = (sums[totals] - sums[totals - counts] + first_uses.view(np.uint64)).tolist()

        known = self._places
        places = np.fromiter(map(known.get, keys, repeat(-1)), np.int64, len(keys))
        new = np.flatnonzero(places < 0).tolist()
        for at in new:
            if keys[at] not in known:
                event = events.text[events.starts[at] : events.ends[at]].tobytes()
                row = self._row_of(_without_comma(event))
                assert row
                known[keys[at]] = row.table.shared[row.shared]
                self.size_bytes += _ENTRY_BYTES
        places[new] = [known[keys[at]] for at in new]
        return places


def _use_of(number: msgspec.Raw | int, markers: range) -> tuple[int, int]:
    if isinstance(number, int):
        return (number - _FIRST_MARKER, 0) if number in markers else (0, _in_range(number))
    text = bytes(number).strip(b'"')
    if len(text) == _MARKER_DIGITS and text.isdigit() and int(text) in markers:
        return int(text) - _FIRST_MARKER, 0
    return 0, _time_ns(text)


def _time_ns(micros: bytes) -> int:
    try:
        value = Decimal(micros.decode()) * 1000
        return round(value) if abs(value) < 2**63 - 1 else _NULL
    except (ArithmeticError, ValueError):
        return _NULL


def _integer(text: bytes) -> int:
    return _in_range(msgspec.json.decode(text, type=int, strict=False))


def _in_range(value: int) -> int:
    """A number out of range is as good as absent."""
    return value if abs(value) < 2**63 else _NULL


def _without_comma(event: bytes) -> bytes:
    event = event.rstrip(b" \t\r\n")
    if not event.endswith(b","):
        raise ValueError("no comma after an event")
    return event[:-1]
