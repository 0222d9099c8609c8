"""A run of any length as a few hundred rows, to draw it by."""

from typing import TypedDict, cast

import polars as pl

from stepstats.trace.schema import Int

_MEANS = ("duration_ns", "input_ns", "gc_ns", "queued_ns")
_HIGHEST = ("rss_bytes", "workers_rss_bytes", "allocated_bytes", "reserved_bytes", "peak_bytes")


class Stretch(TypedDict):
    """Some steps in a row. Times are means over those of the main kind that are not disturbed.

    `longest_ns` is the longest of the same steps. Sizes are the highest at the end of any step.
    """

    first_step: int
    last_step: int
    duration_ns: int | None
    longest_ns: int | None
    input_ns: int | None
    gc_ns: int | None
    queued_ns: int | None
    rss_bytes: int | None
    workers_rss_bytes: int | None
    allocated_bytes: int | None
    reserved_bytes: int | None
    peak_bytes: int | None


def kinds(steps: pl.DataFrame) -> pl.DataFrame:
    """Each kind's `count`, `step_ns` and `mean_ns`. The one that took most of the time is first."""
    rows = []
    names = steps["kind"].unique()
    for kind in names:
        own = steps.select("kind", "duration_ns", "disturbed")
        own = own.filter(kind=kind) if len(names) > 1 else own
        plain_ns = _undisturbed(own)["duration_ns"]
        rows.append((kind, len(own), plain_ns.median(), plain_ns.mean()))
    table = pl.DataFrame(rows, ["kind", "count", "step_ns", "mean_ns"], orient="row")
    table = table.cast({"kind": pl.String, "count": Int, "step_ns": Int, "mean_ns": Int})
    return table.sort(pl.col("kind") == "compile", -pl.col("mean_ns") * pl.col("count"), "kind")


def of(steps: pl.DataFrame, main_kind: str, points: int) -> list[Stretch]:
    size = -(-len(steps) // points)
    known = [name for name in (*_MEANS, *_HIGHEST) if steps[name].count()]
    steps = steps.select("step", "kind", "disturbed", *known).with_columns(
        stretch=(pl.int_range(pl.len()) // size).set_sorted()
    )
    sizes = steps.group_by("stretch").agg(
        *(pl.col(name).max() for name in _HIGHEST if name in known),
        first_step=pl.col("step").first(),
        last_step=pl.col("step").last(),
    )
    means = [name for name in _MEANS if name in known]
    timed = steps.select("stretch", "disturbed", *means).filter(steps["kind"] == main_kind)
    groups = _undisturbed(timed).group_by("stretch")
    # A figure that most steps lack may be known only of those that stand out.
    is_known = 2 * pl.col(means).count() > pl.len()
    mean = pl.when(is_known).then(pl.col(means).mean().round().cast(Int))
    times = groups.agg(mean, longest_ns=pl.max("duration_ns"))
    rows = sizes.join(times, on="stretch", how="left").sort("stretch")
    columns = (
        name if name in rows else pl.lit(None).alias(name) for name in Stretch.__annotations__
    )
    return cast(list[Stretch], rows.select(columns).to_dicts())


def _undisturbed(steps: pl.DataFrame) -> pl.DataFrame:
    return steps if steps["disturbed"].all() else steps.filter(~pl.col("disturbed"))
