"""The one field that stepstats adds to a RunMetadata. docs/reference/step-files.md describes it."""

from collections.abc import Iterable

import polars as pl

from stepstats.errors import StepstatsError
from stepstats.formats.codecs import columns, wire
from stepstats.formats.runmetadata import long_names
from stepstats.formats.runmetadata.encodings import DETAILS_FIELD
from stepstats.messages._schema.details_pb2 import Details
from stepstats.trace.model import Trace
from stepstats.trace.schema import TABLES

FORMAT_VERSION = 1
_TABLES = [name for name in TABLES if name in Details.DESCRIPTOR.fields_by_name]


def encode_header(
    step: int, rank: int, warnings: Iterable[str] = (), probe_ns: int | None = None
) -> bytes:
    """The field for a RunMetadata whose tables come from its standard fields."""
    steps = [Details.Step(step=step, probe_ns=probe_ns)]
    details = Details(format_version=FORMAT_VERSION, rank=rank, steps=steps, warnings=warnings)
    return wire.field(DETAILS_FIELD, details.SerializeToString())


def encode(trace: Trace, record_of_op: pl.Series) -> bytes:
    """The field for one rank of a trace, given where each op stands in step_stats."""
    tables = {name: getattr(trace, name) for name in _TABLES}
    tables["ops"] = trace.ops.with_columns(record=record_of_op)
    tables["tensors"] = trace.tensors.with_columns(shape_unknown=pl.col("shape").is_null())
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
    """The content of the field."""

    def __init__(self, payload: bytes) -> None:
        self._row = columns.decode(Details, [payload])
        version = self._row["format_version"].item()
        if version > FORMAT_VERSION:
            raise StepstatsError(
                f"recorded in format version {version}, and this stepstats reads up to "
                f"{FORMAT_VERSION}: upgrade stepstats"
            )
        self.rank: int = self._row["rank"].item()
        self.has_tables: bool = self._row["has_tables"].item()
        self.warnings: list[str] = self._row["warnings"].item().to_list()
        steps = self._table("steps")
        self.steps: list[int] = steps["step"].to_list() or [0]
        self.probe_ns: int | None = next(iter(steps["probe_ns"]), None)

    def tables(self, executions: pl.DataFrame) -> dict[str, pl.DataFrame]:
        """Every table. Names and times come from `executions`, the standard fields."""
        tables = {name: self._table(name) for name in _TABLES}
        record = tables["ops"]["record"]
        if not record.is_between(0, len(executions) - 1).all():
            raise ValueError("it describes ops that step_stats does not have")
        standard = executions.select("node", "start_ns", "duration_ns")[record]
        tables["ops"] = tables["ops"].hstack(standard)
        tables["tensors"] = tables["tensors"].with_columns(
            shape=pl.when(~pl.col("shape_unknown")).then("shape")
        )
        return long_names.restored(tables, self._table("long_names"))

    def _table(self, name: str) -> pl.DataFrame:
        rows = columns.flatten(self._row.select(name), name)
        return rows.with_columns(rank=pl.lit(self.rank))


def _stored(table: str) -> list[str]:
    row_type = Details.DESCRIPTOR.fields_by_name[table].message_type
    assert row_type is not None
    return list(row_type.fields_by_name)
