"""Everything that the page shows. web/src/data.ts has the same shapes as types."""

from typing import Any

import polars as pl

from stepstats.analysis import memory, top
from stepstats.analysis.diff import diff
from stepstats.analysis.measures import missing_kernels, step_times
from stepstats.analysis.summary import summary
from stepstats.trace.model import Trace
from stepstats.trace.schema import STEP_KEY, end_ns
from stepstats.views import failure, kernels
from stepstats.views.report import allocators, heatmap, tables, timeline

MAX_STEPS = 12
# Shared out among the steps that are shown.
MAX_DRAWN_OPS = 200_000
MAX_DIFF_ROWS = 500


def of(trace: Trace, base: Trace | None, title: str) -> dict[str, Any]:
    overview = summary(trace)
    top_ops = [c | {"label": kernels.short_kernel_name(c["name"])} for c in overview["top_ops"]]
    walls = trace.steps.select(STEP_KEY).join(
        step_times.step_walls(step_times.op_spans(trace.ops)),
        on=STEP_KEY,
        how="left",
        maintain_order="left",
    )
    # The page opens on the step that `memory` shows for the scarcest memory.
    peaks = sorted(overview["peaks"], key=lambda peak: "CPU:" in peak["device"])
    first = [(event["rank"], event["step"]) for event in overview["out_of_memory"]]
    first += [(peak["rank"], peak["step"]) for peak in peaks[:1]]
    slowest = walls.top_k(1, by="wall_ns").select(STEP_KEY).rows()
    wanted = list(dict.fromkeys([*first, *slowest, *walls.select(STEP_KEY).rows()]))[:MAX_STEPS]
    shown = sorted(wanted)

    thinned = []
    if len(shown) < len(walls):
        thinned.append(
            f"the report has {len(shown)} of {len(walls):,} steps in detail: the highest peak, the "
            "slowest and the first; --step and --rank choose others"
        )
    steps = []
    for rank, step in shown:
        part = trace.select(rank=rank, step=step)
        steps.append(_step(part, rank, step, MAX_DRAWN_OPS // len(shown), thinned))

    changes = None
    if base is not None:
        changes = diff(base, trace)
        changes["rows"] = changes["rows"][:MAX_DIFF_ROWS]
    return {
        "title": title,
        "summary": {**overview, "top_ops": top_ops},
        "failures": ["\n".join(failure.report(event)) for event in overview["out_of_memory"]],
        "steps": steps,
        "opening_step": shown.index(wanted[0]),
        "job": heatmap.of(trace),
        "diff": changes,
        "thinned": list(dict.fromkeys(thinned)),
        "missing": {
            "memory": memory.NOT_RECORDED,
            "modules": top.NOT_RECORDED["module"],
            "kernels": missing_kernels.warnings(trace),
        },
    }


def _step(trace: Trace, rank: int, step: int, max_ops: int, thinned: list[str]) -> dict[str, Any]:
    spans = trace.ops.select("start_ns", end_ns)
    bounds = pl.concat([trace.steps.select(spans.columns), spans])
    origin_ns = bounds.select(pl.col("start_ns").min()).item() or 0
    length_ns = (bounds.select(pl.col("end_ns").max()).item() or 0) - origin_ns
    costs = top.op_costs(trace)
    return {
        "rank": rank,
        "step": step,
        "length_ns": max(length_ns, 1),
        "timeline": timeline.of(trace, origin_ns, max_ops, thinned),
        "modules": tables.modules(trace, costs, thinned),
        "ops": tables.ops(trace, costs, thinned),
        "graph": tables.graph(trace, costs, thinned),
        "allocators": allocators.of(trace, origin_ns, max(length_ns, 1), thinned),
    }
