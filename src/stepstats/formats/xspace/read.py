"""XSpace to Trace."""

import re
from functools import partial
from pathlib import Path

import polars as pl

from stepstats.dialects.tables import interpreted_trace
from stepstats.formats import clock
from stepstats.formats.source import Source
from stepstats.formats.xspace import accelerators, facts, host, memory, origins, planes, steps
from stepstats.formats.xspace.events import WANTED, is_read, with_stats
from stepstats.trace import intervals
from stepstats.trace.joining import with_key
from stepstats.trace.model import Trace
from stepstats.trace.steps import back_to_back

FORMAT = "XSpace"
FILE_NAMES = ("*.xplane.pb",)

# The first plane: its length, its id unless that is zero, and the start of its name.
_NUMBER = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_START = re.compile(
    rb"\n%b(\x08%b)?\x12%b(/host:|/device:|/custom:|#Chip|Task Environment|Host CPUs|Syscalls)"
    % (_NUMBER, _NUMBER, _NUMBER)
)


def recognises(source: Source) -> bool:
    return bool(_START.match(source.head))


def read(source: Source) -> Trace:
    payload = source.read()
    decoded = planes.decode(payload, WANTED, is_read)
    warnings = [f"the profiler reported: {' '.join(text.split())}" for text in decoded.warnings]
    events = clock.possible(with_stats(decoded), warnings)
    devices = partial(facts.devices, decoded.plane_stats)
    del decoded

    work = accelerators.to_ops(events, warnings)
    ops = _joined(host.to_ops(events, has_accelerator=len(work) > 0), work)
    # Of the other events, only those that mark a step or count memory are still needed.
    events = events.filter(steps.may_mark | memory.is_change)
    ran = set(ops["hlo_op"].drop_nulls().unique())
    ops = origins.placed(ops, origins.instructions(payload, ran, warnings))
    bounds, ops = steps.split(events, ops, warnings)
    bounds = steps.with_kinds(bounds, ops)
    tables = memory.to_tables(events, ops, bounds, warnings)
    trace = interpreted_trace(FORMAT, warnings, ops=ops, steps=bounds, devices=devices, **tables)
    return with_key(back_to_back(trace), rank=pl.lit(_rank(source.path)))


def _joined(on_host: pl.DataFrame, work: pl.DataFrame) -> pl.DataFrame:
    """One table, where accelerator work has its launch as its parent."""
    on_host = on_host.with_columns(id=pl.int_range(pl.len()), parent=host.nested(on_host))
    # Work goes by the name of the op around its launch. With no such op, it keeps its own name.
    in_op = intervals.has_ancestor(on_host["parent"], on_host["kind"] == "op")
    stands_alone = (pl.col("kind") == "launch") & ~pl.lit(in_op)
    on_host = on_host.with_columns(parent=pl.when(~stands_alone).then("parent"))
    if work.is_empty():
        return on_host.with_columns(placement="device")
    launches = on_host.select("id", "kind", "link").filter(kind="launch")
    launches = launches.unique("link", keep="first", maintain_order=True)
    work = work.join(
        launches.select("link", parent="id"), on="link", how="left", maintain_order="left"
    )
    targets = work.select("parent", "device").drop_nulls().unique("parent", maintain_order=True)
    on_host = on_host.with_columns(
        placement=on_host["device"].clone().scatter(targets["parent"], targets["device"])
    )
    parts = [on_host, work.with_columns(placement="device")]
    return pl.concat(parts, how="diagonal_relaxed").with_columns(id=pl.int_range(pl.len()))


def _rank(path: Path) -> int:
    """A file does not state its rank. The profiler saves a run's hosts side by side."""
    if not path.absolute().match("plugins/profile/*/*.xplane.pb*"):
        return 0
    return sum(other.name < path.name for other in path.parent.glob("*.xplane.pb*"))
