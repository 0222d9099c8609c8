"""When an accelerator stood idle, and why."""

import polars as pl

from stepstats.analysis.measures import gaps
from stepstats.trace import distinct, intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, end_ns, is_device_work, is_host

CAUSES = ("data_loader", "sync", "launches", "other")
_CAUSE = pl.Enum(CAUSES)
# A call that launches a copy counts as a wait only if the copy ended at least this long after the
# call began. A small copy can end within a short call that never waited for it.
MIN_BLOCKED_NS = 100_000
# A launch takes some microseconds to reach the device. Work that starts later than this after its
# launch was queued, and waited for something else, such as another stream.
MAX_LAUNCH_DELAY_NS = 100_000
DEVICE_KEY = ["rank", "device"]


def idle_gaps(trace: Trace, observed: pl.DataFrame) -> pl.DataFrame:
    """Each accelerator's idle time within `StepTimes.observed`, a row per gap and cause.

    The columns are those of `gaps.between`, `between_work`, `cause`, `idle_ns`, and `launched_ns`:
    when the call that launched the `next` work returned.
    """
    ops = trace.ops
    works = ops.select(is_device_work).to_series()
    if not works.any():
        ops, works = ops.clear(), works.clear()
    # Devices go by numbers until the end, which take far less memory than their names.
    firsts, places = distinct.numbered(ops.select(DEVICE_KEY))
    used = places.filter(works).unique().sort()
    devices = ops.select(DEVICE_KEY)[firsts.gather(used)]
    places = pl.zeros(len(firsts), pl.UInt32, eager=True).scatter(used, used.arg_sort())[places]
    work = ops.select("id", "start_ns", end_ns, place=places).filter(works)
    idle = gaps.between(work, work.select("place").unique())
    del work
    idle = _split_at_launch(_with_launches(idle, ops, devices["rank"], observed))
    idle = intervals.by_start(idle)
    idle = distinct.beside(idle.drop("place"), devices, idle["place"])
    cause = (
        pl.when(pl.col("was_queued") | pl.col("launched_ns").is_null())
        .then(pl.lit("other", _CAUSE))
        .when(_follow_syncs(idle, ops))
        .then(pl.lit("sync", _CAUSE))
        .otherwise(pl.lit("launches", _CAUSE))
    )
    observed_ns = intervals.overlap_ns(idle, observed, ["rank"])
    idle = idle.with_columns(cause=cause, idle_ns=observed_ns)
    loading = ops.select("rank", "kind", "phase", "start_ns", end_ns).filter(is_host, phase="data")
    if len(loading):
        either = pl.concat([observed, loading], how="diagonal")
        # Only loading within the observed time counts, and what two covers share is their sum less
        # their union.
        loading_ns = observed_ns + intervals.overlap_ns(idle, loading, ["rank"])
        loading_ns -= intervals.overlap_ns(idle, either, ["rank"])
        # Brief gaps between queued kernels count as loading, as they do in PyTorch's own tools.
        is_held_up = pl.col("was_queued") & (intervals.length_ns > MAX_LAUNCH_DELAY_NS)
        loading_ns *= ~idle.select(is_held_up).to_series()
        loaded = idle.with_columns(cause=pl.lit("data_loader", _CAUSE), idle_ns=loading_ns)
        idle = pl.concat([loaded, idle.with_columns(idle_ns=observed_ns - loading_ns)])
    return idle.filter(pl.col("idle_ns") > 0)


def _with_launches(
    idle: pl.DataFrame, ops: pl.DataFrame, ranks: pl.Series, observed: pl.DataFrame
) -> pl.DataFrame:
    """Add `launched_ns`, `between_work` and `was_queued`, and give each first gap its start."""
    is_first = pl.col("previous").is_null()
    firsts = observed.group_by("rank").agg(
        pl.col("queued_until_ns").first(), first_ns=pl.col("start_ns").min()
    )
    rows = idle.select(is_first).to_series().arg_true()
    bounds = ranks.gather(idle["place"].gather(rows)).to_frame()
    bounds = bounds.join(firsts, on="rank", how="left", maintain_order="left")
    # First work that waited long after its launch was behind work from before the trace.
    was_queued = idle["end_ns"].gather(rows).eq_missing(bounds["queued_until_ns"])
    return idle.with_columns(
        idle["start_ns"].clone().scatter(rows, bounds["first_ns"]),
        launched_ns=ops.select(end_ns).to_series().gather(ops["parent"].gather(idle["next"])),
        between_work=~is_first & pl.col("next").is_not_null(),
        was_queued=pl.repeat(False, len(idle), eager=True).scatter(rows, was_queued),
    ).filter(intervals.length_ns > 0)


def _split_at_launch(idle: pl.DataFrame) -> pl.DataFrame:
    """Cut a gap in two where its next work was launched late, and then still had to wait.

    `was_queued` then marks every row in which the next work had already been launched.
    """
    start, launched = pl.col("start_ns"), pl.col("launched_ns")
    is_cut = (launched > start) & (pl.col("end_ns") - launched > MAX_LAUNCH_DELAY_NS)
    if len(later := idle.filter(is_cut).with_columns(start_ns=launched)):
        idle = idle.with_columns(end_ns=pl.when(is_cut).then(launched).otherwise("end_ns"))
        idle = pl.concat([idle, later])
    return idle.with_columns(pl.col("was_queued") | (launched <= start).fill_null(False))


def _follow_syncs(idle: pl.DataFrame, ops: pl.DataFrame) -> pl.Series:
    """A gap is due to a sync if the host was in one after the device ran out of work, and launched
    the next work only after that. `idle` is in order."""
    late = idle.select("rank", "start_ns", "launched_ns").with_row_index()
    late = late.filter(idle["between_work"] & ~idle["was_queued"]).join_asof(
        host_waits(ops).select("rank", synced_ns="end_ns").sort("synced_ns"),
        left_on="start_ns",
        right_on="synced_ns",
        by="rank",
        strategy="forward",
        check_sortedness=False,
    )
    rows = late.filter(pl.col("synced_ns") < pl.col("launched_ns"))["index"]
    return pl.repeat(False, len(idle), eager=True).scatter(rows, True)


def host_waits(ops: pl.DataFrame) -> pl.DataFrame:
    """The calls in which a host waits for an accelerator: syncs, and copies that block.

    A copy to ordinary host memory, as in `.item()`, does its waiting in the call that launches it.
    """
    calls = ops.select("id", *STEP_KEY, "kind", "parent", "start_ns", end_ns)
    copies = calls.filter(kind="copy").group_by(id="parent").agg(copied_ns=pl.col("end_ns").max())
    blocked = pl.col("copied_ns").is_between(pl.col("start_ns") + MIN_BLOCKED_NS, "end_ns")
    may_wait = (pl.col("kind") == "launch") & (
        pl.col("end_ns") - pl.col("start_ns") >= MIN_BLOCKED_NS
    )
    return (
        calls.filter((pl.col("kind") == "sync") | may_wait)
        .join(copies, on="id", how="left")
        .filter((pl.col("kind") == "sync") | blocked)
    )
