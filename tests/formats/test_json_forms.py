"""Columns from events that were never parsed are what the standard parser finds in them."""

import json
import random
from decimal import Decimal

import msgspec
import pytest

from stepstats.formats.codecs import json_events, json_forms
from stepstats.formats.source import Source

NAMES = [
    *("add", "é", "%d", "\\", "{", '{"', '},{"ph": ', "{lambda(float)#1}"),
    *("step: {}", "{}", 'a": {},', "f.py:{};g.py:7", ":{}e", "/{}/lib", ":" + "1" * 150 + "{}"),
]
TIMES = [
    *("{}", "{}.5", "-{}.25", "170000000000{}.123", "7.{}", "1.0005", "1.0015", "1.00050000000{}"),
    *("{}e3", "1.5E-{}", '"{}.5"', '"soon"', "null", "9223372036854{}", "1" + "0" * 30),
]
INTEGERS = ["{}", "-{}", "0", "140737488355{}", '"{}"', "{}.0", "null", "922337203685477{}"]
GAPS = [(":", ","), (": ", ", "), (" :\t", " ,\r\n"), (":\n    ", "\n,")]


class Arguments(msgspec.Struct):
    id: int | None = None
    extra: msgspec.Raw = msgspec.Raw(b"null")


class Event(msgspec.Struct):
    ph: str
    name: str
    tid: int | str
    ts: msgspec.Raw
    args: Arguments


def read(tmp_path, events):
    """The rows, the warnings, and how many times an event was parsed."""
    (tmp_path / "trace").write_text(f"[{','.join(events)}]", encoding="utf-8")
    table, parsed = json_forms.Table(["ts"], ["id"]), []

    def row_of(text):
        parsed.append(text)
        e = msgspec.json.decode(text, type=Event, strict=False)
        row = json_forms.Row(table, (e.name, e.tid, bytes(e.args.extra)), [e.ts, e.args.id])
        return row if e.ph == "X" else None

    batches = json_events.Events(Source(tmp_path / "trace"), Event)
    list(batches.decoded(json_forms.Decoder(row_of).add))
    rows, shared = table.take("place")
    found = [(ts, id, *shared[at][:2], json.loads(shared[at][2])) for ts, id, at in rows.rows()]
    return found, batches.warnings, len(parsed)


def event(rng, colon, comma, is_nested):
    def one_of(texts):
        return rng.choice(texts).replace("{}", str(rng.randrange(1, 10 ** rng.randrange(1, 5))))

    def written(fields):
        return "{" + comma.join(f'"{key}"{colon}{value}' for key, value in fields) + "}"

    extras = ["[1, 2]", '{"id": {}}', *['[{"ph": "X"}, {"ts": {}}]'] * is_nested]
    args = [("id", one_of(INTEGERS)), ("extra", one_of(extras)), ("ts", one_of(TIMES))]
    fields = [
        ("ph", one_of(['"X"', '"X"', '"f"'])),
        ("name", json.dumps(one_of(NAMES if is_nested else NAMES[-7:]), ensure_ascii=False)),
        ("tid", one_of(["{}", '"{}"', "1234567890{}", "-1"])),
        ("ts", one_of(TIMES)),
        ("args", written(rng.sample(args, rng.randrange(4)))),
    ]
    return written(fields[::-1] if rng.random() < 0.3 else fields)


def expected(text):
    def in_range(value, scale):
        if value in (None, "soon"):
            return None
        whole = round(Decimal(value) * scale)
        return whole if abs(whole) < 2**63 else None

    e = json.loads(text, parse_float=Decimal)
    numbers = in_range(e["ts"], 1000), in_range(e["args"].get("id"), 1)
    return (*numbers, e["name"], e["tid"], e["args"].get("extra"))


@pytest.mark.parametrize("seed", range(24))
def test_any_layout_gives_what_the_standard_parser_does(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(json_events, "BATCH_BYTES", 10_000)
    monkeypatch.setattr("stepstats.formats.source.CHUNK_BYTES", 997)
    monkeypatch.setattr("stepstats.formats.codecs.json_numbers._BLOCK_BYTES", 1024)
    if seed % 5 == 0:
        monkeypatch.setattr(json_forms, "MAX_REMEMBERED_BYTES", 0)
    events = [event(rng, *GAPS[seed % 4], is_nested=seed % 3 == 0) for _ in range(300)]
    # The same forms again, with other digits.
    events += [text.translate(str.maketrans("12345678", "23456781")) for text in events]
    rows, warnings, _ = read(tmp_path, events)
    assert rows == [expected(text) for text in events if json.loads(text)["ph"] == "X"]
    assert warnings == []


def plain(ts, id=1):
    return f'{{"ph": "X", "name": "a", "tid": 7, "ts": {ts}, "args": {{"id": {id}}}}}'


@pytest.mark.parametrize(
    "bad", [plain("1.2.3"), plain(""), plain("-"), plain("1/2"), plain("\0"), plain(1, "1.5")]
)
def test_a_bad_number_costs_only_its_event(tmp_path, bad):
    rows, warnings, _ = read(tmp_path, [plain(1.5), bad, plain(2.5), plain(3)])
    assert [row[0] for row in rows] == [1500, 2500, 3000]
    assert warnings == ["1 event could not be read, and the rest was"]


def test_events_that_differ_only_in_their_own_numbers_are_not_parsed(tmp_path):
    rows, _, parsed = read(tmp_path, [plain(n / 8, n) for n in range(5000)])
    assert [row[:2] for row in rows] == [(125 * n, n) for n in range(5000)]
    assert parsed < 10
