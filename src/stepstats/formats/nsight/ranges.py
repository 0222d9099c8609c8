"""Steps and phases from the NVTX ranges that people put in their code."""

import polars as pl

from stepstats.dialects.gpu import driver, nvtx
from stepstats.formats import clock, step_finding
from stepstats.trace import intervals
from stepstats.trace.schema import Text, end_ns, is_device_work, is_host

# Between the first of the ranges that mark steps and the last, this share of launches is in one.
MIN_LAUNCH_SHARE = 0.5

_start, _number = pl.col("start_ns"), pl.col("number")


def in_steps(events: pl.DataFrame, warnings: list[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """One process's events with their `step`, and its steps. With no steps, all are in step 0."""
    events = events.with_row_index("row")
    ranges = events.filter(kind="range")
    markers = _markers(ranges, events.filter(driver.queues_work(pl.col("op")), kind="launch"))
    if markers.is_empty():
        steps = step_finding.found(events)
        events = step_finding.without_closing_syncs(events, steps)
    else:
        events = events.join(markers, on="row", how="anti", maintain_order="left")
        steps = markers.select("step", "start_ns", "end_ns", "kind", "boundary")
        events = _during(events, steps, warnings)
    events = events.drop("row").with_columns(clock.step_at(events["start_ns"], steps))
    if len(steps) > 1:
        events = clock.without_ranges_around_steps(events, events["kind"] == "range", steps)
    return events, steps


def _during(events: pl.DataFrame, steps: pl.DataFrame, warnings: list[str]) -> pl.DataFrame:
    """A profile often covers a whole run, whose loading and saving are part of no step."""
    first_ns = steps["start_ns"][0]
    # As the others do, the last step has what follows it for as long as the usual pause.
    pause_ns = steps.select((_start - pl.col("end_ns").shift()).median().fill_null(0)).item()
    is_late = is_host & (_start >= steps["end_ns"][-1] + int(pause_ns))
    late_calls = pl.col("correlation").filter(is_late).drop_nulls().implode()
    # Earlier work that still runs when the first step begins holds that step up, and so stays.
    is_early = pl.when(is_host).then(_start).otherwise(end_ns) < first_ns
    outside = is_early | is_late | pl.col("correlation").is_in(late_calls).fill_null(False)
    if events.select((outside & is_device_work).any()).item():
        warnings.append(
            "left out the GPU's work from before the first NVTX range that marks a step, or from "
            "after the last"
        )
    return events.filter(~outside)


def _markers(ranges: pl.DataFrame, launches: pl.DataFrame) -> pl.DataFrame:
    """The ranges that are named as steps are. Of two families, as of steps and the batches that
    they accumulate, it is the one that takes more time."""
    names = ranges.select(pl.col("op").unique()).with_columns(
        words=nvtx.step_words, named=nvtx.phase
    )
    ranges = ranges.join(names.unnest("words"), on="op", maintain_order="left").with_columns(end_ns)
    passes = ranges.filter(pl.col("named").is_in(["forward", "backward"]))
    families = ranges.drop_nulls("unit").partition_by("unit")
    for family in sorted(families, key=lambda rows: -rows["duration_ns"].sum()):
        family = family.filter((_start >= intervals.reached_ns).fill_null(True))
        between = launches.filter(_start.is_between(family["start_ns"][0], family["end_ns"][-1]))
        # A range called "step" or "batch" can also be just the update, or the loading.
        has_passes = passes.is_empty() or _is_inside(passes, family).any()
        if has_passes and _is_inside(between, family).sum() >= MIN_LAUNCH_SHARE * len(between):
            is_numbered = (_number.null_count() == 0) & (_number.diff() > 0).all()
            return family.with_columns(_number.cast(pl.Int64)).with_columns(
                step=pl.when(is_numbered).then(_number).otherwise(pl.int_range(pl.len())),
                kind=nvtx.step_kind(pl.col("role")),
                boundary=pl.lit(nvtx.BOUNDARY),
            )
    return ranges.clear()


def _is_inside(events: pl.DataFrame, spans: pl.DataFrame) -> pl.Series:
    """Whether each event starts in one of `spans`, on whichever thread."""
    spans = intervals.merged(spans.select("start_ns", end_ns))
    found = events.select("start_ns").join_asof(spans, on="start_ns", check_sortedness=False)
    return (found["start_ns"] < found["end_ns"]).fill_null(False)


def phases(ops: pl.DataFrame, autograd_lanes: pl.Series) -> pl.Series:
    """`ops` is in order, and its `phase` is what PyTorch's own ops show, if it has any."""
    names = ops.filter(kind="range").select(pl.col("op").unique()).with_columns(named=nvtx.phase)
    own = ops.join(names, on="op", how="left", maintain_order="left")["named"]
    # On a GPU, a backward pass launches from another thread than the one that has its range.
    passes = ops.filter(own == "backward")
    elsewhere = _is_inside(ops, passes) & ~ops["lane"].is_in(passes["lane"].implode())
    in_backward = pl.col("lane").is_in(autograd_lanes.implode()) | elsewhere
    is_outermost = is_host & pl.col("parent").is_null()
    marks = ops.select(
        pl.coalesce(own, pl.when(is_outermost & in_backward).then(pl.lit("backward", Text)))
    )
    named = intervals.inherit(ops["parent"], marks.to_series())
    # With no ops of PyTorch's, nothing says that a launch is part of a forward pass.
    guess = pl.col("phase") if (ops["kind"] == "op").any() else pl.lit("other")
    is_known = ~pl.col("phase").is_in(["forward", "other"])
    return ops.select(
        pl.when(is_known).then("phase").otherwise(pl.coalesce(named, guess))
    ).to_series()
