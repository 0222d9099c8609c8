"""A Trace to a Parquet file per table."""

import io

from stepstats.trace.model import Trace, tables_of


def to_files(trace: Trace) -> dict[str, bytes]:
    files = {}
    for name, rows in tables_of(trace).items():
        rows.write_parquet(file := io.BytesIO())
        files[f"{name}.parquet"] = file.getvalue()
    return files
