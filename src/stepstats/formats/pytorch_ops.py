"""PyTorch's profiler events as ops: nesting, launches, phases, and backward joined to forward.

The recorder and the reader of PyTorch's own files both come through here, so they agree.
"""

import polars as pl

from stepstats.formats import pytorch_flops
from stepstats.trace import intervals
from stepstats.trace.schema import is_device_work, is_host

BACKWARD_PREFIX = "autograd::engine::evaluate_function: "

# What `to_ops` takes. `correlation` ties device work to its launch, and `external_id` ties
# either to an op. `thread` and `forward_thread` are PyTorch's own numbers for threads.
EVENT_COLUMNS = {
    "op": pl.String(),
    "kind": pl.String(),
    "device": pl.String(),
    "lane": pl.String(),
    "start_ns": pl.Int64(),
    "duration_ns": pl.Int64(),
    "correlation": pl.Int64(),
    "external_id": pl.Int64(),
    "sequence": pl.Int64(),
    "thread": pl.Int64(),
    "forward_thread": pl.Int64(),
    # JSON lists with an entry per argument: Kineto's Input Dims, Input type and Concrete Inputs.
    "input_shapes": pl.String(),
    "input_types": pl.String(),
    "input_values": pl.String(),
}

_KINDS = {
    "cpu_op": "op",
    "operator": "op",
    "user_annotation": "range",
    "runtime": "launch",
    "driver": "launch",
    "kernel": "kernel",
    "mtia_ccp_events": "kernel",
    "gpu_memcpy": "copy",
    "memcpy": "copy",
    "gpu_memset": "memset",
    "memset": "memset",
    "cuda_sync": "wait",
}
# Ops that only reserve memory. The op around one is what the memory is for.
_RESERVES = r"^aten::(new_)?(empty|zeros|resize)(_like|_strided|_as_|_)?$"


def kind(category: pl.Expr, name: pl.Expr) -> pl.Expr:
    """The kind of a Kineto event, from its category in lower case.

    Null for events that are not work, such as memory counters."""
    # Each vendor has its own: cuda_runtime, xpu_runtime, mtia_runtime.
    plain = category.str.replace(r"^\w+_(runtime|driver)$", "$1").replace_strict(
        _KINDS, default=None
    )
    on_mtia = category == "mtia_ccp_events"
    return (
        pl.when(on_mtia & name.str.starts_with("dma_request"))
        .then(pl.lit("copy"))
        .when(on_mtia & name.str.contains("^event_|^(stream|event)?_?wait"))
        .then(pl.lit("wait"))
        .when((plain == "launch") & name.str.contains("Synchronize"))
        .then(pl.lit("sync"))
        .when((plain == "kernel") & name.str.contains(r"^(void )?[nr]ccl"))
        .then(pl.lit("collective"))
        .when(plain.is_in(["op", "range"]) & name.str.starts_with("gloo:"))
        .then(pl.lit("transfer"))
        .when((plain == "op") & name.str.contains(r"^(Optimizer\.|enumerate\(DataLoader\))"))
        .then(pl.lit("range"))
        .otherwise(plain)
    )


def to_ops(events: pl.DataFrame) -> pl.DataFrame:
    """Add `id`, `parent`, `placement`, `phase`, `node`, FLOPs and `forward` (a backward op's
    forward op), keeping the order of rows.

    Besides EVENT_COLUMNS, `events` has `step`, and the `module` and `line` that Python was in
    when each ran. Backward ops get those of their forward op instead.
    """
    ops = events.with_columns(id=pl.int_range(pl.len()))
    ops = ops.with_columns(parent=_parents(ops))
    # Work on a device is part of the step that launched it, however late it runs.
    ops = ops.with_columns(
        step=pl.when(~is_host).then(pl.col("step").gather("parent")).fill_null(pl.col("step"))
    )
    backward_root = intervals.nearest(ops["parent"], ops.select(_is_backward_root(ops))[:, 0])
    forward = _forward_ops(ops)
    ops = ops.with_columns(
        _in_forward(ops, name, backward_root, forward) for name in ("module", "line")
    )
    ops = ops.with_columns(
        phase=_phases(ops, backward_root, forward), placement=_placements(ops), forward=forward
    )
    return pytorch_flops.with_flops(ops.with_columns(node=_node_names(ops)))


def allocating_ops(ops: pl.DataFrame, op_id: pl.Series) -> pl.Series:
    """From the innermost op around an allocation to the one that it is for: addmm, not empty."""
    wants = ops.select(~pl.col("op").str.contains(_RESERVES) & (pl.col("kind") == "op"))[:, 0]
    return intervals.nearest(ops["parent"], wants).gather(op_id).fill_null(op_id)


def dataflow_nodes(ops: pl.DataFrame) -> pl.Series:
    """For each op, the outermost dispatcher op or compiled region that it is part of, or null."""
    op = pl.col("op")
    dispatched = op.str.contains(r"^\w+::[\w.]+$")
    compiled = op.str.contains(r"^(CompiledFunction(Backward)?$|## Call CompiledFxGraph)")
    return intervals.outermost(ops["parent"], ops.select(is_host & (dispatched | compiled))[:, 0])


def _parents(ops: pl.DataFrame) -> pl.Series:
    host = ops.select("id", "lane", "start_ns", "duration_ns").filter(ops.select(is_host)[:, 0])
    nested = host["id"].gather(intervals.nest(host, ["lane"]))
    parent = pl.repeat(None, len(ops), dtype=pl.Int64, eager=True).scatter(host["id"], nested)

    is_call = pl.col("kind").is_in(["launch", "sync"])
    is_op = pl.col("kind").is_in(["op", "range"])

    def match(key: str, among: pl.Expr) -> pl.Series:
        targets = ops.select(key, "id").filter(ops.select(among & (pl.col(key) > 0))[:, 0])
        found = ops.select(key).join(
            targets.unique(key, keep="first"), on=key, how="left", maintain_order="left"
        )
        return found["id"]

    by_op = match("external_id", is_op)
    return ops.select(
        pl.when(~is_host)
        .then(match("correlation", is_call).fill_null(by_op))
        .when(is_call)
        .then(parent.fill_null(by_op))
        .otherwise(parent)
    ).to_series()


def _is_backward_root(ops: pl.DataFrame) -> pl.Expr:
    """The op that runs one node of the autograd graph."""
    wrapped = pl.col("op").str.starts_with(BACKWARD_PREFIX)
    if ops.select(wrapped.any()).item():
        return wrapped
    # Before PyTorch 1.10 the node's own op had no wrapper.
    named = pl.col("op").str.contains(r"^\w+Backward\d*$|^torch::autograd::") & is_host
    return named | (pl.col("forward_thread") > 0).fill_null(False)


def _forward_ops(ops: pl.DataFrame) -> pl.Series:
    """For each backward op, the forward op that made its autograd node."""
    numbered = (
        ops.select("id", "sequence", "thread", "forward_thread", "start_ns")
        .filter(pl.col("sequence") >= 0)
        .sort("start_ns", "id")
    )
    is_backward = pl.col("forward_thread").fill_null(0) > 0
    # Ops that make no node carry the next number too, so the maker is the last to carry it.
    pairs = numbered.filter(is_backward).join_asof(
        numbered.filter(~is_backward).select(
            "sequence", "start_ns", forward_thread="thread", maker="id"
        ),
        on="start_ns",
        by=["sequence", "forward_thread"],
        check_sortedness=False,
    )
    unlinked = pl.repeat(None, len(ops), dtype=pl.Int64, eager=True)
    return unlinked.scatter(pairs["id"], pairs["maker"])


def _in_forward(ops: pl.DataFrame, name: str, root: pl.Series, forward: pl.Series) -> pl.Series:
    """Column `name`, with each backward op's value taken from its forward op."""
    own = intervals.inherit(ops["parent"], ops[name])
    roots = (
        ops.select("id", "op", "lane", "start_ns", value=own.gather(forward))
        .filter(root == ops["id"])
        .sort("start_ns")
    )
    # A gradient is stored straight after the node that computed it, and belongs with that node.
    stores = pl.col("op").str.ends_with("AccumulateGrad")
    previous = pl.when(~stores).then(pl.int_range(pl.len())).forward_fill().over("lane")
    roots = roots.with_columns(value=pl.col("value").gather(previous).over("lane"))
    linked = own.clear(len(ops)).scatter(roots["id"], roots["value"]).gather(root)
    # Checkpointing reruns modules inside a backward op. Those keep their own value.
    rerun = own.is_not_null() & own.ne_missing(own.gather(root))
    return own.zip_with(root.is_null() | rerun, linked).alias(name)


def _phases(ops: pl.DataFrame, backward_root: pl.Series, forward: pl.Series) -> pl.Series:
    op, parent = pl.col("op"), ops["parent"]
    marks = ops.select(
        pl.when(op.str.contains(r"^(gloo:|nccl:|c10d::|record_param_comms)"))
        .then(pl.lit("communication"))
        .when(pl.col("kind") == "collective")
        .then(pl.lit("communication"))
        .when(op.str.starts_with("enumerate(DataLoader)"))
        .then(pl.lit("data"))
        .when(backward_root == pl.col("id"))
        .then(pl.lit("backward"))
        # An optimizer that takes a closure runs the model inside its step.
        .when(pl.col("module").is_not_null() & backward_root.is_null() & ~_within_data(ops))
        .then(pl.lit("forward"))
        .when(op.str.starts_with("Optimizer."))
        .then(pl.lit("optimizer"))
    ).to_series()
    marked = intervals.inherit(parent, marks)
    node = dataflow_nodes(ops).fill_null(ops["id"])
    has_gradient = node.is_in(node.gather(forward.drop_nulls()).implode())
    # With no modules to go by, forward is what comes before the step's last backward op.
    start = pl.col("start_ns")
    last_backward_ns = pl.when(pl.col("marked") == "backward").then(start).max().over("step")
    early = start.gather(node) < last_backward_ns.fill_null(2**62)
    unnamed = pl.col("module").is_null().all().over("step")
    launched_by_nothing = ~is_host & pl.col("parent").is_null()
    guess = (has_gradient | unnamed & early) & ~launched_by_nothing
    fallback = pl.when(guess).then(pl.lit("forward")).otherwise(pl.lit("other"))
    return ops.with_columns(marked=marked).select(pl.coalesce("marked", fallback)).to_series()


def _within_data(ops: pl.DataFrame) -> pl.Series:
    loads = ops["op"].str.starts_with("enumerate(DataLoader)")
    return intervals.nearest(ops["parent"], loads).is_not_null()


def _placements(ops: pl.DataFrame) -> pl.Series:
    """The accelerator that an op, or the dataflow node around it, launched work on."""
    ops = ops.with_columns(node=dataflow_nodes(ops))
    target = (
        pl.when(is_device_work & pl.col("node").is_not_null()).then("device").max().over("node")
    )
    return ops.select(pl.when(is_host).then(target).fill_null(pl.col("device"))).to_series()


def _node_names(ops: pl.DataFrame) -> pl.Series:
    """Names as TensorFlow gives them: valid in a GraphDef, and the same in every step."""
    names = ops.select("phase", "module", "op").unique()
    prefix = pl.col("phase").replace_strict(
        {"backward": "gradients/", "optimizer": "optimizer/"}, default=""
    )
    scope = pl.col("module").str.replace(r" \(self\)$", "").str.replace_all(".", "/", literal=True)
    short = pl.col("op").str.replace(BACKWARD_PREFIX, "evaluate_").str.replace("^aten::", "")
    # A hyphen before the count keeps "add" and "add_" apart.
    base = (
        pl.concat_str(prefix, scope + "/", short.str.slice(0, 80), ignore_nulls=True)
        .str.replace_all(r"[^A-Za-z0-9_./]+", "_")
        .str.replace(r"^([_/]|$)", ".$1")
    )
    rows = ops.select("phase", "module", "op", "step", "start_ns", "id", host=is_host).join(
        names.with_columns(base=base),
        on=["phase", "module", "op"],
        how="left",
        nulls_equal=True,
        maintain_order="left",
    )
    turn = pl.col("start_ns").rank("ordinal").over("step", "base", "host") - 1
    named = rows.select(
        pl.when(turn == 0).then("base").otherwise(pl.format("{}-{}", "base", turn))
    ).to_series()
    # Device work goes by the name of the op that launched it.
    is_op = ops["kind"].is_in(["op", "range"])
    launcher = named.gather(intervals.nearest(ops["parent"], is_op))
    return named.zip_with(rows["host"] | launcher.is_null(), launcher)
