"""The profiler's ops, and the call and the step that each belongs to.

JAX returns from a call before its work is done, so an op can run during a much later step.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from stepstats.dialects import collectives
from stepstats.dialects.gpu import kernels
from stepstats.dialects.xla import opcodes
from stepstats.formats.xspace import pool
from stepstats.formats.xspace.planes import Planes
from stepstats.trace.schema import Int, Text

_STATS = {
    "hlo_op": Text,
    "hlo_module": Text,
    "program_id": Int,
    "device_ordinal": Int,
    "run_id": Int,
    "correlation_id": Int,
}
RUN = ["hlo_module", "program_id", "run_id"]
_on_host = pl.col("plane").str.starts_with("/host:")


class Dispatch(NamedTuple):
    """A call that capture saw, and XLA's name and number for its program."""

    position: int
    step: int
    start_ns: int
    hlo_module: str
    program_id: int | None


def why_unusable(planes: Planes, devices: Sequence[str]) -> str | None:
    """On a CPU, older versions of JAX leave out what is needed to time an op or to place it."""
    stats, events = set(planes.stats["name"].unique()), planes.events
    if not devices[0].startswith("CPU") or "hlo_op" not in stats:
        return None
    if len(devices) > 1 and "device_ordinal" not in stats:
        return "this version of JAX does not say which CPU device ran an op"
    # A version with run ids marks the ends too, though a short profile can stop before the first.
    if "run_id" not in stats and pool.lacks_markers(events):
        return "this version of JAX does not say when an op on the thread pool ends"
    return None


def ops_of(planes: Planes, on_cpu: bool) -> pl.DataFrame:
    """In order of start. `issued_ns` is when the host asked for an op, where that is known."""
    events = planes.with_stats(*_STATS).cast(pl.Schema(_STATS))
    launches = events.filter(_on_host).group_by("correlation_id").agg(issued_ns=pl.min("start_ns"))
    callers = events.filter(opcodes.is_dispatch(pl.col("name")))["line_id"]
    accelerator = pl.col("plane").str.extract(r"^/device:(\w+:\d+)")
    on_accelerator = (
        pl.when(collectives.is_kernel(pl.col("hlo_op")))
        .then(pl.lit("collective"))
        .otherwise(kernels.kind(pl.col("name")))
    )
    ops = (
        events.filter(
            pl.col("hlo_op").is_not_null(),
            # An accelerator's other lines repeat this work.
            _on_host if on_cpu else pl.col("line").str.contains("^(Stream #|XLA Ops$)"),
        )
        .join(launches, on="correlation_id", how="left")
        .with_columns(
            device=pl.coalesce(accelerator, pl.format("CPU:{}", "device_ordinal"), pl.lit("CPU:0")),
            kind=pl.lit("op") if on_cpu else on_accelerator,
            event_ns="duration_ns",
            # A small program runs at once, on the thread that calls it.
            issued_ns=pl.when(_on_host & pl.col("line_id").is_in(callers.implode()))
            .then("start_ns")
            .otherwise("issued_ns"),
        )
        .sort("start_ns", -pl.col("duration_ns"))
    )
    return (pool.until_finished(ops, events) if on_cpu else ops).select(
        *RUN,
        "hlo_op",
        "device",
        "kind",
        "issued_ns",
        "start_ns",
        "duration_ns",
        "event_ns",
        lane="line",
    )


def placed(ops: pl.DataFrame, calls: list[Dispatch], starts_ns: dict[int, int]) -> pl.DataFrame:
    """Add each op's `step`, and its `call`: a position, or null for work outside all of `calls`.

    `starts_ns` has each step's start on the host, by its number.
    """
    ops = ops.with_columns(known_ns=pl.coalesce("issued_ns", "start_ns"))
    ops = _by_order(ops, calls) if ops["run_id"].count() else _by_time(ops, calls)
    begun = pl.Series(list(starts_ns.values()), dtype=Int).search_sorted(ops["known_ns"], "right")
    on_host = pl.Series([None, *starts_ns], dtype=Int).gather(begun)
    of_call = pl.col("call").replace_strict(
        {call.position: call.step for call in calls}, default=None, return_dtype=Int
    )
    # A device keeps to the order of calls, and a step ends with one. So other work that had to
    # queue belongs to the step of the next call to run, unless that step had not begun.
    of_next = pl.when(pl.col("issued_ns").is_null()).then(of_call.backward_fill())
    step = pl.coalesce(of_call, pl.min_horizontal(pl.lit(on_host), of_next))
    return ops.with_columns(step=step).drop("known_ns", "issued_ns")


def _by_order(ops: pl.DataFrame, calls: list[Dispatch]) -> pl.DataFrame:
    """Each call takes the first run of its program that began after it and is not yet taken."""
    runs = ops.group_by(RUN).agg(pl.col("start_ns").min()).sort("start_ns").with_row_index("run")
    ids = set(runs["program_id"])
    taken: dict[int, int] = {}
    for call in calls:
        own = runs.filter(hlo_module=call.hlo_module)
        # A program that came from the cache on disk can have another number in the profile.
        own = own.filter(program_id=call.program_id) if call.program_id in ids - {None} else own
        later = own["run"][bisect_left(own["start_ns"], call.start_ns) :]
        if (run := next((run for run in later if run not in taken), None)) is not None:
            taken[run] = call.position
    found = runs.select(
        *RUN, call=pl.col("run").replace_strict(taken, default=None, return_dtype=Int)
    )
    return ops.join(found, on=RUN, how="left", nulls_equal=True, maintain_order="left")


def _by_time(ops: pl.DataFrame, calls: list[Dispatch]) -> pl.DataFrame:
    """An op is of the last call of its program before it was launched.

    Where the profile has no launches either, capture has waited for each call.
    """
    rows = [(call.position, call.start_ns, call.hlo_module) for call in calls]
    starts = pl.DataFrame(rows, {"call": Int, "known_ns": Int, "hlo_module": Text}, orient="row")
    return (
        ops.with_row_index("order")
        .sort("known_ns")
        .join_asof(starts, on="known_ns", by="hlo_module", check_sortedness=False)
        .sort("order")
        .drop("order")
    )
