"""An XSpace as flat tables, with every id resolved to its name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from stepstats.formats.codecs import columns
from stepstats.messages._schema.xspace_pb2 import XSpace
from stepstats.trace import distinct, intervals

_VALUES = ["integer", "number", "text"]


@dataclass(frozen=True, eq=False)
class Planes:
    """A stat's value is in one of `integer`, `number` and `text`; one that is bytes is in none."""

    # plane, line, line_id.
    lines: pl.DataFrame
    # name, display_name.
    kinds: pl.DataFrame
    # For each event, of_line and of_kind, which are rows of those, start_ns and duration_ns.
    # start_ns is on the epoch, unless the file counts from a start that it does not state.
    spans: pl.DataFrame
    # event (a row of `spans`), name, integer, number, text. An event's own stat comes after its
    # metadata's.
    stats: pl.DataFrame
    # plane, name, integer, number, text.
    plane_stats: pl.DataFrame
    # The errors and warnings that the profiler left in the file.
    warnings: tuple[str, ...]

    @cached_property
    def events(self) -> pl.DataFrame:
        """`spans`, with the columns of each one's line and kind."""
        rows = distinct.beside(
            self.spans["start_ns", "duration_ns"], self.lines, self.spans["of_line"]
        )
        return distinct.beside(rows, self.kinds, self.spans["of_kind"])

    def outer_first(self) -> "Planes":
        """With the events in order of their starts, and not line after line."""
        order = intervals.outer_first(self.spans)
        places = np.empty(len(order), np.uint32)
        places[order] = np.arange(len(order), dtype=np.uint32)
        stats = self.stats.with_columns(event=places[self.stats["event"].to_numpy()])
        return replace(self, spans=self.spans[order], stats=stats)

    def with_stats(self, *names: str) -> pl.DataFrame:
        """`events` with a column per stat, null where an event lacks it.

        A column is text if any of its values is, else a float if any is, else an integer. One
        that no event has is of type Null, and casts to anything.
        """
        present = set(self.stats["name"].unique())
        return self.events.with_columns(
            self._column(name) if name in present else pl.lit(None).alias(name) for name in names
        )

    def _column(self, name: str) -> pl.Series | pl.Expr:
        rows = self.stats.filter(pl.col("name") == name)
        used = [column for column in _VALUES if rows[column].count()]
        if not used:
            return pl.lit(None).alias(name)
        values = rows.select(pl.coalesce(pl.col(used).cast(rows.schema[used[-1]]))).to_series()
        # Of several writes to one place, the last stays.
        places = np.full(len(self.spans), -1, np.int32)
        places[rows["event"].to_numpy()] = np.arange(len(rows), dtype=np.int32)
        return values.gather(pl.Series(places).cast(pl.UInt32, strict=False)).alias(name)


def decode(
    payload: bytes, wanted: Sequence[str] | None = None, is_read: pl.Expr | None = None
) -> Planes:
    """Raises ValueError on a malformed file. Events that are totals, with no time, are left out.

    `wanted` names the events' stats that must be kept, and `is_read` tells from `kinds` which
    events must. By default all are.
    """
    space = columns.decode(XSpace, [payload])
    planes = columns.flatten(space.select("planes"), "planes").rename({"name": "plane"})
    planes = planes.with_row_index("plane_id")
    stat_names = _entries(planes, "stat_metadata")
    metadata = _entries(planes, "event_metadata")
    plane_stats = _stats(planes, "plane", stat_names)
    warnings = (*space["errors"][0], *space["warnings"][0])

    lines = columns.flatten(planes.select("plane_id", "plane", "lines"), "lines").select(
        "plane_id",
        "plane",
        "events",
        line=pl.coalesce(pl.col("name").replace("", None), "display_name"),
        line_id="id",
        origin_ns=_origin_ns(plane_stats),
    )
    lines = lines.filter(pl.col("events").list.len() > 0)
    rows = columns.flatten(lines.select("plane_id", "events").with_row_index("of_line"), "events")
    lines = lines.drop("events")
    del space, planes
    if rows["num_occurrences"].count():
        rows = rows.filter(pl.col("num_occurrences").is_null())
    kinds, of_kind = _looked_up(rows["plane_id", "metadata_id"], metadata)
    if is_read is not None:
        kept = kinds.select(is_read).to_series().gather(of_kind)
        rows, of_kind = (
            rows.drop("metadata_id", "num_occurrences").filter(kept),
            of_kind.filter(kept),
        )
    stats = _stats(rows.with_row_index("event"), "event", stat_names, wanted)
    if len(shared := _stats(kinds.with_row_index("kind"), "kind", stat_names, wanted)):
        events = of_kind.to_frame("kind").with_row_index("event")
        shared = events.join(shared, on="kind", maintain_order="left_right")
        stats = pl.concat([shared.drop("kind"), stats])
    offset_ps, duration_ps = (rows[name].to_numpy() for name in ("offset_ps", "duration_ps"))
    offset_ns = offset_ps // 1000
    spans = {
        "of_line": rows["of_line"],
        "of_kind": of_kind,
        "start_ns": lines["origin_ns"].to_numpy()[rows["of_line"].to_numpy()] + offset_ns,
        # Rounding both ends, not the length, keeps nested events inside their parents.
        "duration_ns": (offset_ps + duration_ps) // 1000 - offset_ns,
    }
    return Planes(
        lines=lines.select("plane", "line", "line_id"),
        kinds=kinds.select("name", pl.col("display_name").replace("", None)),
        spans=pl.DataFrame(spans),
        stats=stats,
        plane_stats=plane_stats,
        warnings=warnings,
    )


def _looked_up(keys: pl.DataFrame, entries: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series]:
    """The entry of each distinct key, and each key's place among those."""
    firsts, places = distinct.numbered(keys)
    return keys[firsts].join(entries, on=keys.columns, how="left", maintain_order="left"), places


def _entries(planes: pl.DataFrame, column: str) -> pl.DataFrame:
    entries = columns.flatten(planes.select("plane_id", column), column).unnest("value")
    return entries.unique(["plane_id", "key"], keep="last").rename({"key": "metadata_id"})


def _stats(
    owners: pl.DataFrame, owner: str, names: pl.DataFrame, wanted: Sequence[str] | None = None
) -> pl.DataFrame:
    rows = columns.flatten(owners.select("plane_id", owner, "stats"), "stats")
    kinds, places = _looked_up(rows["plane_id", "metadata_id"], names)
    is_kept = kinds["name"].is_not_null() if wanted is None else kinds["name"].is_in(wanted)
    kept = is_kept.fill_null(False).to_numpy()[places.to_numpy()]
    # Most of the columns are empty in most files.
    empty = [name for name in rows.columns if name.endswith("_value") and not rows[name].count()]
    nulls = [pl.lit(None, rows.schema[name]).alias(name) for name in empty]
    rows = rows.drop(*empty, "metadata_id").with_columns(place=places).filter(kept)
    rows = rows.with_columns(nulls)
    text = pl.col("str_value")
    if "ref_value" not in empty:
        keys = rows.select("plane_id", metadata_id=pl.col("ref_value").reinterpret(signed=True))
        texts, of_text = _looked_up(keys, names)
        text = text.fill_null(texts["name"].gather(of_text))
    return rows.select(
        owner,
        name=kinds["name"].cast(pl.Categorical).gather(rows["place"]),
        # Only hashes and addresses reach the top bit, and they stay distinct.
        integer=pl.coalesce("int64_value", pl.col("uint64_value").reinterpret(signed=True)),
        number="double_value",
        text=text,
    )


def _origin_ns(plane_stats: pl.DataFrame) -> pl.Expr:
    """Newer files count each line's timestamp from the start of the profile."""
    stated = plane_stats.filter(pl.col("name") == "profile_start_time")["integer"].drop_nulls()
    start_ns = stated[0] if len(stated) else 0
    timestamp = pl.col("timestamp_ns")
    return pl.when(timestamp < start_ns // 2).then(timestamp + start_ns).otherwise(timestamp)
