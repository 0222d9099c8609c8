"""The changes that leave a step's results as they are, as rules about its buffers."""

from dataclasses import dataclass
from itertools import groupby

import polars as pl

from stepstats.analysis.plan import costs
from stepstats.analysis.plan.regions import PART, regions
from stepstats.analysis.plan.replay import SPAN, Holder, Replay, Rules
from stepstats.analysis.plan.step import NEVER, PLACES_PER_NS, Step, during, made_ns
from stepstats.dialects.pytorch import training
from stepstats.dialects.pytorch.caching_allocator import BLOCK_ROUNDING_BYTES
from stepstats.trace.schema import device_kind

CHECKPOINT, OFFLOAD, PER_TENSOR = "checkpoint", "offload", "per_tensor_optimizer"
# A smaller tensor is not worth a copy to the host.
MIN_OFFLOADED_BYTES = 2**20
_BOUNDS = ["region", "change", "called_ns", "returned_ns"]


@dataclass(frozen=True)
class Changes:
    """`rows` has each change's `kind`, the PART that it applies to, and its `cost_ns`."""

    rows: pl.DataFrame
    replay: Replay
    # Of each of these sets, at most one can be made.
    rivals: list[list[int]]
    # The `module` and `side_effect` of each part that would have been worth a checkpoint.
    refused: pl.DataFrame


def changes_of(step: Step) -> Changes:
    found = regions(step).filter(~pl.col("is_fixed"))
    reruns = _reruns(step, found)
    refused = reruns.filter(pl.col("side_effect").is_not_null().any().over(PART))
    reruns = reruns.join(refused, on="region", how="anti", maintain_order="left")
    moves = _moves(step, found)
    chosen = pl.concat(
        [reruns.with_columns(kind=pl.lit(CHECKPOINT)), moves.with_columns(kind=pl.lit(OFFLOAD))],
        how="diagonal",
    )
    chosen = _of_one_model(chosen).with_columns(region=pl.int_range(pl.len()))
    key = ["kind", *PART]
    rows = (
        chosen.group_by(key, maintain_order=True)
        .agg(
            pl.col("cost_ns", "freed_bytes").sum(), pl.col("keeps_statistics").any(), calls=pl.len()
        )
        .with_columns(change=pl.int_range(pl.len()))
    )
    chosen = chosen.join(rows.select(*key, "change"), on=key, nulls_equal=True)

    rules = Rules()
    spans = [
        _second_runs(step, chosen.filter(kind=CHECKPOINT), rules),
        _fetched_copies(step, chosen.filter(kind=OFFLOAD), rules),
    ]
    recorded = _recorded(step, chosen, rules)
    if (lists := _made_in_lists(step)).height:
        number = len(rows)
        row = {"kind": PER_TENSOR, "cost_ns": costs.per_tensor_ns(step, lists), "change": number}
        rows = pl.concat([rows, pl.DataFrame([row])], how="diagonal_relaxed")
        unless = rules.of([Holder(frozenset({number}), unless=True)])
        in_lists = pl.col("id").is_in(lists["id"].implode())
        recorded = recorded.with_columns(rule=pl.when(in_lists).then(unless).otherwise("rule"))
        spans.append(_one_at_a_time(lists).with_columns(rule=rules.made(number)))
    new = pl.concat(part.with_columns(block=0).select(list(SPAN)).cast(SPAN) for part in spans)  # type: ignore[arg-type]
    new = new.with_columns(block=-1 - pl.int_range(pl.len()))
    whole = pl.concat([recorded, new]).filter(pl.col("start") < pl.col("end"))
    replay = Replay(whole, list(rules.numbers), len(rows))
    return Changes(rows, replay, _rivals(chosen), refused.drop_nulls("side_effect"))


def _reruns(step: Step, found: pl.DataFrame) -> pl.DataFrame:
    """The regions of the parts whose checkpoint would free something, with how each is run again.

    The second run begins when the first node wants what was saved, at `again_ns`. It ends as soon
    as all of that has been saved again, at what was `stop_ns` in the first run.
    """
    saved = during(found.select("region", "called_ns", "returned_ns"), step.saved, "inside_ns")
    is_last = pl.col("forward_start_ns") == pl.col("forward_start_ns").max()
    runs_last = (made_ns >= pl.col("forward_start_ns")) | ~pl.col("saves_first")
    is_dropped = pl.col("frees") & pl.col("is_own") & (made_ns >= pl.col("called_ns"))
    reruns = saved.group_by("region").agg(
        again_ns=pl.col("began_ns").min(),
        over_ns=pl.col("done_ns").max(),
        stop_ns=pl.when(runs_last)
        .then("forward_end_ns")
        .otherwise("forward_start_ns")
        .filter(is_last)
        .max(),
        tensors=pl.len(),
        freed_bytes=(pl.col("bytes") * is_dropped).sum(),
    )
    reruns = found.join(reruns, on="region", maintain_order="left")
    reruns = reruns.filter(pl.col("freed_bytes").sum().over(PART) > 0)
    changed = (
        _inputs(step, reruns.select("region", "called_ns", "returned_ns", "again_ns"))
        .join(step.writes, on="id")
        .filter(pl.col("inside_ns").is_between("called_ns", "again_ns"))
    )
    norms = step.ops.filter(training.keeps_statistics).select("inside_ns")
    in_place = pl.format("something that {} takes is changed in place", "module")
    return reruns.with_columns(
        side_effect=pl.coalesce("side_effect", pl.when(_is_among(changed)).then(in_place)),
        keeps_statistics=_is_among(during(reruns, norms, "inside_ns")),
        cost_ns=costs.rerun_ns(step, reruns),
    )


def _is_among(rows: pl.DataFrame) -> pl.Expr:
    return pl.col("region").is_in(rows["region"].unique().implode())


def _inputs(step: Step, bounds: pl.DataFrame) -> pl.DataFrame:
    """For each region, the older buffers that it reads."""
    older = step.all_buffers.select("id", "alloc_ns", "end", "is_own", "category", "recorded_bytes")
    return (
        during(bounds, step.reads.select("id", "inside_ns"), "inside_ns")
        .drop("inside_ns")
        .unique(["region", "id"], maintain_order=True)
        .join(older, on="id")
        .filter(made_ns < pl.col("called_ns"))
    )


def _arguments(step: Step, reruns: pl.DataFrame) -> pl.DataFrame:
    """What each region is given, of the allocator's buffers: all that it reads, and more.

    An argument that no op reads is known only by its size. It is taken to be the newest buffer of
    that size that lasts through the call.
    """
    bounds, key = reruns.drop("argument_bytes"), ["region", "size"]
    read = _inputs(step, bounds).with_columns(size=_rounded("recorded_bytes"))
    taken = read.filter(pl.col("category").ne_missing("parameter"))
    given = reruns.select("region", "argument_bytes").explode("argument_bytes", empty_as_null=False)
    unread = (
        given.group_by("region", size=_rounded("argument_bytes"))
        .len("given")
        .join(taken.group_by(key).len("read"), on=key, how="left")
        .with_columns(count=pl.col("given").cast(pl.Int64) - pl.col("read").fill_null(0))
        .filter(pl.col("count") > 0)
    )
    buffers = step.buffers.select("id", "alloc_ns", "end", size=_rounded("recorded_bytes"))
    others = (
        unread.join(bounds, on="region")
        .join(buffers, on="size")
        .filter(made_ns < pl.col("called_ns"), pl.col("end") > step.place("returned_ns"))
        .join(read, on=["region", "id"], how="anti")
        .sort(-made_ns, "id")
        .filter(pl.int_range(pl.len()).over(key) < pl.col("count"))
    )
    return pl.concat(
        rows.select(*bounds.columns, "id", "end") for rows in (read.filter("is_own"), others)
    )


def _rounded(size: str) -> pl.Expr:
    """The same for a tensor and for the block that an accelerator's allocator gives it."""
    return (pl.col(size) + BLOCK_ROUNDING_BYTES - 1) // BLOCK_ROUNDING_BYTES


def _offloadable(step: Step) -> pl.DataFrame:
    is_large = pl.col("bytes") >= MIN_OFFLOADED_BYTES
    return step.saved.filter("is_own", is_large, pl.col("category").ne_missing("parameter"))


def _moves(step: Step, found: pl.DataFrame) -> pl.DataFrame:
    """The regions of the modules whose saved tensors could wait on the host."""
    # One layer mostly shares what it saves with the next, so only whole blocks are tried.
    blocks = found.filter(pl.col("first").is_null(), ~pl.col("is_layer") | pl.col("is_layer").all())
    if device_kind(step.peak.device) == "cpu":
        blocks = blocks.clear()
    moved = (
        during(blocks.select("region", "called_ns", "returned_ns"), _offloadable(step), "inside_ns")
        .group_by("region")
        .agg(
            cost_ns=costs.round_trip_ns(pl.col("bytes").sum(), pl.len()),
            freed_bytes=(pl.col("bytes") * pl.col("frees")).sum(),
        )
    )
    blocks = blocks.join(moved, on="region", maintain_order="left")
    return blocks.filter(pl.col("freed_bytes").sum().over(PART) > 0)


def _of_one_model(chosen: pl.DataFrame) -> pl.DataFrame:
    """A plan is applied to one model: that in which a single part frees most."""
    if chosen.is_empty():
        return chosen
    parts = chosen.group_by("kind", *PART).agg(pl.col("freed_bytes").sum())
    model = parts.group_by("model").agg(pl.col("freed_bytes").sum()).sort("freed_bytes", "model")
    return chosen.filter(pl.col("model").eq_missing(pl.lit(model["model"][-1], pl.String)))


def _recorded(step: Step, chosen: pl.DataFrame, rules: Rules) -> pl.DataFrame:
    """The spans of the recorded buffers, each of which lives until its last holder lets go."""
    saved = step.saved.filter("is_own").select("id", "node", "inside_ns", "until")
    reruns, moves = (chosen.filter(kind=kind) for kind in (CHECKPOINT, OFFLOAD))
    taking = pl.concat(
        during(bounds.select(_BOUNDS), rows.select(saved.columns), "inside_ns")
        for bounds, rows in ((reruns, saved), (moves, _offloadable(step)))
    )
    takers = taking.group_by("id", "node").agg(changes=pl.col("change").unique())
    by_autograd = saved.join(takers, on=["id", "node"], how="left").select(
        "id", "until", pl.col("changes").fill_null([]), unless=True
    )
    # A checkpoint holds its inputs until its last node is done.
    inputs = _arguments(step, reruns.select(*_BOUNDS, "over_ns", "argument_bytes"))
    by_checkpoints = inputs.filter(pl.col("end") < NEVER).select(
        "id", until=step.place("over_ns"), changes=pl.concat_list("change"), unless=False
    )
    buffers = step.buffers.join(step.used_until, on="id", how="left", maintain_order="left")
    buffers = buffers.select("id", "bytes", "start", end=pl.coalesce("until", "end"))
    holders = (
        pl.concat([by_autograd, by_checkpoints], how="vertical_relaxed")
        .join(buffers.select("id", "bytes", "end"), on="id")
        .filter(pl.col("until") > pl.col("end"))
        .sort("id", -pl.col("until"), "unless", pl.col("changes").list.min())
    )
    # A rule is a set, which a column cannot hold. Only what autograd saves gets here.
    later = []
    for _, group in groupby(holders.iter_rows(named=True), key=lambda row: row["id"]):
        rows, holding = list(group), []
        for row, start in zip(rows, [*(r["until"] for r in rows[1:]), rows[0]["end"]], strict=True):
            holding.append(Holder(frozenset(row["changes"]), row["unless"]))
            if start < row["until"]:
                number = row["id"]
                later.append((number, number, row["bytes"], start, row["until"], rules.of(holding)))
    first = buffers.with_columns(block="id", rule=0).select(list(SPAN)).cast(SPAN)  # type: ignore[arg-type]
    return pl.concat([first, pl.DataFrame(later, SPAN, orient="row")])


def _second_runs(step: Step, reruns: pl.DataFrame, rules: Rules) -> pl.DataFrame:
    """What each checkpoint allocates. Its second run all falls in the nanosecond it begins."""
    reruns = reruns.with_columns(rule=_rules_of(reruns, rules))
    made = step.buffers.select("id", "bytes", "alloc_ns", "free_ns", "start_event", "end_event")
    bounds = reruns.with_columns(returned_ns="stop_ns").select(*_BOUNDS, "rule", "again_ns")
    wanted = (
        during(
            reruns.select(_BOUNDS), step.saved.select("id", "inside_ns", "applied_ns"), "inside_ns"
        )
        .group_by("region", "id")
        .agg(pl.col("applied_ns").max())
    )
    again, last = step.place("again_ns"), PLACES_PER_NS - 1

    def place_of(event: str) -> pl.Expr:
        since = pl.col(event) - pl.col("start_event").min().over("region")
        return again + (1 + since).clip(upper_bound=last)

    copies = (
        during(bounds, made, "alloc_ns")
        .join(wanted, on=["region", "id"], how="left", maintain_order="left")
        .with_columns(start=place_of("start_event"), freed=place_of("end_event"))
        .with_columns(
            end=pl.coalesce(
                step.place("applied_ns"),
                pl.when(pl.col("free_ns") <= pl.col("returned_ns")).then("freed"),
                again + last,
            )
        )
    )
    return pl.concat([copies, _bookkeeping(step, reruns)], how="diagonal_relaxed")


def _bookkeeping(step: Step, reruns: pl.DataFrame) -> pl.DataFrame:
    """The state of the random numbers, and the copies of statistics that the second run updates."""
    statistics = step.buffers.filter(training.is_statistic).select("id", "bytes")
    copies = (
        _inputs(
            step, reruns.filter("keeps_statistics").select(*_BOUNDS, "rule", "again_ns", "over_ns")
        )
        .join(statistics, on="id")
        .with_columns(start=step.place("again_ns"), end=step.place("over_ns"))
    )
    if device_kind(step.peak.device) != "cpu":
        return copies
    states = reruns.select(
        "rule", "again_ns", "called_ns", "over_ns", bytes=training.GENERATOR_STATE_BYTES
    )
    again = step.place("again_ns")
    kept = states.with_columns(start=step.place("called_ns"), end=step.place("over_ns"))
    set_aside = states.with_columns(start=again, end=again + PLACES_PER_NS - 1)
    return pl.concat([copies, kept, set_aside], how="diagonal_relaxed")


def _fetched_copies(step: Step, moves: pl.DataFrame, rules: Rules) -> pl.DataFrame:
    """Each node fetches its own copy of what it wants from the host."""
    moves = moves.select(*_BOUNDS, rule=_rules_of(moves, rules))
    return during(moves, _offloadable(step), "inside_ns").with_columns(
        start=step.place("began_ns"), end=step.place("applied_ns")
    )


def _rules_of(chosen: pl.DataFrame, rules: Rules) -> pl.Series:
    return pl.Series([rules.made(change) for change in chosen["change"]], dtype=pl.Int64)


def _made_in_lists(step: Step) -> pl.DataFrame:
    """The optimizer's temporaries that it makes for all parameters at once, with their `list`."""
    lists = step.ops.filter(training.is_foreach, phase="optimizer")
    bounds = lists.select(list="id", called_ns="start_ns", returned_ns="end_ns")
    temporaries = step.buffers.filter(pl.col("end") < NEVER, category="temporary")
    made = during(bounds, temporaries, "alloc_ns").unique("id", keep="first", maintain_order=True)
    return made.filter(pl.col("free_ns") > pl.col("returned_ns"))


def _one_at_a_time(lists: pl.DataFrame) -> pl.DataFrame:
    """For each list, one tensor's result, the same before its last op, and the one before's."""
    size = pl.col("bytes")
    most_bytes = (2 * size + size.shift(fill_value=0)).max()
    return lists.group_by("list").agg(
        pl.col("start").min(), pl.col("end").max(), bytes=most_bytes, id=pl.lit(None, pl.Int64)
    )


def _rivals(chosen: pl.DataFrame) -> list[list[int]]:
    """Changes that apply to one stretch of the forward pass."""
    starts = chosen.select(time_ns=pl.col("called_ns").unique())
    at_once = during(chosen.select(_BOUNDS), starts, "time_ns").group_by("time_ns")
    sets = at_once.agg(pl.col("change").unique().sort())["change"]
    return sorted(sets.filter(sets.list.len() > 1).unique().to_list())
