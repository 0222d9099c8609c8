"""Ranks that pass work along by sends and receives: who is linked, and how long each waits."""

import polars as pl

from stepstats.trace.schema import STEP_KEY, Int, Text

_rank, _peer, _call = pl.col("rank"), pl.col("peer"), pl.col("call")


def waits(exchanges: pl.DataFrame) -> pl.DataFrame:
    """Each step's `exchange_waiting_ns`: its exposed sends and receives, less the transfers.

    Of a send and its receive, the shorter had the other side ready, and is the transfer itself.
    One that cannot be paired counts as waiting throughout.
    """
    is_send = _call == "send"
    rows = _with_peers(exchanges).with_columns(
        source=pl.when(is_send).then(_rank).otherwise(_peer),
        target=pl.when(is_send).then(_peer).otherwise(_rank),
    )
    link = ["step", "team", "source", "target"]
    rows = rows.with_columns(turn=pl.int_range(pl.len()).over(*link, "call"))
    is_paired = (is_send.sum() == (_call == "recv").sum()).over(link) & _peer.is_not_null()
    transfer_ns = pl.when(is_paired).then(pl.col("duration_ns").min().over(*link, "turn"))
    waiting_ns = (pl.col("exposed_ns") - transfer_ns.fill_null(0)).clip(lower_bound=0)
    rows = rows.with_columns(exchange_waiting_ns=waiting_ns)
    return rows.group_by(STEP_KEY).agg(pl.col("exchange_waiting_ns").sum())


def linked(exchanges: pl.DataFrame) -> pl.DataFrame:
    """The `team` and `ranks` of each pipeline. Ranks that name no peer go by their group."""
    pair = pl.format("{}-{}", pl.min_horizontal(_rank, _peer), pl.max_horizontal(_rank, _peer))
    link = pl.when(_peer.is_not_null()).then(pair).otherwise(pl.col("team").fill_null(""))
    pipeline_of: dict[int, frozenset[int]] = {}
    for ranks in exchanges.group_by(link=link).agg(_rank.unique())["rank"].to_list():
        joined = frozenset(ranks).union(*(pipeline_of.get(rank, ()) for rank in ranks))
        pipeline_of |= dict.fromkeys(joined, joined)
    found = sorted(sorted(ranks) for ranks in set(pipeline_of.values()) if len(ranks) > 1)
    rows = [(f"pipeline {ranks[0]}", ranks) for ranks in found]
    return pl.DataFrame(rows, {"team": Text, "ranks": pl.List(Int)}, orient="row")


def _with_peers(exchanges: pl.DataFrame) -> pl.DataFrame:
    """gloo names no peer, but if only two ranks send and receive, each is the other's."""
    ranks = exchanges["rank"].unique()
    other = pl.when(len(ranks) == 2, _call != "send_recv").then(ranks.sum() - _rank)
    return exchanges.with_columns(_peer.fill_null(other))
