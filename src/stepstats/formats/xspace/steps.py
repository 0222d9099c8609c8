"""The steps that a file marks, and the step of each op."""

import polars as pl

from stepstats.dialects.tensorflow.events import COMPILING, PREPARING
from stepstats.formats.clock import step_at
from stepstats.formats.xspace.accelerators import device_of
from stepstats.trace import intervals
from stepstats.trace.schema import Int, end_ns, is_host

_step, _start = pl.col("step"), pl.col("start_ns")
may_mark = (pl.col("line") == "Steps") | pl.any_horizontal(
    pl.col("step_num", "step_name").is_not_null()
)


def split(
    events: pl.DataFrame, ops: pl.DataFrame, warnings: list[str]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The bounds of the steps in order, and `ops` with `step`.

    An op outside every step goes to the one before it, or else the first.
    """
    marks = _marks(events, warnings)
    bounds = marks.group_by("step").agg(_start.min(), end_ns.max()).sort("start_ns", "step")
    if bounds.is_empty():
        return bounds, ops.with_columns(step=0)
    ops = _without_epochs(ops, bounds)
    groups = marks.drop_nulls("group_id").unique("group_id", maintain_order=True)
    grouped = pl.col("group_id").replace_strict(groups["group_id"], groups["step"], default=None)
    by_time = step_at(ops["start_ns"], bounds)
    on_device = marks.drop_nulls("device")
    if on_device.is_empty():
        # An accelerator runs behind its host, so work belongs to the step that launched it.
        ops = ops.with_columns(step=grouped.fill_null(by_time))
        launched = pl.when(~is_host).then(_step.gather("parent"))
        return bounds, ops.with_columns(step=launched.fill_null(_step))

    # Here each accelerator marks its own steps, and a launch follows its work.
    times = ops.select("device", time_ns="start_ns")
    own = intervals.enclosing(times, on_device.with_columns(id="step"), ["device"])
    ops = ops.with_columns(step=pl.coalesce(own, grouped))
    launches = ops.filter(~is_host).group_by(id="parent").agg(launched=_step.min())
    ops = ops.join(launches, on="id", how="left", maintain_order="left").with_columns(
        step=pl.coalesce("step", "launched")
    )
    bounds = (
        pl.concat([bounds, ops.drop_nulls("step").select("step", "start_ns", end_ns)])
        .group_by("step")
        .agg(_start.min(), pl.col("end_ns").max())
        .sort("start_ns", "step")
    )
    return bounds, ops.with_columns(_step.fill_null(step_at(ops["start_ns"], bounds)))


def with_kinds(bounds: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """Set apart the steps that traced or compiled, as a profile's first step often does."""
    names = ops.lazy().filter(kind="range").select("step", "op").unique()
    compiled = names.filter(pl.col("op").str.contains(f"{PREPARING}|{COMPILING}")).collect()
    is_among = _step.is_in(compiled["step"].implode())
    return bounds.with_columns(kind=pl.when(is_among).then(pl.lit("compile")))


def _marks(events: pl.DataFrame, warnings: list[str]) -> pl.DataFrame:
    """The user's own markers if there are any, or else those that the profiler derived."""
    events = events.with_columns(device=device_of(pl.col("plane")))
    on_host = events.filter(pl.col("plane").str.starts_with("/host:"))
    marks = on_host.filter(pl.col("step_num").is_between(0, 2**50))
    if len(marks):
        # Threads that mark the same number at the same time mean one step.
        number = pl.col("step_num")
        opens = ((number != number.shift()) | (_start >= end_ns.cum_max().shift())).fill_null(True)
        if marks.select(opens.sum() == number.n_unique()).item():
            return marks.with_columns(step=number)
        warnings.append("step numbers repeat, so the steps were numbered in order")
        return marks.with_columns(step=number.first() + opens.cast(Int).cum_sum() - 1)
    marks = events.filter(pl.col("line") == "Steps", pl.col("device").is_not_null())
    if marks.is_empty():
        marks = on_host.drop_nulls(["step_name", "group_id"])
    named = pl.coalesce("step_name", "name").str.extract(r"(?:^| )(\d{1,15})$").cast(Int)
    return marks.with_columns(step=pl.coalesce("step_num", named, "group_id")).filter(
        _step.is_between(0, 2**50)
    )


def _without_epochs(ops: pl.DataFrame, bounds: pl.DataFrame) -> pl.DataFrame:
    """An annotation around whole steps belongs to none of them."""
    following = bounds["start_ns"].search_sorted(ops["start_ns"], side="right")
    next_end_ns = bounds["end_ns"].extend_constant(None, 1).gather(following)
    around = ((pl.col("kind") == "range") & (end_ns >= next_end_ns)).fill_null(False)
    kept = ops.select(~around).to_series()
    if kept.all():
        return ops
    new_id = (kept.cast(Int).cum_sum() - 1).gather(intervals.nearest(ops["parent"], kept))
    return ops.with_columns(id=new_id, parent=new_id.gather(ops["parent"])).filter(kept)
