"""When XLA's ops really end on a CPU."""

import polars as pl

from stepstats.trace.schema import end_ns

END = "end: "
LISTENER = "ThreadpoolListener::"
_TASK = f"{LISTENER}StartRegion"
_TASK_END = f"{LISTENER}StopRegion"
_POOL = "tf_XLAEigen"
_RESUMED = "ThunkExecutor::Execute"
_WAIT = "ThunkExecutor::Execute (wait for completion)"


def until_finished(ops: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """The event of an op that uses the thread pool covers only handing the work out.

    The pool's task that finishes the op goes on to run all that waited for it, and only then
    writes a marker. So the op ended at the marker, or as that task began other work.
    """
    name = pl.col("name")
    events = events.sort("start_ns").with_columns(
        task_ns=pl.when(name == _TASK).then("start_ns").forward_fill().over("line_id")
    )
    markers = events.filter(name.str.starts_with(END)).select(
        "task_ns", hlo_op=name.str.strip_prefix(END), marker_ns="start_ns", finisher="line_id"
    )
    other_work = events.filter(pl.col("hlo_op").is_not_null() | (name == _RESUMED)).select(
        finisher="line_id", next_ns="start_ns"
    )
    ops = _with_next(ops.with_row_index("row"), "start_ns", markers, "marker_ns", by="hlo_op")
    ops = ops.with_columns(
        pl.when(pl.col("marker_ns").is_null()).then(value).otherwise(column).alias(column)
        for column, value in _unwritten_marker(events).items()
    )
    ops = ops.with_columns(since_ns=pl.max_horizontal("start_ns", "task_ns") + 1)
    done_ns = pl.min_horizontal("marker_ns", "next_ns").fill_null(end_ns)
    # A marker names no device, so with several it may be another's, and can only lengthen an op.
    shared = pl.col("device").n_unique() > 1
    done_ns = pl.when(shared).then(pl.max_horizontal(end_ns, done_ns)).otherwise(done_ns)
    return (
        _with_next(ops, "since_ns", other_work, "next_ns", by="finisher")
        .with_columns(duration_ns=done_ns - pl.col("start_ns"))
        .sort("row")
    )


def lacks_markers(events: pl.DataFrame) -> bool:
    """Whether the pool was used, and nothing says when an op ended."""
    used = events["line"].str.starts_with(_POOL).any()
    return used and not events["name"].str.starts_with(END).any()


def _unwritten_marker(events: pl.DataFrame) -> dict[str, int]:
    """The result is ready before the last task ends, so the profile can stop short of its marker.

    That task is the pool's latest that never ended. Empty if all did.
    """
    name = pl.col("name")
    unfinished = (
        events.filter(pl.col("line").str.starts_with(_POOL))
        .group_by(finisher="line_id")
        .agg(pl.col("task_ns").last(), last=name.last(), last_ns=pl.col("start_ns").last())
        .filter(pl.col("last") != _TASK_END)
        .sort("last_ns")
    )
    if unfinished.is_empty():
        return {}
    ready_ns = events.select(pl.coalesce(end_ns.filter(name == _WAIT).max(), end_ns.max())).item()
    return {**unfinished.select("finisher", "task_ns").row(-1, named=True), "marker_ns": ready_ns}


def _with_next(
    rows: pl.DataFrame, after: str, others: pl.DataFrame, time: str, by: str
) -> pl.DataFrame:
    return rows.sort(after).join_asof(
        others, left_on=after, right_on=time, by=by, strategy="forward", check_sortedness=False
    )
