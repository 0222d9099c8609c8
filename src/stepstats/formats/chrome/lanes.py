"""Rows for a timeline viewer, which needs any two slices of a row to be nested or apart."""

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.schema import end_ns


def placed(slices: pl.DataFrame, first_tid: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """`slices`, each with the `tid` of its row, and the `pid`, `tid` and `name` of each row."""
    key = ["pid", "lane", "row"]
    slices = slices.with_columns(row=_rows(slices))
    lane, row = pl.col("lane"), pl.col("row")
    name = (
        pl.when(lane.is_null())
        .then(pl.format("no known thread, row {}", row))
        .when(row > 0)
        .then(pl.format("{}, overlap {}", lane, row))
        .otherwise(lane)
    )
    # By length first, so that stream 9 comes before stream 10.
    threads = slices.select(key).unique().sort("pid", lane.str.len_bytes(), "lane", "row")
    threads = threads.with_row_index("tid", first_tid)
    slices = slices.join(threads, on=key, nulls_equal=True, maintain_order="left")
    return slices, threads.select("pid", "tid", name=name)


def _rows(slices: pl.DataFrame) -> pl.Series:
    """0 for a slice that fits on its own lane, and otherwise the number of an extra row."""
    spans = slices.select(
        "parent",
        "start_ns",
        "duration_ns",
        end_ns,
        unknown=pl.col("lane").is_null(),
        group=pl.col("pid").cast(pl.Int64) * (len(slices) + 1)
        + pl.col("lane").rank("dense").fill_null(0),
    ).with_row_index("at")
    outer = intervals.nest(spans, ["group"])
    spans = spans.with_columns(outer=outer)
    siblings = spans.sort("group", "outer", "start_ns", -pl.col("duration_ns"), "at")
    follows = (pl.col("group") == pl.col("group").shift()) & pl.col("outer").eq_missing(
        pl.col("outer").shift()
    )
    crosses = follows & (pl.col("end_ns").shift() > pl.col("start_ns"))
    # With no thread to go by, one op may lie within another by chance.
    unrelated = pl.col("unknown") & (pl.col("outer") != pl.col("parent")).fill_null(True)
    moves = siblings.select("at", moves=(crosses | unrelated).fill_null(False)).sort("at")["moves"]
    movers = spans.filter(moves)
    rows = pl.zeros(len(spans), pl.Int64, eager=True).scatter(movers["at"], _packed(movers))
    # A slice that moves takes along those inside it.
    return rows.gather(intervals.nearest(outer, moves)).fill_null(0)


def _packed(spans: pl.DataFrame) -> pl.Series:
    """A row for each span, counted from 1, with no more rows than a group has spans at once.

    A span that makes n open at once takes the row of the last one whose end left n - 1.
    """
    spans = spans.with_row_index("span")
    after_start = pl.max_horizontal("end_ns", pl.col("start_ns") + 1)
    events = pl.concat(
        [
            spans.select("span", "group", time_ns=after_start, change=-1),
            spans.select("span", "group", time_ns="start_ns", change=1),
        ]
    ).sort("group", "time_ns", "change", "span")
    change = pl.col("change")
    starts = (
        events.with_columns(level=(change.cum_sum() + (change < 0)).cast(pl.Int64))
        .with_columns(follows=pl.col("span").shift().over("group", "level"))
        .filter(change > 0)
        .sort("span")
    )
    return starts["level"].gather(intervals.nearest(starts["follows"], starts["follows"].is_null()))
