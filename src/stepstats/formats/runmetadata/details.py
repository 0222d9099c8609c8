"""The one field that stepstats adds to a RunMetadata. docs/reference/step-files.md describes it."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import polars as pl

from stepstats.errors import StepstatsError
from stepstats.formats import packing
from stepstats.formats.codecs import columns, wire
from stepstats.formats.runmetadata import long_names
from stepstats.formats.runmetadata.encodings import DETAILS_FIELD
from stepstats.messages._schema.details_pb2 import Details
from stepstats.trace.model import Trace
from stepstats.trace.schema import TABLES, Int, conform
from stepstats.trace.tables import AT_ONCE, Table, is_of_ranks, links

FORMAT_VERSION = 1
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


def encode_header(step: int, rank: int, warnings: Iterable[str] = (), **step_facts: Any) -> bytes:
    """The field for a RunMetadata whose tables come from its standard fields."""
    steps = [Details.Step(step=step, **step_facts)]
    details = Details(format_version=FORMAT_VERSION, rank=rank, steps=steps, warnings=warnings)
    return wire.field(DETAILS_FIELD, details.SerializeToString())


def encode(trace: Trace, record_of_op: pl.Series) -> bytes:
    """The field for one rank of a trace, given where each op stands in step_stats."""
    tables = {name: getattr(trace, name) for name in TABLES}
    tables["ops"] = trace.ops.with_columns(record=record_of_op)
    tables["inputs"] = packing.packed(trace.inputs)
    for name in ("tensors", "inputs"):
        tables[name] = tables[name].with_columns(shape_unknown=pl.col("shape").is_null())
    row = pl.DataFrame(
        {
            "format_version": [FORMAT_VERSION],
            "rank": trace.steps["rank"].head(1),
            "has_tables": [True],
            "warnings": pl.Series([list(trace.warnings)], dtype=pl.List(pl.String)),
            **{
                name: rows.select(_stored(name)).to_struct().implode()
                for name, rows in long_names.abbreviated(tables).items()
            },
        }
    )
    return wire.field(DETAILS_FIELD, columns.encode(Details, row)[0])


class Stored:
    """The content of the field, in one message or in several. `rank` is that of the first."""

    def __init__(self, *payloads: bytes) -> None:
        self._messages = rows = columns.decode(Details, payloads).with_row_index("part")
        version = max(rows["format_version"])
        if version > FORMAT_VERSION:
            raise StepstatsError(
                f"recorded in format version {version}, and this stepstats reads up to "
                f"{FORMAT_VERSION}: upgrade stepstats"
            )
        self.rank: int = rows["rank"][0]
        self.has_tables: bool = rows["has_tables"].all()
        self.warnings = [text for texts in rows["warnings"].to_list() for text in texts]
        self._steps = _rows(rows, "steps")
        self.steps: list[int] = self._steps["step"].to_list() or [0]

    @property
    def step_facts(self) -> pl.DataFrame:
        """For messages that store no tables, what the recorder knew of each one's step."""
        facts = self._steps.unique("part", keep="first", maintain_order=True)
        return facts.select("step", "probe_ns", "kind", "boundary", "resident_bytes")

    @property
    def steps_of_records(self) -> list[int] | None:
        """Each message's step, if none stores tables and they are one rank's steps in order."""
        messages = self._messages
        steps = self.steps if len(self._steps) else list(range(len(messages)))
        is_one_run = messages["rank"].n_unique() == 1 and steps == sorted(steps)
        is_plain = len(steps) == len(messages) and not messages["has_tables"].any()
        return steps if is_one_run and is_plain else None

    def tables(self, times: pl.DataFrame) -> dict[str, Table]:
        """Every table, of all messages in turn. `times` is from `records.times`."""
        messages = self._messages
        counts = {name: messages[name].list.len().cast(Int) for name in ("ops", "allocations")}
        at_once = (*AT_ONCE, "calls")
        tables = {name: _linked(messages, name, counts) for name in at_once}
        ops = tables["ops"]
        first, last = (times["part"].search_sorted(ops["part"], side) for side in _SIDES)
        if not ((ops["record"] >= 0) & (ops["record"] < last - first)).all():
            raise ValueError("it describes ops that step_stats does not have")
        tables["ops"] = ops.hstack(times.drop("part")[first + ops["record"]])
        # A table with no rows is left out, so that an older file's can be derived.
        later: dict[str, Table] = {
            name: partial(_linked, messages.select("part", "rank", name), name, counts)
            for name in TABLES
            if name not in tables and messages[name].list.len().sum()
        }
        restored = long_names.restored(tables, _rows(messages, "long_names"))
        return {**restored, **later, **self.recorder_tables()}

    def recorder_tables(self) -> dict[str, Table]:
        """`runs` and `devices` of a recording, whose last field says which process made it."""
        messages = self._messages.select("part", "rank", "run", "devices")
        if not messages["run"].struct["process"][0]:
            return {}
        return {"runs": partial(_runs, messages), "devices": partial(_devices, messages)}


def _rows(messages: pl.DataFrame, name: str) -> pl.DataFrame:
    rows = columns.flatten(messages.select("part", "rank", name), name)
    # Protobuf has no null for a list.
    if "shape_unknown" in rows.columns:
        rows = rows.with_columns(shape=pl.when(~pl.col("shape_unknown")).then("shape"))
    if "ranks" in rows.columns:
        rows = rows.with_columns(ranks=pl.when(pl.col("ranks").list.len() > 0).then("ranks"))
    return rows


def _linked(messages: pl.DataFrame, name: str, counts: dict[str, pl.Series]) -> pl.DataFrame:
    """A table whose links count on from one message to the next. `counts` has their lengths."""
    rows = _rows(messages, name)
    if name == "inputs":
        rows = packing.unpacked(rows).sort("part", maintain_order=True)
    for column, target in links(name).items():
        if column in rows.columns:
            count, link = counts[target], rows[column]
            if not ((link >= 0) & (link < count[rows["part"]])).all():
                raise ValueError(f"{name}.{column} points outside {target}")
            rows = rows.with_columns(link + (count.cum_sum() - count)[rows["part"]])
    # Each of a rank's messages describes its run and devices again.
    return rows.drop("part").unique(maintain_order=True) if is_of_ranks(name) else rows


def _runs(messages: pl.DataFrame) -> pl.DataFrame:
    # Only newer versions of Polars have a type for a map.
    entries = pl.col("versions").cast(pl.List(pl.Struct({"key": pl.String, "value": pl.String})))
    runs = messages.select("rank", "run").unnest("run")
    runs = runs.unique(["rank", "process"], keep="first", maintain_order=True)
    rows = []
    for run in runs.select("rank", "id", "script", "world_size", entries).to_dicts():
        versions = {entry["key"]: entry["value"] for entry in run["versions"]}
        text = json.dumps(versions, sort_keys=True) if versions else None
        stated = {"run": run["id"], "script": run["script"], "world_size": run["world_size"]}
        rows.append({"rank": run["rank"], "versions": text})
        rows[-1] |= {name: value or None for name, value in stated.items()}
    return pl.DataFrame(rows, TABLES["runs"]).unique(maintain_order=True)


def _devices(messages: pl.DataFrame) -> pl.DataFrame:
    """What the recorder was told of each device, with what the runtime's own export adds."""
    told = messages.with_columns(pl.col("run").struct["devices"])
    both = pl.concat(_rows(rows, "devices") for rows in (told, messages))
    known = pl.all().drop_nulls().first()
    each = both.group_by("part", "device", maintain_order=True).agg(known)
    return conform("devices", each.sort("part", maintain_order=True)).unique(maintain_order=True)


def _stored(table: str) -> list[str]:
    row_type = Details.DESCRIPTOR.fields_by_name[table].message_type
    assert row_type is not None
    return list(row_type.fields_by_name)
