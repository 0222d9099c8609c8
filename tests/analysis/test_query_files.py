"""A query touches no file, and builds only the tables that it names."""

import polars as pl
import pytest
from helpers import FIXTURES

import stepstats
from stepstats.trace.model import changed
from stepstats.trace.schema import TABLES

SOURCES = [
    "read_csv('other.csv')",
    "READ_CSV ('other.csv')",
    "read_parquet('other.parquet')",
    "read_ipc('other.ipc')",
    "read_json('other.ndjson')",
    "\"read_csv\"('other.csv')",
    "`read_csv`('other.csv')",
    "'read_csv'('other.csv')",
    "read_csv.x('other.csv')",
    "read_csv/* /* ' */ */-- '\n('other.csv')",
    "/*! read_csv('other.csv') */",
    "read_csv($$other.csv$$)",
    "'other.csv'",
    "'./other.parquet'",
    "'*.csv'",
    "'it''s.csv'",
    "$x$other.csv$x$",
    "E'other.csv'",
    r"E'other\x2ecsv'",
    '"other.csv"',
    "other.csv",
]
PLACES = [
    "SELECT * FROM {}",
    "SELECT count(*) FROM {}",
    "SELECT * FROM (SELECT * FROM {}) AS t",
    "WITH t AS (SELECT * FROM {}) SELECT * FROM t",
    "SELECT * FROM steps CROSS JOIN {} AS t",
    "SELECT * FROM steps, {} AS t",
    "SELECT op FROM ops WHERE op IN (SELECT * FROM {})",
    "SELECT op FROM ops UNION ALL SELECT * FROM {}",
    "SELECT 1; SELECT * FROM {}",
    "EXPLAIN SELECT * FROM {}",
    "DESCRIBE {}",
    "CREATE TABLE t AS SELECT * FROM {}",
    # Read carelessly, each of these would hide what follows it in a string or a comment.
    r"SELECT '\' AS a, * FROM {} -- '",
    r"SELECT E'\'' AS a, * FROM {} -- '",
    "SELECT $$'$$ AS a, * FROM {} -- '",
    "SELECT '--' AS \"/*\", * FROM {} -- */",
]


@pytest.fixture(scope="module")
def trace():
    return stepstats.load(FIXTURES / "recording-v1")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with files whose column and value must never show."""
    rows = pl.DataFrame({"hidden": ["hidden"]})
    rows.write_csv(tmp_path / "other.csv")
    rows.write_csv(tmp_path / "it's.csv")
    rows.write_parquet(tmp_path / "other.parquet")
    rows.write_ipc(tmp_path / "other.ipc")
    rows.write_ndjson(tmp_path / "other.ndjson")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("source", SOURCES)
def test_no_file_is_read(trace, folder, source):
    for place in PLACES:
        with pytest.raises(stepstats.StepstatsError) as refusal:
            stepstats.query(trace, place.format(source))
        assert "hidden" not in str(refusal.value)


@pytest.mark.parametrize(
    "sql",
    [
        "COPY ops TO 'other.csv'",
        "copy (SELECT 1) TO 'new.parquet'",
        "/* SELECT */ -- SELECT\n COPY steps TO 'other.csv'",
        ";COPY steps TO 'other.csv'",
        "SELECT 1; COPY steps TO 'other.csv'",
        "EXPLAIN COPY steps TO 'other.csv'",
        "(COPY steps TO 'other.csv')",
        "WITH t AS (SELECT 1) COPY t TO 'other.csv'",
        "COPY steps FROM 'other.csv'",
        "INSERT INTO 'other.csv' SELECT 1",
        "WITH t AS (SELECT 'a') INSERT INTO 'other.csv' SELECT * FROM t",
        "SELECT * INTO 'new.csv' FROM steps",
    ],
)
def test_no_file_is_written(trace, folder, sql):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(stepstats.StepstatsError):
        stepstats.query(trace, sql)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("source", ["read_csv('other.csv')", "'other.csv'"])
def test_the_refusal_says_why(trace, folder, source):
    with pytest.raises(stepstats.StepstatsError, match="neither reads nor writes files"):
        stepstats.query(trace, f"SELECT * FROM {source}")


@pytest.mark.parametrize(
    ("selected", "row"),
    [
        ("'COPY ops TO ''x.csv''' AS copy", {"copy": "COPY ops TO 'x.csv'"}),
        ("'read_csv(''other.csv'')' AS read_csv", {"read_csv": "read_csv('other.csv')"}),
        ("'other.csv' AS \"read_csv(x)\"", {"read_csv(x)": "other.csv"}),
        ("'a;b -- c /* d' AS x /* read_csv('a') */", {"x": "a;b -- c /* d"}),
        ("$$it's$$ AS x", {"x": "it's"}),
        (r"'a\' AS x", {"x": "a\\"}),
        ("read_x.\"step\"+1 AS x, 'a.b'LIKE'%.b' AS y", {"x": 2, "y": True}),
    ],
)
def test_such_words_are_harmless_in_strings_aliases_and_comments(trace, folder, selected, row):
    sql = f"-- COPY\nSELECT {selected} FROM steps AS read_x WHERE step = 1;"
    assert stepstats.query(trace, sql)["rows"] == [row]


def test_only_the_tables_that_are_named_are_built(trace):
    lazy = changed(trace, tensors=lambda: pytest.fail("built"), edges=lambda: trace.edges)
    count = stepstats.query(lazy, 'SELECT count(*) AS n FROM "edges" -- not tensors')["rows"]
    assert count == [{"n": len(trace.edges)}]
    assert {row["name"] for row in stepstats.query(lazy, "SHOW TABLES")["rows"]} == set(TABLES)
