"""What torch.compile's events mean, and its reasons for a graph break or a recompile."""

import re

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.schema import end_ns, is_host

_op = pl.col("op")
# Dynamo times each stage of compiling, and of tuning or capturing kernels, under such a name. The
# exception runs in every call, where ranks agree on whether to compile.
is_compiling = _op.str.ends_with(" (dynamo_timed)") & ~_op.str.starts_with("guard_collective")
_wraps_compiling = _op.str.contains(r"^(dynamo|entire_\w+_compile)(_data: .*)?$")
# One run of a compiled graph. A backend other than Inductor's has no such event without gradients.
runs_graph = _op.str.contains("^(CompiledFunction$|## Call CompiledFxGraph )")

_MAX_REASON_LENGTH = 160
# The first pattern that matches a reason gives its cause.
_BREAK_CAUSES = {
    "disabled": r"torch\.(compiler|_dynamo)\.disable|graph_break",
    "branch": r"Data.dependent (branching|jump)|generic_jump",
    "value": r"(?i)\.item\b|tolist|\.numpy|data.dependent|dynamic shape operator",
    "logging": r"(?i)`print`|\(print\)|logg(er|ing)",
}
_RECOMPILE_CAUSES = {
    "mode": r"GLOBAL_STATE|\.training\b|requires_grad mismatch|dispatch key set mismatch",
    "shape": r"(size|stride|rank) mismatch|\.(size|stride)\(\)\[|^len\(",
    "constant": r" == ",
}


def without_traced_ops(events: pl.DataFrame) -> pl.DataFrame:
    """Make one op of each stretch of compiling. The ops inside it ran on fake tensors.

    Launches and kernels stay, since tuning really runs those.
    """
    stages = events.filter(is_compiling & is_host).select("lane", "start_ns", end_ns)
    if stages.is_empty():
        return events
    reached_ns = intervals.reached_ns.over("lane")
    outermost = stages.sort("start_ns", -pl.col("end_ns")).filter(
        (pl.col("start_ns") >= reached_ns).fill_null(True)
    )
    around = (
        events.select("lane", "start_ns")
        .with_row_index()
        .sort("start_ns")
        .join_asof(
            outermost.rename({"start_ns": "from_ns"}),
            left_on="start_ns",
            right_on="from_ns",
            by="lane",
            check_sortedness=False,
        )
        .sort("index")
    )
    is_stage = is_compiling & (pl.col("start_ns") == around["from_ns"])
    is_inside = pl.col("kind").is_in(["op", "range"]) & (end_ns <= around["end_ns"])
    # Old versions report a stage as an annotation, which would leave its thread idle.
    kind = pl.when(is_compiling & is_host).then(pl.lit("op")).otherwise("kind")
    return events.filter(is_stage | ~is_inside.fill_null(False)).with_columns(kind=kind)


def outside_the_model(ops: pl.DataFrame) -> pl.DataFrame:
    """Compiling is not the work of the module or the phase that set it off."""
    if not ops.select(is_compiling.any()).item():
        return ops
    marked = ops.select(is_compiling | _wraps_compiling).to_series()
    inside = intervals.nearest(ops["parent"], marked).is_not_null()
    return ops.with_columns(
        module=pl.when(~inside).then("module"),
        phase=pl.when(inside).then(pl.lit("other")).otherwise("phase"),
    )


def break_reason(text: str) -> tuple[str, str]:
    """A short reason, and its cause."""
    title, *rest = text.strip().splitlines() or [""]
    explanation = next((line for line in rest if "Explanation:" in line), "")
    cause = _cause(f"{title} {explanation}", _BREAK_CAUSES)
    if cause == "branch":
        title = "a branch depends on a tensor's value"
    # Some titles are generic, and only the explanation names what could not be traced.
    elif "`" not in title and (culprit := re.search(r"`[^`]+`", explanation)):
        title = f"{title.rstrip('.')} {culprit[0]}"
    return _clipped(title), cause


def recompile_reason(text: str) -> tuple[str, str]:
    """The check that failed, without its region's name or its comment, and its cause."""
    check = re.sub(r"^\S*\d+/\d+: |\s+#.*", "", text.strip().partition("\n")[0])
    return _clipped(check), _cause(check, _RECOMPILE_CAUSES)


def is_recompile(region: str) -> bool:
    """A region's name is its function's number, and how often that was compiled before."""
    return bool(re.search(r"\d/[1-9]\d*$", region))


def _cause(text: str, patterns: dict[str, str]) -> str:
    return next((cause for cause, one in patterns.items() if re.search(one, text)), "other")


def _clipped(text: str) -> str:
    text = text.strip().rstrip(".")
    return text if len(text) <= _MAX_REASON_LENGTH else f"{text[: _MAX_REASON_LENGTH - 1]}…"
