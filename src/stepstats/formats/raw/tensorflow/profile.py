"""The profiler's events, which all the steps of a window share."""

import polars as pl

from stepstats.capture.window import Step
from stepstats.dialects.tensorflow import allocators
from stepstats.dialects.tensorflow.events import COMPILING, PREFETCHER
from stepstats.formats.raw.tensorflow import kernels
from stepstats.formats.raw.tensorflow.compiled import Compiled
from stepstats.formats.xspace import accelerators, facts, host, memory, planes
from stepstats.formats.xspace.events import with_stats
from stepstats.trace import intervals
from stepstats.trace.schema import Int, end_ns

_COMMON = ["op", "kind", "device", "lane", "start_ns", "duration_ns", "link"]
_OF_XLA = ["hlo_op", "hlo_module", "program_id"]
_name = pl.col("name")


class Profile:
    def __init__(self, payload: bytes) -> None:
        decoded = planes.decode(payload)
        self.warnings = list(decoded.warnings)
        self.devices = facts.devices(decoded.plane_stats)
        events = with_stats(decoded)
        self._kernels = kernels.kernels(decoded)
        self._compiling = events.filter(_name.str.contains(COMPILING))
        self._levels = memory.levels(events).filter(allocators.is_of_tensors(pl.col("allocator")))
        self._prefetched = (
            decoded.with_stats("id", "buffered_elements")
            .filter(_name.str.contains(PREFETCHER))
            .select("start_ns", pl.col("id", "buffered_elements").cast(Int, strict=False))
            .sort("start_ns")
        )
        self.compiled = Compiled(payload, set(events["hlo_module"].drop_nulls().unique()))

        work = accelerators.to_ops(events, self.warnings)
        self._work = work.select(*_COMMON, *_OF_XLA, "moved_bytes")
        calls = events.filter(pl.col("correlation_id").is_not_null())
        self._launches = host.to_ops(calls, has_accelerator=True).select(*_COMMON, "line_id")

    def kernels(self, step: Step) -> pl.DataFrame:
        return kernels.keep(self._kernels, _began_in(self._kernels, step))

    def compiled_during(self, step: Step) -> bool:
        return _began_in(self._compiling, step).any()

    def counted_peaks(self, step: Step) -> pl.DataFrame:
        """By `allocator`, the highest `level_bytes` that its own events state during the step."""
        levels = self._levels.filter(_began_in(self._levels, step))
        return levels.group_by("allocator").agg(pl.col("level_bytes").max())

    def prefetched(self, steps: list[Step]) -> list[list[int]]:
        """For each of tf.data's prefetchers, how many elements it had ready at each request."""
        inside = pl.any_horizontal(_began_in(self._prefetched, step) for step in steps)
        # An event has no count if the prefetcher was busy with its store at that moment.
        ready = pl.col("buffered_elements").drop_nulls()
        counts = self._prefetched.filter(inside).group_by("id").agg(ready)
        return counts["buffered_elements"].to_list()

    def work_end_ns(self, step: Step) -> int | None:
        """When the step's last op or kernel ended."""
        _, work = self._on_accelerators(step)
        spans = (rows.select(end_ns) for rows in (self.kernels(step), work))
        last_ns: int | None = pl.concat(spans).max().item()
        return last_ns

    def with_device_work(self, ops: pl.DataFrame, step: Step) -> pl.DataFrame:
        """Add the step's calls of the driver under the ops that made them, and their kernels."""
        launches, work = self._on_accelerators(step)
        if launches.is_empty() and work.is_empty():
            return ops
        times = launches.select("line_id", time_ns="start_ns")
        launches = launches.with_columns(
            id=len(ops) + pl.int_range(pl.len()),
            parent=intervals.enclosing(times, ops, ["line_id"]),
        )
        firsts = launches.unique("link", keep="first").select("link", parent="id")
        work = work.join(firsts, on="link", how="left", maintain_order="left")
        targets = work.select(id="parent", placement="device").unique("id")
        launches = launches.join(targets, on="id", how="left", maintain_order="left")
        rows = pl.concat([ops, launches, work], how="diagonal_relaxed")
        rows = rows.with_columns(
            end_ns, id=pl.int_range(pl.len()), placement=pl.coalesce("placement", "device")
        )
        is_new = pl.col("id") >= len(ops)
        owner = intervals.nearest(rows["parent"], rows["id"] < len(ops))
        return rows.with_columns(
            pl.when(is_new).then(pl.col(name).gather(owner)).otherwise(name).alias(name)
            for name in ("node", "scope", "line", "call")
        )

    def _on_accelerators(self, step: Step) -> tuple[pl.DataFrame, pl.DataFrame]:
        """An accelerator runs behind its host, so work belongs to the step that launched it."""
        launches = self._launches.filter(_began_in(self._launches, step))
        link = pl.col("link")
        is_launched = link.is_in(self._launches["link"].implode()).fill_null(False)
        is_ours = pl.when(is_launched).then(link.is_in(launches["link"].implode()))
        return launches, self._work.filter(is_ours.otherwise(_began_in(self._work, step)))


def _began_in(events: pl.DataFrame, step: Step) -> pl.Series:
    return events["start_ns"].is_between(step.start_ns, step.end_ns or step.error_ns)
