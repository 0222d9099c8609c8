"""The shortcuts for repeated values and for sorting, against Polars' plain ways."""

import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from stepstats.trace import distinct, intervals

VALUES = {
    pl.String(): [None, "", "a", "a name that is too long to be held inline"],
    pl.Int64(): [None, 0, -1, 7, 2**63 - 1, -(2**63)],
    pl.Boolean(): [None, True, False],
}


@pytest.mark.parametrize("seed", range(30))
def test_work_on_distinct_rows_equals_work_on_all(seed, monkeypatch):
    monkeypatch.setattr(distinct, "FEW_ROWS", [0, 10, 100][seed % 3])
    draw = random.Random(seed)
    count = draw.choice([0, 1, 50])
    rows = pl.DataFrame(
        pl.Series(name, draw.choices(draw.sample(values, draw.randint(1, 3)), k=count), dtype)
        for name, (dtype, values) in zip("abc", VALUES.items(), strict=True)
    )
    firsts, places = distinct.numbered(rows)
    assert_frame_equal(rows[firsts], rows.unique(maintain_order=True))
    assert_frame_equal(distinct.spread(rows[firsts], places), rows)
    columns = {"x": pl.when("c").then(pl.col("a").str.len_bytes()), "y": pl.col("b") // 2}
    assert_frame_equal(distinct.each(rows, **columns), rows.select(**columns))


@pytest.mark.parametrize("kinds", [3, 300, 30_000])
def test_rows_are_numbered_in_order_however_many_share_a_slot(kinds):
    draw = random.Random(kinds)
    values = [draw.getrandbits(60) for _ in range(kinds)]
    keys = [(draw.choice(values), draw.choice("ab")) for _ in range(20_000)]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    _, places = distinct.numbered(pl.DataFrame(keys, ["a", "b"], orient="row"))
    assert places.to_list() == [numbers[key] for key in keys]


@pytest.mark.parametrize("seed", range(12))
def test_extremes_and_unions_equal_those_of_plain_groups(seed, monkeypatch):
    monkeypatch.setattr(distinct, "FEW_ROWS", 1)
    draw = random.Random(seed)
    count, kinds = draw.choice([0, 1, 400, 400]), draw.choice([1, 3, 50])
    groups = draw.choices([*range(kinds), None], k=count)
    starts = draw.choices(range(300), k=count)
    ends = [start + draw.randrange(4) for start in starts]
    columns = {"group": groups, "start_ns": starts, "end_ns": ends}
    rows = pl.DataFrame(columns, dict.fromkeys(columns, pl.Int64))
    covered = {group: set() for group in groups}
    for group, start, end in rows.iter_rows():
        covered[group].update(range(start, end))
    unions = dict(intervals.union_ns(rows, ["group"]).iter_rows())
    assert unions == {group: len(times) for group, times in covered.items() if times}
    rows = rows.with_columns(pl.when(pl.col("end_ns") % 2 == 0).then("end_ns"))
    plain = rows.group_by("group").agg(pl.col("start_ns").min(), pl.col("end_ns").max())
    assert_frame_equal(
        distinct.extremes(rows, ["group"], ["start_ns"]), plain, check_row_order=False
    )


@pytest.mark.parametrize("seed", range(10))
def test_orders_equal_those_of_a_plain_sort(seed):
    draw = random.Random(seed)
    names = ["start_ns", "duration_ns", "group"]
    rows = pl.DataFrame({name: draw.choices(range(seed + 1), k=40) for name in names})
    plain = rows.with_row_index().sort("start_ns", -pl.col("duration_ns"), maintain_order=True)
    assert intervals.outer_first(rows).tolist() == plain["index"].to_list()
    turns = rows.select(pl.col("start_ns").rank("ordinal").over("group") - 1).to_series()
    assert intervals.turns(rows["start_ns"], rows["group"].to_numpy()).tolist() == turns.to_list()
