"""The time that each change would add to a step."""

import polars as pl

from stepstats.analysis.measures import op_costs, repeats
from stepstats.analysis.plan.step import Step, outermost_work
from stepstats.trace import intervals
from stepstats.trace.schema import HOST_WORK_KINDS, end_ns, inside_ns, is_device_work

# The host's time in PyTorch's checkpoint itself: for each call, and for each tensor that it saves.
CHECKPOINT_NS, SAVED_TENSOR_NS = 300_000, 15_000
# A copy over PCIe 3.0 from pinned memory. Newer links are quicker.
HOST_BYTES_PER_S, COPY_NS = 12 * 10**9, 20_000
# The host's time to start one small op.
LAUNCH_NS = 8_000


def rerun_ns(step: Step, reruns: pl.DataFrame) -> pl.Series:
    """Of running each region again from `called_ns` to `stop_ns`, and saving its `tensors`."""
    work = _usual_work(step).sort("issued_ns")
    first, stop = (work["issued_ns"].search_sorted(reruns[n]) for n in ("called_ns", "stop_ns"))

    def summed(name: str) -> pl.Series:
        totals = pl.concat([pl.Series([0.0]), work[name].cum_sum()])
        return (totals.gather(stop) - totals.gather(first)) * step.scale

    host_ns = summed("host_ns") + CHECKPOINT_NS + SAVED_TENSOR_NS * reruns["tensors"]
    return (summed("device_ns") + host_ns * _exposed_share(step)).round().cast(pl.Int64)


def round_trip_ns(size_bytes: pl.Expr, tensors: pl.Expr) -> pl.Expr:
    return (2 * (size_bytes / HOST_BYTES_PER_S * 1e9 + tensors * COPY_NS)).cast(pl.Int64)


def per_tensor_ns(step: Step, lists: pl.DataFrame) -> int:
    """On the host a list is done one tensor at a time anyway. A device needs a launch for each."""
    if not op_costs.on_accelerator(step.trace):
        return 0
    tensors = len(lists) // lists["list"].n_unique()
    ops = step.ops.filter(phase="optimizer", kind="op")
    outermost = ops.filter(~pl.col("parent").is_in(ops["id"].implode()).fill_null(False))
    return min(len(outermost), tensors) * tensors * LAUNCH_NS


def _exposed_share(step: Step) -> float:
    """How much of the host's time a busy accelerator does not hide."""
    work = step.trace.ops.filter(is_device_work, **step.key).select("start_ns", end_ns)
    if not op_costs.on_accelerator(step.trace) or work.is_empty():
        return 1.0
    busy_ns = intervals.merged(work).select(intervals.length_ns.sum()).item()
    span_ns = work.select(pl.col("end_ns").max() - pl.col("start_ns").min()).item()
    return float(1 - busy_ns / max(span_ns, 1))


def _usual_work(step: Step) -> pl.DataFrame:
    """For each op of the forward pass, its `host_ns` or `device_ns`, and when it was issued.

    Each is the median over the steps and over repeated layers, which evens out a noisy machine.
    The host's time includes the Python before the op.
    """
    ops = step.trace.ops
    is_work = pl.col("kind").is_in(HOST_WORK_KINDS)
    is_outermost = outermost_work(ops) == ops["id"]
    ops = ops.with_columns(
        is_outermost=is_outermost.fill_null(False),
        issued_ns=pl.when(is_device_work).then(inside_ns.gather("parent")).otherwise(inside_ns),
        shapes=pl.coalesce("input_shapes", pl.col("input_shapes").gather("parent")),
    )
    ops = ops.filter(is_work | is_device_work, rank=step.peak.rank, phase="forward")
    ops = ops.drop_nulls("issued_ns").sort("start_ns")
    reached_ns = pl.when("is_outermost").then(end_ns).forward_fill().shift().over("step", "lane")
    in_model = pl.col("is_outermost") & pl.col("gap_module").is_not_null()
    gap_ns = pl.when(in_model).then(pl.col("start_ns") - reached_ns).fill_null(0).clip(0)
    alike = [repeats.patterns(ops["module"]), "op", "shapes", "is_outermost"]
    return (
        ops.select(
            "step",
            "issued_ns",
            host_ns=((pl.col("self_ns") + gap_ns) * is_work),
            device_ns=(pl.col("duration_ns") * is_device_work),
            alike=pl.struct(alike).hash(),
        )
        .with_columns(pl.col("host_ns", "device_ns").median().over("alike"))
        .filter(step=step.peak.step)
    )
