"""Arithmetic on whole columns of time intervals and parent links."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

Ints = NDArray[np.int64]

length_ns = (pl.col("end_ns") - pl.col("start_ns")).alias("length_ns")
# For rows in order of their starts: the latest end among all earlier rows.
reached_ns = pl.col("end_ns").cum_max().shift()


def merged(spans: pl.DataFrame, by: Sequence[str] = ()) -> pl.DataFrame:
    """Trim `start_ns` and `end_ns` so that no two rows of a group overlap, keeping their union."""
    reached = reached_ns.over(by) if by else reached_ns
    return (
        spans.sort("start_ns")
        .with_columns(start_ns=pl.max_horizontal("start_ns", reached))
        .filter(pl.col("end_ns") > pl.col("start_ns"))
    )


def union_ns(spans: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """The length of the union of each group's intervals. A group that covers nothing is absent."""
    apart = merged(spans.select(*by, "start_ns", "end_ns"), by)
    return apart.group_by(by).agg(union_ns=length_ns.sum())


def overlap_ns(spans: pl.DataFrame, cover: pl.DataFrame, by: Sequence[str]) -> pl.Series:
    """For each of `spans`, how much of it the union of its group's `cover` overlaps."""
    cover = merged(cover.select(*by, "start_ns", "end_ns"), by)
    cover = cover.with_columns(through_ns=length_ns.cum_sum().over(by)).sort("start_ns")

    def covered_before(name: str) -> pl.Series:
        times = spans.select(*by, time_ns=name).with_row_index("row").sort("time_ns")
        found = times.join_asof(
            cover, left_on="time_ns", right_on="start_ns", by=by, check_sortedness=False
        ).sort("row")
        still_to_come = (found["end_ns"] - found["time_ns"]).clip(lower_bound=0)
        return (found["through_ns"] - still_to_come).fill_null(0)

    return covered_before("end_ns") - covered_before("start_ns")


def nest(spans: pl.DataFrame, by: Sequence[str]) -> pl.Series:
    """For each row, the number of the innermost row of its group that encloses it, or null.

    Of two equal intervals the earlier row is the outer one.
    """
    ordered = (
        spans.select(*by, "start_ns", "duration_ns")
        .with_row_index("row")
        .sort(*by, "start_ns", -pl.col("duration_ns"), "row")
    )
    row = ordered["row"].to_numpy()
    start = ordered["start_ns"].to_numpy()
    end = start + ordered["duration_ns"].to_numpy()
    # An instant at the very end of an interval lies outside it.
    needed_end = np.maximum(end, start + 1)
    opens_group = ordered.select(
        pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in by)
    ).to_series()
    parent = np.where(opens_group.to_numpy(), -1, np.arange(len(row)) - 1)
    # The first guess at a row's parent is the row before it. If that ends too early to enclose
    # the row, the next guess is its own guess, since all the rows between end earlier still.
    open_rows = np.flatnonzero(parent >= 0)
    while len(open_rows):
        open_rows = open_rows[end[parent[open_rows]] < needed_end[open_rows]]
        parent[open_rows] = parent[parent[open_rows]]
        open_rows = open_rows[parent[open_rows] >= 0]
    result = np.empty_like(parent)
    result[row] = np.where(parent >= 0, row[parent].astype(np.int64), -1)
    return as_links(result).alias("parent")


def enclosing(times: pl.DataFrame, spans: pl.DataFrame, by: Sequence[str]) -> pl.Series:
    """For each `time_ns`, the `id` of the innermost of its group's spans that holds it."""
    columns = [*by, "start_ns", "duration_ns"]
    # A time's own row has no length, so it encloses nothing, and holds up nothing after it.
    instants = times.select(*by, start_ns="time_ns", duration_ns=pl.lit(0, pl.Int64))
    parent = nest(pl.concat([spans.select(columns), instants]), by)[len(spans) :]
    return spans["id"].gather(parent)


def by_row(rows: pl.Series, values: pl.Series, count: int) -> pl.Series:
    """A column of `count` integers, with `values` at those `rows` and zero elsewhere."""
    return pl.zeros(count, pl.Int64, eager=True).scatter(rows, values).alias(values.name)


def as_links(rows: Ints) -> pl.Series:
    """Row numbers with -1 for none, as a column with nulls."""
    return pl.Series(rows, dtype=pl.Int64).replace(-1, None)


def as_rows(links: pl.Series) -> Ints:
    return links.fill_null(-1).cast(pl.Int64).to_numpy(writable=True)


def nearest(parent: pl.Series, marked: pl.Series) -> pl.Series:
    """For each row, the closest marked row among itself and its ancestors, or null."""
    is_marked = np.append(marked.fill_null(False).to_numpy(), True)  # Row -1 ends every search.
    found = np.where(is_marked[:-1], np.arange(len(parent)), as_rows(parent))
    open_rows = np.flatnonzero(~is_marked[found])
    # Each round doubles the distance covered, so only a cycle can outlast these.
    for _ in range(64):
        if not len(open_rows):
            return as_links(found)
        found[open_rows] = found[found[open_rows]]
        open_rows = open_rows[~is_marked[found[open_rows]]]
    raise ValueError("ops enclose each other in a cycle")


def inherit(parent: pl.Series, values: pl.Series) -> pl.Series:
    """Fill each null with the value of the closest ancestor that has one."""
    return values.gather(nearest(parent, values.is_not_null()))


def has_ancestor(parent: pl.Series, marked: pl.Series) -> pl.Series:
    return nearest(parent, marked).gather(parent).is_not_null()


def outermost(parent: pl.Series, marked: pl.Series) -> pl.Series:
    """For each row, the farthest marked row among itself and its ancestors, or null."""
    return nearest(parent, marked & ~has_ancestor(parent, marked))


def subtree_sums(parent: pl.Series, values: pl.DataFrame) -> pl.DataFrame:
    """Each row's integers plus those of all its descendants. Null where they are all null."""
    own = values.select(pl.all().fill_null(0), pl.all().is_not_null().name.suffix(" known"))
    sums, up = own.cast(pl.Int64).to_numpy(writable=True), as_rows(parent)
    # Each round doubles the levels that a sum covers.
    while len(rows := np.flatnonzero(up >= 0)):
        np.add.at(sums, up[rows], sums[rows])
        up[rows] = up[up[rows]]
    return pl.DataFrame(sums, schema=own.columns, orient="row").select(
        pl.when(pl.col(f"{name} known") > 0).then(name) for name in values.columns
    )


def repeats_ancestor(parent: pl.Series, keys: pl.Series) -> pl.Series:
    """Whether some ancestor of each row has the same key."""
    key, up = as_rows(keys.rank("dense")), as_rows(parent)
    repeats = np.zeros(len(up), bool)
    rows = np.flatnonzero(up >= 0)
    ancestors = up[rows]
    while len(rows):
        repeats[rows] = key[rows] == key[ancestors]
        ancestors = up[ancestors]
        go_on = (ancestors >= 0) & ~repeats[rows]
        rows, ancestors = rows[go_on], ancestors[go_on]
    return pl.Series(repeats)
