"""An accelerator that runs collectives with no compute beside them."""

import polars as pl

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import Ranked, ranked
from stepstats.analysis.measures import communication
from stepstats.analysis.measures.idle import DEVICE_KEY
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.trace import intervals, units
from stepstats.trace.model import Trace
from stepstats.trace.schema import end_ns

MIN_SHARE, MIN_NS = 0.2, 1_000_000


def exposed(trace: Trace, times: StepTimes) -> Ranked | None:
    columns = [*DEVICE_KEY, "kind", "step", "start_ns", end_ns]
    spans = trace.ops.lazy().filter(kind="collective").select(columns).collect().drop_nulls("step")
    spans = intervals.merged(spans, DEVICE_KEY)
    if (
        spans.is_empty()
        or spans.select(intervals.length_ns.sum()).item() < MIN_SHARE * times.observed_ns
    ):
        return None
    hidden_ns = communication.overlapped(spans, communication.compute_spans(trace.ops))
    # The others also wait for whichever device comes last, which is another fault.
    rank, device, exposed_ns = (
        spans.with_columns(exposed_ns=intervals.length_ns - hidden_ns)
        .group_by(DEVICE_KEY)
        .agg(pl.col("exposed_ns").sum())
        .sort("exposed_ns", *DEVICE_KEY)
        .row(0)
    )
    steps = len(trace.steps.filter(rank=rank))
    if exposed_ns < max(MIN_SHARE * times.observed_ns, MIN_NS * steps):
        return None
    ranks = trace.steps["rank"].n_unique()
    subject = "Every device runs" if ranks > 1 else f"{device} runs"
    share = ("at least " if ranks > 1 else "") + units.share(exposed_ns, times.observed_ns)
    return ranked(
        exposed_ns / times.observed_ns,
        "collectives",
        f"{subject} collectives with no compute beside them for {share} of the step",
        evidence.Collectives(
            rank=rank,
            device=device,
            exposed_ns=exposed_ns // steps,
            step_ns=times.observed_ns // steps,
        ),
        "Look for a late rank with `stepstats ranks` on all the ranks' traces. If there is none, "
        "compute more between collectives, as with a larger batch, or send fewer bytes.",
        saving_ns=exposed_ns // steps,
    )
