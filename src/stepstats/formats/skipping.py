"""Which files --rank and --step need, going by what each file claims to hold.

A file's claim is not always its place in the trace: steps whose numbers collide move up, and files
that overlap in time become ranks of their own. So a file is skipped only where neither can matter.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from pathlib import Path

import polars as pl

from stepstats.formats.source import Claim
from stepstats.trace.making import make_trace


def needed(
    claims: Mapping[Path, Claim],
    other_ranks: list[set[int]],
    step: int | None,
    rank: int | None,
) -> list[Path]:
    """The files of `claims` to read. `other_ranks` has the ranks of each trace with no claim.

    Raises StepstatsError if the claims alone show that there is no such rank or step.
    """
    # The steps of a file of several ranks move up together, so any rank can renumber another.
    if any(len(ranks) > 1 for ranks in other_ranks):
        return list(claims)
    if rank is not None:
        own = {file: claim for file, claim in claims.items() if claim.rank == rank}
        if not own and {rank} not in other_ranks:
            if not other_ranks and _keep_their_ranks(claims.values()):
                must_have([(claim.rank, 0) for claim in claims.values()], None, rank)
            return list(claims)
        # A file moves only to a rank that no file claims, so no other can join these.
        claims, other_ranks = own, [ranks for ranks in other_ranks if rank in ranks]
    if step is None or other_ranks or not _keep_their_steps(claims.values()):
        return list(claims)
    must_have([(c.rank, s.number) for c in claims.values() for s in c.steps or ()], step, rank)
    return [file for file, c in claims.items() if any(s.number == step for s in c.steps or ())]


def must_have(keys: Iterable[tuple[int, int]], step: int | None, rank: int | None) -> None:
    """Refuse a rank or step that is not among these (rank, step) pairs, as a Trace would."""
    if rows := list(keys):
        steps = pl.DataFrame(rows, {"rank": pl.Int64, "step": pl.Int64}, orient="row")
        if not any(rank in (None, one) and step in (None, number) for one, number in rows):
            make_trace("", steps=steps).select(step=step, rank=rank)


def _keep_their_ranks(claims: Collection[Claim]) -> bool:
    return len({claim.rank for claim in claims}) == len(claims) or _keep_their_steps(claims)


def _keep_their_steps(claims: Collection[Claim]) -> bool:
    """Whether every step is known, and no two of a rank share a number or any time."""
    numbers: dict[int, list[int]] = defaultdict(list)
    spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for claim in claims:
        if claim.steps is None:
            return False
        numbers[claim.rank] += [step.number for step in claim.steps]
        spans[claim.rank] += [step.span_ns for step in claim.steps if step.span_ns]
    return all(len(set(own)) == len(own) for own in numbers.values()) and all(
        end_ns <= start_ns
        for own in spans.values()
        for (_, end_ns), (start_ns, _) in pairwise(sorted(own))
    )
