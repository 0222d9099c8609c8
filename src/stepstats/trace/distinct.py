"""Work that is done once for each distinct value. A model has few names, however much it runs."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Rows = NDArray[np.uint32]
# Integers that span no more than this are their own codes.
_NARROW = 2**16
# With fewer rows than this, the cost of each call of Polars is more than that of the work.
FEW_ROWS = 2000
# It is odd, so multiplying by it keeps keys distinct, and it stirs their low bits into the high.
_MIXER = np.int64(0x1E3779B97F4A7C15)


def codes(rows: pl.DataFrame) -> Ints:
    """For each row a number from 0 up, which exactly the rows with the same values share."""
    keys, count = _keys(rows)
    return keys if count else numbered_keys(keys)[1].astype(np.int64)


def numbered(rows: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
    """The first row of each distinct kind, and for each row the place of its kind among those."""
    keys, count = _keys(rows)
    firsts, places = _by_table(keys, count) if count and count <= len(keys) else numbered_keys(keys)
    return pl.Series(firsts), pl.Series(places)


def numbered_keys(keys: Ints) -> tuple[Rows, Rows]:
    """As `numbered`, for one array."""
    first = np.uint32(max(len(keys) - 1, 0)) - _last_alike(keys[::-1])[::-1]
    places = np.arange(len(keys), dtype=np.uint32)
    firsts = places[first == places]
    places[firsts] = np.arange(len(firsts), dtype=np.uint32)
    return firsts, places.take(first)


def rows_of(rows: pl.DataFrame) -> pl.DataFrame:
    """As `rows.unique(maintain_order=True)`."""
    return rows[numbered(rows)[0]]


def sums(rows: pl.DataFrame, places: pl.Series) -> pl.DataFrame:
    """Columns of integers, summed for each of the `places` from `numbered`. A null counts as 0."""
    at = places.to_numpy().astype(np.int64)
    totals = {name: np.zeros(at.max(initial=-1) + 1, np.int64) for name in rows.columns}
    for name, total in totals.items():
        np.add.at(total, at, rows[name].fill_null(0).to_numpy())
    return pl.DataFrame(totals)


def extremes(rows: pl.DataFrame, by: Sequence[str], least: Sequence[str] = ()) -> pl.DataFrame:
    """For each group, the largest of every other column of integers, or of those named the `least`.

    A step's ops mostly lie together, and each run of them is first brought down to one row.
    """
    names = [name for name in rows.columns if name not in by]
    if len(rows) >= FEW_ROWS:
        starts = np.flatnonzero(np.diff(codes(rows.select(by)), prepend=-1))

        def of_runs(name: str) -> pl.Series:
            ufunc, none = (np.minimum, 2**63 - 1) if name in least else (np.maximum, -(2**63))
            found = pl.Series(name, ufunc.reduceat(rows[name].fill_null(none).to_numpy(), starts))
            return found.set(found == none, None)

        rows = rows.select(pl.col(by).gather(starts), *map(of_runs, names))
    columns = (pl.col(name).min() if name in least else pl.col(name).max() for name in names)
    return rows.group_by(by).agg(columns)


def each(rows: pl.DataFrame, **columns: pl.Expr) -> pl.DataFrame:
    """As `rows.select`, for expressions whose value in a row depends on that row alone."""
    if len(rows) < FEW_ROWS:
        return rows.select(**columns)
    used = {name for column in columns.values() for name in column.meta.root_names()}
    rows = rows.select(sorted(used))
    firsts, places = numbered(rows)
    return spread(rows[firsts].select(**columns), places)


def where(rows: pl.DataFrame, condition: pl.Expr) -> pl.DataFrame:
    """As `rows.filter`, for such an expression."""
    wanted = each(rows, wanted=condition.fill_null(False))["wanted"]
    return rows if wanted.all() else rows.filter(wanted)


def spread(rows: pl.DataFrame, places: pl.Series) -> pl.DataFrame:
    """As `rows[places]`, but a column with one value throughout takes no memory."""
    if len(places) < FEW_ROWS:
        return rows[places]

    def column(values: pl.Series) -> pl.Expr | pl.Series:
        is_plain = values.dtype in (pl.String, pl.Int64, pl.Boolean)
        if not values.count() or (is_plain and values.n_unique() == 1):
            return pl.lit(values[0] if values.count() else None, values.dtype).alias(values.name)
        return values.gather(places)

    return places.to_frame("_").with_columns(map(column, rows)).drop("_")


def beside(rows: pl.DataFrame, few: pl.DataFrame, places: pl.Series) -> pl.DataFrame:
    """`rows`, with the columns of the row of `few` at each one's place."""
    # `hstack` would write out the columns that have one value.
    return pl.concat([rows, spread(few, places)], how="horizontal")


def _keys(rows: pl.DataFrame) -> tuple[Ints, int | None]:
    """A key for each row, and the count that they stay below. Hashes have no such count."""
    if rows.is_empty():
        return np.zeros(rows.height, np.int64), 1
    keys: Ints | None = None
    count, hashed = 1, []
    for name, dtype in rows.schema.items():
        if _is_constant(rows, name):
            continue
        own = _narrow(rows[name]) if dtype == pl.Boolean or dtype.is_integer() else None
        if own is None or count * own[1] >= 2**62:
            hashed.append(name)
        else:
            keys = own[0] if keys is None else keys * own[1] + own[0]
            count *= own[1]
    if not hashed:
        return np.zeros(rows.height, np.int64) if keys is None else keys, count
    for name in hashed:
        hashes = rows[name].hash().to_numpy().view(np.int64)
        keys = hashes if keys is None else keys * _MIXER + hashes
    assert keys is not None
    return keys, None


def _is_constant(rows: pl.DataFrame, name: str) -> bool:
    """Polars holds some columns as one value, and taking one out of its table writes it out."""
    if len(rows) < FEW_ROWS:
        return rows[name].n_unique() == 1
    column = pl.col(name)
    is_same = column.eq_missing(column.first()).all()
    parts = (rows.head(FEW_ROWS), rows)
    return all(part.select(is_same).item() for part in parts)


def _narrow(column: pl.Series) -> tuple[Ints, int] | None:
    least, most = (int(value) for value in (column.min(), column.max()))  # type: ignore[arg-type]
    if most - least >= _NARROW or most >= 2**63 - 1:
        return None
    values = column.cast(pl.Int64).fill_null(most + 1).to_numpy()
    return values - least if least else values, most - least + 1 + column.has_nulls()


def _by_table(keys: Ints, count: int) -> tuple[Rows, Rows]:
    """For keys from 0 up to a small `count`, each of which is then its own slot."""
    if count == 1:
        return np.zeros(1, np.uint32), np.zeros(len(keys), np.uint32)
    # Only the first of a run of equal keys can be the first of all.
    rows = np.append(0, np.flatnonzero(keys[1:] != keys[:-1]) + 1)[::-1].astype(np.uint32)
    table = np.full(count, len(keys), np.uint32)
    table[keys.take(rows)] = rows
    firsts = np.sort(table[table < len(keys)])
    table[keys.take(firsts)] = np.arange(len(firsts), dtype=np.uint32)
    return firsts, table.take(keys)


def _last_alike(keys: Ints) -> Rows:
    """For each key, the last row that has it. This is a hash table, filled by whole columns."""
    bits = len(keys).bit_length() + 1
    keys = keys * _MIXER
    slots = (keys.view(np.uint64) >> np.uint64(64 - bits)).view(np.int64)
    table = np.empty(1 << bits, np.uint32)
    # Of several writes to one slot, the last stays. Keys that lose theirs try again in a new table.
    table[slots] = np.arange(len(keys), dtype=np.uint32)
    last = table.take(slots)
    if len(lost := np.flatnonzero(keys.take(last) != keys)):
        last[lost] = lost[_last_alike(keys[lost])]
    return last
