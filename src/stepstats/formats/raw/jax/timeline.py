"""The profiler's events as rows of `ops`."""

import polars as pl

from stepstats.dialects import collectives
from stepstats.formats.raw.jax.program import Program
from stepstats.formats.xspace import pool
from stepstats.formats.xspace.planes import Planes
from stepstats.trace.schema import Int, Text, end_ns

WHOLE_PROFILE = (0, 2**63 - 1)

_on_host = pl.col("plane").str.starts_with("/host:")


def why_unusable(planes: Planes, program: Program) -> str | None:
    """On a CPU, older versions of JAX leave out what is needed to time an op or to place it."""
    stats, events = set(planes.stats["name"].unique()), planes.events
    if not program.devices[0].startswith("CPU") or "hlo_op" not in stats:
        return None
    if len(program.devices) > 1 and "device_ordinal" not in stats:
        return "this version of JAX does not say which CPU device ran an op"
    # A version with run ids marks the ends too, though a short profile can stop before the first.
    if "run_id" not in stats and pool.lacks_markers(events):
        return "this version of JAX does not say when an op on the thread pool ends"
    return None


def to_ops(
    planes: Planes, program: Program, span_ns: tuple[int, int] = WHOLE_PROFILE
) -> pl.DataFrame:
    """The ops of the program's last call in a span of time.

    They are in order of start, each with its `instruction` and whether it `wraps` other ops.
    """
    events = planes.with_stats("hlo_op", "hlo_module", "device_ordinal", "run_id").cast(
        {"hlo_op": Text, "hlo_module": Text, "device_ordinal": Int, "run_id": Int}
    )
    accelerator = pl.col("plane").str.extract(r"^/device:(\w+:\d+)")
    on_cpu = program.devices[0].startswith("CPU")
    communicates = collectives.is_kernel(pl.col("name")) | collectives.is_kernel(pl.col("hlo_op"))
    on_accelerator = pl.when(communicates).then(pl.lit("collective")).otherwise(pl.lit("kernel"))
    ops = (
        events.filter(
            pl.col("hlo_op").is_not_null(),
            pl.col("start_ns").is_between(*span_ns),
            pl.col("hlo_module") == program.module.proto.name,
            # An accelerator's other lines repeat this work.
            _on_host if on_cpu else pl.col("line").str.contains("^(Stream #|XLA Ops$)"),
        )
        .with_columns(
            device=pl.coalesce(accelerator, pl.format("CPU:{}", "device_ordinal"), pl.lit("CPU:0")),
            kind=pl.lit("op") if on_cpu else on_accelerator,
        )
        .sort("start_ns", -pl.col("duration_ns"))
        # An earlier call that nobody waited for may still have been running.
        .filter(pl.col("run_id").eq_missing(pl.col("run_id").last().over("device")))
    )
    ops = ops.with_columns(event_ns="duration_ns")
    ops = (
        (pool.until_finished(ops, events) if on_cpu else ops)
        .select("hlo_op", "device", "kind", "start_ns", "duration_ns", "event_ns", lane="line")
        .join(program.instructions, on="hlo_op", how="left", maintain_order="left")
        .with_columns(
            pl.col("node", "op").fill_null(pl.col("hlo_op")),
            id=pl.int_range(pl.len()),
            placement="device",
        )
    )
    ops = _with_parents(ops).with_columns(wraps=pl.col("id").is_in(pl.col("parent").implode()))
    ops = _around_children(ops)
    # One instruction can launch several kernels. Only outside loops is it known to have run once.
    longest = pl.col("duration_ns").rank("ordinal", descending=True).over("device", "hlo_op") == 1
    counts = pl.lit(True) if on_cpu else longest & (pl.col("callers").list.len() == 0)
    return ops.with_columns(pl.when(counts, ~pl.col("wraps")).then(pl.col("flops", "moved_bytes")))


def _around_children(ops: pl.DataFrame) -> pl.DataFrame:
    """A loop, branch or call lasts until the last op inside it has ended."""
    ops = ops.with_columns(duration_ns=pl.when("wraps").then("event_ns").otherwise("duration_ns"))
    while True:
        last = ops.group_by(id="parent").agg(last_ns=end_ns.max())
        reached = ops.join(last, on="id", how="left", maintain_order="left").select(
            duration_ns=pl.max_horizontal(end_ns, "last_ns") - pl.col("start_ns")
        )
        if reached["duration_ns"].equals(ops["duration_ns"]):
            return ops
        ops = ops.with_columns(reached["duration_ns"])


def _with_parents(ops: pl.DataFrame) -> pl.DataFrame:
    """A loop's body moves between threads, so the program says what is nested, not the lanes."""
    inner = ops.filter(pl.col("callers").list.len() > 0).explode("callers", empty_as_null=False)
    found = inner.select("id", "device", "start_ns", caller="callers").join_asof(
        ops.select("device", "start_ns", caller="instruction", parent="id"),
        on="start_ns",
        by=["device", "caller"],
        check_sortedness=False,
    )
    latest = found.group_by("id").agg(pl.col("parent").max())
    return ops.join(latest, on="id", how="left", maintain_order="left")
