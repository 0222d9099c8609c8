"""Traces and answers in a notebook."""

import copy
import inspect
import json
import pickle
import typing
from dataclasses import replace
from html.parser import HTMLParser
from importlib import import_module
from types import SimpleNamespace

import polars as pl
import pytest
from helpers import FIXTURES, answer, output

import stepstats
from stepstats.trace.making import make_trace

RECORDING = FIXTURES / "recording-v1"
ANALYSES = [name for name, home in stepstats._HOMES.items() if home.startswith("analysis.")]
HOSTILE = "<img/src=x>&amp;</pre>"
SQL = "SELECT op, module FROM ops ORDER BY id LIMIT 3"
# What follows the trace, in Python and on the command line.
EXTRA = {"whatif": ([{"*": 2}], ["--speedup", "*=2"]), "query": ([SQL], [SQL])}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def trace():
    return stepstats.load(RECORDING)


def doubled(trace):
    factor = pl.when(pl.col("category") == "activation").then(2).otherwise(1)
    return replace(trace, allocations=trace.allocations.with_columns(pl.col("bytes") * factor))


def ask(name, trace):
    if name == "fit":
        return stepstats.fit({1: trace, 2: doubled(trace)}, at=4)
    if name == "diff":
        return stepstats.diff(trace, doubled(trace))
    return getattr(stepstats, name)(trace, *EXTRA.get(name, [[]])[0])


@pytest.mark.parametrize("name", ANALYSES)
def test_an_answer_is_the_commands_plain_data_and_looks_like_its_output(tmp_path, trace, name):
    stepstats.convert(doubled(trace), larger := tmp_path / "x", to="pb")
    arguments = {"fit": [f"1={RECORDING}", f"2={larger}", "--at", 4], "diff": [RECORDING, larger]}
    arguments = arguments.get(name, [RECORDING, *EXTRA.get(name, [[], []])[1]])
    result = ask(name, trace)
    assert isinstance(result, dict) and result == answer(name, *arguments)
    assert json.dumps(result) == json.dumps(dict(result)) and str(result) == str(dict(result))
    assert b"stepstats.views" not in pickle.dumps(result)
    for twin in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert type(twin) is dict and twin == result
    first_words = output(name, *arguments).split()[:6]
    assert Page(result._repr_html_()).text.split()[:6] == first_words


@pytest.mark.parametrize("name", [*ANALYSES, "Trace"])
def test_names_stay_text(trace, name):
    def spoiled(rows, *columns):
        return rows.with_columns(pl.col(columns) + HOSTILE)

    trace = replace(
        trace,
        warnings=(HOSTILE,),
        ops=spoiled(trace.ops, "node", "op", "module", "line"),
        allocations=spoiled(trace.allocations, "label", "module", "line"),
    )
    page = Page((trace if name == "Trace" else ask(name, trace))._repr_html_())
    assert HOSTILE in page.text
    assert page.tags <= {"pre", "span", "p", "b", "code", "table", "tr", "th", "td"}


def test_a_trace_shows_its_tables(trace):
    text = Page(trace._repr_html_()).text
    assert "2 steps" in text and "ops270id, rank" in text and "requested_bytes" not in text


@pytest.mark.parametrize("sql", [None, "SELECT op FROM ops", "SELECT * FROM ops"])
def test_a_large_answer_shows_little_and_keeps_all(sql):
    ops = pl.select(start_ns=pl.int_range(5000), duration_ns=1, device=pl.lit("CPU:0"))
    trace = make_trace("test", ops=ops.with_columns(op=pl.format("op{}", "start_ns")))
    result = stepstats.query(trace, sql) if sql else stepstats.top(trace)
    printed = []
    result._repr_pretty_(SimpleNamespace(text=printed.append), False)
    assert "op0" in printed[0] and "in the result" in printed[0]
    assert len(repr(result)) < 2000 and len(result._repr_html_()) < 20_000
    assert len(result["rows"]) == 5000


@pytest.mark.parametrize("name", ANALYSES)
def test_a_public_function_is_its_own_self(name):
    public = getattr(stepstats, name)
    inner = getattr(import_module(f"stepstats.{stepstats._HOMES[name]}"), name)
    assert inspect.signature(public) == inspect.signature(inner)
    assert typing.get_type_hints(public) == typing.get_type_hints(inner)
    assert (public.__name__, public.__doc__) == (name, inner.__doc__)
    assert pickle.loads(pickle.dumps(public)) is public
