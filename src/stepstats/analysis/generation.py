"""What a text generator's steps say: how soon the first token comes, how fast the rest do, and how
the cache of keys and values grows."""

from typing import TypedDict

import polars as pl

from stepstats.analysis.measures import peaks
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import ALLOCATOR_KEY, STEP_KEY


class Generation(TypedDict):
    """A token is one for each text in the batch. Sizes are those on the scarcest allocator."""

    # The median length of a prefill step, and `step_ns` of the decode steps.
    first_token_ns: int | None
    per_token_ns: int | None
    # The most that the cache held at the start of a decode step, and its median rise to the next.
    cache_bytes: int | None
    cache_growth_bytes: int | None


def generation(trace: Trace, times: StepTimes, scarcest: peaks.Peak | None) -> Generation | None:
    """None for a trace with neither prefill nor decode steps."""
    step_ns = {one["kind"]: one["step_ns"] for one in times.kinds}
    if not step_ns.keys() & {"prefill", "decode"}:
        return None
    # Unlike `step_ns`, this leaves out the wait for a request.
    prefills = times.exclusive.join(trace.steps.filter(kind="prefill"), on=STEP_KEY, how="semi")
    by_rank = prefills.group_by("rank").agg(intervals.length_ns.median().round().cast(pl.Int64))
    held = pl.col("baseline_bytes")
    sizes = _cache_by_step(trace, scarcest).select(
        held.max(),
        growth_bytes=held.diff().filter(pl.col("step").diff() == 1).quantile(0.5, "lower"),
    )
    cache_bytes, growth_bytes = sizes.cast(pl.Int64).row(0)
    return {
        "first_token_ns": max(by_rank["length_ns"], default=None),
        "per_token_ns": step_ns.get("decode"),
        "cache_bytes": cache_bytes,
        "cache_growth_bytes": growth_bytes,
    }


def _cache_by_step(trace: Trace, scarcest: peaks.Peak | None) -> pl.DataFrame:
    cached = trace._buffers.where(pl.col("category") == "cache").baselines
    if scarcest:
        own = {name: getattr(scarcest, name) for name in ALLOCATOR_KEY if name != "step"}
        cached = cached.filter(pl.col("baseline_bytes") > 0, **own)
    return cached.join(trace.steps.filter(kind="decode"), on=STEP_KEY, how="semi").sort("step")
