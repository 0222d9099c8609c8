"""What to change. docs/methods/findings.md has the methods and thresholds."""

import polars as pl

from stepstats.analysis.findings import checkpoint, fragmentation, growth, kept, outside, waiting
from stepstats.analysis.findings.finding import Finding, Ranked
from stepstats.analysis.findings.replay import PeakStep
from stepstats.analysis.measures import step_times
from stepstats.trace.model import Trace

MAX_FINDINGS = 5


def findings(
    trace: Trace,
    *,
    steps: pl.DataFrame,
    gaps: pl.DataFrame | None,
    work_ns: pl.Series,
    levels: pl.DataFrame,
    peaks: pl.DataFrame,
) -> list[Finding]:
    """The few changes that would save most, from figures that `summary` already has.

    `gaps` is None where kernels are missing. Then nothing is said that rests on a time.
    """
    found: list[Ranked | None] = [fragmentation.scattered(trace)]
    observed_ns = step_times.covered_ns(step_times.observed(steps))
    if gaps is not None and observed_ns and len(trace.ops):
        checks = (waiting.for_input, waiting.for_launches, waiting.after_syncs)
        found += [check(trace, gaps, observed_ns) for check in checks]
        found.append(outside.between_ops(trace, steps, observed_ns))
    # An inferred lifetime ends at its last use, and says nothing of what was really held.
    peaks = peaks.filter(~pl.col("inferred"))
    if len(peaks):
        found.append(growth.between_steps(trace, peaks))
        # An accelerator's memory is the scarce kind, even where the host holds more.
        on_host = pl.col("device").str.contains("CPU:")
        peak = peaks.sort(on_host, maintain_order=True).row(0, named=True)
        if peak["order"] is not None and peak["peak_bytes"] >= kept.MIN_BYTES:
            step = PeakStep(trace, peak, levels, work_ns)
            found += [checkpoint.idle_activations(step), kept.kept_buffers(step)]
    ranked = sorted(filter(None, found), key=lambda each: -each.share)
    best = [each.finding for each in ranked[:MAX_FINDINGS]]
    return best if gaps is not None else [{**finding, "cost_ns": None} for finding in best]
