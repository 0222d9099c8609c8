"""A trace as a graph of moments, each of which follows the last of those that it depends on.

Every op has two moments, its start and its end. docs/methods/path.md gives the rules.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from stepstats.analysis.measures import kinds, step_times
from stepstats.analysis.measures.step_clock import StepClock
from stepstats.dialects.gpu import driver
from stepstats.errors import StepstatsError
from stepstats.trace import intervals
from stepstats.trace.intervals import Ints
from stepstats.trace.model import Trace
from stepstats.trace.schema import end_ns, is_device_work, is_host

# A hand-over is the delay between an op's being ready and a stream or executor starting it.
# A longer delay than this is taken for a wait on something else, which is then looked for.
HANDOVER_NS = 30_000
# A replay keeps at most this much of a hand-over. The rest has no cause in the trace, and shows as
# the replay's error.
MAX_HANDOVER_NS = 100_000


@dataclass
class Graph:
    """Moments are numbered in order of time, so every link leads to a higher number.

    Moment 0 is the beginning. Times count from it, and are on a `StepClock`.
    """

    ops: pl.DataFrame
    time_ns: Ints
    # The op that starts or ends at each moment, and each op's two moments.
    op: Ints
    start: Ints
    end: Ints
    # Sorted by target.
    sources: Ints
    targets: Ints
    # The last of each moment's sources, and the time from that one to it.
    cause: Ints
    lag_ns: Ints
    # The op whose own time that lag is, or -1 for a gap.
    owner: Ints
    # Whether the lag is a wait for an executor or a stream to start the op.
    is_handover: np.ndarray
    # Until when an accelerator ran work from before the first step. That time is no step's.
    behind_ns: int
    # The time before which each moment cannot come, because of that work.
    earliest_ns: Ints
    warnings: list[str]

    @property
    def length_ns(self) -> int:
        return int(self.time_ns[-1]) - self.behind_ns

    def replay(self, speedups: np.ndarray) -> int:
        """The length of the whole, with each op's own time divided by its speedup."""
        times_ns = self._replayed_times(speedups)
        length_ns = int(times_ns.max()) - self.behind_ns
        if not self.behind_ns:
            return length_ns
        # A quicker accelerator catches up with its host only once. In a long run, the steps take
        # at least the host's time, less any in which it waited for the work from before them.
        host_ends = self.end[self.ops.select(is_host).to_series().to_numpy()]
        waited_ns = max(self.time_ns[host_ends].max(initial=0) - self.length_ns, 0)
        return max(length_ns, int(times_ns[host_ends].max(initial=0) - waited_ns))

    def _replayed_times(self, speedups: np.ndarray) -> Ints:
        lag_ns = np.where(self.is_handover, self.lag_ns.clip(max=MAX_HANDOVER_NS), self.lag_ns)
        lag_ns = np.rint(lag_ns / np.append(speedups, 1)[self.owner]).astype(np.int64)
        times = self.earliest_ns.tolist()
        # Each time needs those before it, so this cannot be done by columns.
        links = (self.sources.tolist(), self.targets.tolist(), lag_ns[self.targets].tolist())
        for source, target, lag in zip(*links, strict=True):
            if (time := times[source] + lag) > times[target]:
                times[target] = time
        return np.array(times, np.int64)

    def slack_ns(self) -> Ints:
        """How much later each moment could come without making the whole any longer."""
        latest = [int(self.time_ns[-1])] * len(self.time_ns)
        links = (self.sources, self.targets, self.lag_ns[self.targets])
        for source, target, lag in zip(*(column[::-1].tolist() for column in links), strict=True):
            if (time := latest[target] - lag) < latest[source]:
                latest[source] = time
        return np.array(latest, np.int64) - self.time_ns

    def critical(self) -> Ints:
        """The moments that set the length, in order, without the beginning."""
        cause, moment, chain = self.cause.tolist(), len(self.cause) - 1, []
        first = max(int(np.searchsorted(self.time_ns, self.behind_ns)), 1)
        while moment >= first:
            chain.append(moment)
            moment = cause[moment]
        return np.array(chain[::-1], np.int64)


def slowest_rank(trace: Trace) -> tuple[Trace, list[str]]:
    """One kind of step and one rank to analyse. What a step needs of other ranks is not known."""
    if not trace.ops.select((is_host | is_device_work).any()).item():
        raise StepstatsError(
            "the trace has no timed ops; record some with `stepstats record` or a profiler"
        )
    trace, notes = kinds.main(trace)
    if trace.steps["rank"].n_unique() == 1:
        return trace, notes
    lengths = intervals.union_ns(step_times.op_spans(trace.ops), ["rank"])
    lengths = lengths.sort(-pl.col("union_ns"), "rank")
    rank = next(iter(lengths["rank"]), trace.ops["rank"][0])
    notes.append(f"this is rank {rank}, the slowest; --rank chooses another")
    return trace.select(rank=rank), notes


def build(trace: Trace) -> Graph:
    """The graph of a trace with one rank."""
    ops = trace.ops
    count = len(ops)
    start_ns, finish_ns = ops["start_ns"].to_numpy(), ops.select(end_ns)[:, 0].to_numpy()
    order = _in_order(start_ns, finish_ns)
    moment = np.empty(2 * count, np.int64)
    moment[order] = np.arange(1, 2 * count + 1)
    start, end = moment[:count], moment[count:]
    op = np.concatenate([[0], order % count])
    is_end = np.concatenate([[False], order >= count])
    clock = StepClock(trace)
    recorded_ns = np.concatenate([start_ns, finish_ns])[order]
    time_ns = np.concatenate([[0], clock.read(recorded_ns)])
    on_device = ops.select(is_device_work)[:, 0].to_numpy()[op]

    rows = ops.select(
        "kind",
        "op",
        "phase",
        "device",
        "parent",
        start=start,
        end=end,
        # A wait on a stream gets no lane, since the order of the stream's work already implies it.
        lane=pl.when((pl.col("kind") != "wait") & pl.col("lane").is_not_null()).then(
            pl.struct("device", "lane").rank("dense").cast(pl.Int64)
        ),
    )
    lane = intervals.as_rows(rows["lane"])
    timed = (ops["kind"] != "wait").to_numpy()
    paused = trace.steps.filter(pl.col("previous_end_ns").is_null())["step"]
    after_pause = ops["step"].is_in(paused.implode()).fill_null(False).to_numpy()
    stated = _stated_links(rows, trace.edges)
    backwards = int(np.sum(time_ns[stated[0]] > time_ns[stated[1]]))
    links = _forwards(
        _lane_links(lane[op]),
        (start[timed], end[timed]),
        stated,
        _sync_links(rows, time_ns),
        _pause_links(recorded_ns, time_ns, on_device, after_pause[op]),
    )

    parent = intervals.as_rows(
        pl.select(pl.when(ops.select(is_host)[:, 0]).then(ops["parent"]))[:, 0]
    )
    owner = np.where(is_end, op, parent[op])
    is_range = np.append((ops["kind"] == "range").to_numpy(), True)  # Row -1 is a gap.
    # Only a thread that is between ops can be waiting for another one.
    may_wait = is_range[owner] | (~is_end & (lane[op] < 0))
    links = _forwards(
        links, _inferred_links(rows, time_ns, op, _last_sources(links, len(op)), may_wait)
    )
    cause = _last_sources(links, len(op))
    orphans = np.flatnonzero(cause == 0)[1:]
    sources, targets = _forwards(links, (np.zeros_like(orphans), orphans))

    lag_ns = time_ns - time_ns[cause]
    lag_ns[~timed[op]] = 0
    by_target = np.argsort(targets, kind="stable")
    # Work that starts while its launch is still running was waiting for that call's own work.
    within_launch = on_device & ~is_end & ~on_device[cause] & ~is_end[cause] & (cause > 0)
    owner[within_launch] = op[cause[within_launch]]
    # The delay before an op on a stream or under an executor is a hand-over. That before an op on
    # a thread is not, since Python ran in it. Nor is that before a device's first work, which may
    # have been queued behind work from before the trace.
    is_handover = ~is_end & (on_device | (lane[op] < 0)) & is_range[owner]
    is_handover[
        rows.filter(is_device_work).group_by("device").agg(pl.col("start").min())["start"]
    ] = False
    # A replay cannot move work that ran while the device was still busy with an earlier step, nor
    # the start of the work that was queued right behind it.
    earlier = (time_ns <= clock.behind_ns) & (clock.behind_ns > 0)
    queued = on_device & (earlier | ~is_end & earlier[cause])
    lag_ns[queued] = 0
    return Graph(
        ops=ops,
        time_ns=time_ns,
        op=op,
        start=start,
        end=end,
        sources=sources[by_target],
        targets=targets[by_target],
        cause=cause,
        lag_ns=lag_ns,
        owner=owner,
        is_handover=is_handover,
        behind_ns=clock.behind_ns,
        earliest_ns=time_ns * queued,
        warnings=[f"{backwards:,} dependencies run backwards by the clocks, and were left out"]
        if backwards
        else [],
    )


Links = tuple[Ints, Ints]


def _in_order(start_ns: Ints, end_ns: Ints) -> Ints:
    """Sort starts, then ends, as one list. At one instant: inner ends, empty ops, outer starts."""
    row, length = np.arange(len(start_ns)), end_ns - start_ns
    empty = length == 0
    keys = pl.DataFrame(
        {
            "time": np.concatenate([start_ns, end_ns]),
            "group": np.concatenate([np.where(empty, 1, 2), np.where(empty, 1, 0)]).astype(np.int8),
            "depth": np.concatenate([-length, length]),
            "row": np.concatenate([2 * row, np.where(empty, 2 * row + 1, -row)]),
        }
    )
    return keys.select(pl.arg_sort_by(keys.columns).cast(pl.Int64))[:, 0].to_numpy()


def _forwards(*parts: Links) -> Links:
    sources, targets = (np.concatenate(column) for column in zip(*parts, strict=True))
    forwards = sources < targets
    return sources[forwards], targets[forwards]


def _last_sources(links: Links, moments: int) -> Ints:
    last = np.zeros(moments, np.int64)
    np.maximum.at(last, links[1], links[0])
    return last


def _pairs(rows: pl.DataFrame, source: pl.Expr | str, target: pl.Expr | str) -> Links:
    pairs = rows.select(source=source, target=target).drop_nulls().cast(pl.Int64)
    return pairs["source"].to_numpy(), pairs["target"].to_numpy()


def _lane_links(lane: Ints) -> Links:
    """A thread or stream does one thing after another."""
    moments = 1 + np.flatnonzero(lane[1:] >= 0)
    moments = moments[np.argsort(lane[moments], kind="stable")]
    same = lane[moments[:-1]] == lane[moments[1:]]
    return moments[:-1][same], moments[1:][same]


def _pause_links(
    recorded_ns: Ints, time_ns: Ints, on_device: np.ndarray, after_pause: np.ndarray
) -> Links:
    """Where the profiler paused, a step began once the accelerator had finished the one before."""
    last = 1 + np.flatnonzero(np.diff(recorded_ns) > np.diff(time_ns[1:]))
    last = last[on_device[last] & after_pause[last + 1]]
    return last, last + 1


def _stated_links(rows: pl.DataFrame, edges: pl.DataFrame) -> Links:
    """Dataflow, launches, and calls whose body runs on other threads."""
    start, end = pl.col("start"), pl.col("end")
    rows = rows.with_columns(pl.col("start", "end", "lane").gather("parent").name.prefix("parent_"))
    launched = rows.filter(is_device_work)
    # A kernel can start before the call that launched it returns.
    launch = pl.when(pl.col("parent_end") < start).then("parent_end").otherwise("parent_start")
    bodies = rows.filter(is_host, (pl.col("lane") != pl.col("parent_lane")).fill_null(True))
    flows = edges.drop_nulls("producer")
    flows = pl.DataFrame(
        {
            "end": rows["end"].gather(flows["producer"]),
            "start": rows["start"].gather(flows["consumer"]),
            "sync_end": rows.select(pl.when(pl.col("kind") == "sync").then(end))[:, 0].gather(
                flows["consumer"]
            ),
        }
    )
    parts = [
        _pairs(flows, end, pl.coalesce("sync_end", start)),
        _pairs(launched, launch, start),
        _pairs(bodies, "parent_start", start),
        _pairs(bodies, end, "parent_end"),
    ]
    return np.concatenate([p[0] for p in parts]), np.concatenate([p[1] for p in parts])


def _sync_links(rows: pl.DataFrame, time_ns: Ints) -> Links:
    """The host waits for an accelerator in a sync, and in any call that blocks, such as a copy."""
    work = rows.filter(is_device_work).select("lane", "end", awaited="end").sort("end")
    calls = rows.filter(pl.col("kind").is_in(["sync", "launch"])).drop("lane").sort("end")
    time = pl.lit(pl.Series(time_ns))
    last = calls.join_asof(work, on="end")
    blocked = (time.gather("awaited") - time.gather("start") > 4 * HANDOVER_NS) & (
        time.gather("end") - time.gather("awaited") < HANDOVER_NS
    )
    last = last.filter((pl.col("kind") == "sync") | blocked)
    on_every_stream = (
        calls.filter(driver.waits_for_every_stream(pl.col("op")))
        .join(work.select("lane").unique(), how="cross", maintain_order="left")
        .join_asof(work, on="end", by="lane", check_sortedness=False)
    )
    return _forwards(_pairs(last, "awaited", "end"), _pairs(on_every_stream, "awaited", "end"))


def _inferred_links(
    rows: pl.DataFrame, time_ns: Ints, op: Ints, known: Ints, may_wait: np.ndarray
) -> Links:
    """Waits that no trace states: for another stream, for the autograd thread, for a free thread.

    A moment that came long after all its known sources is taken to have waited for whatever ended
    last on its device, if that accounts for most of the delay.
    """
    delay_ns = time_ns - time_ns[known]
    waiting = 1 + np.flatnonzero((may_wait & ((delay_ns > HANDOVER_NS) | (known == 0)))[1:])
    pools = rows.select(pl.when(is_device_work).then("device").otherwise(pl.lit("")))[:, 0]
    # Threads that load data or keep house run beside the step, and do not set its pace.
    paces = is_device_work | (is_host & ~pl.col("phase").is_in(["data", "other"]).fill_null(False))
    ends = rows.select("end", pool=pools).filter(rows.select(paces)[:, 0])
    # An executor, which has no threads in the trace, also waits for copies from an accelerator.
    if rows["lane"].has_nulls() and pools.n_unique() > 1:
        ends = pl.concat([ends, ends.with_columns(pool=pl.lit("any"))])
        pools = pools.set(rows["lane"].is_null(), "any")
    ends = ends.sort("end")
    found = pl.DataFrame({"moment": waiting, "pool": pools.gather(op[waiting])}).join_asof(
        ends,
        left_on="moment",
        right_on="end",
        by="pool",
        allow_exact_matches=False,
        check_sortedness=False,
    )
    sources, targets = _pairs(found, "end", "moment")
    explains = 2 * (time_ns[targets] - time_ns[sources]) < delay_ns[targets]
    keep = explains | (known[targets] == 0)
    return sources[keep], targets[keep]
