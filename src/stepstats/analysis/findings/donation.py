"""A compiled function's results that could take the place of the arguments which they replace."""

import polars as pl

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import MIB, Ranked, ranked
from stepstats.analysis.measures import holders
from stepstats.analysis.measures.peaks import Peak
from stepstats.trace import labels, units
from stepstats.trace.model import Trace

MIN_BYTES, MIN_SHARE = MIB, 0.10
MOST_NAMED = 3


def undonated(trace: Trace, peak: Peak | None) -> Ranked | None:
    """The lifetimes may be inferred: they are the compiler's own plan, which donation changes."""
    if peak is None:
        return None
    label = pl.col("label")
    buffers = holders.buffers_of(trace, peak.key)
    copies = buffers.filter(label.str.starts_with(labels.REPLACEMENT))
    if copies.is_empty():
        return None
    # A compiler keeps temporaries in the room for results until it needs that. With the room gone,
    # they need some of their own, so the saving is less than the size of the copies.
    others = buffers.filter(label.ne_missing(labels.UNUSED)).join(copies, on="id", how="anti")
    saving_bytes = min(peak.peak_bytes - _peak_bytes(others), int(copies["bytes"].sum()))
    if saving_bytes < max(MIN_BYTES, MIN_SHARE * peak.peak_bytes):
        return None
    # A label begins with the function's own name for the argument.
    argument = label.str.strip_prefix(labels.REPLACEMENT).str.extract(r"^(\w+)")
    sizes = copies.group_by(argument).agg(pl.col("bytes").sum()).sort(-pl.col("bytes"), "label")
    names = sizes["label"].drop_nulls().to_list()
    donatable_bytes = int(copies["bytes"].sum())
    return ranked(
        saving_bytes / peak.peak_bytes,
        "donation",
        f"{units.size(donatable_bytes)} of arguments are held twice on {peak.device}, as old "
        "values and as the results that replace them",
        evidence.Donation(
            rank=peak.rank,
            step=peak.step,
            device=peak.device,
            peak_bytes=peak.peak_bytes,
            donatable_bytes=donatable_bytes,
            buffers=len(copies),
            arguments=names,
        ),
        f"Donate {', '.join(names[:MOST_NAMED])} where the function is compiled, as with "
        "donate_argnums.",
        saving_bytes=saving_bytes,
    )


def _peak_bytes(buffers: pl.DataFrame) -> int:
    size = pl.col("bytes")
    made = buffers.select(size, order=pl.col("alloc_order").fill_null(-1))
    freed = buffers.select(-size, order="free_order").drop_nulls()
    return int(pl.concat([made, freed]).sort("order").select(size.cum_sum().max()).item())
