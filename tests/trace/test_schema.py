"""A column is declared in schema.py. Whatever else lists the columns must agree with it."""

import re

import polars as pl
import pytest
from google.protobuf.descriptor import FieldDescriptor
from helpers import ROOT
from polars.testing import assert_frame_equal

import stepstats
from stepstats.messages._schema.details_pb2 import Details
from stepstats.trace.making import make_trace
from stepstats.trace.model import Trace, tables_of
from stepstats.trace.schema import REFERENCES, TABLES, Flag, Int, Text

# What a row of Details leaves out. An id is the row's position, and a file holds one rank. An op's
# name and times are in step_stats, and its self time and class are worked out on loading.
NOT_STORED = {"ops": {"node", "start_ns", "duration_ns", "self_ns", "kernel_class"}}
# What it has besides: the op's place in step_stats, and a null for a list.
NOT_COLUMNS = {"record", "shape_unknown"}
TYPES = {
    FieldDescriptor.TYPE_INT64: Int,
    FieldDescriptor.TYPE_STRING: Text,
    FieldDescriptor.TYPE_BOOL: Flag,
    FieldDescriptor.TYPE_DOUBLE: pl.Float64(),
}


def test_a_trace_has_every_table():
    assert set(Trace.__annotations__) - {"format", "warnings", "_logs"} == set(TABLES)


@pytest.mark.parametrize("table", TABLES)
def test_details_proto_has_a_field_for_each_column(table):
    fields = Details.DESCRIPTOR.fields_by_name[table].message_type.fields
    left_out = {"id", "rank", *NOT_STORED.get(table, ())}
    assert {f.name: TYPES[f.type] for f in fields if f.name not in NOT_COLUMNS} == {
        name: dtype.inner if isinstance(dtype, pl.List) else dtype
        for name, dtype in TABLES[table].items()
        if name not in left_out
    }


def test_the_manual_describes_each_column():
    page = (ROOT / "docs" / "tables.md").read_text()
    described = {}
    for name, text in re.findall(r"^## ([a-z]+)\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        rows = text.partition("| Column | Meaning |\n")[2].partition("\n\n")[0]
        first_cells = " ".join(re.findall(r"^\|([^|]*)\|", rows, re.M))
        described[name] = sorted(re.findall(r"`(\w+)`", first_cells))
    assert described == {table: sorted(columns) for table, columns in TABLES.items()}


@pytest.mark.parametrize("to", ["pb", "chrome"])
def test_a_value_in_every_column_survives(tmp_path, to):
    special = {"kind": "kernel", "device": "GPU:0", "rank": 3, "step": 4, "op": "gemm"}
    special |= dict.fromkeys(REFERENCES, 0) | {"kernel_class": "matrix product"}

    def row(columns):
        usual = {Text: "text", Flag: True, pl.Float64(): 0.5, pl.List(Int): [2, 3]}
        values = {
            name: usual.get(dtype, at + 1) for at, (name, dtype) in enumerate(columns.items())
        }
        return {name: special.get(name, value) for name, value in values.items()}

    rows = {table: [row(columns)] for table, columns in TABLES.items()}
    # An op cannot be its own parent, and only a kernel that is a collective has that table's row.
    collective = {"kind": "collective", "kernel_class": "communication"}
    rows["ops"] = [rows["ops"][0] | collective | {"parent": None}, rows["ops"][0]]
    trace = make_trace("", **{table: pl.DataFrame(rows[table], TABLES[table]) for table in TABLES})
    stepstats.convert(trace, tmp_path / "out", to=to)
    for table, stored in tables_of(stepstats.load(tmp_path / "out")).items():
        assert_frame_equal(stored, getattr(trace, table))
        assert all(column.count() for column in stored)
