"""What to change. docs/methods/findings.md has the methods and thresholds."""

import polars as pl

from stepstats.analysis.findings import checkpoint, fragmentation, growth, kept, outside, waiting
from stepstats.analysis.findings.finding import Finding, Ranked
from stepstats.analysis.findings.replay import PeakStep
from stepstats.analysis.measures import peaks
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.trace.model import Trace

MAX_FINDINGS = 5


def findings(
    trace: Trace,
    *,
    times: StepTimes,
    gaps: pl.DataFrame | None,
    work_ns: pl.Series,
    step_peaks: pl.DataFrame,
) -> list[Finding]:
    """The few changes that would save most, from figures that `summary` already has.

    `gaps` is None where kernels are missing. Then nothing is said that rests on a time.
    """
    found: list[Ranked | None] = [fragmentation.scattered(trace)]
    if gaps is not None and times.observed_ns and len(trace.ops):
        checks = (waiting.for_input, waiting.for_launches, waiting.after_syncs)
        found += [check(trace, gaps, times.observed_ns) for check in checks]
        found.append(outside.between_ops(trace, times))
    # An inferred lifetime ends at its last use, and says nothing of what was really held.
    measured = step_peaks.filter(~pl.col("inferred"))
    if peak := peaks.scarcest(measured):
        found.append(growth.between_steps(trace, measured))
        if peak.order is not None and peak.peak_bytes >= kept.MIN_BYTES:
            step = PeakStep(trace, peak, work_ns)
            found += [checkpoint.idle_activations(step), kept.kept_buffers(step)]
    ranked = sorted(filter(None, found), key=lambda each: -each.share)
    best = [each.finding for each in ranked[:MAX_FINDINGS]]
    return best if gaps is not None else [{**finding, "cost_ns": None} for finding in best]
