"""How long a step would take if some of its ops were faster."""

import difflib
import fnmatch
import re
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
import polars as pl

from stepstats.analysis.measures import dependencies, missing_kernels
from stepstats.errors import StepstatsError
from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import is_host
from stepstats.trace.scopes import module_or_phase

MIN_FACTOR = 1e-3
MAX_LOADING_SHARE = 0.1
# These run inside the ops of other modules and phases, and do not get faster with those.
_GUEST_PHASES = ["communication", "recompute"]
_NAMES = ("module", "op", "node", "phase")


class Speedup(TypedDict):
    pattern: str
    # Null for infinity, which JSON lacks.
    factor: float | None
    ops: int
    time_ns: int


class WhatIf(TypedDict):
    steps: int
    measured_ns: int
    replayed_ns: int
    replay_error: float | None
    predicted_ns: int
    speedups: list[Speedup]
    warnings: list[str]


def whatif(trace: Trace, speedup: Mapping[str, float]) -> WhatIf:
    """Replay the steps with the ops that match each glob made that many times faster.

    A glob matches a module (with its submodules), op, kernel, node or phase, and all that runs
    inside or is launched by a match. Communication and recomputed work go by their own names, or
    by an annotation around them. Where several match, the last one counts.
    """
    missing = missing_kernels.warnings(trace)
    trace, notes = dependencies.slowest_rank(trace)
    ops = trace.ops
    factors = np.ones(len(ops))
    speedups: list[Speedup] = []
    for pattern, factor in speedup.items():
        if not factor >= MIN_FACTOR:
            raise StepstatsError(f"the factor for {pattern!r} must be at least {MIN_FACTOR}")
        matched = _matching(ops, pattern)
        factors[matched.to_numpy()] = factor
        speedups.append(
            {
                "pattern": pattern,
                "factor": None if factor == float("inf") else factor,
                "ops": int(matched.sum()),
                "time_ns": int(ops["self_ns"].filter(matched).sum()),
            }
        )
    graph = dependencies.build(trace)
    measured_ns = graph.length_ns
    loading_ns = ops.filter(is_host, factors == 1, phase="data")["self_ns"].sum()
    if speedup and loading_ns > MAX_LOADING_SHARE * measured_ns:
        notes.append(
            "loading input takes much of the step, and is taken to stay as long; if workers load "
            "ahead, they set the pace, and the wait for them grows by whatever is saved"
        )
    replayed_ns = graph.replay(np.ones(len(ops)))
    return {
        "steps": len(trace.steps),
        "measured_ns": measured_ns,
        "replayed_ns": replayed_ns,
        "replay_error": replayed_ns / measured_ns - 1 if measured_ns else None,
        "predicted_ns": graph.replay(factors),
        "speedups": speedups,
        "warnings": [*trace.warnings, *missing, *notes, *graph.warnings],
    }


def _matching(ops: pl.DataFrame, pattern: str) -> pl.Series:
    ops = ops.with_columns(module=module_or_phase)
    names = {column: ops[column].drop_nulls().unique().to_list() for column in _NAMES}
    # Kernel names have brackets of their own, so a name also matches itself.
    whole = re.compile(f"{fnmatch.translate(pattern)}|{re.escape(pattern)}\\Z")
    inside = re.compile(fnmatch.translate(pattern + "[./]*"))
    hits = {
        column: pl.col(column).is_in(
            pl.Series(
                [v for v in values if whole.match(v) or (column == "module" and inside.match(v))],
                dtype=pl.String,
            ).implode()
        )
        for column, values in names.items()
    }
    is_hit = ops.select(pl.any_horizontal(hits.values()).fill_null(False)).to_series()
    if not is_hit.any():
        known = [*names["module"], *names["op"]][:5000]
        close = [name for name in known if pattern.strip("*") in name][:3]
        close = close or difflib.get_close_matches(pattern, known)
        hint = f"; close names: {', '.join(name[:60] for name in sorted(close))}" if close else ""
        raise StepstatsError(f"no module, op or kernel matches {pattern!r}{hint}")
    parent, phase = ops["parent"], ops["phase"]
    is_guest = phase.is_in(_GUEST_PHASES).fill_null(False)
    own_parent = parent.set(is_guest & phase.ne_missing(phase.gather(parent)), None)
    is_annotation = ops.select(hits["op"] & (pl.col("kind") == "range")).to_series()
    return (
        intervals.nearest(own_parent, is_hit).is_not_null()
        | intervals.nearest(parent, is_annotation).is_not_null()
    )
