"""The names of deeply nested modules are stored once each, and come back whole."""

import polars as pl
import pytest

import stepstats
from stepstats.formats.runmetadata import long_names
from stepstats.messages._schema.details_pb2 import Details
from stepstats.messages._schema.frame_pb2 import RunMetadataFrame
from stepstats.trace.making import make_trace


def nested(depth):
    """Each module runs one op of 10 ns, and has one parameter."""
    names = [".".join(["schicht_ä"] * level) for level in range(1, depth + 1)]
    rows = pl.DataFrame({"module": names}).with_columns(device=pl.lit("CPU:0"))
    ops = rows.with_columns(
        node=pl.format("mm-{}", pl.int_range(depth)),
        op=pl.lit("mm"),
        gap_module=pl.col("module").shift(),
        start_ns=pl.int_range(depth) * 10,
        duration_ns=10,
    )
    weights = rows.with_columns(allocator=pl.lit("cpu"), bytes=4, label=pl.col("module") + ".w")
    return make_trace("", ops=ops, allocations=weights)


def saved(trace, path):
    stepstats.convert(trace, path, to="pb")
    return Details.FromString(RunMetadataFrame.FromString(path.read_bytes()).details)


def test_files_grow_linearly_with_depth(tmp_path):
    for depth in (250, 1000):
        saved(nested(depth), tmp_path / f"{depth}.pb")
    assert (tmp_path / "1000.pb").stat().st_size < 4.2 * (tmp_path / "250.pb").stat().st_size
    trace, loaded = nested(1000), stepstats.load(tmp_path / "1000.pb")
    assert loaded.ops.equals(trace.ops)
    assert loaded.allocations.equals(trace.allocations)


def test_an_older_reader_sees_distinct_names_that_agree_between_files(tmp_path):
    shallow, deep = (saved(nested(depth), tmp_path / f"{depth}.pb") for depth in (50, 100))
    names = [op.module for op in deep.ops]
    assert len(set(names)) == 100
    assert max(map(len, names)) <= 200
    assert [op.module for op in shallow.ops] == names[:50]
    assert not saved(nested(19), tmp_path / "short.pb").long_names


@pytest.mark.parametrize("rows", [[("a", 0, "xy"), ("b", 3, "z")], [("a", 0, "x"), ("a", 0, "y")]])
def test_damaged_names_are_refused(rows):
    stored = pl.DataFrame(rows, ["abbreviation", "shared_characters", "rest"], orient="row")
    with pytest.raises(ValueError, match="long name"):
        long_names.restored({}, stored)


def test_each_module_counts_all_below_it():
    rows = stepstats.top(nested(1000), "module")["rows"]
    assert [(row["total_ns"], row["self_ns"]) for row in rows] == [
        (10 * below, 10) for below in range(1000, 0, -1)
    ]
