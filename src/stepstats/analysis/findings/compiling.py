"""Graph breaks and recompiles. What mending one would save is not known, so none has a saving."""

from collections.abc import Iterator

import polars as pl

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import Ranked, ranked
from stepstats.analysis.measures.timed import Timed
from stepstats.trace import units
from stepstats.trace.schema import STEP_KEY

# Of each kind. The table `interruptions` has them all.
MAX_LINES = 2

_MEND_BREAK = {
    "branch": "Choose with torch.where or torch.cond, or decide outside the compiled code.",
    "value": "Keep the value in a tensor, or read it outside the compiled code.",
    "logging": "Print or log outside the compiled code.",
    "disabled": "If the break is no longer needed, remove it.",
}
_MEND_ANY_BREAK = "Move this outside the compiled code; TORCH_LOGS=graph_breaks says more."
_MEND_RECOMPILE = {
    "shape": "Keep the shape fixed, or call torch._dynamo.mark_dynamic before the first step.",
    "constant": "Keep the value fixed, or hold it in a tensor.",
}
_MEND_ANY_RECOMPILE = "Keep this the same in every step; TORCH_LOGS=recompiles says more."


def interrupted(whole: Timed) -> list[Ranked]:
    rows = whole.trace.interruptions
    if rows.is_empty():
        return []
    return [
        *_recompiles(rows.filter(kind="recompile"), whole),
        *_breaks(rows.filter(kind="graph_break"), whole),
    ]


def _recompiles(rows: pl.DataFrame, whole: Timed) -> Iterator[Ranked]:
    # One change fails the checks of each graph that it flows through, so the first is the cause.
    steps = rows.group_by(STEP_KEY, maintain_order=True).agg(
        pl.col("line", "reason", "cause").first(), pl.col("duration_ns").sum()
    )
    # Going between training and evaluation has to compile once more.
    lines = (
        steps.filter(pl.col("cause").ne_missing("mode"))
        .sort(STEP_KEY)
        .group_by("rank", "line", "cause", maintain_order=True)
        .agg("step", pl.col("reason").first(), pl.col("duration_ns").sum())
    )
    for row in _costliest(lines, "line", "cause").head(MAX_LINES).iter_rows(named=True):
        numbers, reason, time_ns = row["step"], row["reason"], row["duration_ns"]
        when = f"{len(numbers)} steps" if numbers[1:] else f"Step {numbers[0]}"
        yield ranked(
            time_ns / max(whole.times.observed_ns, time_ns, 1),
            "recompile",
            f"{when} spent {units.duration(time_ns)} recompiling{_because(reason)}",
            evidence.Recompile(rank=row["rank"], reason=reason, steps=numbers, compile_ns=time_ns),
            _MEND_RECOMPILE.get(row["cause"], _MEND_ANY_RECOMPILE),
            line=row["line"],
        )


def _breaks(rows: pl.DataFrame, whole: Timed) -> Iterator[Ranked]:
    lines = rows.group_by("rank", "line", maintain_order=True).agg(
        pl.col("reason", "cause").first(), pl.col("duration_ns").median().cast(pl.Int64)
    )
    lines = _costliest(lines, "line")
    for place, row in enumerate(lines.head(MAX_LINES).iter_rows(named=True)):
        reason, time_ns = row["reason"], row["duration_ns"]
        cost = f", with {units.duration(time_ns)} a step between the parts" if time_ns else ""
        change = _MEND_BREAK.get(row["cause"], _MEND_ANY_BREAK)
        if place == MAX_LINES - 1 and (more := len(lines) - MAX_LINES):
            change += f" The table `interruptions` has {units.count(more, 'more break')}."
        yield ranked(
            (time_ns or 0) / max(whole.times.step_ns or 0, time_ns or 1),
            "graph_break",
            f"A graph break splits the compiled code{cost}{_because(reason)}",
            evidence.GraphBreak(
                rank=row["rank"], reason=reason, between_ns=time_ns, breaks=len(lines)
            ),
            change,
            line=row["line"],
        )


def _costliest(rows: pl.DataFrame, *key: str) -> pl.DataFrame:
    """Ranks repeat each other, so each `key` keeps only the rank where it took longest."""
    ordered = rows.sort("duration_ns", descending=True, nulls_last=True, maintain_order=True)
    return ordered.unique(key, keep="first", maintain_order=True)


def _because(reason: str | None) -> str:
    return f": {reason}" if reason else ""
