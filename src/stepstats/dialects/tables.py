"""A reader's tables as a Trace, with all that follows from the names in them."""

from collections.abc import Iterable
from functools import partial

import polars as pl

from stepstats.dialects import collectives, inputs
from stepstats.dialects.gpu import classes
from stepstats.dialects.pytorch import compiler
from stepstats.trace import distinct
from stepstats.trace.making import deferred, make_trace
from stepstats.trace.model import Trace, changed
from stepstats.trace.schema import STEP_KEY, conform
from stepstats.trace.tables import Table, built


def interpreted_trace(format: str, warnings: Iterable[str] = (), **tables: Table) -> Trace:
    """As `make_trace`, and it fills `ops.kernel_class`, `steps.kind`, `collectives` and `inputs`.

    As `collectives`, a reader gives only what its file states. If it gives no `inputs`, they come
    from `input_shapes`, and from a further column of `ops`, `input_dtypes`, if there is one: a
    JSON list with NumPy's name for each input's type.
    """
    stated = tables.pop("collectives", partial(conform, "collectives"))
    dtypes = built(tables.get("ops", pl.DataFrame())).get_column("input_dtypes", default=None)
    trace = make_trace(format, warnings, **tables)
    shapes = trace.ops["input_shapes"]

    # These functions outlive the reader, so they are given only the rows that they need.
    around = collectives.candidates(trace.ops)
    texts = shapes[around["id"]], None if dtypes is None else dtypes[around["id"]]
    derived = {"collectives": partial(_collectives, around, texts, stated)}
    if "inputs" not in tables and shapes.count():
        derived["inputs"] = partial(inputs.from_texts, shapes, dtypes)
    counts = {"ops": len(shapes)}
    return changed(
        trace,
        ops=trace.ops.with_columns(kernel_class=classes.of_ops(trace.ops)),
        steps=_with_kinds(trace.steps, trace.ops),
        **{name: deferred(name, build, counts) for name, build in derived.items()},
    )


def _collectives(
    around: pl.DataFrame, texts: tuple[pl.Series, pl.Series | None], stated: Table
) -> pl.DataFrame:
    if around.is_empty():
        return conform("collectives")
    return collectives.to_table(around, inputs.from_texts(*texts), built(stated))


def _with_kinds(steps: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """A step that compiles has that kind, whatever else it does. Otherwise the reader's kind
    stands, or a step with a backward pass or an update trains. Any other is not known."""
    compiles = ops.lazy().filter(compiler.is_compiling).select(STEP_KEY).unique().collect()
    steps = steps.join(
        compiles.with_columns(first=pl.lit("compile")), STEP_KEY, "left", maintain_order="left"
    )
    trains = (pl.col("phase") == "backward") | (pl.col("phase") == "optimizer")
    found = distinct.rows_of(ops.select(*STEP_KEY, trains=trains)).filter("trains")
    found = found.select(*STEP_KEY, found=pl.lit("train"))
    steps = steps.join(found, on=STEP_KEY, how="left", maintain_order="left")
    return steps.with_columns(kind=pl.coalesce("first", "kind", "found")).drop("first", "found")
