"""An XSpace as flat tables, with every id resolved to its name."""

from dataclasses import dataclass

import polars as pl

from stepstats.formats.codecs import columns
from stepstats.messages._schema.xspace_pb2 import XSpace

_VALUES = ["integer", "number", "text"]


@dataclass(frozen=True, eq=False)
class Planes:
    """A stat's value is in one of `integer`, `number` and `text`; one that is bytes is in none."""

    # event (the row number), plane, line, line_id, name, display_name, start_ns, duration_ns.
    # start_ns is on the epoch, unless the file counts from a start that it does not state.
    events: pl.DataFrame
    # event, name, integer, number, text. An event's own stat comes after its metadata's.
    stats: pl.DataFrame
    # plane, name, integer, number, text.
    plane_stats: pl.DataFrame
    hostnames: tuple[str, ...]
    # The errors and warnings that the profiler left in the file.
    warnings: tuple[str, ...]

    def with_stats(self, *names: str) -> pl.DataFrame:
        """`events` with a column per stat, null where an event lacks it.

        A column is text if any of its values is, else a float if any is, else an integer. One
        that no event has is of type Null, and casts to anything.
        """
        wanted = self.stats.filter(pl.col("name").is_in(names))
        return self.events.with_columns(self._column(wanted, name) for name in names)

    def _column(self, stats: pl.DataFrame, name: str) -> pl.Series:
        rows = stats.filter(pl.col("name") == name).unique("event", keep="last")
        used = [column for column in _VALUES if rows[column].is_not_null().any()]
        if not used:
            return pl.Series(name, dtype=pl.Null).extend_constant(None, len(self.events))
        dtype = rows.schema[used[-1]]
        values = rows.select(pl.coalesce(pl.col(used).cast(dtype))).to_series()
        return values.clear(len(self.events)).scatter(rows["event"], values).alias(name)


def decode(payload: bytes) -> Planes:
    """Raises ValueError on a malformed file. Events that are totals, with no time, are left out."""
    space = columns.decode(XSpace, [payload])
    planes = columns.flatten(space.select("planes"), "planes").rename({"name": "plane"})
    planes = planes.with_row_index("plane_id")
    stat_names = _entries(planes, "stat_metadata")
    metadata = _entries(planes, "event_metadata")
    plane_stats = _stats(planes, "plane", stat_names)
    key = ["plane_id", "metadata_id"]

    lines = columns.flatten(planes.select("plane_id", "plane", "lines"), "lines").select(
        "plane_id",
        "plane",
        "events",
        line=pl.coalesce(pl.col("name").replace("", None), "display_name"),
        line_id="id",
        origin_ns=_origin_ns(plane_stats),
    )
    offset_ps = pl.col("offset_ps")
    events = (
        columns.flatten(lines, "events")
        .filter(pl.col("num_occurrences").is_null())
        .join(metadata.drop("stats"), on=key, how="left", maintain_order="left")
        .with_columns(
            pl.col("display_name").replace("", None),
            event=pl.int_range(pl.len()),
            start_ns=pl.col("origin_ns") + offset_ps // 1000,
            # Rounding both ends, not the length, keeps nested events inside their parents.
            duration_ns=(offset_ps + pl.col("duration_ps")) // 1000 - offset_ps // 1000,
        )
    )
    shared = events.select("event", *key).join(
        _stats(metadata.rename({"metadata_id": "owner"}), "owner", stat_names, "plane_id"),
        left_on=key,
        right_on=["plane_id", "owner"],
        maintain_order="left",
    )
    return Planes(
        events=events.select(
            "event", "plane", "line", "line_id", "name", "display_name", "start_ns", "duration_ns"
        ),
        stats=pl.concat([shared.drop(key), _stats(events, "event", stat_names)]),
        plane_stats=plane_stats,
        hostnames=tuple(space["hostnames"][0]),
        warnings=(*space["errors"][0], *space["warnings"][0]),
    )


def _entries(planes: pl.DataFrame, column: str) -> pl.DataFrame:
    entries = columns.flatten(planes.select("plane_id", column), column).unnest("value")
    return entries.unique(["plane_id", "key"], keep="last").rename({"key": "metadata_id"})


def _stats(owners: pl.DataFrame, owner: str, names: pl.DataFrame, *kept: str) -> pl.DataFrame:
    texts = names.select("plane_id", ref="metadata_id", referred="name")
    return (
        columns.flatten(owners.select("plane_id", owner, "stats"), "stats")
        .with_columns(ref=pl.col("ref_value").reinterpret(signed=True))
        .join(names, on=["plane_id", "metadata_id"], maintain_order="left")
        .join(texts, on=["plane_id", "ref"], how="left", maintain_order="left")
        .select(
            *kept,
            owner,
            "name",
            # Only hashes and addresses reach the top bit, and they stay distinct.
            integer=pl.coalesce("int64_value", pl.col("uint64_value").reinterpret(signed=True)),
            number="double_value",
            text=pl.coalesce("str_value", "referred"),
        )
    )


def _origin_ns(plane_stats: pl.DataFrame) -> pl.Expr:
    """Newer files count each line's timestamp from the start of the profile."""
    stated = plane_stats.filter(pl.col("name") == "profile_start_time")["integer"].drop_nulls()
    start_ns = stated[0] if len(stated) else 0
    timestamp = pl.col("timestamp_ns")
    return pl.when(timestamp < start_ns // 2).then(timestamp + start_ns).otherwise(timestamp)
