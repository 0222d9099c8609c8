"""Buffers that are still held at the peak, long after their last use."""

import polars as pl

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import MIB, Ranked, ranked
from stepstats.analysis.findings.replay import NEVER_NS, PeakStep
from stepstats.analysis.measures import repeats
from stepstats.analysis.measures.holders import is_model_state
from stepstats.dialects.ops import hides_its_reads
from stepstats.trace import intervals, lifetimes, units
from stepstats.trace.schema import end_ns, is_host

MIN_BYTES, MIN_SHARE = 32 * MIB, 0.1
MIN_IDLE_SHARE = 0.1
# If the buffers come from this many modules, a cache or autograd keeps them, and not variables.
MIN_LAYERS = 3
INFERENCE_KINDS = ("eval", "prefill", "decode", "mixed")
_IN_LAYERS = (
    "Turn off gradients where no backward pass follows (no_grad), or else the cache that keeps "
    "each layer's tensors, such as a key-value cache or autocast's."
)
_IN_VARIABLES = (
    "Drop the references after the last use: `del` them, or move the code into a function."
)


def kept_buffers(step: PeakStep) -> Ranked | None:
    peak = step.peak
    if _stopped_before_a_backward_pass_could_run(step):
        return None
    least_bytes = max(MIN_BYTES, MIN_SHARE * peak.peak_bytes)
    # What was there before the step and stays, such as a data set, may serve a later one.
    # And it is not the job that holds on to buckets and gathered shards.
    is_own = ~is_model_state & pl.col("category").ne_missing("communication")
    held = step.held.filter(is_own, ~lifetimes.held_before)
    if held["bytes"].sum() < least_bytes or step.reads.is_empty():
        return None
    # Buffers come and go as the host runs, however far behind it an accelerator is.
    ops = step.ops.filter(is_host)
    start_ns, stop_ns = ops.select(pl.col("start_ns").min(), pl.col("end_ns").max()).row(0)
    # What uses a buffer between steps is not in the trace.
    if peak.time_ns > stop_ns:
        return None
    used, until = pl.col("used_ns"), pl.min_horizontal("free_ns", stop_ns)
    long_idle = (used < peak.time_ns) & (until - used >= MIN_IDLE_SHARE * (stop_ns - start_ns))
    made_ns = step.trace.ops.select(end_ns.gather(held["op_id"])).to_series()
    idle = (
        held.with_columns(made_ns=made_ns)
        .drop_nulls("made_ns")
        .join(step.reads.group_by("id").agg(read_ns=pl.col("end_ns").max()), on="id", how="left")
        .with_columns(used_ns=pl.max_horizontal("made_ns", "read_ns"))
        .filter(long_idle)
    )
    if idle["bytes"].sum() < least_bytes:
        return None
    idle = _without_unseen_uses(step, idle).filter(long_idle)
    changes = idle.select(-pl.col("bytes"), from_ns="used_ns", until_ns="free_ns")
    saving_bytes = step.saving_bytes(step.replayed(changes))
    if saving_bytes < least_bytes:
        return None
    # Repeated layers count as one place.
    pattern = repeats.patterns(idle["module"])
    sources = idle.group_by("line", pattern=pattern).agg(
        pl.col("bytes").sum(), (until - used).min(), modules=pl.col("module").drop_nulls().unique()
    )
    line, module, source_bytes, idle_ns, modules = sources.sort("bytes", "line", "pattern").row(-1)
    if len(modules) == 1:
        module = modules[0]
    elif module == "*":
        module = None
    in_layers = idle["module"].drop_nulls().n_unique() >= MIN_LAYERS and bool(modules)
    idle_bytes = int(idle["bytes"].sum())
    return ranked(
        saving_bytes / peak.peak_bytes,
        "kept",
        f"{units.size(idle_bytes)} of the peak is kept long after its last use",
        evidence.Kept(
            **step.where,
            idle_bytes=idle_bytes,
            buffers=len(idle),
            line_bytes=source_bytes,
            idle_ns=idle_ns,
        ),
        _IN_LAYERS if in_layers else _IN_VARIABLES,
        module=module,
        line=line,
        saving_bytes=saving_bytes,
    )


def _stopped_before_a_backward_pass_could_run(step: PeakStep) -> bool:
    """What such a step holds looks unused, because it never got to the ops that would use it."""
    where = {"rank": step.peak.rank, "step": step.peak.step}
    kind = step.trace.steps.filter(**where)["kind"].item()
    return len(step.trace.failures.filter(**where)) > 0 and kind not in INFERENCE_KINDS


def _without_unseen_uses(step: PeakStep, idle: pl.DataFrame) -> pl.DataFrame:
    """Allow for uses that no edge shows, by leaving a buffer out or making its `used_ns` later."""
    ops = step.ops.filter(is_host)
    # A buffer that is freed inside an op or the backward pass was needed there, so is not idle.
    holding = ops.filter((pl.col("kind") == "op") | (pl.col("phase") == "backward"))
    freed = pl.col("free_ns").fill_null(NEVER_NS)
    instants = idle.select("rank", start_ns=freed - 1, end_ns=freed)
    idle = idle.filter(intervals.overlap_ns(instants, holding, ["rank"]) == 0)
    # A buffer that outlives the step may be state for the next, such as a hidden state. It is taken
    # to be if any step read a buffer of the same size that was made before that step.
    was_read = step.trace._buffers.with_ids(step.trace.edges["allocation"])
    carried_sizes = was_read.filter(lifetimes.held_before, ~is_model_state)["bytes"].implode()
    idle = idle.filter(pl.col("free_ns").is_not_null() | ~pl.col("bytes").is_in(carried_sizes))
    opaque = ops.filter(hides_its_reads(pl.col("op"))).sort("start_ns")
    opaque = opaque.select("start_ns", opaque_ns=pl.col("end_ns").cum_max())
    return (
        idle.with_columns(until_ns=freed)
        .sort("until_ns")
        .join_asof(opaque, left_on="until_ns", right_on="start_ns")
        .with_columns(used_ns=pl.max_horizontal("used_ns", "opaque_ns"))
    )
