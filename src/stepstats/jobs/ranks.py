"""`ranks` of a folder that is too large to load: a digest of each file, and those merged."""

import os
from pathlib import Path
from typing import NamedTuple

import polars as pl

from stepstats.analysis.ranks import Ranks, compare
from stepstats.analysis.ranks.digest import Digest, digest, merged
from stepstats.errors import StepstatsError
from stepstats.formats import folders, load, readers
from stepstats.formats.listing import listed
from stepstats.formats.source import UnreadableError
from stepstats.jobs.files import map_files
from stepstats.trace import numbering
from stepstats.trace.schema import STEP_KEY

MAX_FILE_WARNINGS = 20


class _File(NamedTuple):
    digest: Digest
    outline: folders.Outline
    warnings: tuple[str, ...]


def ranks(
    path_or_trace: load.Loadable,
    *,
    scheduler: str | None = None,
    step: int | None = None,
    kind: str | None = None,
) -> Ranks:
    """Each rank's time and memory, the stragglers that the others wait for, and what they did.

    Only steps of one `kind` are compared, by default the kind that takes most of the time.
    Files are read in local processes, or by the workers of the Dask `scheduler` at an address.
    """
    if isinstance(path_or_trace, str | os.PathLike):
        job, warnings = _digest_of(Path(path_or_trace), scheduler)
    elif scheduler is not None:
        raise StepstatsError("a scheduler reads files, so give it a path and not a Trace")
    else:
        trace = load.load(path_or_trace)
        job, warnings = digest(trace), list(trace.warnings)
    # No file can be skipped for `step`: it takes every step to tell who is a straggler.
    steps = job.steps["step"]
    if step is not None and step not in steps.to_list():
        raise StepstatsError(
            f"there is no step {step}: the steps run from {steps.min()!s} to {steps.max()!s}"
        )
    return compare(job, warnings, step, kind)


def _digest_of(path: Path, scheduler: str | None) -> tuple[Digest, list[str]]:
    # A cluster's workers have a working folder of their own.
    path = path if scheduler is None else path.absolute()
    with listed(path) as listing:
        files = load.sound(listing, map_files(_reduced, listing.files, scheduler))
    warnings = listing.warnings
    outlines = folders.placed({path: file.outline for path, file in files.items()}, warnings)
    own = list(dict.fromkeys(warning for path in outlines for warning in files[path].warnings))
    if more := len(own[MAX_FILE_WARNINGS:]):
        own[MAX_FILE_WARNINGS:] = [f"and {more:,} more warnings about single files"]

    digests = []
    shifts = numbering.shifts(one.steps.select(STEP_KEY).rows() for one in outlines.values())
    for (kept, outline), shift in zip(outlines.items(), shifts, strict=True):
        tables = files[kept].digest
        if shift or outline.rank_shift:
            key = pl.col("rank") + outline.rank_shift, pl.col("step") + shift
            tables = Digest._make(rows.with_columns(key) for rows in tables)
        digests.append(tables)
    return merged(digests), list(map(listing.shown, (*own, *warnings)))


def _reduced(path: Path) -> _File:
    """This is what runs on a worker."""
    if not os.path.lexists(path):
        raise UnreadableError(f"{path}: a worker cannot find it; all must see the same folder")
    source = readers.open_source(path)
    trace = readers.read(source)
    # Tables that are built on first use can turn out to be damaged.
    with readers.reading(source):
        return _File(digest(trace), folders.outline(trace), trace.warnings)
