"""SQL over the tables."""

import json
import re

import polars as pl
import pytest
from helpers import FIXTURES, ROOT, answer, output, stepstats_process

import stepstats
from stepstats.trace.making import make_trace
from stepstats.trace.schema import TABLES

RECORDING = FIXTURES / "recording-v1"
EXAMPLES = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/guides/query.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def trace():
    return stepstats.load(RECORDING)


@pytest.fixture(scope="module")
def gpu_trace():
    ops = {
        "op": ["cudaLaunchKernel", "gemm"],
        "kind": ["launch", "kernel"],
        "start_ns": [0, 30],
        "duration_ns": [10, 5],
        "parent": [None, 0],
    }
    return make_trace("test", ops=pl.DataFrame(ops))


def test_the_docs_have_examples():
    assert len(EXAMPLES) >= 6


@pytest.mark.parametrize("sql", EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_example_gives_rows(trace, gpu_trace, sql):
    if "flops" in sql:
        trace = stepstats.load(FIXTURES / "traces" / "kineto.json")
    result = stepstats.query(gpu_trace if "'kernel'" in sql else trace, sql)
    assert result["rows"] and not result["warnings"]
    assert all(any(row[name] is not None for row in result["rows"]) for name in result["columns"])


def test_sums_equal_those_of_top(trace):
    rows = answer("query", RECORDING, "SELECT op, sum(self_ns) AS ns FROM ops GROUP BY op")["rows"]
    right = {row["name"]: row["self_ns"] for row in stepstats.top(trace)["rows"]}
    assert {row["op"]: row["ns"] for row in rows} == right


@pytest.mark.parametrize("table", TABLES)
def test_every_table_comes_back_whole(table):
    result = answer("query", RECORDING, f"SELECT * FROM {table}", "--step", 2)
    assert result["columns"] == list(TABLES[table])
    assert result["rows"] == getattr(stepstats.load(RECORDING, step=2), table).to_dicts()


@pytest.mark.parametrize(
    "sql",
    ["", "SELEC 1", "SELECT * FROM opps", "SELECT x FROM ops", "SELECT op + 1, 'a\n FROM ops"],
)
def test_bad_sql_is_one_line_that_names_the_tables(sql):
    done = stepstats_process("query", RECORDING, sql)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "") and ", ".join(TABLES) in line


def test_a_statement_cannot_change_the_trace(trace):
    for sql in ("DROP TABLE ops", "TRUNCATE TABLE ops", "DELETE FROM ops"):
        stepstats.query(trace, sql)
    assert stepstats.query(trace, "SELECT count(*) AS n FROM ops")["rows"] == [{"n": 270}]


def test_every_value_is_valid_json():
    sql = """SELECT CAST('NaN' AS double) AS nan, CAST(step AS double) / 0 AS inf, 1.5 AS exact,
        ARRAY_AGG(CAST(-step AS double) / 0) AS nested, DATE '2020-01-02' AS day, x'0aff' AS raw
        FROM steps GROUP BY step LIMIT 1"""
    result = json.loads(output("query", RECORDING, sql, "--json"), parse_constant=pytest.fail)
    assert result["rows"] == [
        {
            "nan": None,
            "inf": None,
            "exact": 1.5,
            "nested": [None],
            "day": "2020-01-02",
            "raw": "0aff",
        }
    ]
    assert [warning.split()[1] for warning in result["warnings"]] == ["nan", "inf", "nested"]


@pytest.mark.parametrize("columns", ['op, op AS "\x1b[2J"', "*"])
def test_names_stay_text(tmp_path, columns):
    ops = {"op": ["[bold]x[/]\x1b[31m"], "device": "CPU:0", "start_ns": 0, "duration_ns": 1}
    stepstats.convert(make_trace("test", ops=pl.DataFrame(ops)), tmp_path / "x", to="chrome")
    text = output("query", tmp_path / "x", f"SELECT {columns} FROM ops")
    assert r"[bold]x[/]\x1b[31m" in text and "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80


def test_the_terminal_counts_rows():
    assert output("query", RECORDING, "SELECT op FROM ops WHERE id < 0").strip() == "0 rows."
    lines = output("query", RECORDING, "SELECT id FROM ops").splitlines()
    assert lines[-3].strip() == "199" and lines[-1].startswith("270 rows, not all shown")
