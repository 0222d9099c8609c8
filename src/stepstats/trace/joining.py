"""Joining traces into one, and giving a trace its place among the others."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

import polars as pl

from stepstats.trace import numbering
from stepstats.trace.buffers import Buffers
from stepstats.trace.model import Trace, changed, held_tables
from stepstats.trace.schema import STEP_KEY, TABLES
from stepstats.trace.tables import AT_ONCE, Table, built, is_of_ranks, links, mapped

# For `ops` and `allocations`, how many rows the earlier traces have.
_Offsets = dict[str, int]


def with_key(trace: Trace, **values: pl.Expr) -> Trace:
    """Give every table a new `step` or `rank`."""

    def keyed(rows: pl.DataFrame) -> pl.DataFrame:
        own = {
            key: pl.when(pl.col(key).is_not_null()).then(value.cast(pl.Int64))
            if rows.select(pl.col(key).has_nulls()).item()
            else value.cast(pl.Int64)
            for key, value in values.items()
            if key in rows.columns
        }
        return rows.with_columns(**own) if len(rows) else rows

    tables = mapped(held_tables(trace), lambda _, rows: keyed(rows))
    buffers = Buffers(trace._buffers.rows, keyed(trace._buffers.steps))
    return changed(trace, allocations=buffers, **tables)


def with_step_facts(trace: Trace, facts: Mapping[str, int | str | None]) -> Trace:
    """Set these columns of `steps`. A fact that is None leaves its column as it is."""
    known = {name: value for name, value in facts.items() if value is not None}
    columns = {name: pl.lit(value, TABLES["steps"][name]) for name, value in known.items()}
    return changed(trace, steps=trace.steps.with_columns(**columns))


def concat(traces: Sequence[Trace]) -> Trace:
    """Join traces into one. Steps that would collide move up, to follow the earlier ones."""
    if len(traces) == 1:
        return traces[0]
    shifts = numbering.shifts(trace.steps.select(STEP_KEY).rows() for trace in traces)
    traces = [
        with_key(trace, step=pl.col("step") + shift) if shift else trace
        for trace, shift in zip(traces, shifts, strict=True)
    ]
    earlier_ops = accumulate((len(trace.ops) for trace in traces[:-1]), initial=0)
    earlier_allocations = accumulate((len(trace._buffers) for trace in traces[:-1]), initial=0)
    offsets = [
        {"ops": ops, "allocations": allocations}
        for ops, allocations in zip(earlier_ops, earlier_allocations, strict=True)
    ]

    parts = [held_tables(trace) for trace in traces]
    tables: dict[str, Table] = {}
    for name in parts[0]:
        # It refers to just this table of each trace, so that their other tables can be freed.
        build = partial(_joined, name, [part[name] for part in parts], offsets)
        tables[name] = build() if name in AT_ONCE else build
    tables["steps"] = built(tables["steps"]).sort(STEP_KEY)
    buffers = [
        Buffers(_relinked("allocations", trace._buffers.rows, own), trace._buffers.steps)
        for trace, own in zip(traces, offsets, strict=True)
    ]
    return changed(
        traces[0],
        format=", ".join(dict.fromkeys(trace.format for trace in traces)),
        warnings=tuple(dict.fromkeys(warning for trace in traces for warning in trace.warnings)),
        allocations=Buffers.joined(buffers),
        _logs={rank: log for trace in traces for rank, log in trace._logs.items()},
        **tables,
    )


def _joined(name: str, parts: list[Table], offsets: list[_Offsets]) -> pl.DataFrame:
    rows = pl.concat(
        (_relinked(name, built(part), own) for part, own in zip(parts, offsets, strict=True)),
        rechunk=True,
    )
    # Each of a rank's files describes its run and devices again.
    return rows.unique(maintain_order=True) if is_of_ranks(name) else rows


def _relinked(name: str, rows: pl.DataFrame, offsets: _Offsets) -> pl.DataFrame:
    return rows.with_columns(
        pl.col(column) + offsets[target] for column, target in links(name).items()
    )
