"""What the host's threads did: operators, launches, waits and annotations."""

import polars as pl

from stepstats.dialects.tensorflow import events as names
from stepstats.dialects.xla import opcodes
from stepstats.formats.xspace import pool
from stepstats.trace import distinct, intervals

_name, _op, _kind = pl.col("name"), pl.col("op"), pl.col("kind")
# Columns of the events that are not worth copying into the ops.
_SPENT = ["display_name", "line", "run", "_c", "step_num", "tf_function_call"]


def to_ops(events: pl.DataFrame, *, has_accelerator: bool) -> pl.DataFrame:
    """Rows of `ops` in order of start. A launch has the `link` that it shares with its work."""
    plane = pl.col("plane")
    on_host = plane.str.starts_with("/host:") & (plane != "/host:python-tracer")
    events = distinct.where(events, on_host)
    traits = events.select(
        *("name", "display_name", "hlo_op", "device_ordinal"),
        eager=_eager_ops(events),
        is_call=pl.col("correlation_id").is_not_null(),
        calls_function=pl.col("tf_function_call").is_not_null(),
    )
    firsts, places = distinct.numbered(traits)
    named = _named(traits[firsts], has_accelerator)
    # Step markers become steps.
    says_nothing = (pl.col("duration_ns") == 0) | pl.col("step_num").is_not_null()
    is_spare = says_nothing | pl.lit(named["is_spare"].gather(places))
    kept = events.select(~(pl.lit((named["kind"] == "range").gather(places)) & is_spare))[:, 0]
    shown = named.select("op", "node", "device", "kind", "eager", "is_xla")
    ops = distinct.beside(events.drop(_SPENT).filter(kept), shown, places.filter(kept))
    ops = ops.with_columns(
        link=_link(ops),
        in_pipeline=_in_pipeline(ops, events),
        event_ns="duration_ns",
        input_shapes=pl.when(pl.col("node").is_not_null()).then("shape")
        if ops["shape"].count()
        else "shape",
    )
    # Older versions of XLA write no end markers, and their events are all that there is.
    if named["name"].str.starts_with(pool.END).any():
        rows = ops.select(pl.col("is_xla") & (_kind == "op"))[:, 0].arg_true()
        finished = pool.until_finished(ops[rows], events).select(
            pl.when(pl.col("duration_ns") >= 0).then("duration_ns").otherwise("event_ns")
        )
        ops = ops.with_columns(ops["duration_ns"].clone().scatter(rows, finished[:, 0]))
    return _without_repeats(ops.drop("is_xla"))


def _named(traits: pl.DataFrame, has_accelerator: bool) -> pl.DataFrame:
    """What each distinct event is. A range that `is_spare` gets no row."""
    is_call = pl.col("is_call")
    is_xla = pl.col("hlo_op").is_not_null() & ~is_call
    # TensorFlow names a launch after its kernel, which would read as the kernel's own time.
    call = pl.when(_name.str.contains(names.DRIVER_CALL)).then(_name)
    traits = traits.with_columns(
        op=pl.coalesce(
            pl.when(is_call).then(call.fill_null("KernelLaunch")),
            pl.when(is_xla).then(opcodes.without_number(pl.col("hlo_op"))),
            _name.str.extract(names.TENSORFLOW_OP, 2),
            _name.str.extract(rf"^({names.NEXT_BATCH}\w*)Op::DoCompute$"),
            "eager",
        ),
        node=pl.when(~is_call).then(_name.str.extract(names.TENSORFLOW_OP, 1)),
        device=pl.format("CPU:{}", pl.when(is_xla).then("device_ordinal").fill_null(0)),
    )
    # An eager function's own ops stand for it.
    is_spare = _name.str.contains(names.NOISE) | (_name == names.EAGER_KERNEL)
    if not has_accelerator:
        is_plumbing = _name.str.contains(names.PLUMBING) & ~_name.str.starts_with("Iterator::")
        is_spare |= is_plumbing | pl.col("calls_function")
    return traits.with_columns(
        kind=pl.when(_name.str.contains(names.SYNCS) & has_accelerator)
        .then(pl.lit("sync"))
        .when(is_call | (_name == names.ENQUEUE_PROGRAM))
        .then(pl.lit("launch"))
        # Loops, branches and calls only hand their bodies to threads.
        .when(_op.is_null() | (is_xla & _op.is_in(opcodes.CONTROL_FLOW_EVENTS)))
        .then(pl.lit("range"))
        .otherwise(pl.lit("op")),
        op=pl.coalesce(_op, "display_name", _name),
        is_xla=is_xla,
        is_spare=is_spare,
    )


def _link(ops: pl.DataFrame) -> pl.Expr:
    is_enqueue = ops["name"] == names.ENQUEUE_PROGRAM
    call = pl.format("call {}", "correlation_id")
    if is_enqueue.any():
        return pl.when(is_enqueue).then(pl.format("program {}", "_p")).otherwise(call)
    return call if ops["correlation_id"].count() else pl.lit(None, pl.String)


def nested(ops: pl.DataFrame) -> pl.Series:
    """Each op's parent. An op that went on in the pool does not hold what its thread did next."""
    return intervals.nest(ops.with_columns(duration_ns="event_ns"), ["line_id"])


def _eager_ops(events: pl.DataFrame) -> pl.Expr:
    """An eager kernel's event has no name. The request around it has."""
    rows = (events["name"] == names.EAGER_KERNEL).arg_true()
    requests = events.filter(_name.str.starts_with(names.EAGER_REQUEST)).with_columns(
        id=pl.int_range(pl.len())
    )
    times = events.select("line_id", time_ns="start_ns")[rows]
    found = requests["name"].gather(intervals.enclosing(times, requests, ["line_id"]))
    op = found.str.strip_prefix(names.EAGER_REQUEST)
    op = op.set(op.str.starts_with("__").fill_null(False), None)
    return (
        pl.lit(op.clear(len(events)).scatter(rows, op)) if op.count() else pl.lit(None, pl.String)
    )


def _in_pipeline(ops: pl.DataFrame, events: pl.DataFrame) -> pl.Series:
    """Whether each op is tf.data's work. Its functions can borrow the model's own threads."""
    on_its_thread = distinct.each(ops, found=pl.col("lane").str.contains(names.PIPELINE_THREAD))
    runs = events["run"].filter(events["name"].str.starts_with(names.PIPELINE_CALL)).drop_nulls()
    if runs.is_empty():
        return on_its_thread["found"]
    turns = events.filter(_name == names.EXECUTOR_TURN).with_columns(id="run")
    run = intervals.enclosing(ops.select("line_id", time_ns="start_ns"), turns, ["line_id"])
    return on_its_thread["found"] | run.is_in(runs.implode()).fill_null(False)


def _without_repeats(ops: pl.DataFrame) -> pl.DataFrame:
    """An op can have two events, of which one has no node name."""
    ops = ops.with_columns(id=pl.int_range(pl.len()))
    if ops["eager"].count():
        # An eager op can run as a function of one node, on any thread.
        inner = ops.filter(pl.col("node") == _op).select("op", time_ns="start_ns")
        outer = intervals.enclosing(inner, ops.drop_nulls("eager"), ["op"])
        ops = ops.filter(~pl.col("id").is_in(outer.drop_nulls().implode()))
    computes = ops["name"].str.ends_with("Op::DoCompute")
    if not computes.any():
        return ops
    return ops.filter(~(computes & intervals.repeats_ancestor(nested(ops), ops["op"])))
