"""The step in which an allocator peaked, ready to be replayed with other lifetimes."""

from functools import cached_property

import numpy as np
import polars as pl

from stepstats.analysis.findings.evidence import AtPeak
from stepstats.analysis.measures.holders import buffers_of, levels_of, live_after
from stepstats.analysis.measures.peaks import Peak
from stepstats.trace import intervals
from stepstats.trace.intervals import Ints
from stepstats.trace.model import Trace
from stepstats.trace.schema import end_ns

NEVER_NS = 2**62


class PeakStep:
    """The costly parts are worked out on first use, since most findings give up before that."""

    def __init__(self, trace: Trace, peak: Peak, work_ns: pl.Series) -> None:
        self.trace, self.peak, self._work_ns = trace, peak, work_ns
        self.where = AtPeak(
            rank=peak.rank, step=peak.step, device=peak.device, peak_bytes=peak.peak_bytes
        )
        self.buffers = buffers_of(trace, peak.key)
        self.held = self.buffers.filter(live_after(peak.order))

    @cached_property
    def events(self) -> pl.DataFrame:
        own = levels_of(self.trace, self.peak.key)
        return own.select("id", "delta_bytes", "held_bytes", pl.col("time_ns").cum_max())

    @cached_property
    def ops(self) -> pl.DataFrame:
        """With `issued_ns`: when the outermost op that ran or launched each one began."""
        columns = ["id", "rank", "step", "op", "kind", "module", "phase", "start_ns"]
        outer = intervals.outermost(self.trace.ops["parent"], self.trace.ops["kind"] == "op")
        issued_ns = pl.col("start_ns").gather(outer).fill_null(pl.col("start_ns"))
        ops = self.trace.ops.select(*columns, end_ns, work_ns=self._work_ns, issued_ns=issued_ns)
        return ops.filter(rank=self.peak.rank, step=self.peak.step)

    @cached_property
    def reads(self) -> pl.DataFrame:
        """A row per use of a buffer: its `id`, and the `reader` with its phase and times."""
        edges = self.trace.edges.select(id="allocation", reader="consumer")
        edges = edges.filter(pl.col("id").is_in(self.buffers["id"].implode()))
        readers = self.trace.ops.select("phase", "start_ns", end_ns)
        return edges.hstack(readers.select(pl.all().gather(edges["reader"])))

    def position(self, times_ns: pl.Series) -> Ints:
        """How many events came before each time."""
        times = times_ns.fill_null(NEVER_NS).to_numpy()
        return np.searchsorted(self.events["time_ns"].to_numpy(), times)

    def replayed(self, changes: pl.DataFrame) -> Ints:
        """The level after each event, with `bytes` more held from `from_ns` to `until_ns`."""
        deltas = np.zeros(len(self.events) + 1, np.int64)
        size = changes["bytes"].to_numpy()
        np.add.at(deltas, self.position(changes["from_ns"]), size)
        np.add.at(deltas, self.position(changes["until_ns"]), -size)
        levels: Ints = self.events["held_bytes"].to_numpy() + deltas.cumsum()[:-1]
        return levels

    def saving_bytes(self, levels: Ints) -> int:
        return int(self.peak.peak_bytes - max(levels.max(), self.peak.baseline_bytes))
