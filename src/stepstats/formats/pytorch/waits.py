"""Waiting for a collective that runs on a thread of its own, which no event shows."""

import polars as pl

from stepstats.dialects.pytorch import ops as meanings
from stepstats.trace import intervals
from stepstats.trace.intervals import length_ns
from stepstats.trace.schema import end_ns, is_host

# A shorter pause is as likely to be Python's own work between two ops.
MIN_WAIT_NS = 100_000


def communication_lanes(events: pl.DataFrame) -> pl.Series:
    """The threads that only carry out collectives. Any other has to call for one first."""
    is_transfer = pl.col("kind") == "transfer"
    lanes = events.select("lane", "kind").filter(is_transfer)["lane"].unique()
    if lanes.is_empty():
        return lanes
    own = events.select("lane", "kind", "start_ns").filter(pl.col("lane").is_in(lanes.implode()))
    firsts = own.sort("start_ns", ~is_transfer).unique("lane", keep="first")
    return firsts.filter(is_transfer)["lane"]


def with_waits(events: pl.DataFrame) -> pl.DataFrame:
    """Add a range for each pause in which the job's threads waited for a collective.

    A pause is such a wait if it follows a blocking call, or if it ends when a collective does.
    """
    lanes = communication_lanes(events)
    if lanes.is_empty():
        return events
    apart = pl.col("lane").is_in(lanes.implode())
    host = events.select("op", "kind", "lane", "start_ns", "duration_ns", id=pl.int_range(pl.len()))
    transfers = host.filter(apart, kind="transfer").select(begun_ns="start_ns", done_ns=end_ns)
    host = host.filter(is_host, ~apart)
    pauses = _pauses(host)

    before = events.select("op", "input_values")[pauses["id"]]
    blocks = before.select(meanings.blocks_until_done).to_series() & pauses["is_end"]
    called = pauses.filter(blocks).join_asof(
        transfers.sort("begun_ns"), left_on="end_ns", right_on="begun_ns"
    )

    middles = pauses.select("lane", time_ns=pl.col("start_ns") + length_ns // 2)
    around = events["op"].gather(intervals.enclosing(middles, host, ["lane"])).to_frame()
    computes = around.select(meanings.is_node & ~meanings.communicates).to_series()
    # The waiting thread can wake before the collective's own has closed its range.
    late_ns = pl.col("done_ns") - pl.col("end_ns")
    ended = (
        pauses.filter(~computes.fill_null(False))
        .join_asof(
            transfers.sort("done_ns"), left_on="end_ns", right_on="done_ns", strategy="nearest"
        )
        .filter(
            late_ns.is_between(-length_ns // 2, length_ns), pl.col("begun_ns") < pl.col("end_ns")
        )
    )
    # A wait ends just after its collective, so that the critical path leads through that.
    until_ns = pl.min_horizontal("end_ns", pl.col("done_ns") + 1)
    waits = (
        pl.concat([called, ended], how="diagonal")
        .drop_nulls("done_ns")
        .group_by("id", "start_ns")
        .agg(duration_ns=(until_ns - pl.col("start_ns")).max())
        .filter(pl.col("duration_ns") >= MIN_WAIT_NS)
    )
    rows = events.select("device", "lane", "step", "line")[waits["id"]].with_columns(
        *waits.select("start_ns", "duration_ns"), op=pl.lit(meanings.WAIT), kind=pl.lit("range")
    )
    return pl.concat([events, rows], how="diagonal").sort(
        "start_ns", -pl.col("duration_ns"), maintain_order=True
    )


def _pauses(host: pl.DataFrame) -> pl.DataFrame:
    """Stretches in which no op starts or ends, each with the `id` of the op that last did."""
    starts = host.select("id", "lane", "start_ns", is_end=False)
    ends = host.select("id", "lane", start_ns=end_ns, is_end=True).reverse()
    return (
        pl.concat([starts, ends])
        .sort("start_ns", maintain_order=True)
        .with_columns(end_ns=pl.col("start_ns").shift(-1))
        .filter(length_ns >= MIN_WAIT_NS)
    )
