"""The Trace: what every reader and recorder makes, and every analysis takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from html import escape
from typing import Any

import polars as pl

from stepstats.errors import StepstatsError
from stepstats.trace.buffers import Buffers
from stepstats.trace.run_log import ReadLog
from stepstats.trace.schema import TABLES, conform, step_kind
from stepstats.trace.tables import Table, built, selected


class _OnFirstUse:
    """A field that takes a Table, and gives a DataFrame. Its default is an empty one."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trace: "Trace | None", owner: type) -> pl.DataFrame:
        if trace is None:
            return partial(conform, self._name)  # type: ignore[return-value]
        rows = vars(trace)[self._name] = built(vars(trace)[self._name])
        return rows

    def __set__(self, trace: "Trace", table: Table) -> None:
        vars(trace)[self._name] = table


class _AsBuffers:
    """The field `allocations`. It is held as Buffers, and made a table only when it is read."""

    def __get__(self, trace: "Trace | None", owner: type) -> pl.DataFrame:
        if trace is None:
            return partial(conform, "allocations")  # type: ignore[return-value]
        return trace._buffers.allocations

    def __set__(self, trace: "Trace", given: Table | Buffers) -> None:
        buffers = given if isinstance(given, Buffers) else Buffers.of(built(given))
        vars(trace)["allocations"] = buffers


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace:
    """One or more steps, as Polars tables. docs/tables.md describes the columns."""

    format: str
    warnings: tuple[str, ...]
    steps: pl.DataFrame
    ops: pl.DataFrame
    allocations: _AsBuffers = _AsBuffers()
    tensors: _OnFirstUse = _OnFirstUse()
    edges: _OnFirstUse = _OnFirstUse()
    allocators: _OnFirstUse = _OnFirstUse()
    failures: _OnFirstUse = _OnFirstUse()
    runs: _OnFirstUse = _OnFirstUse()
    devices: _OnFirstUse = _OnFirstUse()
    inputs: _OnFirstUse = _OnFirstUse()
    collectives: _OnFirstUse = _OnFirstUse()
    counters: _OnFirstUse = _OnFirstUse()
    calls: _OnFirstUse = _OnFirstUse()
    interruptions: _OnFirstUse = _OnFirstUse()
    # By rank, the log of the whole run.
    _logs: Mapping[int, ReadLog] = field(default_factory=dict)

    @property
    def _buffers(self) -> Buffers:
        """What `allocations` holds, with one row for each buffer."""
        buffers: Buffers = vars(self)["allocations"]
        return buffers

    def __getstate__(self) -> dict[str, Any]:
        """A function that builds a table cannot be pickled."""
        return vars(self) | {name: getattr(self, name) for name in held_tables(self)}

    def __repr__(self) -> str:
        return (
            f"<Trace of {self.steps['step'].n_unique()} steps, {len(self.ops)} ops and "
            f"{len(self._buffers)} allocations, from {self.format}>"
        )

    def _repr_html_(self) -> str:
        """For a notebook: what there is to ask about. It runs no analysis, so is always quick."""
        left = 'style="text-align:left"'
        contents = {name: _contents(self, name) for name in TABLES}
        tables = "".join(
            f"<tr><th {left}>{name}</th><td>{count:,}</td><td {left}>{', '.join(columns)}</td></tr>"
            for name, (count, columns) in contents.items()
        )
        warnings = [f"Warning: {warning}" for warning in self.warnings[:10]]
        if len(self.warnings) > len(warnings):
            warnings.append("… and more in the trace's warnings.")
        return (
            f"<p><b>{escape(repr(self)[1:-1])}</b></p><table><tr><th {left}>Table</th><th>Rows</th>"
            f"<th {left}>Columns with values</th></tr>{tables}</table>"
            + "".join(f"<p><code>{escape(warning)}</code></p>" for warning in warnings)
        )

    def select(
        self, *, step: int | None = None, rank: int | None = None, kind: str | None = None
    ) -> "Trace":
        """The same trace, with only this step, rank or kind of step."""
        keep = pl.lit(True)
        for name, value in (("rank", rank), ("step", step)):
            if value is not None:
                logged = self._logs if name == "rank" else ()
                present = sorted({*self.steps.filter(keep)[name].unique(), *logged})
                if value not in present:
                    raise StepstatsError(f"there is no {name} {value}: {_list(name, present)}")
                keep &= pl.col(name) == value
        # A question about one step is none about the whole run.
        logs = {own: log for own, log in self._logs.items() if rank in (None, own) and step is None}
        trace = self if len(logs) == len(self._logs) else changed(self, _logs=logs)
        if kind is None:
            return _where(trace, keep)
        kinds = self.steps.filter(keep).select(step_kind.unique(maintain_order=True))["kind"]
        if kind not in kinds:
            raise StepstatsError(
                f"there is no step of kind {kind!r}: the trace has "
                + (", ".join(kinds.head(8)) or "no recorded step")
            )
        return with_steps(trace, self.steps.filter(keep, step_kind == kind))


def with_steps(trace: Trace, steps: pl.DataFrame) -> Trace:
    """The same trace, with only these rows of its `steps`."""
    # Ranks mostly have the same steps, so this is a few conditions however many ranks there are.
    alike = steps.group_by("rank").agg("step").group_by("step").agg("rank")
    conditions = (pl.col("rank").is_in(r) & pl.col("step").is_in(s) for s, r in alike.iter_rows())
    return _where(trace, pl.any_horizontal(conditions))


def _where(trace: Trace, keep: pl.Expr) -> Trace:
    if trace.steps.select(keep.all()).item():
        return trace
    tables, buffers = selected(held_tables(trace), trace._buffers, keep)
    return changed(trace, allocations=buffers, **tables)


def changed(trace: Trace, **fields: Any) -> Trace:
    """As `dataclasses.replace`, but it builds no table."""
    return Trace(**vars(trace) | fields)


def tables_of(trace: Trace) -> dict[str, pl.DataFrame]:
    """Every table, built in full."""
    return {name: getattr(trace, name) for name in TABLES}


def held_tables(trace: Trace) -> dict[str, Table]:
    """Every table but `allocations`, whether it is built yet or not."""
    return {name: vars(trace)[name] for name in TABLES if name != "allocations"}


def _contents(trace: Trace, table: str) -> tuple[int, list[str]]:
    """A table's number of rows, and its columns that have values."""
    if table == "allocations":
        count, parts = len(trace._buffers), [trace._buffers.rows, trace._buffers.steps]
    else:
        count, parts = len(getattr(trace, table)), [getattr(trace, table)]
    filled = {column.name for rows in parts for column in rows if column.count()}
    return count, [name for name in TABLES[table] if count and name in filled]


def _list(name: str, present: list[int]) -> str:
    if not present:
        return "the trace has no recorded step"
    if len(present) > 8:
        return f"the trace has {len(present)} {name}s, from {present[0]} to {present[-1]}"
    return f"the trace has {name} {', '.join(map(str, present))}"
