"""PyTorch's profiler events as ops: nesting, launches, phases, backward joined to forward."""

import numpy as np
import polars as pl

from stepstats.dialects import collectives
from stepstats.dialects.gpu import copies
from stepstats.dialects.pytorch import flops, signatures
from stepstats.dialects.pytorch import ops as meanings
from stepstats.formats.pytorch import recompute, waits
from stepstats.trace import distinct, intervals
from stepstats.trace.schema import is_device_work, is_host

# A longer scope is cut in the middle. Otherwise files would grow with the square of the depth.
_MAX_SCOPE_LENGTH = 200

# These and the traits of an op's name are columns while `to_ops` works.
_KIND_TRAITS = {
    "on_host": is_host,
    "is_device_work": is_device_work,
    "is_op": pl.col("kind").is_in(["op", "range"]),
    "is_call": pl.col("kind").is_in(["launch", "sync"]),
}
_PHASES = pl.Enum(
    ["forward", "recompute", "backward", "optimizer", "data", "communication", "other"]
)
_on_host = pl.col("on_host")


def to_ops(events: pl.DataFrame) -> pl.DataFrame:
    """Add `id`, `parent`, `placement`, `phase`, `node`, FLOPs and `forward` (a backward op's
    forward op), keeping the order of rows. Waits for a collective get rows of their own.

    `events` has the `module` and `line` that Python was in when each ran. Backward ops get those
    of their forward op instead, and communication has no module. `correlation` ties device work to
    its launch, and `external_id` ties either to an op. `sequence` and `forward_thread` tie a
    backward op to its forward op. `input_shapes` and `input_values` are JSON lists with an entry
    per argument. Without a `signature`, the formulas have only the shapes to go by.
    """
    ops = waits.with_waits(events).with_columns(id=pl.int_range(pl.len()))
    # A kernel's name is long, so each op's is read only this once.
    names, name_of = _numbered(ops["op"])
    traits = names.to_frame().select(**meanings.TRAITS)
    ops = ops.with_columns(*distinct.spread(traits, name_of), name_number=name_of)
    ops = ops.with_columns(_by_distinct(ops["kind"], **_KIND_TRAITS))
    ops = ops.with_columns(parent=_parents(ops))
    # Work on a device is part of the step that launched it, however late it runs.
    if not ops["on_host"].all():
        step = pl.col("step")
        ops = ops.with_columns(pl.when(~_on_host).then(step.gather("parent")).fill_null(step))
    backward_root = intervals.nearest(ops["parent"], ops.select(_is_backward_root(ops))[:, 0])
    forward = _forward_ops(ops)
    redone = _until_backward(ops, recompute.starts(ops, backward_root), backward_root)
    ops = ops.with_columns(module=recompute.own_modules(ops, redone, backward_root, forward))
    own_line = intervals.inherit(ops["parent"], ops["line"]) if ops["line"].count() else ops["line"]
    ops = ops.with_columns(
        _in_forward(ops, "module", backward_root, forward, settled=redone),
        _in_forward(ops, "line", backward_root, forward),
    )
    node = intervals.outermost(ops["parent"], ops["on_host"] & ops["is_node"])
    phase = _phases(ops, backward_root, forward, node, redone)
    phase = phase.scatter(_offloads(ops, phase, node).arg_true(), "other")
    # A collective serves many modules, and only happens to start in the hook of one.
    communicates = phase == "communication"
    if communicates.any() and ops["module"].count():
        ops = ops.with_columns(ops["module"].set(communicates, None))
    if communicates.any() and own_line.count():
        ops = ops.with_columns(line=own_line.zip_with(communicates, ops["line"]))
    ops = ops.with_columns(phase=phase, placement=_placements(ops, node), forward=forward)
    del backward_root, node
    ops = ops.with_columns(node=_node_names(ops)).drop(*meanings.TRAITS, *_KIND_TRAITS)
    ops = ops.with_columns(phase=_PHASES.categories.gather(phase.to_physical()))
    if "signature" in ops.columns:
        ops = ops.with_columns(signature=signatures.linked(ops, names, name_of))
    else:
        ops = ops.with_columns(signature=pl.lit(None, pl.String))
    return flops.with_flops(ops.drop("name_number"), names, name_of)


def allocating_ops(ops: pl.DataFrame, op_id: pl.Series) -> pl.Series:
    """From the innermost op around an allocation to the one that it is for: addmm, not empty."""
    reserves = _by_distinct(ops["op"], reserves=meanings.only_reserves)[:, 0]
    wants = ~reserves & (ops["kind"] == "op")
    outer = intervals.nearest(ops["parent"], wants).gather(op_id)
    # A collective's buffer is not for the backward op in whose hook it is made.
    same_phase = ops["phase"].gather(outer) == ops["phase"].gather(op_id)
    return outer.zip_with(same_phase.fill_null(False), op_id)


def dataflow_nodes(ops: pl.DataFrame) -> pl.Series:
    """For each op, the outermost dispatcher op or compiled region that it is part of, or null."""
    is_node = _by_distinct(ops["op"], is_node=meanings.is_node)[:, 0]
    return intervals.outermost(ops["parent"], ops.select(is_host)[:, 0] & is_node)


def fills_bucket(ops: pl.DataFrame) -> pl.Series:
    """Whether what each op writes to is one of DDP's buckets."""
    fills = _by_distinct(ops["op"], fills=meanings.fills_bucket)[:, 0]
    return fills.gather(ops["parent"]).fill_null(False)


def _numbered(texts: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The distinct texts, and each row's place among them."""
    firsts, places = distinct.numbered(texts.to_frame())
    return texts[firsts], places


def _by_distinct(texts: pl.Series, **columns: pl.Expr) -> pl.DataFrame:
    return distinct.each(texts.to_frame(), **columns)


def _parents(ops: pl.DataFrame) -> pl.Series:
    host = ops.select("id", "start_ns", "duration_ns", "lane").filter(ops["on_host"])
    parent = intervals.nest(host, ["lane"])
    if len(host) < len(ops):
        parent = _spread(host["id"].gather(parent), host["id"], len(ops))

    def filled(parent: pl.Series, rows: pl.Series, key: str, among: str) -> pl.Series:
        """Give those of `rows` that have no parent the first row `among` with their `key`."""
        keys = ops.select("id", key)
        orphans = keys.filter(rows & parent.is_null() & (ops[key] > 0))
        if orphans.is_empty():
            return parent
        targets = keys.filter(ops[among] & (ops[key] > 0)).sort(key, maintain_order=True)
        # Keys rise with time, so searching is quicker than joining.
        at = np.searchsorted(targets[key].to_numpy(), orphans[key].to_numpy())
        found = pl.concat([targets, targets.clear(1)])[at]
        return parent.scatter(orphans["id"], found["id"].set(found[key] != orphans[key], None))

    parent = filled(parent, ~ops["on_host"], "correlation", among="is_call")
    return filled(parent, ~ops["on_host"] | ops["is_call"], "external_id", among="is_op")


def _spread(values: pl.Series, rows: pl.Series, length: int) -> pl.Series:
    """A column with `values` at `rows`, and nulls elsewhere."""
    return values.clear(length).scatter(rows, values)


def _is_backward_root(ops: pl.DataFrame) -> pl.Expr:
    """The op that runs one node of the autograd graph."""
    if ops["wraps_backward"].any():
        return pl.col("wraps_backward")
    # Before PyTorch 1.10 the node's own op had no wrapper.
    return pl.col("named_backward") & _on_host | (pl.col("forward_thread") > 0).fill_null(False)


def _forward_ops(ops: pl.DataFrame) -> pl.Series:
    """For each backward op, the forward op that made its autograd node."""
    numbered = (
        ops.select("id", "sequence", "lane", "forward_thread", "start_ns")
        .filter(pl.col("sequence") >= 0)
        .sort("start_ns", "id")
    )
    is_backward = pl.col("forward_thread").fill_null(0) > 0
    makers = numbered.filter(~is_backward).select("sequence", "start_ns", "lane", maker="id")
    backward = numbered.filter(is_backward).drop("lane")
    lanes = _lanes_of_threads(makers, backward)
    lane = pl.col("forward_thread").replace_strict(lanes, default=None, return_dtype=pl.String)
    # Ops that make no node carry the next number too, so the maker is the last to carry it.
    pairs = backward.with_columns(lane=lane).join_asof(
        makers, on="start_ns", by=["sequence", "lane"], check_sortedness=False
    )
    forward = _spread(pairs["maker"], pairs["id"], len(ops))
    # A wrapper has its node's number only if no hook, such as FSDP's, ran before the node.
    wrapper = ops["parent"].gather(pairs["id"])
    lacks = ops["wraps_backward"].gather(wrapper) & forward.gather(wrapper).is_null()
    return forward.scatter(wrapper.filter(lacks), pairs["maker"].filter(lacks))


def _lanes_of_threads(makers: pl.DataFrame, backward: pl.DataFrame) -> dict[int, str]:
    """The lane that each of PyTorch's numbers for a thread stands for, which no file says.

    Each thread counts its own sequence, so the lane is the one that has most of those numbers. In
    a tie, threads go in the order in which they began.
    """
    shared = (
        backward.select("forward_thread", "sequence")
        .unique()
        .join(makers.group_by("lane", "sequence").agg(pl.col("start_ns").min()), on="sequence")
        .group_by("forward_thread", "lane")
        .agg(pl.len(), pl.col("start_ns").min())
        .filter(pl.col("len") == pl.col("len").max().over("forward_thread"))
        .sort("forward_thread", "start_ns", "lane")
    )
    lanes: dict[int, str] = {}
    for (thread,), best in shared.group_by("forward_thread", maintain_order=True):
        free = [lane for lane in best["lane"] if lane not in lanes.values()]
        lanes[thread] = (free or best["lane"])[0]
    return lanes


def _until_backward(ops: pl.DataFrame, marked: pl.Series, backward_root: pl.Series) -> pl.Series:
    """Whether each op is `marked`, or inside one that is with no other part of a step between."""
    if not marked.any():
        return marked
    stops = (backward_root == ops["id"]).fill_null(False) | ops["optimizes"]
    return marked.gather(intervals.nearest(ops["parent"], marked | stops)).fill_null(False)


def _in_forward(
    ops: pl.DataFrame,
    name: str,
    root: pl.Series,
    forward: pl.Series,
    settled: pl.Series | bool = False,
) -> pl.Series:
    """Column `name`, in which a backward op that is not `settled` has its forward op's value."""
    if not ops[name].count():
        return ops[name]
    is_stated = ops[name].is_not_null() | ops["on_host"] & settled
    own = ops[name].gather(intervals.nearest(ops["parent"], is_stated))
    roots = (
        ops.select("id", "stores_gradient", "lane", "start_ns", value=own.gather(forward))
        .filter(root == ops["id"])
        .sort("start_ns")
    )
    # A gradient is stored straight after the node that computed it, and belongs with that node.
    stores = pl.col("stores_gradient")
    previous = pl.when(~stores).then(pl.int_range(pl.len())).forward_fill().over("lane")
    roots = roots.with_columns(value=pl.col("value").gather(previous).over("lane"))
    linked = _spread(roots["value"], roots["id"], len(ops)).gather(root)
    # The user's own code that runs inside a backward op keeps its own value.
    is_own = own.is_not_null() & own.ne_missing(own.gather(root)) | settled
    return own.zip_with(root.is_null() | is_own, linked).alias(name)


def _communicates(ops: pl.DataFrame, backward_root: pl.Series) -> pl.Series:
    """Whether each op starts, prepares, carries out or waits for a collective."""
    marked = ops["communicates"] & ~ops["spans_collective"] | (ops["kind"] == "collective")
    if len(lanes := waits.communication_lanes(ops)):
        marked |= ops["lane"].is_in(lanes.implode())
    # DDP's hook, which may compress a bucket, runs last in the op that stores a gradient.
    starts = ops["parent"].filter(
        ops["communicates"] & ops["stores_gradient"].gather(ops["parent"])
    )
    if len(starts):
        in_hook = (
            ops.select("id", "parent", "is_op", "moves_gradient")
            .filter(pl.col("parent").is_in(starts.implode()))
            .filter(pl.col("moves_gradient").cum_max().over("parent"))
            .filter("is_op", ~pl.col("moves_gradient"))
        )
        marked = marked.scatter(in_hook["id"], True)
    return _until_backward(ops, marked, backward_root)


def _offloads(ops: pl.DataFrame, phase: pl.Series, node: pl.Series) -> pl.Series:
    """FSDP also moves offloaded weights and gradients in its ranges, which involves no other rank.
    A backend that stages a collective on the host does so inside the collective's own call."""
    moves = (phase == "communication") & (ops["kind"] == "copy")
    if not moves.any():
        return moves
    calls = _by_distinct(ops["op"], calls=collectives.is_caller(pl.col("op")))[:, 0]
    moves &= ops.select(copies.crosses_to_host)[:, 0] & ~intervals.has_ancestor(
        ops["parent"], calls
    )
    return moves | node.is_in(node.filter(moves).implode()).fill_null(False)


def _on_autograd_thread(ops: pl.DataFrame, backward_root: pl.Series) -> pl.Series:
    """On an accelerator, PyTorch runs the backward pass on threads that do nothing else."""
    if not backward_root.count():
        return backward_root.is_not_null()
    leads = recompute.records_gradients | pl.col("optimizes") | pl.col("loads_data")
    signs = ops.select("lane", "on_host", backward=backward_root.is_not_null(), leads=leads)
    firsts, places = distinct.numbered(signs)
    lanes = (
        signs[firsts]
        .filter("on_host")
        .group_by("lane")
        .agg(pl.col("backward").any(), leads=(pl.col("leads") & ~pl.col("backward")).any())
        .filter("backward", ~pl.col("leads"), pl.col("leads").any())
    )
    return signs[firsts]["lane"].is_in(lanes["lane"].implode()).gather(places)


def _phases(
    ops: pl.DataFrame,
    backward_root: pl.Series,
    forward: pl.Series,
    node: pl.Series,
    redone: pl.Series,
) -> pl.Series:
    def phase(name: str) -> pl.Expr:
        return pl.lit(name, _PHASES)

    within_data = intervals.nearest(ops["parent"], ops["loads_data"]).is_not_null()
    # Callbacks run after the last node, such as DDP's copies from its buckets.
    is_outermost = pl.col("parent").is_null() & ~pl.col("optimizes")
    ends_backward = is_outermost & _on_autograd_thread(ops, backward_root)
    marks = ops.select(
        pl.when(pl.col("communicates") | _communicates(ops, backward_root))
        .then(phase("communication"))
        .when(redone)
        .then(phase("recompute"))
        .when("loads_data")
        .then(phase("data"))
        .when((backward_root == pl.col("id")) | pl.col("moves_gradient") | ends_backward)
        .then(phase("backward"))
        # An optimizer that takes a closure runs the model inside its step.
        .when(pl.col("module").is_not_null() & backward_root.is_null() & ~within_data)
        .then(phase("forward"))
        .when("optimizes")
        .then(phase("optimizer"))
    ).to_series()
    marked = intervals.inherit(ops["parent"], marks)
    node = node.fill_null(ops["id"])
    has_gradient = node.is_in(node.gather(forward.drop_nulls()).implode())
    early = _is_before_backward(ops, marked, ops["start_ns"].gather(node))
    launched_by_nothing = ~_on_host & pl.col("parent").is_null()
    guess = pl.lit(has_gradient | early) & ~launched_by_nothing
    fallback = pl.when(guess).then(phase("forward")).otherwise(phase("other"))
    return ops.select(pl.coalesce(pl.lit(marked), fallback)).to_series()


def _is_before_backward(ops: pl.DataFrame, phase: pl.Series, start_ns: pl.Series) -> pl.Series:
    """In a step with no modules to go by, forward is what starts before the last backward op."""
    backward_ns = pl.when(pl.lit(phase) == "backward").then("start_ns")
    signs = ops.select("step", backward_ns=backward_ns, named=pl.col("module").is_not_null())
    steps = distinct.extremes(signs.cast(pl.Int64), ["step"]).sort("step")
    until_ns = steps["backward_ns"].fill_null(2**62).set(steps["named"] == 1, None)
    return (start_ns < until_ns.gather(steps["step"].search_sorted(ops["step"]))).fill_null(False)


def _placements(ops: pl.DataFrame, node: pl.Series) -> pl.Series | pl.Expr:
    """The accelerator that an op, or the dataflow `node` around it, launched work on."""
    work = ops.select("device", node=node).filter(ops["is_device_work"] & node.is_not_null())
    if work.is_empty():
        return pl.col("device")
    targets = work.group_by("node").agg(pl.col("device").max())
    target = _spread(targets["device"], targets["node"], len(ops)).gather(node)
    return target.zip_with(ops["on_host"] & target.is_not_null(), ops["device"])


def _node_names(ops: pl.DataFrame) -> pl.Series:
    """Names as TensorFlow gives them: valid in a GraphDef, and the same in every step."""
    keys = ops.select(pl.col("phase").to_physical(), "module", "name_number")
    firsts, of_part = distinct.numbered(keys)
    parts = ops.select("phase", "module", "op")
    prefix = (
        pl.col("phase")
        .cast(pl.String)
        .replace_strict(
            {"backward": "gradients/", "recompute": "recompute/", "optimizer": "optimizer/"},
            default="",
        )
    )
    scope = pl.col("module").str.replace(r" \(self\)$", "").str.replace_all(".", "/", literal=True)
    half = _MAX_SCOPE_LENGTH // 2
    # The length tells the levels of one chain apart. Any names that still collide get a count.
    cut = pl.format("{}_{}_{}", scope.str.head(half), scope.str.len_chars(), scope.str.tail(half))
    scope = pl.when(scope.str.len_chars() > _MAX_SCOPE_LENGTH).then(cut).otherwise(scope)
    # A hyphen before the count keeps "add" and "add_" apart.
    base = (
        pl.concat_str(prefix, scope + "/", meanings.graph_name.str.slice(0, 80), ignore_nulls=True)
        .str.replace_all(r"[^A-Za-z0-9_./]+", "_")
        .str.replace(r"^([_/]|$)", ".$1")
    )
    bases, places = _numbered(parts[firsts].select(base).to_series())
    base_of = places.gather(of_part).to_numpy()
    rows = ops.select("step", "on_host", base=pl.Series(base_of, dtype=pl.Int64))
    # Steps repeat their names, so each is written once: a run of turns for each base.
    turn_of = intervals.turns(ops["start_ns"], distinct.codes(rows))
    counts = np.zeros(len(bases), np.int64)
    np.maximum.at(counts, base_of, turn_of + 1)
    turn = pl.col("turn")
    names = (
        pl.DataFrame({"base": bases, "count": counts})
        .select("base", turn=pl.int_ranges("count"))
        .explode("turn", empty_as_null=False)
        .select(pl.when(turn == 0).then("base").otherwise(pl.format("{}-{}", "base", turn)))
    )
    turn_of += (counts.cumsum() - counts)[base_of]
    name_of = pl.Series(turn_of)
    if ops["on_host"].all():
        return names.to_series().gather(name_of)
    # Device work goes by the name of the op that launched it.
    launcher = intervals.nearest(ops["parent"], ops["is_op"])
    namer = ops["id"].zip_with(ops["on_host"] | launcher.is_null(), launcher)
    return names.to_series().gather(name_of.gather(namer))
