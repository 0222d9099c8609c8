"""What follows from a stream's running its work in order, one piece at a time.

The functions take plain ops: `kind`, `device`, `lane`, `start_ns` and `duration_ns`, and if there
is one, the `correlation` that ties a kernel to its launch.
"""

import polars as pl

from stepstats.dialects.gpu import driver
from stepstats.trace import distinct, intervals, units
from stepstats.trace.intervals import reached_ns
from stepstats.trace.schema import Int, conform, end_ns, is_device_work, is_host
from stepstats.trace.steps import EARLIER

# Older profilers round times to a microsecond, so a smaller overlap is not worth a warning.
ROUNDING_NS = 1_000
_STREAM = ["device", "lane"]
_start, _end, _duration = pl.col("start_ns"), pl.col("end_ns"), pl.col("duration_ns")


def one_at_a_time(ops: pl.DataFrame, warnings: list[str]) -> pl.DataFrame:
    """Shorten work that overlaps on a GPU's stream, so that no time counts twice.

    Other accelerators have queues that run several things at once, and are left alone.
    """
    # Streams go by numbers here, which take far less memory than their names.
    firsts, places = distinct.numbered(ops.select("kind", *_STREAM))
    kinds = ops.select("kind", *_STREAM)[firsts]
    runs_in_order = is_device_work & pl.col("device").str.contains("GPU")
    stream = pl.lit(pl.Series(distinct.codes(kinds.select(_STREAM)))).rank("dense")
    streams = kinds.select(stream=pl.when(runs_in_order).then(stream))["stream"].gather(places)
    rows = streams.is_not_null().arg_true().to_numpy()
    times = ops.select("start_ns", shortness=-_duration)[rows]
    rows = rows[intervals.outer_first(times, "shortness")]
    rows = rows[intervals.grouped(streams.gather(rows).to_numpy())]
    del times
    work = ops.select("start_ns", end_ns, stream=streams)[rows]
    next_ns = pl.when(pl.col("stream") == pl.col("stream").shift(-1)).then(_start.shift(-1))
    if not work.select((next_ns < _end).any()).item():
        return ops
    # The branches of one graph launch do run side by side. There the later kernel gives way.
    launch = pl.lit(_correlations(ops).gather(rows))
    has_branch = (launch == launch.shift(-1)) & (_end.shift(-1) < _end)
    gives_way = (next_ns > _start) & ~has_branch.fill_null(False)
    work = (
        work.with_columns(end_ns=pl.min_horizontal(_end, pl.when(gives_way).then(next_ns)))
        .with_columns(
            start_ns=pl.max_horizontal(_start, reached_ns.over("stream")).clip(None, _end)
        )
        .with_columns(duration_ns=_end - _start)
    )
    cut_ns = ops["duration_ns"].gather(rows) - work["duration_ns"]
    if count := int((cut_ns > ROUNDING_NS).sum()):
        warnings.append(
            f"{units.count(count, 'kernel')} overlapped another on the same stream, or overran "
            f"it; the {units.duration(int(cut_ns.sum()))} in which they did counts only once"
        )
    names = ("start_ns", "duration_ns")
    return ops.with_columns(ops[name].clone().scatter(rows, work[name]) for name in names)


def is_from_before(ops: pl.DataFrame) -> pl.Series:
    """Whether each op is device work that was launched before the trace began.

    Such work has no `parent`, and runs before all the work on its stream that has one.
    """
    found = pl.repeat(False, len(ops), eager=True)
    has_launch = pl.col("parent").is_not_null()
    if not ops.select((is_device_work & ~has_launch).any()).item():
        return found
    calls = _correlations(ops)
    work = ops.select(
        *_STREAM, "kind", "start_ns", "parent", correlation=calls, row=pl.int_range(pl.len())
    ).filter(is_device_work)
    first_ns = pl.when(has_launch).then(_start).min()
    precedes = _start < pl.coalesce(first_ns.over(_STREAM), first_ns.over("device"))
    # Where later work lacks its launch too, the profiler loses launches, and order proves nothing.
    # Correlation ids rise in the order of the calls, so they can still tell.
    loses_launches = (~has_launch & ~precedes).any().over(_STREAM)
    first_call = calls.filter(ops.select(is_host).to_series() & (calls > 0)).min()
    has_older_id = pl.col("correlation").is_between(1, pl.lit(first_call, Int), "left")
    return found.scatter(work.filter(precedes & (~loses_launches | has_older_id))["row"], True)


def with_earlier_work(ops: pl.DataFrame) -> pl.DataFrame:
    """Give the work that `is_from_before` its `phase`, by which it belongs to no step."""
    is_earlier = is_from_before(ops)
    if not is_earlier.any():
        return ops
    phase = ops.get_column("phase", default=None)
    return ops.with_columns(phase=pl.when(is_earlier).then(pl.lit(EARLIER)).otherwise(phase))


def waits(ops: pl.DataFrame) -> pl.DataFrame:
    """Control edges for waits on a CUDA event, where the profiler was told to record them."""
    waiting = ops.filter(pl.col("wait_on_record") >= 0, pl.col("parent").is_not_null())
    if waiting.is_empty():
        return conform("edges")
    # Correlation ids rise in the order of the calls.
    work = (
        ops.filter(is_device_work)
        .drop_nulls("correlation")
        .select("id", "device", "lane", "correlation")
    )

    def closest(rows: pl.DataFrame, strategy: str, name: str) -> pl.DataFrame:
        return rows.sort("correlation").join_asof(
            work.rename({"id": name}).sort("correlation"),
            on="correlation",
            by=["device", "lane"],
            strategy=strategy,  # type: ignore[arg-type]
            check_sortedness=False,
        )

    waiting = closest(waiting.drop_nulls("correlation"), "forward", "next_work").with_columns(
        lane=pl.format("stream {}", "wait_on_stream"), correlation="wait_on_record"
    )
    host_waits = driver.holds_up_host(pl.col("op"))
    return (
        closest(waiting, "backward", "producer")
        .select(
            "producer",
            consumer=pl.when(host_waits).then("parent").otherwise("next_work"),
            control=True,
        )
        .drop_nulls()
    )


def _correlations(ops: pl.DataFrame) -> pl.Series:
    return (
        ops["correlation"] if "correlation" in ops.columns else pl.Series(dtype=Int).clear(len(ops))
    )
