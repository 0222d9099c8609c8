"""Arithmetic on whole columns of time intervals and parent links."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from stepstats.trace import distinct

Ints = distinct.Ints

_CYCLE = "ops enclose each other in a cycle"
length_ns = (pl.col("end_ns") - pl.col("start_ns")).alias("length_ns")
# For rows in order of their starts: the latest end among all earlier rows.
reached_ns = pl.col("end_ns").cum_max().shift()


def merged(spans: pl.DataFrame, by: Sequence[str] = ()) -> pl.DataFrame:
    """Trim `start_ns` and `end_ns` so that no two rows of a group overlap, keeping their union."""
    spans = by_start(spans)
    start_ns = pl.max_horizontal("start_ns", *within(spans, by, reached_ns))
    return spans.with_columns(start_ns=start_ns).filter(pl.col("end_ns") > pl.col("start_ns"))


def within(rows: pl.DataFrame, by: Sequence[str], *values: pl.Expr) -> list[pl.Expr]:
    """As `value.over(by)` on `rows`. Most often there is just one group, which is much quicker."""
    groups = distinct.codes(rows.select(by)) if by else np.zeros(0)
    return [value.over(pl.Series(groups)) if groups.any() else value for value in values]


def by_start(spans: pl.DataFrame) -> pl.DataFrame:
    """In order of `start_ns`, and otherwise as they were."""
    start = spans["start_ns"]
    if start.is_sorted():
        return spans
    if start.has_nulls():
        return spans.sort("start_ns", maintain_order=True)
    # Events come nearly in order, which NumPy's sort makes use of.
    return spans[np.argsort(start.to_numpy(), kind="stable")]


def outer_first(spans: pl.DataFrame, length: str = "duration_ns") -> Ints:
    """The row numbers in order of `start_ns`, the longer first, and otherwise as they were."""
    start, duration = (spans[name].to_numpy() for name in ("start_ns", length))
    order = np.argsort(start, kind="stable")
    start = start[order]
    ties = np.flatnonzero(start[1:] == start[:-1])
    if (duration[order[ties]] < duration[order[ties + 1]]).any():
        is_tied = np.zeros(len(order), bool)
        is_tied[ties] = is_tied[ties + 1] = True
        rows = order[is_tied]
        order[is_tied] = rows[np.lexsort((-duration[rows], start[is_tied]))]
    return order


def turns(starts: pl.Series, groups: Ints) -> Ints:
    """For each row, how many of its group come before it in order of `starts`."""
    order = np.argsort(starts.to_numpy(), kind="stable")
    order = order[grouped(groups[order])]
    place, groups = np.arange(len(order)), groups[order]
    opens = np.append(False, groups[1:] != groups[:-1])[: len(order)]
    found = np.empty_like(order)
    found[order] = place - np.maximum.accumulate(place * opens)
    return found


def grouped(groups: Ints | distinct.Rows) -> Ints:
    """The row numbers, group after group."""
    # NumPy sorts narrow integers without comparing them.
    narrow = groups.max(initial=0) < 2**16
    return np.argsort(groups.astype(np.uint16) if narrow else groups, kind="stable")


def union_ns(spans: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """The length of the union of each group's intervals. A group that covers nothing is absent."""
    spans = spans.select(*by, "start_ns", "end_ns")
    spans = by_start(spans.drop_nulls(["start_ns", "end_ns"]))
    if spans.is_empty():
        return spans.select(*by, union_ns=pl.col("end_ns").cast(pl.Int64))
    firsts, places = distinct.numbered(spans.select(by))
    start, end, groups = spans["start_ns"].to_numpy(), spans["end_ns"].to_numpy(), places.to_numpy()
    if (groups[1:] < groups[:-1]).any():
        order = grouped(groups)
        start, end, groups = start[order], end[order], groups[order]
    openers = np.searchsorted(groups, np.arange(len(firsts), dtype=groups.dtype))
    before = np.roll(_reached(end, openers), 1)
    before[openers] = start[openers]
    lengths = np.maximum(end - np.maximum(start, before), 0)
    sums = pl.Series(np.add.reduceat(lengths, openers), dtype=pl.Int64)
    return spans.select(pl.col(by).gather(firsts), union_ns=sums).filter(pl.col("union_ns") > 0)


def overlap_ns(spans: pl.DataFrame, cover: pl.DataFrame, by: Sequence[str]) -> pl.Series:
    """For each of `spans`, how much of it the union of its group's `cover` overlaps."""
    covered = np.zeros(len(spans), np.int64)
    cover = merged(cover.select(*by, "start_ns", "end_ns"), by).drop_nulls()
    if spans.is_empty() or cover.is_empty():
        return pl.Series("through_ns", covered)
    groups = distinct.codes(pl.concat([spans.select(by), cover.select(by)]))
    own, others = groups[: len(spans)], groups[len(spans) :]
    rows, pieces = grouped(own), grouped(others)
    own, others = own[rows], others[pieces]
    start, end = (cover[name].to_numpy()[pieces] for name in ("start_ns", "end_ns"))
    # Nothing is covered before a time that is not known.
    times = [spans[name].fill_null(-(2**62)).to_numpy() for name in ("start_ns", "end_ns")]
    for group in others[np.append(True, others[1:] != others[:-1])]:
        mine, its = (slice(*np.searchsorted(one, [group, group + 1])) for one in (own, others))
        first, last = (_covered_before(at[rows[mine]], start[its], end[its]) for at in times)
        covered[rows[mine]] = last - first
    return pl.Series("through_ns", covered)


def _covered_before(times: Ints, start: Ints, end: Ints) -> Ints:
    """For intervals that are in order and apart."""
    latest = np.searchsorted(start, times, side="right") - 1
    covered = np.cumsum(end - start)[latest] - np.maximum(end[latest] - times, 0)
    return np.where(latest < 0, 0, covered)


def nest(spans: pl.DataFrame, by: Sequence[str]) -> pl.Series:
    """For each row, the number of the innermost row of its group that encloses it, or null.

    Of two equal intervals the earlier row is the outer one.
    """
    row, groups = outer_first(spans), distinct.codes(spans.select(by))
    parent = np.arange(-1, len(row) - 1)
    if groups.any():
        row = row[grouped(groups[row])]
        groups = groups[row]
        parent[1:][groups[1:] != groups[:-1]] = -1
    start = spans["start_ns"].to_numpy()[row]
    end = start + spans["duration_ns"].to_numpy()[row]
    # An instant at the very end of an interval lies outside it.
    needed_end = np.maximum(end, start + 1)
    # Most rows lie in nothing, which is quick to tell and slow to find out as below.
    parent[1:][needed_end[1:] > _reached(end, np.flatnonzero(parent < 0))[:-1]] = -1
    # The first guess at a row's parent is the row before it. If that ends too early to enclose
    # the row, the next guess is its own guess, since all the rows between end earlier still.
    open_rows = np.flatnonzero(parent >= 0)
    while len(open_rows):
        open_rows = open_rows[end[parent[open_rows]] < needed_end[open_rows]]
        parent[open_rows] = parent[parent[open_rows]]
        open_rows = open_rows[parent[open_rows] >= 0]
    result = np.empty_like(parent)
    result[row] = np.where(parent >= 0, row[parent], -1)
    return as_links(result).alias("parent")


def _reached(end: Ints, openers: Ints) -> Ints:
    """For rows in groups that begin at `openers`, the latest end so far in each one's group."""
    if len(openers) <= len(end) // 100 + 1:
        return np.concatenate([np.maximum.accumulate(part) for part in np.split(end, openers[1:])])
    groups = np.repeat(np.arange(len(openers)), np.diff(openers, append=len(end)))
    rows = pl.DataFrame({"end": end, "group": groups})
    return rows.select(pl.col("end").cum_max().over("group")).to_series().to_numpy()


def enclosing(times: pl.DataFrame, spans: pl.DataFrame, by: Sequence[str]) -> pl.Series:
    """For each `time_ns`, the `id` of the innermost of its group's spans that holds it."""
    if spans.is_empty():
        return spans["id"].clear(len(times))
    columns = [*by, "start_ns", "duration_ns"]
    # A time's own row has no length, so it encloses nothing, and holds up nothing after it.
    instants = times.select(*by, start_ns="time_ns", duration_ns=pl.lit(0, pl.Int64))
    parent = nest(pl.concat([spans.select(columns), instants]), by)[len(spans) :]
    return spans["id"].gather(parent)


def by_row(rows: pl.Series, values: pl.Series, count: int) -> pl.Series:
    """A column of `count` integers, with `values` at those `rows` and zero elsewhere."""
    return pl.zeros(count, pl.Int64, eager=True).scatter(rows, values).alias(values.name)


def new_rows(kept: pl.Series) -> pl.Series:
    """Each row's number once only those that are `kept` remain. Null for the others."""
    return pl.select(pl.when(kept).then(kept.cast(pl.Int64).cum_sum() - 1)).to_series()


def as_links(rows: Ints) -> pl.Series:
    """Row numbers with -1 for none, as a column with nulls."""
    links = pl.Series(rows, dtype=pl.Int64)
    return links.set(links == -1, None)


def as_rows(links: pl.Series) -> Ints:
    return links.fill_null(-1).cast(pl.Int64).to_numpy(writable=True)


def nearest(parent: pl.Series, marked: pl.Series) -> pl.Series:
    """For each row, the closest marked row among itself and its ancestors, or null."""
    if not marked.any():
        return pl.repeat(None, len(parent), dtype=pl.Int64, eager=True).alias("")
    is_marked = np.append(marked.fill_null(False).to_numpy(), True)  # Row -1 ends every search.
    found, own = as_rows(parent), np.flatnonzero(is_marked[:-1])
    found[own] = own
    open_rows = np.flatnonzero(~is_marked.take(found))
    # Each round doubles the distance covered, so only a cycle can outlast these.
    for _ in range(64):
        if not len(open_rows):
            return as_links(found)
        found[open_rows] = further = found.take(found.take(open_rows))
        open_rows = open_rows[~is_marked.take(further)]
    raise ValueError(_CYCLE)


def refuse_cycles(parent: pl.Series) -> None:
    """Parents mostly come before their children, which rules a cycle out."""
    if not (parent < pl.int_range(len(parent), eager=True)).all():
        if not parent.has_nulls():
            raise ValueError(_CYCLE)
        nearest(parent, parent.is_null())


def inherit(parent: pl.Series, values: pl.Series) -> pl.Series:
    """Fill each null with the value of the closest ancestor that has one."""
    return values.gather(nearest(parent, values.is_not_null()))


def has_ancestor(parent: pl.Series, marked: pl.Series) -> pl.Series:
    return nearest(parent, marked).is_not_null().gather(parent).fill_null(False)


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
