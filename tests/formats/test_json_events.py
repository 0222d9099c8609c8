"""Reading JSON traces that are not valid JSON."""

import gzip
import json
import random

import msgspec
import polars as pl
import pytest

from stepstats import StepstatsError
from stepstats.formats.codecs import json_events
from stepstats.formats.source import Source

# Names and arguments that look like the gaps between events, or like the end of the list.
AWKWARD = ['},{"', '}], "x": {', "\\", "é", "]", ""]
FAULTS = [b'"', b"\\q", b"\x01", b"\xff", b"\n", b'" "']


class Event(msgspec.Struct):
    ph: str
    name: str
    id: int


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(json_events, "BATCH_BYTES", 300)
    monkeypatch.setattr("stepstats.formats.source.CHUNK_BYTES", 97)


def read(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    events = json_events.Events(Source(tmp_path / "trace"), Event)
    return [event.id for batch in events for event in batch], events


def document(rng, count):
    events = [
        {
            "ph": "X",
            "name": f"<{i}>{rng.choice(AWKWARD)}",
            "args": {"a": [{"b": 1}] * rng.randrange(3)},
            "id": i,
        }
        for i in range(count)
    ]
    whole = {"before": [{"a": 1}, {"a": 2}], "traceEvents": events, "zafter": [{"z": 1}, {"z": 2}]}
    layout = {"indent": rng.choice([None, 0, 4]), "sort_keys": rng.random() < 0.5}
    return json.dumps(whole, ensure_ascii=False, **layout).encode()


@pytest.mark.parametrize("seed", range(60))
def test_only_the_bad_events_are_lost(tmp_path, seed):
    rng = random.Random(seed)
    content = document(rng, 40)
    bad = rng.sample(range(40), rng.randrange(4))
    for number in bad:
        content = content.replace(b"<%d>" % number, b"<" + rng.choice(FAULTS) + b">")
    ids, events = read(tmp_path, content)
    assert ids == [number for number in range(40) if number not in bad]
    assert [warning.split()[0] for warning in events.warnings] == [str(len(bad))] * bool(bad)
    assert b'"before"' in events.metadata
    assert b'"zafter"' in events.metadata


@pytest.mark.parametrize("seed", range(40))
def test_a_cut_file_gives_every_whole_event(tmp_path, seed):
    rng = random.Random(seed)
    texts = [json.dumps({"ph": "X", "name": rng.choice(AWKWARD), "id": i}) for i in range(30)]
    whole = rng.randrange(1, 30)
    content = (
        f"[{', '.join(texts[:whole])}" + f", {texts[whole]}"[: rng.randrange(len(texts[whole]))]
    )
    ids, events = read(tmp_path, content.encode())
    assert ids == list(range(whole))
    assert events.warnings == ["the file ends early; every whole event was read"]


@pytest.mark.parametrize("ending", [",]}", " ,\n ]\n}\n", ',], "a": 1}', "],}", ",],\n}", ", {}]}"])
def test_a_trailing_comma_loses_nothing(tmp_path, ending):
    for count in range(1, 20):
        content = document(random.Random(count), count)
        listed = json.dumps(json.loads(content)["traceEvents"], indent=count % 3 or None)
        ids, events = read(tmp_path, f'{{"traceEvents": {listed[:-1]}{ending}'.encode())
        assert (ids, events.warnings) == (list(range(count)), [])


def test_a_cut_gzip_file_gives_its_start(tmp_path):
    packed = gzip.compress(document(random.Random(0), 2000))
    ids, events = read(tmp_path, packed[: len(packed) // 2])
    assert ids == list(range(len(ids)))
    assert len(ids) > 500
    assert "ends early" in events.warnings[-1]


def test_deep_nesting_is_refused(tmp_path):
    with pytest.raises(StepstatsError, match="nested past the limit"):
        read(tmp_path, b'[{"ph": "X", "args": ' + b"[" * 100_000)


@pytest.mark.parametrize("name", ["[" * 600, "]" * 600, '"]' * 600, "\\"])
def test_the_depth_limit_is_exact_whatever_strings_hold(tmp_path, name):
    def nested(depth):
        inner = "[" * (depth - 1) + "]" * (depth - 1)
        return f'[{{"ph": "X", "id": 7, "name": {json.dumps(name)}, "args": {inner}}}]'.encode()

    assert read(tmp_path, nested(json_events.MAX_DEPTH))[0] == [7]
    with pytest.raises(StepstatsError, match="nested past the limit"):
        read(tmp_path, nested(json_events.MAX_DEPTH + 1))


def test_timestamps_keep_their_nanoseconds():
    texts = [b"1700000000000000.123", b"5", b'"2.5"', b"1.7e+15", b"null", b"1e400"]
    times = pl.select(json_events.time_ns(pl.lit(pl.Series(texts)))).to_series().to_list()
    assert times == [1700000000000000123, 5000, 2500, 17 * 10**17, None, None]
