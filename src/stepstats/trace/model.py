"""The Trace: what every reader and recorder makes, and every analysis takes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any

import polars as pl

from stepstats.errors import StepstatsError
from stepstats.trace import intervals
from stepstats.trace.numbering import Numbering
from stepstats.trace.schema import (
    ALLOCATOR_KEY,
    OWNERS,
    REFERENCES,
    STEP_KEY,
    TABLES,
    conform,
    end_ns,
    is_host,
)

_AT_ONCE = ("steps", "ops", "allocations", "allocators", "failures")
# A table, or a function that builds it when it is first used.
Table = pl.DataFrame | Callable[[], pl.DataFrame]


class _OnFirstUse:
    """A field that takes a Table, and gives a DataFrame. Its default is an empty one."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trace: "Trace | None", owner: type) -> pl.DataFrame:
        if trace is None:
            return partial(conform, self._name)  # type: ignore[return-value]
        table: Table = vars(trace)[self._name]
        rows = vars(trace)[self._name] = table() if callable(table) else table
        return rows

    def __set__(self, trace: "Trace", table: Table) -> None:
        vars(trace)[self._name] = table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace:
    """One or more steps, as Polars tables. docs/tables.md describes the columns."""

    format: str
    warnings: tuple[str, ...]
    steps: pl.DataFrame
    ops: pl.DataFrame
    allocations: _OnFirstUse = _OnFirstUse()
    tensors: _OnFirstUse = _OnFirstUse()
    edges: _OnFirstUse = _OnFirstUse()
    allocators: _OnFirstUse = _OnFirstUse()
    failures: _OnFirstUse = _OnFirstUse()
    runs: _OnFirstUse = _OnFirstUse()
    devices: _OnFirstUse = _OnFirstUse()
    inputs: _OnFirstUse = _OnFirstUse()
    collectives: _OnFirstUse = _OnFirstUse()
    counters: _OnFirstUse = _OnFirstUse()

    def __getstate__(self) -> dict[str, Any]:
        """A function that builds a table cannot be pickled."""
        return vars(self) | tables_of(self)

    def __repr__(self) -> str:
        return (
            f"<Trace of {self.steps['step'].n_unique()} steps, {len(self.ops)} ops and "
            f"{len(self.allocations)} allocations, from {self.format}>"
        )

    def _repr_html_(self) -> str:
        """For a notebook: what there is to ask about. It runs no analysis, so is always quick."""
        left = 'style="text-align:left"'
        tables = "".join(
            f"<tr><th {left}>{name}</th><td>{len(rows):,}</td><td {left}>"
            f"{', '.join(c.name for c in rows if c.null_count() < len(c))}</td></tr>"
            for name, rows in tables_of(self).items()
        )
        warnings = [f"Warning: {warning}" for warning in self.warnings[:10]]
        if len(self.warnings) > len(warnings):
            warnings.append("… and more in the trace's warnings.")
        return (
            f"<p><b>{escape(repr(self)[1:-1])}</b></p><table><tr><th {left}>Table</th><th>Rows</th>"
            f"<th {left}>Columns with values</th></tr>{tables}</table>"
            + "".join(f"<p><code>{escape(warning)}</code></p>" for warning in warnings)
        )

    def select(self, *, step: int | None = None, rank: int | None = None) -> "Trace":
        """The same trace, with only this step or rank."""
        keep = pl.lit(True)
        for name, value in (("rank", rank), ("step", step)):
            if value is not None:
                present = self.steps.filter(keep)[name].unique().sort().to_list()
                if value not in present:
                    raise StepstatsError(f"there is no {name} {value}: {_list(name, present)}")
                keep &= pl.col(name) == value
        return self if self.steps.select(keep.all()).item() else _filtered(self, keep)


def make_trace(format: str, warnings: Iterable[str] = (), **given: Table) -> Trace:
    """Complete and check a reader's tables. Ids are row numbers of the tables as given.

    Absent columns take their defaults. Self time, rows of `steps` and `allocators`, the order
    of allocations, and their module and line are derived where they were not given.

    A table given as a function is built and checked on first use. `steps`, `ops`, `allocations`,
    `allocators` and `failures` are needed at once.
    """
    later = {
        name: build for name, build in given.items() if callable(build) and name not in _AT_ONCE
    }
    now = {
        name: rows() if callable(rows) else rows
        for name, rows in given.items()
        if name not in later
    }
    tables = {name: conform(name, now.get(name)) for name in TABLES}
    _check(tables)
    ops = tables["ops"] = tables["ops"].with_columns(_self_ns(tables["ops"]))
    allocations = tables["allocations"] = _completed(tables["allocations"], ops)
    undeclared = allocations.select(ALLOCATOR_KEY).unique(maintain_order=True)
    tables["allocators"] = pl.concat(
        [tables["allocators"], conform("allocators", undeclared)]
    ).unique(ALLOCATOR_KEY, keep="first", maintain_order=True)
    tables["steps"] = _steps(tables)
    counts = {name: len(tables[name]) for name in ("ops", "allocations")}
    deferred = {name: partial(_built, name, build, counts) for name, build in later.items()}
    fields: dict[str, Any] = tables | deferred
    return Trace(format=format, warnings=tuple(dict.fromkeys(warnings)), **fields)


def changed(trace: Trace, **fields: Any) -> Trace:
    """As `dataclasses.replace`, but it builds no table."""
    return Trace(**vars(trace) | fields)


def must_be_loaded(*traces: object) -> None:
    """The commands take paths, so a path is the likely mistake in a call of their functions."""
    for trace in traces:
        if not isinstance(trace, Trace):
            raise StepstatsError(
                f"expected a Trace, not a {type(trace).__name__}: use stepstats.load(path)"
            )


def tables_of(trace: Trace) -> dict[str, pl.DataFrame]:
    return {name: getattr(trace, name) for name in TABLES}


def with_key(trace: Trace, **values: pl.Expr) -> Trace:
    """Give every table a new `step` or `rank`."""

    def keyed(name: str, rows: pl.DataFrame) -> pl.DataFrame:
        own = {key: value.cast(pl.Int64) for key, value in values.items() if key in TABLES[name]}
        return rows.with_columns(**own) if len(rows) else rows

    return _mapped(trace, keyed)


def with_probe(trace: Trace, probe_ns: int | None) -> Trace:
    return changed(trace, steps=trace.steps.with_columns(probe_ns=pl.lit(probe_ns, pl.Int64)))


def concat(traces: Sequence[Trace]) -> Trace:
    """Join traces into one. Steps that would collide move up, to follow the earlier ones."""
    if len(traces) == 1:
        return traces[0]
    parts = []
    offsets = {"ops": 0, "allocations": 0}
    numbering = Numbering()
    for trace in traces:
        if shift := numbering.place(trace.steps.select(STEP_KEY).rows()):
            trace = with_key(trace, step=pl.col("step") + shift)
        parts.append((trace, offsets))
        offsets = {name: offset + len(getattr(trace, name)) for name, offset in offsets.items()}

    tables: dict[str, Any] = {}
    for name in TABLES:
        # Only the one table of each part, so that the parts themselves can go.
        own = [(vars(trace)[name], offsets) for trace, offsets in parts]
        build = partial(_joined, name, own)
        tables[name] = build() if name in _AT_ONCE else build
    tables["steps"] = tables["steps"].sort(STEP_KEY)
    return Trace(
        format=", ".join(dict.fromkeys(trace.format for trace in traces)),
        warnings=tuple(dict.fromkeys(warning for trace in traces for warning in trace.warnings)),
        **tables,
    )


def _joined(name: str, parts: list[tuple[Table, dict[str, int]]]) -> pl.DataFrame:
    links = _links(name).items()
    rows = pl.concat(
        (
            (table() if callable(table) else table).with_columns(
                pl.col(column) + offsets[target] for column, target in links
            )
            for table, offsets in parts
        ),
        rechunk=True,
    )
    # Each of a rank's files describes its run and devices again.
    return rows.unique(maintain_order=True) if _is_of_ranks(name) else rows


def _is_of_ranks(table: str) -> bool:
    return "rank" in TABLES[table] and "step" not in TABLES[table]


def _mapped(trace: Trace, change: Callable[[str, pl.DataFrame], pl.DataFrame]) -> Trace:
    """`change` of every table. One that is not built yet stays so."""

    def applied(name: str, table: Table) -> Table:
        return (lambda: change(name, table())) if callable(table) else change(name, table)

    return changed(trace, **{name: applied(name, vars(trace)[name]) for name in TABLES})


def _links(table: str) -> dict[str, str]:
    """The columns of `table` that hold row numbers, and the table that each points into."""
    targets = {"id": table, **REFERENCES}
    return {column: targets[column] for column in TABLES[table] if column in targets}


def _filtered(trace: Trace, keep: pl.Expr) -> Trace:
    new_id = pl.when(keep).then(keep.cast(pl.Int64).cum_sum() - 1)
    new_ids = {name: getattr(trace, name).select(new_id)[:, 0] for name in ("ops", "allocations")}
    ranks = trace.steps.filter(keep)["rank"].implode()

    def kept(name: str, rows: pl.DataFrame) -> pl.DataFrame:
        if name in OWNERS:
            rows = rows.filter(new_ids["ops"].gather(rows[OWNERS[name]]).is_not_null())
        else:
            rows = rows.filter(pl.col("rank").is_in(ranks) if _is_of_ranks(name) else keep)
        links = _links(name).items()
        return rows.with_columns(new_ids[to].gather(rows[c]).alias(c) for c, to in links)

    return _mapped(trace, kept)


def _list(name: str, present: list[int]) -> str:
    if len(present) > 8:
        return f"the trace has {len(present)} {name}s, from {present[0]} to {present[-1]}"
    return f"the trace has {name} {', '.join(map(str, present))}"


def _built(name: str, build: Callable[[], pl.DataFrame], counts: dict[str, int]) -> pl.DataFrame:
    try:
        rows = conform(name, build())
        _check_links(name, rows, counts)
    except (ValueError, OverflowError, pl.exceptions.PolarsError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise StepstatsError(f"the trace's {name} are damaged: {cause}") from error
    return rows


def _check_links(name: str, rows: pl.DataFrame, counts: dict[str, int]) -> None:
    for column, target in _links(name).items():
        if not rows[column].is_between(0, counts[target] - 1).all():
            raise ValueError(f"{name}.{column} points outside {target}")


def _check(tables: dict[str, pl.DataFrame]) -> None:
    counts = {name: len(rows) for name, rows in tables.items()}
    for name, rows in tables.items():
        _check_links(name, rows, counts)
    ops = tables["ops"]
    if ops["start_ns"].has_nulls() or (ops["duration_ns"].fill_null(-1) < 0).any():
        raise ValueError("an op has no start, or a negative duration")
    if (tables["allocations"]["bytes"].fill_null(-1) < 0).any():
        raise ValueError("an allocation has a negative size")
    intervals.nearest(ops["parent"], ops["parent"].is_null())  # Raises on a cycle.


def _self_ns(ops: pl.DataFrame) -> pl.Series:
    """Each op's duration less the time that host ops inside it cover. Those can run in parallel."""
    start, end = pl.col("start_ns"), end_ns
    inner = ops.select(
        "parent",
        start_ns=pl.max_horizontal(start, start.gather("parent")),
        end_ns=pl.min_horizontal(end, end.gather("parent")),
    ).filter(ops.select(is_host & pl.col("parent").is_not_null()).to_series())
    inner = inner.filter(pl.col("end_ns") > start).sort("parent", "start_ns")
    # Most children follow one another, and then their lengths just add up.
    parent = pl.col("parent")
    clashes = (parent == parent.shift()) & (start < pl.col("end_ns").shift())
    overlap = parent.is_in(inner.filter(clashes)["parent"].implode())
    apart = pl.concat([inner.filter(~overlap), intervals.merged(inner.filter(overlap), ["parent"])])
    covered = apart.group_by("parent").agg(union_ns=(pl.col("end_ns") - start).sum())
    zeros = pl.zeros(len(ops), pl.Int64, eager=True)
    return (ops["duration_ns"] - zeros.scatter(covered["parent"], covered["union_ns"])).alias(
        "self_ns"
    )


def _completed(allocations: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    allocations = allocations.with_columns(
        pl.col(name).fill_null(ops[name].gather(allocations["op_id"]))
        for name in ("module", "line")
    )
    if any(allocations[name].is_not_null().any() for name in ("alloc_order", "free_order")):
        return allocations
    # With only times to go by, a free comes before an allocation at the same instant.
    alloc, free = pl.col("alloc_ns"), pl.col("free_ns")
    events = pl.concat(
        [
            allocations.select(time=alloc, tie=pl.lit(1)),
            allocations.select(time=free, tie=pl.when(free == alloc).then(2).otherwise(0)),
        ]
    )
    position = pl.arg_sort_by("time", "tie", maintain_order=True).arg_sort().cast(pl.Int64)
    order = events.select(pl.when(pl.col("time").is_not_null()).then(position)).to_series()
    count = len(allocations)
    return allocations.with_columns(alloc_order=order[:count], free_order=order[count:])


def _steps(tables: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """A row per step, with the bounds that were given or else the span of its events."""
    ops, allocations = tables["ops"], tables["allocations"]
    times = ("alloc_ns", "free_ns")
    candidates = [
        tables["steps"],
        ops.group_by(STEP_KEY).agg(pl.col("start_ns").min(), end_ns.max()),
        allocations.group_by(STEP_KEY).agg(
            start_ns=pl.min_horizontal(times).min(), end_ns=pl.max_horizontal(times).max()
        ),
        conform("steps", tables["allocators"]),
        conform("steps", tables["failures"]),
    ]
    first_known = pl.exclude(STEP_KEY).drop_nulls().first()
    return pl.concat(candidates, how="diagonal").group_by(STEP_KEY).agg(first_known).sort(STEP_KEY)
