"""The cheapest changes that make a training step fit in memory. See docs/methods/plan.md."""

from collections.abc import Mapping
from typing import TypedDict, cast

import numpy as np
import polars as pl

from stepstats.analysis.fit import check_memory, check_sizes
from stepstats.analysis.measures import repeats
from stepstats.analysis.measures.holders import Group, Holder, groups, holders
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.analysis.plan import code, listed, subject
from stepstats.analysis.plan.changes import CHECKPOINT, OFFLOAD, PER_TENSOR
from stepstats.analysis.plan.planner import Planner
from stepstats.analysis.plan.replay import Choice, peak_of
from stepstats.dialects.ops import hides_its_reads
from stepstats.dialects.pytorch import training
from stepstats.errors import StepstatsError
from stepstats.trace import units
from stepstats.trace.model import Trace

HOLDER_ROWS = 5
# A listed option must save this share of the peak.
MIN_LISTED_SHARE = 0.01
_WHAT_CHANGES = {
    CHECKPOINT: "Runs its forward pass again during the backward pass. Results stay the same.",
    OFFLOAD: "Keeps what it saves for the backward pass on the host. Results stay the same.",
    PER_TENSOR: "Updates one tensor at a time, by the same formulas.",
}


class Option(TypedDict):
    """`saving_bytes` is how far it alone lowers the peak. Savings do not add up."""

    kind: str
    module: str | None
    saving_bytes: int
    cost_ns: int | None
    code: str | None
    # Whether a plan may make it. The others change the results, or need the job's own code edited.
    is_safe: bool
    basis: str
    changes: str


class Point(TypedDict):
    """`needed_bytes` is the peak, or on CUDA what the allocator reserves and the context."""

    peak_bytes: int
    needed_bytes: int
    cost_ns: int
    # What it does, in a few words.
    summary: str


class Chosen(Point):
    options: list[Option]
    code: str | None


class Lowest(Point):
    """`closing` has the sets of listed options that would then make it fit, by their kinds."""

    by_category: list[Group]
    holders: list[Holder]
    closing: list[list[str]]


class Plan(TypedDict):
    rank: int
    step: int
    device: str
    # The model that the code is for, if it is not the largest.
    model: str | None
    size: int | None
    step_ns: int | None
    peak_bytes: int
    needed_bytes: int
    context_bytes: int | None
    memory_bytes: int | None
    options: list[Option]
    plan: Chosen | None
    lowest: Lowest | None
    frontier: list[Point]
    warnings: list[str]


def plan(
    trace: Trace | Mapping[int, Trace], *, memory_bytes: int | None = None, at: int | None = None
) -> Plan:
    """The changes that fit a training step in `memory_bytes` and add the least time, with code.

    Without `memory_bytes`, it gives the frontier of peak against time. With recordings at two or
    three sizes, as for `fit`, it plans for the size `at`.
    """
    check_memory(memory_bytes)
    if isinstance(trace, Trace):
        if at is not None:
            raise StepstatsError("--at needs recordings at two sizes, as in 2=runs/2 4=runs/4")
        warnings = list(trace.warnings)
        planner = subject.recorded(trace, warnings)
    else:
        if at is None:
            raise StepstatsError(
                "with recordings at several sizes, give the one to plan for (--at)"
            )
        check_sizes(trace, at)
        warnings = [warning for size in sorted(trace) for warning in trace[size].warnings]
        planner = subject.at_size(trace, int(at), warnings)
    return _Answer(planner, memory_bytes, at).whole(warnings)


class _Answer:
    def __init__(self, planner: Planner, memory_bytes: int | None, size: int | None) -> None:
        self._planner, self._memory_bytes, self._size = planner, memory_bytes, size
        self._step, self._replay = planner.step, planner.replay
        self._rows = planner.changes.rows.to_dicts()
        self._writes_code = not self._step.is_guessed
        self._as_it_is = self._point(self._replay.nothing())

    def whole(self, warnings: list[str]) -> Plan:
        planner, step, memory_bytes = self._planner, self._step, self._memory_bytes
        choice = None if memory_bytes is None else planner.cheapest(memory_bytes)
        step_ns = self._step_ns()
        safe = [self._safe_option(number) for number in range(len(self._rows))]
        options = [option for option in safe if option["saving_bytes"] > 0] + self._listed_options()
        return {
            "rank": step.peak.rank,
            "step": step.peak.step,
            "device": step.peak.device,
            "model": next((row["model"] for row in self._rows if row["module"]), None),
            "size": self._size,
            "step_ns": step_ns,
            "peak_bytes": self._as_it_is["peak_bytes"],
            "needed_bytes": self._as_it_is["needed_bytes"],
            "context_bytes": planner.context_bytes,
            "memory_bytes": memory_bytes,
            "options": sorted(options, key=lambda one: (not one["is_safe"], -one["saving_bytes"])),
            "plan": None if choice is None else self._chosen(choice, safe),
            "lowest": self._lowest(memory_bytes) if memory_bytes and choice is None else None,
            "frontier": [] if memory_bytes else list(map(self._point, planner.frontier())),
            "warnings": list(dict.fromkeys([*warnings, *self._warnings()])),
        }

    def _step_ns(self) -> int | None:
        trace = self._step.trace
        kind = trace.steps.filter(**self._step.key)["kind"].item() or "other"
        found = (one["step_ns"] for one in StepTimes(trace).kinds if one["kind"] == kind)
        return next((round(step_ns * self._step.scale) for step_ns in found), None)

    def _made(self, choice: Choice) -> list[code.Change]:
        return [self._rows[number] for number in np.flatnonzero(choice)]

    def _point(self, choice: Choice) -> Point:
        blocks = self._replay.blocks(choice)
        return {
            "peak_bytes": self._planner.peak_bytes(blocks),
            "needed_bytes": self._planner.needed_bytes(blocks),
            "cost_ns": self._planner.cost_ns(choice),
            "summary": _summary(self._made(choice)),
        }

    def _chosen(self, choice: Choice, safe: list[Option]) -> Chosen:
        point = self._point(choice)
        before, after = (units.size(one["peak_bytes"]) for one in (self._as_it_is, point))
        size = "" if self._size is None else f" at size {self._size}"
        summary = f"Takes the peak{size} from {before} to {after}. Made by `stepstats plan`."
        return {
            **point,
            "options": [safe[number] for number in np.flatnonzero(choice)],
            "code": code.program(self._made(choice), summary) if self._writes_code else None,
        }

    def _safe_option(self, number: int) -> Option:
        row, alone = self._rows[number], self._replay.only([number])
        peak_bytes = max(self._replay.peak_bytes(alone), self._planner.floor_bytes)
        return {
            "kind": row["kind"],
            "module": _name(row),
            "saving_bytes": self._as_it_is["peak_bytes"] - peak_bytes,
            "cost_ns": row["cost_ns"],
            "code": code.snippet(row) if self._writes_code else None,
            "is_safe": True,
            "basis": "replayed" if self._writes_code else "estimated",
            "changes": _WHAT_CHANGES[row["kind"]],
        }

    def _listed_options(self) -> list[Option]:
        blocks = listed.described(self._step, self._replay.blocks(self._replay.nothing()))
        peak_bytes, found = self._as_it_is["peak_bytes"], list[Option]()
        for one in listed.LISTED:
            saving_bytes = peak_bytes - self._planner.peak_bytes(one.applied_to(self._step, blocks))
            if saving_bytes >= MIN_LISTED_SHARE * peak_bytes:
                found.append(
                    {
                        "kind": one.kind,
                        "module": None,
                        "saving_bytes": saving_bytes,
                        "cost_ns": 0 if one.kind == "free_gradients" else None,
                        "code": one.code if self._writes_code else None,
                        "is_safe": False,
                        "basis": one.basis,
                        "changes": one.changes,
                    }
                )
        return found

    def _lowest(self, memory_bytes: int) -> Lowest:
        step, choice = self._step, self._planner.lowest
        blocks = listed.described(step, self._replay.blocks(choice))
        place = peak_of(blocks)[1]
        ids = blocks.filter(pl.col("start") <= place, pl.col("end") > place).select("id")
        buffers = ids.join(step.buffers.drop("phase"), on="id")
        held = holders(step.trace, buffers, step.origin_ns)
        return {
            **self._point(choice),
            "by_category": groups(held, "category"),
            "holders": cast(list[Holder], held.head(HOLDER_ROWS).to_dicts()),
            "closing": self._closing(blocks, memory_bytes),
        }

    def _closing(self, blocks: pl.DataFrame, memory_bytes: int) -> list[list[str]]:
        """Each listed option that is enough alone, or else one set, taken greatest saving first."""
        left, taken = list(listed.LISTED), list[str]()
        while left:
            after = {one: one.applied_to(self._step, blocks) for one in left}
            needs = {one: self._planner.needed_bytes(rows) for one, rows in after.items()}
            if enough := [one for one in left if needs[one] <= memory_bytes]:
                return [[*taken, one.kind] for one in (enough[:1] if taken else enough)]
            best = min(left, key=needs.__getitem__)
            blocks, taken = after[best], [*taken, best.kind]
            # These two cannot be made together.
            rivals = {"micro_batches", "optimizer_in_backward"}
            left = [one for one in left if one != best and {one.kind, best.kind} != rivals]
        return []

    def _warnings(self) -> list[str]:
        planner, warnings = self._planner, []
        if not self._writes_code:
            warnings.append(
                "no code is written, since that needs a PyTorch job that this version of "
                "`stepstats record` recorded"
            )
        refused = planner.changes.refused.filter(pl.col("first").is_null())
        if len(refused):
            first = refused.sort("freed_bytes", "module").row(-1, named=True)
            count = units.count(refused["module"].n_unique(), "module")
            advice = training.way_around(first["side_effect"])
            warnings.append(
                f"{count} cannot be checkpointed, such as {first['module']}: "
                f"{first['side_effect']}{f'; {advice}' if advice else ''}"
            )
        ops = self._step.ops
        if (ops["phase"] == "recompute").any():
            warnings.append(
                "what is checkpointed already is left as it is; a recording without those "
                "checkpoints may give a lower peak or a cheaper plan"
            )
        if ops.select(hides_its_reads(pl.col("op")).any()).item():
            warnings.append("compiled code is left as it is; record without compiling to plan it")
        if planner.floor_bytes > self._replay.peak_bytes(self._replay.nothing()) // 2:
            warnings.append(
                f"steps with no backward pass need {units.size(planner.floor_bytes)}, and no plan "
                "lowers that; give them a smaller batch"
            )
        return warnings


def _name(row: code.Change) -> str | None:
    if row["first"] is None:
        return cast(str | None, row["module"])
    return f"{row['module'].removesuffix(' (self)')}[{row['first']}:{row['stop']}]"


def _summary(made: list[code.Change]) -> str:
    """Such as "checkpoint 4 of blocks.*.mlp, blocks.0"."""
    parts = []
    for kind in (CHECKPOINT, OFFLOAD):
        by_pattern: dict[str, list[str]] = {}
        for name in (str(_name(row)) for row in made if row["kind"] == kind):
            module, bracket, layers = name.partition("[")
            pattern = repeats.outermost_starred(module) + bracket + layers
            by_pattern.setdefault(pattern, []).append(name)
        names = [own[0] if len(own) == 1 else f"{len(own)} of {p}" for p, own in by_pattern.items()]
        parts += [f"{kind} {', '.join(names)}"] if names else []
    parts += ["update tensor by tensor"] * any(row["kind"] == PER_TENSOR for row in made)
    return "; ".join(parts) or "no change"
