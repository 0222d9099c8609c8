"""Time lost to waiting: for input, for launches, and after syncs."""

import polars as pl

from stepstats.analysis.findings import evidence
from stepstats.analysis.findings.finding import Ranked, ranked
from stepstats.analysis.measures import idle, op_costs
from stepstats.analysis.measures.idle import DEVICE_KEY
from stepstats.analysis.measures.step_times import StepTimes
from stepstats.trace import intervals, units
from stepstats.trace.model import Trace, with_steps
from stepstats.trace.schema import HOST_WORK_KINDS, STEP_KEY, end_ns, is_device_work, is_host

# The least share of the step, and the least time per step, that are worth a finding.
MIN_INPUT = (0.10, 5_000_000)
MIN_LAUNCHES = (0.20, 1_000_000)
MIN_SYNCS = (0.05, 1_000_000)
# A step waits as usual if it waits for this share of the median, and this many make a pattern.
USUAL_WAIT, MIN_WAITING_STEPS = 0.5, 3
NEARLY_ALL = 0.9
# In a longer gap the host was doing something other than launching.
MAX_LAUNCH_GAP_NS = 500_000
MIN_LAUNCH_GAPS = 20
MAX_SMALL_KERNEL_NS = 50_000


def for_input(trace: Trace, gaps: pl.DataFrame, observed_ns: int) -> Ranked | None:
    ops = trace.ops
    if not (ops["phase"] == "data").any():
        return None
    columns = ["id", "kind", "phase", "step", *DEVICE_KEY, "start_ns", end_ns, "duration_ns"]
    loading = ops.lazy().filter(is_host, phase="data").select(columns).collect()
    if op_costs.on_accelerator(trace):
        waits = gaps.filter(cause="data_loader")
    elif loading["duration_ns"].sum() < MIN_INPUT[0] * observed_ns:
        return None
    else:
        # Loading that runs beside other work delays nothing, so only the rest is a wait.
        waits = intervals.merged(loading, ["rank"])
        hidden_ns = intervals.overlap_ns(waits, _model_work(ops).select(columns), ["rank"])
        waits = waits.with_columns(idle_ns=intervals.length_ns - hidden_ns)
        if len(later := _after_the_store_ran_out(trace, waits)) < len(trace.steps):
            trace, waits = with_steps(trace, later), waits.join(later, on=STEP_KEY, how="semi")
            observed_ns = StepTimes(trace).observed_ns
    if not (worst := _worst(trace, waits, observed_ns, MIN_INPUT)):
        return None
    when = _when(trace, waits.filter(_on_device(worst)), worst["rank"])
    own = loading.filter(rank=worst["rank"])
    longest = ops.row(own.sort("duration_ns")["id"][-1], named=True)
    return ranked(
        worst["idle_ns"] / worst["step_ns"],
        "input",
        f"{_name(trace, worst)} waits for input for {_share(worst)} of {when}",
        evidence.Input(**worst, op=longest["op"]),
        "Load batches ahead of the step, in more workers, or make loading cheaper.",
        line=longest["line"],
        saving_ns=worst["idle_ns"],
    )


def _model_work(ops: pl.DataFrame) -> pl.DataFrame:
    """Not a loader's own threads, whose phase is "other", nor a call that has the wait in it."""
    loads = ops.select(count=(pl.col("phase") == "data").cast(pl.Int64).fill_null(0))
    has_loading = intervals.subtree_sums(ops["parent"], loads)["count"] > 0
    is_other = pl.col("phase").eq_missing("other")
    return ops.filter(pl.col("kind").is_in(HOST_WORK_KINDS), ~has_loading, ~is_other)


def _after_the_store_ran_out(trace: Trace, waits: pl.DataFrame) -> pl.DataFrame:
    """A prefetcher gets ahead during warm-up, so the first steps may not wait as all later ones do.

    Returns the rows of `steps` without those, or all of them if the waits have another pattern.
    """
    by_step = waits.group_by(STEP_KEY).agg(pl.col("idle_ns").sum())
    steps = trace.steps.join(by_step, on=STEP_KEY, how="left").sort(STEP_KEY)
    idle_ns = pl.col("idle_ns").fill_null(0)
    is_usual = idle_ns >= USUAL_WAIT * idle_ns.median()
    steps = steps.with_columns(
        is_late=is_usual.cum_max().over("rank"), is_usual=is_usual.over("rank")
    )
    later = steps.filter("is_late")
    return later if later["is_usual"].all() and len(later) >= MIN_WAITING_STEPS else steps


def for_launches(trace: Trace, gaps: pl.DataFrame, observed_ns: int) -> Ranked | None:
    short = intervals.length_ns <= MAX_LAUNCH_GAP_NS
    gaps = _of_pacing_rank(trace, gaps).filter("between_work", short, cause="launches")
    if not (worst := _worst(trace, gaps, observed_ns, MIN_LAUNCHES)):
        return None
    gaps = gaps.filter(_on_device(worst))
    count = len(gaps) // _steps(trace, worst["rank"])
    work = trace.ops.lazy().filter(is_device_work, _on_device(worst))
    median_ns = int(work.select(pl.col("duration_ns").median()).collect().item())
    if count < MIN_LAUNCH_GAPS or median_ns > MAX_SMALL_KERNEL_NS:
        return None
    by_module = gaps.group_by(module=trace.ops["module"].gather(gaps["next"]))
    module, module_ns = by_module.agg(pl.col("idle_ns").sum()).sort("idle_ns", "module").row(-1)
    return ranked(
        worst["idle_ns"] / worst["step_ns"],
        "launches",
        f"{_name(trace, worst)} waits for {count:,} small launches, {_share(worst)} of the step; "
        f"its median kernel takes {units.duration(median_ns)}",
        evidence.Launches(**worst, gaps=count, median_kernel_ns=median_ns),
        "Launch less often: compile the model, capture a graph, or raise the batch size.",
        module=module if 2 * module_ns > gaps["idle_ns"].sum() else None,
        saving_ns=worst["idle_ns"],
    )


def after_syncs(trace: Trace, gaps: pl.DataFrame, observed_ns: int) -> Ranked | None:
    gaps = gaps.filter("between_work", pl.col("launched_ns") > pl.col("start_ns"))
    gaps = _of_pacing_rank(trace, gaps)
    # No lead can save more than all the gaps that the host caused.
    if gaps.is_empty() or gaps["idle_ns"].sum() < MIN_SYNCS[0] * observed_ns:
        return None
    ops, leads = trace.ops, _lost_leads(trace.ops)
    if not (worst := _worst(trace, _covered_by(leads, gaps), observed_ns, MIN_SYNCS)):
        return None
    leads = leads.filter(_on_device(worst))
    callers = intervals.outermost(ops["parent"], ops["kind"].is_in(HOST_WORK_KINDS))
    places = ops.select(pl.col("op", "module", "line").gather(callers.gather(leads["id"])))
    op, module, line, op_ns = (
        leads.hstack(places)
        .group_by("op", "module", "line")
        .agg(pl.col("lead_ns").sum())
        .sort("lead_ns", "op", "module", "line")
        .row(-1)
    )
    steps = _steps(trace, worst["rank"])
    waited_ns = int(leads["lead_ns"].sum()) // steps
    return ranked(
        worst["idle_ns"] / worst["step_ns"],
        "syncs",
        f"{_name(trace, worst)} waits for launches for {_share(worst)} of the step, because the "
        f"host loses {units.duration(waited_ns)} in syncs, most in {op}",
        evidence.Syncs(**worst, waited_ns=waited_ns, op=op, op_waited_ns=op_ns // steps),
        "Read results back less often, or only after the next work is queued.",
        module=module,
        line=line,
        saving_ns=worst["idle_ns"],
    )


def _of_pacing_rank(trace: Trace, gaps: pl.DataFrame) -> pl.DataFrame:
    """Ranks that share collectives go at the pace of the one that spends least time in them.

    The others wait for it inside those, so feeding their devices sooner would gain nothing.
    """
    collectives = trace.ops.select("rank", "step", "kind", "duration_ns").filter(kind="collective")
    sums = collectives.drop_nulls("step").group_by("rank").agg(pl.col("duration_ns").sum())
    return gaps.filter(rank=sums.sort("duration_ns", "rank")["rank"][0]) if len(sums) > 1 else gaps


def _when(trace: Trace, waits: pl.DataFrame, rank: int) -> str:
    """Waits that come in a few steps, as at the start of each epoch, are not a usual step's."""
    starts_ns = trace.steps.filter(rank=rank)["start_ns"].sort()
    step = starts_ns.search_sorted(waits["end_ns"]).alias("in_step")
    by_step = waits.group_by(step).agg(pl.col("idle_ns").sum())["idle_ns"].sort(descending=True)
    count = int((by_step.cum_sum() < NEARLY_ALL * int(by_step.sum())).sum()) + 1
    if 2 * count >= len(starts_ns):
        return "the step"
    return f"the time, nearly all of it in {count} of {len(starts_ns)} steps"


def _lost_leads(ops: pl.DataFrame) -> pl.DataFrame:
    """Per wait and device, `lead_ns`: the device's work that ran while the host only waited.

    Without the wait, the host would have been that far ahead of the device.
    """
    work = ops.select(*DEVICE_KEY, "kind", "parent", "start_ns", end_ns).filter(is_device_work)
    launches = work.select(
        *DEVICE_KEY, launched_ns=ops["start_ns"].gather(work["parent"])
    ).drop_nulls()
    last_calls = (
        ops.lazy().filter(is_host).group_by(STEP_KEY).agg(last_ns=pl.col("start_ns").max())
    ).collect()
    waits = (
        idle.host_waits(ops)
        .join(last_calls, on=STEP_KEY)
        # A bare sync that ends a step is most likely the profiler's own.
        .filter(pl.col("parent").is_not_null() | (pl.col("start_ns") < pl.col("last_ns")))
        .join(work.select(DEVICE_KEY).unique(), on="rank")
        .sort("start_ns")
        .join_asof(
            launches.sort("launched_ns"),
            left_on="start_ns",
            right_on="launched_ns",
            by=DEVICE_KEY,
            strategy="forward",
            allow_exact_matches=False,
            check_sortedness=False,
        )
        # If launches went on meanwhile, it was another thread that waited.
        .filter(pl.col("launched_ns") >= pl.col("end_ns"))
    )
    waits = intervals.merged(waits, DEVICE_KEY)
    return waits.select(
        "id", *DEVICE_KEY, "end_ns", lead_ns=intervals.overlap_ns(waits, work, DEVICE_KEY)
    )


def _covered_by(leads: pl.DataFrame, gaps: pl.DataFrame) -> pl.DataFrame:
    """Per device, the `idle_ns` that would go if the host kept its leads.

    Each wait adds to the lead, and each later one of the host's `gaps` uses some of it up.
    """
    events = pl.concat(
        [
            leads.select(*DEVICE_KEY, "lead_ns", time_ns="end_ns"),
            gaps.select(*DEVICE_KEY, "idle_ns", time_ns="end_ns"),
        ],
        how="diagonal",
    ).fill_null(0)
    shortfall_ns = (pl.col("idle_ns") - pl.col("lead_ns")).cum_sum().max().clip(lower_bound=0)
    return events.sort("time_ns").group_by(DEVICE_KEY).agg(pl.col("idle_ns").sum() - shortfall_ns)


def _worst(
    trace: Trace, waits: pl.DataFrame, observed_ns: int, least: tuple[float, int]
) -> evidence.Wait | None:
    """The device that waited longest, with times per step, if it waited enough to matter."""
    if waits.is_empty():
        return None
    sums = waits.group_by(DEVICE_KEY).agg(pl.col("idle_ns").sum())
    rank, device, idle_ns = sums.sort(-pl.col("idle_ns"), *DEVICE_KEY).row(0)
    steps = _steps(trace, rank)
    if idle_ns < max(least[0] * observed_ns, least[1] * steps):
        return None
    return {
        "rank": rank,
        "device": device,
        "idle_ns": idle_ns // steps,
        "step_ns": observed_ns // steps,
    }


def _on_device(worst: evidence.Wait) -> pl.Expr:
    return (pl.col("rank") == worst["rank"]) & (pl.col("device") == worst["device"])


def _name(trace: Trace, worst: evidence.Wait) -> str:
    on_rank = f" of rank {worst['rank']}" if trace.steps["rank"].n_unique() > 1 else ""
    return worst["device"] + on_rank


def _steps(trace: Trace, rank: int) -> int:
    return len(trace.steps.filter(rank=rank))


def _share(worst: evidence.Wait) -> str:
    return units.share(worst["idle_ns"], worst["step_ns"])
