"""Activations that lie idle across the peak, and the module whose checkpoint would free them."""

import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import MIB, Ranked, ranked
from stepstats.analysis.findings.replay import PeakStep
from stepstats.analysis.measures import repeats
from stepstats.trace import units
from stepstats.trace.schema import HOST_WORK_KINDS, is_host

MIN_BYTES, MIN_SHARE = 96 * MIB, 0.2
MAX_CANDIDATES = 8
# Outer modules hold the most, so the candidates are among them however deep a model is.
MAX_DEPTH = 32
# Of the modules that save at least this share of the best saving, the cheapest is chosen.
NEAR_BEST_SHARE = 0.9


class _Plan(NamedTuple):
    module: str
    saving_bytes: int
    cost_ns: int
    calls: int
    is_partly_done: bool
    dropped: pl.DataFrame


def idle_activations(step: PeakStep) -> Ranked | None:
    least_bytes = max(MIN_BYTES, MIN_SHARE * step.peak.peak_bytes)
    activations = step.held.filter(category="activation").drop_nulls(["module", "free_ns"])
    made_in = step.trace.ops["phase"].gather(activations["op_id"])
    activations = activations.filter(made_in.ne_missing("recompute"))
    if activations["bytes"].sum() < least_bytes:
        return None
    in_passes = pl.col("phase").is_in(["forward", "backward"]) & pl.col("module").is_not_null()
    ops = step.ops.filter(in_passes)
    if not (ops["phase"] == "backward").any():
        return None
    host = ops.filter(pl.col("kind").is_in(HOST_WORK_KINDS)).sort("start_ns")
    scopes = {name: _scopes(name) for name in ops["module"].unique()}
    held: Counter[str] = Counter()
    for name, size in (
        activations.group_by("module").agg(pl.col("bytes").sum()).sort("module").rows()
    ):
        held.update(dict.fromkeys(_scopes(name), size))

    done = _already_checkpointed(step.ops)
    plans = []
    for module, size in held.most_common(MAX_CANDIDATES):
        members = {name: within[module] for name, within in scopes.items() if module in within}
        left = {name: member for name, member in members.items() if member not in done}
        if size >= least_bytes and left:
            plans.append(_plan(step, module, _calls(host, left), len(left) < len(members)))
    best_bytes = max((plan.saving_bytes for plan in plans), default=0)
    if best_bytes < least_bytes:
        return None
    good = (
        plan
        for plan in plans
        if plan.saving_bytes >= max(NEAR_BEST_SHARE * best_bytes, least_bytes)
    )
    lists = _maybe_lists(scopes)
    whole_lists = {scope for scope in lists if "*" not in scope}
    plan = min(good, key=lambda plan: (plan.module in whole_lists, plan.cost_ns, -plan.calls))
    idle = plan.dropped.join(step.held, on="id", how="semi")
    lines = idle.group_by("line").agg(pl.col("bytes").sum()).sort("bytes", "line")
    idle_bytes = int(idle["bytes"].sum())
    which = f"each of {plan.module}" if "*" in plan.module else plan.module
    which = "each layer of the model" if plan.module == "*" else which
    if plan.is_partly_done:
        which += " that is not checkpointed yet"
    if plan.module in lists:
        which += " (or, if it is only a list, the code that calls its members)"
    return ranked(
        plan.saving_bytes / step.peak.peak_bytes,
        "checkpoint",
        f"{units.size(idle_bytes)} of activations wait for the backward pass at the peak",
        evidence.Checkpoint(
            **step.where, idle_bytes=idle_bytes, buffers=len(idle), calls=plan.calls
        ),
        f"Checkpoint {which}, to recompute them instead.",
        module=plan.module,
        line=lines["line"][-1] if len(lines) else None,
        saving_bytes=plan.saving_bytes,
        cost_ns=plan.cost_ns,
    )


def _already_checkpointed(ops: pl.DataFrame) -> set[str]:
    """The modules, at any level, most of whose forward ops are run again."""
    calls: dict[str, Counter[str]] = {"forward": Counter(), "recompute": Counter()}
    counted = ops.filter(pl.col("phase").is_in(list(calls)), kind="op").drop_nulls("module")
    for module, phase, count in counted.group_by("module", "phase").len().rows():
        calls[phase].update(dict.fromkeys(_scopes(module).values(), count))
    return {
        name for name, count in calls["recompute"].items() if 2 * count > calls["forward"][name]
    }


def _scopes(module: str) -> dict[str, str]:
    """What could be checkpointed around a module, such as `blocks.*`, and its member `blocks.0`."""
    if module.endswith("(self)"):
        return {}
    ends = islice(re.finditer(r"(?<=[^./])(?:[./]|$)", module), MAX_DEPTH)
    above = [module[: end.start()] for end in ends]
    starred = {repeats.outermost_starred(name): name for name in above}
    return {**{name: name for name in above}, **starred}


def _maybe_lists(scopes: dict[str, dict[str, str]]) -> set[str]:
    """Scopes with only numbered members. A trace does not say if they can be called themselves."""
    numbered, named = set[str](), set[str]()
    for module, within in scopes.items():
        for scope, member in within.items():
            (numbered if re.match(r"[./]\d+\b", module[len(member) :]) else named).add(scope)
    return numbered - named


def _calls(host: pl.DataFrame, members: dict[str, str]) -> pl.DataFrame:
    """Each unbroken run of one member's ops in one phase."""
    member = pl.col("module").replace_strict(members, default=None)
    return (
        host.with_columns(member=member)
        .with_columns(call=pl.struct("member", "phase").rle_id())
        .drop_nulls("member")
        .group_by("call")
        .agg(pl.col("member", "phase").first(), pl.col("start_ns").min(), pl.col("end_ns").max())
        .sort("start_ns")
    )


def _plan(step: PeakStep, module: str, calls: pl.DataFrame, is_partly_done: bool) -> _Plan:
    """Replay the step with each call's inner activations dropped, and made again for backward."""
    forward = calls.filter(phase="forward").select(
        "call", "member", called_ns="start_ns", returned_ns="end_ns"
    )
    backward = calls.filter(phase="backward").select(
        "member", again_ns="start_ns", done_ns="end_ns"
    )

    def during_calls(rows: pl.DataFrame, time: str) -> pl.DataFrame:
        rows = rows.drop_nulls(time).sort(time, maintain_order=True)
        rows = rows.join_asof(forward, left_on=time, right_on="called_ns")
        return rows.filter(pl.col(time) <= pl.col("returned_ns"))

    made = during_calls(step.buffers, "alloc_ns")
    lasting = made.filter((pl.col("free_ns") > pl.col("returned_ns")).fill_null(True))
    reads = step.reads.filter(phase="forward")
    if reads.is_empty():
        # Without dataflow, the last buffer that a call leaves is taken for its output.
        inner = lasting.filter(pl.col("alloc_order") < pl.col("alloc_order").max().over("call"))
    else:
        last_reads = reads.group_by("id").agg(read_ns=pl.col("start_ns").max())
        inner = lasting.join(last_reads, on="id", how="left")
        inner = inner.filter((pl.col("read_ns") <= pl.col("returned_ns")).fill_null(True))
    # Of a module's many backward calls, a forward call's own is the one that frees its buffers.
    backward_end_ns = step.ops.filter(is_host, phase="backward")["end_ns"].max()
    dropped = (
        inner.filter(pl.col("free_ns") <= backward_end_ns, category="activation")
        .sort("free_ns")
        .join_asof(
            backward, left_on="free_ns", right_on="again_ns", by="member", check_sortedness=False
        )
        .filter(pl.col("again_ns") > pl.col("returned_ns"))
        .with_columns(pl.col("again_ns").min().over("call"))
    )
    redone = dropped.group_by("call").agg(
        pl.col("again_ns").min(), pl.col("done_ns").max(), remade_ns=pl.col("alloc_ns").max()
    )
    # A call is run again only until it has made the last of what was dropped.
    repeated = during_calls(step.ops.filter(phase="forward"), "issued_ns").join(redone, on="call")
    cost_ns = int(repeated.filter(pl.col("issued_ns") <= pl.col("remade_ns"))["work_ns"].sum())
    # A checkpoint holds its inputs until its backward is done, even those that were not saved.
    inputs = (
        during_calls(reads, "start_ns")
        .join(step.buffers.select("id", "bytes", "alloc_ns", "free_ns"), on="id")
        .join(redone, on="call")
        .filter(pl.col("alloc_ns") < pl.col("called_ns"), pl.col("free_ns") < pl.col("again_ns"))
        .group_by("id")
        .agg(pl.col("bytes").first(), from_ns=pl.col("free_ns").first(), until_ns=pl.max("done_ns"))
    )
    freed = dropped.select(-pl.col("bytes"), from_ns="returned_ns", until_ns="again_ns")
    levels = step.replayed(pl.concat([freed, inputs.drop("id")]))
    # Running a call again needs as much room as it did the first time.
    rises = (
        during_calls(step.events, "time_ns")
        .join(made, on=["id", "call"], how="semi", maintain_order="left")
        .group_by("call")
        .agg(rise_bytes=pl.col("delta_bytes").cum_sum().max())
        .join(redone, on="call")
    )
    tops = levels[step.position(rises["again_ns"]) - 1] + rises["rise_bytes"].to_numpy()
    saving_bytes = step.saving_bytes(np.append(levels, tops))
    return _Plan(module, saving_bytes, cost_ns, len(redone), is_partly_done, dropped)
