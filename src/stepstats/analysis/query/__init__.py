"""SQL over a trace's tables."""

import math
from decimal import Decimal
from typing import Any, TypedDict

import polars as pl

from stepstats.analysis.query.statement import NO_FILES, Statement, checked
from stepstats.errors import StepstatsError
from stepstats.trace.model import Trace
from stepstats.trace.schema import TABLES

_PLAIN_TYPES = (pl.Int64, pl.String, pl.Boolean)
_MAX_CAUSE = 300
_FILE_AS_TABLE = "a file in the place of a table"


class Query(TypedDict):
    columns: list[str]
    rows: list[dict[str, Any]]
    warnings: list[str]


def query(trace: Trace, sql: str) -> Query:
    """The rows of one statement in Polars SQL. docs/tables.md describes the tables."""
    try:
        statement = checked(sql)
        result = pl.SQLContext(_tables(trace, statement)).execute(statement.text, eager=True)
        rows = result.to_dicts()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, ValueError, OSError) as error:
        cause = str(error).strip().partition("\n")[0][:_MAX_CAUSE].rstrip(".")
        if _FILE_AS_TABLE in cause:
            cause = NO_FILES
        raise StepstatsError(
            f"the query failed: {cause}. The tables are {', '.join(TABLES)}"
        ) from error
    warnings = list(trace.warnings)
    for name, dtype in result.schema.items():
        if dtype not in _PLAIN_TYPES:
            lost: list[float] = []
            for row in rows:
                row[name] = _plain(row[name], lost)
            if lost:
                warnings.append(f"column {name} has NaN or infinite values, given as null")
    return {"columns": result.columns, "rows": rows, "warnings": warnings}


def _tables(trace: Trace, statement: Statement) -> dict[str, pl.LazyFrame]:
    """The tables that the statement names. The rest are there for SHOW TABLES, and are empty."""
    tables = {
        name: getattr(trace, name).lazy() if name in statement.words else pl.LazyFrame()
        for name in TABLES
    }
    # Any string that could be a file's name is taken by a table that fails when it is used.
    failing = pl.LazyFrame().select(_FILE_AS_TABLE)
    return tables | {text: failing for text in statement.strings if "." in text}


def _plain(value: object, lost: list[float]) -> object:
    """`value` as JSON can hold it. Numbers that it cannot are added to `lost`."""
    match value:
        case float() if not math.isfinite(value):
            lost.append(value)
            return None
        case None | int() | float() | str():
            return value
        case Decimal():
            return int(value) if value.as_tuple().exponent == 0 else float(value)
        case list():
            return [_plain(item, lost) for item in value]
        case dict():
            return {key: _plain(item, lost) for key, item in value.items()}
        case bytes():
            return value.hex()
    return str(value)
