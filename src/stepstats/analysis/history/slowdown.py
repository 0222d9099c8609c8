"""Steps that became slower and stayed so, by more than the machine can account for."""

from typing import NamedTuple

import numpy as np

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import Ranked, ranked
from stepstats.analysis.history import curves, windows
from stepstats.analysis.history.curves import Floats, Ints, typical
from stepstats.analysis.history.steps import Steps, cause_of
from stepstats.trace import units
from stepstats.trace.model import Trace

MIN_FACTOR = 1.3
# Where nothing measured the machine, or the change came with our first window: a profiler that
# has run can leave launches slower.
MIN_DOUBTFUL_FACTOR = 1.75
STEPS_A_BLOCK, MIN_BLOCKS = 5, 3
# The slow part must be this share of the run or this long, and must have lost this much.
MIN_SHARE, MIN_LENGTH_NS, MIN_LOST_NS = 0.05, 60 * 10**9, 200 * 10**6
# On a shared core, a model slows by about this power of what the probe does. That serves to find
# the change, whose size must then stand even if the model slowed as much as the probe.
USUAL_POWER = 0.5
# Programs that share a core empty each other's caches, so time rises by this power of crowding.
CROWDING_POWER = 0.4
# A slope is taken if its squared error is less than this share of a step up's.
MAX_SLOPE_ERROR = 0.9
# Other threads matter from this share of the step's own time.
MIN_THREADED_SHARE = 0.1
# The title mentions waits for a core from this share of the run.
MIN_CROWDED_SHARE = 0.05

_CHANGES = {
    "input": "The extra time is a wait for input. Look at the data that is read from then on.",
    "gc": "The extra time is Python's garbage collector. Find the objects that pile up, or call "
    "`gc.freeze()` once the data is loaded.",
}
_FIND_IT = "Find what changed there. `record --when-slower FACTOR` names the module."


class Slower(NamedTuple):
    rank: int
    kind: str
    from_step: int
    before_ns: float
    after_ns: float
    gradual: bool
    cause: str | None
    # Whether the steps took much longer by the clock, since they waited for a core.
    is_crowded: bool = False


class _Change(NamedTuple):
    """Blocks on either side of a change that began in the block `at`."""

    at: int
    before: slice
    after: slice
    gradual: bool
    # Whether it shows only in durations that include the waits for a core.
    by_the_clock: bool = False

    def factor(self, blocks: Floats) -> float:
        return float(np.median(blocks[self.after]) / max(np.median(blocks[self.before]), 1e-9))


class _Blocks:
    """Medians of a few steps each."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.edges = edges = curves.block_edges(len(steps), STEPS_A_BLOCK)
        # A host that runs ahead waits for the device only now and then.
        self.of = self._means if steps.runs_ahead else self._medians
        self.own = self.of(steps.own)
        self.cpu = None if steps.cpu is None else np.minimum(self.of(steps.cpu), self.own)
        self.probe = _sampled(*steps.samples("probe_ns"), edges)
        self.all_threads = _all_threads(steps, edges)

    def _medians(self, values: Floats) -> Floats:
        return curves.block_medians(values, self.edges)

    def _means(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.edges[:-1]) / np.diff(self.edges)

    def at_usual_speed(self, times: Floats, computing: Floats | None, power: float = 1) -> Floats:
        """Without what the machine's own changes of speed did to the part spent computing."""
        if self.probe is None or computing is None:
            return times
        return times - computing + computing * (np.median(self.probe) / self.probe) ** power

    def span(self, blocks: slice) -> slice:
        first, last, _ = blocks.indices(len(self.own))
        return slice(self.edges[first], self.edges[last])


def in_steps(steps: Steps) -> Slower | None:
    blocks = _Blocks(steps)
    change = _of_own_time(blocks) or _of_cpu_time(blocks)
    if change is None:
        return None
    times = steps.duration if change.by_the_clock else steps.own
    levels = blocks.of(times)
    before_ns, after_ns = (float(np.median(levels[s])) for s in (change.before, change.after))
    first = _first_slow(blocks, change, times > (before_ns + after_ns) / 2)
    slow_ns, count = steps.duration[first:].sum(), len(steps) - first
    is_long = slow_ns >= min(MIN_SHARE * steps.duration.sum(), MIN_LENGTH_NS)
    if not is_long or (after_ns - before_ns) * count < MIN_LOST_NS:
        return None
    ours = [window["last_step"] for window in steps.log.windows[:1]]
    came_with_ours = any(0 <= steps.numbers[first] - step <= STEPS_A_BLOCK for step in ours)
    if came_with_ours and after_ns < MIN_DOUBTFUL_FACTOR * before_ns:
        return None

    def rise(values: Floats | None) -> float | None:
        if values is None:
            return None
        return typical(values[blocks.span(change.after)]) - typical(
            values[blocks.span(change.before)]
        )

    rises = {"input": rise(steps.input), "gc": rise(steps.gc), "cpu": rise(steps.cpu)}
    cause = cause_of(rises, after_ns - before_ns)
    if cause in ("computing", "waiting") and (steps.runs_ahead or _is_threaded(blocks)):
        cause = None
    step = int(steps.numbers[first])
    is_crowded = bool(steps.queued.sum() > MIN_CROWDED_SHARE * steps.duration.sum())
    is_crowded &= not change.by_the_clock
    found = (step, before_ns, after_ns, change.gradual, cause, is_crowded)
    return Slower(steps.log.rank, steps.kind, *found)


def _of_own_time(blocks: _Blocks) -> _Change | None:
    """Every reading of the steps' time has to show it."""
    steps = blocks.steps
    level = blocks.at_usual_speed(blocks.own, blocks.cpu)
    change = _lasting_change(blocks.at_usual_speed(blocks.own, blocks.cpu, USUAL_POWER))
    if change is None:
        return None
    factor = min(change.factor(level), change.factor(blocks.own))
    waits_for_others = steps.runs_ahead or steps.log.world_size != 1 or _is_threaded(blocks)
    has_workers = steps.input is not None and steps.log.steps["workers_rss_bytes"].max()
    if waits_for_others or (has_workers and _cpu_factor(blocks, change) < MIN_FACTOR):
        # They are held up by a busy machine too, and more than in proportion if they wait for
        # each other. And a wait for a core may have hidden inside the wait for them.
        by_the_clock = change.factor(blocks.of(steps.duration))
        factor = min(factor / _rise_in_crowding(blocks, change) ** 2, by_the_clock)
    else:
        factor /= _rise_in_crowding(blocks, change) ** CROWDING_POWER
    is_measured = steps.has("queued_ns") and (blocks.probe is not None or steps.log.devices)
    return change if factor >= (MIN_FACTOR if is_measured else MIN_DOUBTFUL_FACTOR) else None


def _of_cpu_time(blocks: _Blocks) -> _Change | None:
    """Where the step's thread waits for a pool or for workers, CPU time is the steadier sign."""
    steps, cpu = blocks.steps, blocks.cpu
    if cpu is None or steps.log.devices or blocks.probe is None:
        return None
    if is_threaded := _is_threaded(blocks):
        work = blocks.all_threads
    else:
        work = cpu if steps.log.world_size == 1 else None
    if work is None:
        return None
    change = _lasting_change(blocks.at_usual_speed(work, work, USUAL_POWER))
    if change is None:
        return None
    # Threads that work beside the step's own spin while they wait for each other.
    if is_threaded and np.median((cpu / blocks.own)[change.before]) > 0.5:
        return None
    # It is the job's own pool that may have kept the step's thread from a core.
    by_the_clock = is_threaded and change.factor(blocks.own) < MIN_FACTOR
    taken = blocks.of(steps.duration) if by_the_clock else blocks.own
    factor = min(change.factor(each) for each in (blocks.at_usual_speed(work, work), work, taken))
    factor /= _rise_in_crowding(blocks, change) ** CROWDING_POWER
    return change._replace(by_the_clock=by_the_clock) if factor >= MIN_FACTOR else None


def _lasting_change(level: Floats) -> _Change | None:
    """A step up or a slope, after which nearly all blocks are slower than nearly all before."""
    count = len(level)
    # A median of three keeps a lone slow block from choosing the place.
    padded = np.log(np.concatenate([level[:1], level, level[-1:]]).clip(1))
    smooth = np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)
    at, error = curves.best_split(smooth, MIN_BLOCKS)
    change = _Change(at, slice(at), slice(at, None), gradual=False)
    bend = curves.best_bend(np.arange(count, dtype=np.float64), smooth, MIN_BLOCKS)
    if bend.error < error * MAX_SLOPE_ERROR and bend.slope_after > 0:
        at = bend.at if bend.slope_before < bend.slope_after / 2 else 0
        ends = max((count - at) // 8, MIN_BLOCKS)
        change = _Change(at, slice(max(at, ends)), slice(-ends, None), gradual=True)
    before, after = level[change.before], level[change.after]
    halfway = (np.median(before) + np.median(after)) / 2
    is_apart = np.quantile(before, 0.85) < np.quantile(after, 0.15)
    lasts = np.median(after[-max(len(after) // 10, MIN_BLOCKS) :]) > halfway
    return change if is_apart and lasts else None


def _first_slow(blocks: _Blocks, change: _Change, is_slow: np.ndarray) -> int:
    if change.gradual:
        return int(blocks.edges[change.at])
    near = blocks.span(slice(change.at - 2, change.at + 2))
    balance = np.cumsum(np.where(is_slow[near], 1, -1))
    return int(near.start + np.concatenate([[0], balance[:-1]]).argmin())


def _cpu_factor(blocks: _Blocks, change: _Change) -> float:
    return 1 if blocks.cpu is None else change.factor(blocks.cpu)


def _rise_in_crowding(blocks: _Blocks, change: _Change) -> float:
    return max(_crowding(blocks, change.after) / _crowding(blocks, change.before), 1)


def _crowding(blocks: _Blocks, part: slice) -> float:
    """How many threads wanted a core whenever the step's own did. It is 1 on an idle machine."""
    steps, span = blocks.steps, blocks.span(part)
    if steps.cpu is None:
        return 1
    return float(1 + steps.queued[span].sum() / max(steps.cpu[span].sum(), 1))


def _is_threaded(blocks: _Blocks) -> bool:
    if blocks.cpu is None or blocks.steps.cpu is None:
        return True
    if blocks.all_threads is None:
        return bool(np.median(blocks.cpu / blocks.own) < 1 - MIN_THREADED_SHARE)
    own_thread = np.add.reduceat(blocks.steps.cpu, blocks.edges[:-1]) / np.diff(blocks.edges)
    return bool(np.mean(blocks.all_threads - own_thread) > MIN_THREADED_SHARE * blocks.own.mean())


def _sampled(places: Ints, values: Floats, edges: Ints) -> Floats | None:
    """A level for each block, from the samples in it, or else the few nearest."""
    if len(values) < 2 * MIN_BLOCKS:
        return None
    cuts = np.searchsorted(places, edges)
    spans = zip(np.maximum(cuts[:-1] - 2, 0), cuts[1:] + 2, strict=True)
    return np.array([max(np.median(values[first:last]), 1) for first, last in spans])


def _all_threads(steps: Steps, edges: Ints) -> Floats | None:
    """The whole process's CPU time for a step in each block."""
    column = steps.log.steps["process_cpu_ns"]
    places, totals_ns = steps.samples("process_cpu_ns")
    counts = np.diff(places)
    # Between two samples, steps of another kind or work of ours may have run too.
    is_pure = counts == np.diff(column.is_not_null().arg_true().to_numpy())
    middles = (places[1:] - counts // 2)[is_pure]
    return _sampled(middles, np.diff(totals_ns)[is_pure] / counts[is_pure], edges)


def finding(trace: Trace, slower: list[Slower]) -> Ranked:
    """Of the rank whose windows name a cause. Ranks that wait for it are just as slow."""
    ordered = sorted(slower, key=lambda one: (one.cause in (None, "waiting"), -one.after_ns))
    one = ordered[0]
    part = windows.slowed(trace, one.rank, one.kind, one.from_step)
    figures = f"from {units.duration(one.before_ns)} to {units.duration(one.after_ns)}"
    if one.is_crowded:
        figures += " without their waits for a core"
    if one.gradual:
        title = f"Steps keep slowing from about step {one.from_step:,}, so far {figures}"
    else:
        title = f"Steps slow down at step {one.from_step:,}, {figures}, and stay slow"
    return _ranked(one, len(slower), title, part)


def of_a_window(trace: Trace, rank: int, kind: str, first_step: int) -> Ranked | None:
    """For a window that `--when-slower` opened, though the log shows no lasting slowdown."""
    part = windows.slowed(trace, rank, kind, first_step)
    if part is None or part.step_after_ns < MIN_FACTOR * part.step_before_ns:
        return None
    one = Slower(rank, kind, part.steps[0], part.step_before_ns, part.step_after_ns, False, None)
    title = f"Steps {part.steps[0]:,} to {part.steps[-1]:,} are slower than the first window's"
    return _ranked(one, 1, title, part)


def _ranked(one: Slower, ranks: int, title: str, part: windows.Slowed | None) -> Ranked:
    advice = _CHANGES.get(one.cause or "", _FIND_IT)
    if part:
        advice = (
            f"Find what changed in {part.module or 'the code outside the model'}, which takes "
            f"{units.share(part.after_ns, part.step_after_ns)} of the time in the window at step "
            f"{part.steps[0]:,}, and {units.share(part.before_ns, part.step_before_ns)} in the "
            "first."
        )
    return ranked(
        1 - one.before_ns / one.after_ns,
        "slowdown",
        title,
        evidence.Slowdown(
            rank=one.rank,
            ranks=ranks,
            from_step=one.from_step,
            before_ns=round(one.before_ns),
            after_ns=round(one.after_ns),
            gradual=one.gradual,
            cause=one.cause,
            window=part.steps if part else [],
            module_before_ns=part.before_ns if part else None,
            module_after_ns=part.after_ns if part else None,
        ),
        advice,
        module=part.module if part else None,
        line=part.line if part else None,
        saving_ns=round(one.after_ns - one.before_ns),
    ).of_kind(one.kind)
