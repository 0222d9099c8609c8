"""When an accelerator stood idle, and why."""

import polars as pl

from stepstats.analysis.measures import gaps
from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, end_ns, is_device_work, is_host

CAUSES = ("data_loader", "sync", "launches", "other")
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
    work = ops.select(*DEVICE_KEY, "id", "kind", "start_ns", end_ns).filter(is_device_work)
    if work.is_empty():
        ops = ops.clear()
    firsts = observed.group_by("rank").agg(
        pl.col("queued_until_ns").first(), first_ns=pl.col("start_ns").min()
    )
    idle = gaps.between(work, work.select(DEVICE_KEY).unique())
    launches = ops["parent"].gather(idle["next"])
    is_first = pl.col("previous").is_null()
    idle = (
        idle.with_columns(launched_ns=ops.select(end_ns).to_series().gather(launches))
        .join(firsts, on="rank")
        .with_columns(
            pl.col("start_ns").fill_null(pl.col("first_ns")),
            between_work=~is_first & pl.col("next").is_not_null(),
            # First work that waited long after its launch was behind work from before the trace.
            was_queued=is_first & pl.col("end_ns").eq_missing(pl.col("queued_until_ns")),
        )
        .filter(intervals.length_ns > 0)
    )
    idle = _split_at_launch(idle)
    # A gap is due to a sync if the host was in one after the device ran out of work, and launched
    # the next work only after that.
    syncs = host_waits(ops).select("rank", synced_ns="end_ns").sort("synced_ns")
    idle = idle.sort("start_ns").join_asof(
        syncs,
        left_on="start_ns",
        right_on="synced_ns",
        by="rank",
        strategy="forward",
        check_sortedness=False,
    )
    after_sync = pl.col("between_work") & (pl.col("synced_ns") < pl.col("launched_ns"))
    cause = (
        pl.when(pl.col("was_queued") | pl.col("launched_ns").is_null())
        .then(pl.lit("other"))
        .when(after_sync)
        .then(pl.lit("sync"))
        .otherwise(pl.lit("launches"))
    )
    loading = ops.select("rank", "kind", "phase", "start_ns", end_ns).filter(is_host, phase="data")
    observed_ns, loading_ns, either_ns = (
        intervals.overlap_ns(idle, cover, ["rank"])
        for cover in (observed, loading, pl.concat([observed, loading], how="diagonal"))
    )
    # Only loading within the observed time counts, and what two covers share is their sum less
    # their union.
    loading_ns = observed_ns + loading_ns - either_ns
    # The brief gaps between queued kernels count as loading, as they do in PyTorch's own tools.
    is_held_up = pl.col("was_queued") & (intervals.length_ns > MAX_LAUNCH_DELAY_NS)
    loading_ns *= ~idle.select(is_held_up).to_series()
    return pl.concat(
        [
            idle.with_columns(cause=pl.lit("data_loader"), idle_ns=loading_ns),
            idle.with_columns(cause=cause, idle_ns=observed_ns - loading_ns),
        ]
    ).filter(pl.col("idle_ns") > 0)


def _split_at_launch(idle: pl.DataFrame) -> pl.DataFrame:
    """Cut a gap in two where its next work was launched late, and then still had to wait.

    `was_queued` then marks every row in which the next work had already been launched.
    """
    start, launched = pl.col("start_ns"), pl.col("launched_ns")
    is_cut = (launched > start) & (pl.col("end_ns") - launched > MAX_LAUNCH_DELAY_NS)
    parts = [
        idle.with_columns(end_ns=pl.when(is_cut).then(launched).otherwise("end_ns")),
        idle.filter(is_cut).with_columns(start_ns=launched),
    ]
    was_queued = pl.col("was_queued") | (launched <= start).fill_null(False)
    return pl.concat(parts).with_columns(was_queued=was_queued)


def host_waits(ops: pl.DataFrame) -> pl.DataFrame:
    """The calls in which a host waits for an accelerator: syncs, and copies that block.

    A copy to ordinary host memory, as in `.item()`, does its waiting in the call that launches it.
    """
    calls = ops.select("id", *STEP_KEY, "kind", "parent", "start_ns", end_ns)
    copies = calls.filter(kind="copy").group_by(id="parent").agg(copied_ns=pl.col("end_ns").max())
    blocked = pl.col("copied_ns").is_between(pl.col("start_ns") + MIN_BLOCKED_NS, "end_ns")
    return (
        calls.filter(pl.col("kind").is_in(["sync", "launch"]))
        .join(copies, on="id", how="left")
        .filter((pl.col("kind") == "sync") | blocked)
    )
