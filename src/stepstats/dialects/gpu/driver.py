"""The host's calls into CUDA, HIP and their like."""

import polars as pl


def queues_work(call: pl.Expr) -> pl.Expr:
    """Whether a call of kind "launch" gives the device work. Others only ask it questions."""
    return call.str.contains("(?i)launch|enqueue|execute|run|memcpy|memset")


def waits_for_every_stream(call: pl.Expr) -> pl.Expr:
    return call.str.contains("(Device|Ctx)Synchronize")


def holds_up_host(wait: pl.Expr) -> pl.Expr:
    """Whether a wait on a stream is the host's ("Event Sync"), and not another stream's."""
    return wait.str.contains("Sync")


def launches_graph(call: pl.Expr) -> pl.Expr:
    return call.str.contains("GraphLaunch")
