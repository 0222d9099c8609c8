"""The SQLite export of Nsight Systems to Trace."""

import polars as pl

from stepstats.dialects.tables import interpreted_trace
from stepstats.formats import foreign, step_finding, streams
from stepstats.formats.codecs import database
from stepstats.formats.nsight import events, ranges
from stepstats.formats.nsight.facts import Facts
from stepstats.formats.pytorch import ops as pytorch_ops
from stepstats.formats.source import NSIGHT_FORMAT, Source, UnreadableError
from stepstats.trace.joining import concat, with_key
from stepstats.trace.model import Trace, changed
from stepstats.trace.schema import conform, is_host

FORMAT = NSIGHT_FORMAT
FILE_NAMES = ("*.sqlite",)


def recognises(source: Source) -> bool:
    """A database that cannot be looked into is taken too, so that its refusal can say why."""
    if not database.is_database(source) or source.gzipped:
        return database.is_database(source)
    try:
        with database.opened(source) as opened:
            return _is_export(opened)
    except UnreadableError:
        return True


def read(source: Source) -> Trace:
    warnings: list[str] = []
    with database.opened(source) as opened:
        if not _is_export(opened):
            raise foreign.of_database(source, opened.tables)
        strings = events.Strings(opened)
        rows, facts = events.decode(opened, strings, warnings), Facts(opened, strings)
    if rows.is_empty():
        raise source.nothing_recorded("profile with `nsys profile --trace=cuda,nvtx`")
    traces = []
    for process, rank in facts.ranks(rows, warnings).items():
        trace = _of_process(rows.filter(process=process), process, facts, warnings)
        traces.append(with_key(trace, rank=pl.lit(rank)))
    return changed(concat(traces), warnings=tuple(dict.fromkeys(warnings)))


def _is_export(opened: database.Database) -> bool:
    """Nsight Systems makes only the tables that it has rows for."""
    signs = ("CUPTI_ACTIVITY_KIND_", "NVTX_EVENTS", "TARGET_INFO_", "META_DATA_EXPORT")
    return "StringIds" in opened.tables and any(name.startswith(signs) for name in opened.tables)


def _of_process(rows: pl.DataFrame, process: int, facts: Facts, warnings: list[str]) -> Trace:
    """Each process numbers its own launches, so it is read by itself."""
    rows, steps = ranges.in_steps(streams.one_at_a_time(rows, warnings), warnings)
    ops = pytorch_ops.to_ops(rows)
    ops = ops.with_columns(
        phase=ranges.phases(ops, facts.autograd_lanes(process)),
        moved_bytes=pl.coalesce("copied_bytes", "moved_bytes"),
    )
    ops = streams.with_earlier_work(ops)
    trace = interpreted_trace(
        FORMAT,
        ops=conform("ops", ops),
        steps=steps,
        edges=streams.waits(ops),
        runs=facts.runs(),
        devices=facts.devices(process, sorted(ops.filter(~is_host)["device"].unique())),
    )
    return step_finding.timed(trace)
