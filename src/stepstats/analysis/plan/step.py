"""The training step that a plan is made for: its buffers, and which of them autograd keeps.

A replay has to put new events between the recorded ones. So it goes by *places*, which are times
in nanoseconds from the step's start, with room for a million events in each nanosecond.
"""

from functools import cached_property

import numpy as np
import polars as pl

from stepstats.analysis.measures.holders import in_allocator
from stepstats.analysis.measures.peaks import Peak
from stepstats.analysis.plan import guesses
from stepstats.dialects.pytorch import training
from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import HOST_WORK_KINDS, end_ns, inside_ns, is_host

PLACES_PER_NS = 2**20
BEFORE, NEVER = -(2**62), 2**62
# A number that an op wraps in a tensor is kept by autograd even under a checkpoint.
MAX_SCALAR_BYTES = 8
made_ns = pl.col("alloc_ns").fill_null(BEFORE)


class Step:
    def __init__(
        self, trace: Trace, peak: Peak, sizes: pl.DataFrame | None = None, scale: float = 1
    ) -> None:
        """At another batch size, `sizes` has each buffer's `id` and `bytes`, and ops take `scale`
        times as long."""
        self.trace, self.peak, self._sizes, self.scale = trace, peak, sizes, scale
        self.key = {"rank": peak.rank, "step": peak.step}
        self.origin_ns: int = trace.steps.filter(**self.key)["start_ns"].item()
        self.is_guessed = trace.calls.filter(**self.key).is_empty()

    def place(self, time_ns: pl.Expr | str) -> pl.Expr:
        time_ns = pl.col(time_ns) if isinstance(time_ns, str) else time_ns
        return (time_ns - self.origin_ns) * PLACES_PER_NS

    @cached_property
    def ops(self) -> pl.DataFrame:
        """The host's ops. `node` is the outermost op of the autograd node that each is part of."""
        ops = self.trace.ops
        if self.is_guessed:
            reads = self._edges.with_columns(reader=self._outermost.gather(self._edges["reader"]))
            guessed = guesses.forward_ops(self._outer_ops, self.all_buffers, reads)
            ops = ops.drop("forward_op").join(guessed, on="id", how="left", maintain_order="left")
        node = intervals.outermost(ops["parent"], ops["forward_op"].is_not_null())
        return ops.with_columns(end_ns, node=node, inside_ns=inside_ns).filter(is_host, **self.key)

    @cached_property
    def calls(self) -> pl.DataFrame:
        if self.is_guessed:
            return guesses.calls(self._outer_ops)
        return self.trace.calls.filter(**self.key)

    @cached_property
    def _outermost(self) -> pl.Series:
        return outermost_work(self.trace.ops)

    @cached_property
    def _outer_ops(self) -> pl.DataFrame:
        ops = self.trace.ops.filter(pl.col("id") == self._outermost, is_host, **self.key)
        return ops.select("id", "module", "phase", "start_ns", end_ns).sort("start_ns")

    @cached_property
    def _edges(self) -> pl.DataFrame:
        edges = self.trace.edges.select(id="allocation", reader="consumer").drop_nulls()
        return edges if len(edges) else guesses.reads(self._outer_ops, self.all_buffers)

    @cached_property
    def all_buffers(self) -> pl.DataFrame:
        """Those of every allocator, each with the places of its `start` and `end`."""
        buffers = self.trace._buffers.in_step(self.peak.rank, self.peak.step)
        buffers = buffers.with_columns(recorded_bytes="bytes")
        if self._sizes is not None:
            buffers = buffers.update(self._sizes, on="id")
        events = pl.concat(
            buffers.select("id", order=f"{kind}_order", time_ns=f"{kind}_ns", side=pl.lit(side))
            for kind, side in (("alloc", "start"), ("free", "end"))
        )
        events = events.drop_nulls("time_ns").sort("order")
        # Events can share a time, or be slightly out of order by it.
        count = pl.int_range(pl.len())
        events = events.with_columns(
            place=self.place((pl.col("time_ns") - count).cum_max() + count), event=count
        )
        for side, absent in (("start", BEFORE), ("end", NEVER)):
            own = events.filter(side=side).select(
                "id", pl.col("place").alias(side), pl.col("event").alias(f"{side}_event")
            )
            buffers = buffers.join(own, on="id", how="left", maintain_order="left")
            buffers = buffers.with_columns(pl.col(side).fill_null(absent))
        made_in = self.trace.ops["phase"].gather(buffers["op_id"])
        return buffers.with_columns(phase=made_in, is_own=in_allocator(self.peak.key))

    @cached_property
    def buffers(self) -> pl.DataFrame:
        """Those of the allocator that is to fit."""
        return self.all_buffers.filter("is_own")

    @cached_property
    def reads(self) -> pl.DataFrame:
        """A row per use of a buffer: its `id`, and the reader's `node`, `phase` and times."""
        readers = self.ops.select("node", "phase", "inside_ns", "end_ns", reader="id")
        return self._edges.join(readers, on="reader")

    @cached_property
    def writes(self) -> pl.DataFrame:
        """A row per change in place: the buffer's `id`, and the op's `inside_ns`."""
        writers = self.ops.select("inside_ns", "start_ns", op_id="id")
        buffers = self.all_buffers.filter(~training.is_statistic.fill_null(False))
        return (
            self.trace.tensors.select("op_id", id="allocation")
            .join(writers, on="op_id")
            .join(buffers.select("id", "alloc_ns"), on="id")
            .filter(made_ns < pl.col("start_ns"))
            .select("id", "inside_ns")
        )

    @cached_property
    def nodes(self) -> pl.DataFrame:
        """Each node of the backward pass, in order, with the times of its forward op.

        By `applied_ns` it has done its own work, and by `done_ns` it has passed on the results.
        """
        nodes = (
            self.ops.drop_nulls("forward_op")
            .group_by("node")
            .agg(
                pl.col("forward_op").sort_by("start_ns").first(),
                began_ns=pl.col("start_ns").min(),
                applied_ns=pl.col("end_ns").min(),
                done_ns=pl.col("end_ns").max(),
            )
        )
        forward = self.ops.select(
            "inside_ns",
            forward_op="id",
            forward_start_ns="start_ns",
            forward_end_ns="end_ns",
            saves_first=training.saves_before_running,
        )
        return nodes.join(forward, on="forward_op").sort("began_ns")

    @cached_property
    def saved(self) -> pl.DataFrame:
        """A row for each node and each buffer that the forward pass saved for it.

        No trace lists these. They are what the node reads, or frees, of the buffers that existed
        when its forward op ended. `frees` marks the node that lets go of a buffer last.
        """
        buffers = self.all_buffers.filter(pl.col("bytes") > MAX_SCALAR_BYTES)
        freed = (
            buffers.drop_nulls("free_ns")
            .sort("free_ns")
            .join_asof(self.nodes, left_on="free_ns", right_on="began_ns")
            .filter(pl.col("free_ns") <= pl.col("done_ns"))
        )
        pairs = pl.concat(rows.select("id", "node") for rows in (self.reads, freed))
        own = buffers.select("id", "bytes", "alloc_ns", "free_ns", "end", "category", "is_own")
        return (
            pairs.unique()
            .join(self.nodes, on="node")
            .join(own, on="id")
            .filter(made_ns <= pl.col("forward_end_ns"))
            .with_columns(
                frees=pl.col("free_ns").is_between("began_ns", "done_ns").fill_null(False)
            )
            .with_columns(
                until=pl.when("frees")
                .then("end")
                .otherwise(pl.min_horizontal("end", self.place("done_ns")))
            )
            .sort("node", "id")
        )

    @cached_property
    def used_until(self) -> pl.DataFrame:
        """For each buffer that autograd frees, the place `until` which it would be held without.

        That is taken to be its last use outside the backward pass.
        """
        freed = self.buffers.join(self.saved.filter("frees"), on="id", how="semi")
        made = freed.select("id", end_ns=self.trace.ops.select(end_ns)[:, 0].gather(freed["op_id"]))
        used = self.reads.filter(pl.col("node").is_null()).select("id", "end_ns")
        last = pl.concat([made, used, self._cached_casts(freed)]).group_by("id").max()
        until = self.place("end_ns").clip(pl.col("start") + 1, "end")
        return freed.join(last, on="id").select("id", until=until.fill_null(pl.col("end")))

    def _cached_casts(self, buffers: pl.DataFrame) -> pl.DataFrame:
        """Autocast's copies of the weights that train, which it holds to the end of the pass."""
        casts = self.ops.filter(training.is_cast).join(
            self.nodes, left_on="id", right_on="forward_op", how="semi"
        )
        copies = buffers.filter(pl.col("op_id").is_in(casts["id"].implode()))
        weights = self.buffers.filter(category="parameter").select("id", bytes=pl.col("bytes") // 2)
        taken = self.reads.join(weights, on="id").sort("inside_ns")
        copies = copies.sort("alloc_ns").join_asof(
            taken.select("bytes", "inside_ns", "end_ns"),
            left_on="alloc_ns",
            right_on="inside_ns",
            by="bytes",
            check_sortedness=False,
        )
        copies = copies.filter(pl.col("alloc_ns") <= pl.col("end_ns"))
        began_ns = self.nodes["began_ns"]
        following = np.searchsorted(began_ns, copies["alloc_ns"]).clip(0, len(began_ns) - 1)
        return copies.select("id", end_ns=began_ns.gather(following) - 1)


def outermost_work(ops: pl.DataFrame) -> pl.Series:
    """For each op, the outermost op around it that is work and not a mere annotation."""
    return intervals.outermost(ops["parent"], ops["kind"].is_in(HOST_WORK_KINDS))


def during(regions: pl.DataFrame, rows: pl.DataFrame, time: str) -> pl.DataFrame:
    """A row for each of `regions` and each of `rows` whose `time` is in it. Regions can overlap."""
    rows = rows.drop_nulls(time).sort(time, maintain_order=True)
    first = pl.lit(rows[time].search_sorted(regions["called_ns"], side="left"))
    end = pl.lit(rows[time].search_sorted(regions["returned_ns"], side="right"))
    pairs = regions.with_columns(row=pl.int_ranges(first, end)).explode("row", empty_as_null=False)
    return pairs.drop("row").hstack(rows[pairs["row"]])
