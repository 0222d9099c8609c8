"""What the host's threads did: operators, launches, waits and annotations."""

import polars as pl

from stepstats.dialects.tensorflow import events as names
from stepstats.dialects.xla import opcodes
from stepstats.formats.xspace import pool
from stepstats.trace import intervals

_name, _op, _kind = pl.col("name"), pl.col("op"), pl.col("kind")


def to_ops(events: pl.DataFrame, *, has_accelerator: bool) -> pl.DataFrame:
    """Rows of `ops` in order of start. A launch has the `link` that it shares with its work."""
    events = events.filter(
        pl.col("plane").str.starts_with("/host:"), pl.col("plane") != "/host:python-tracer"
    )
    is_call = pl.col("correlation_id").is_not_null()
    is_enqueue = _name == names.ENQUEUE_PROGRAM
    is_xla = pl.col("hlo_op").is_not_null() & ~is_call
    # TensorFlow names a launch after its kernel, which would read as the kernel's own time.
    call = pl.when(_name.str.contains(names.DRIVER_CALL)).then(_name)
    events = events.with_columns(eager=_eager_ops(events), in_pipeline=_in_pipeline(events))
    events = events.with_columns(
        op=pl.coalesce(
            pl.when(is_call).then(call.fill_null("KernelLaunch")),
            pl.when(is_xla).then(opcodes.without_number(pl.col("hlo_op"))),
            _name.str.extract(names.TENSORFLOW_OP, 2),
            _name.str.extract(rf"^({names.NEXT_BATCH}\w*)Op::DoCompute$"),
            "eager",
        ),
        node=pl.when(~is_call).then(_name.str.extract(names.TENSORFLOW_OP, 1)),
        link=pl.when(is_enqueue)
        .then(pl.format("program {}", "_p"))
        .otherwise(pl.format("call {}", "correlation_id")),
        device=pl.format("CPU:{}", pl.when(is_xla).then("device_ordinal").fill_null(0)),
    )
    events = events.with_columns(
        kind=pl.when(_name.str.contains(names.SYNCS) & has_accelerator)
        .then(pl.lit("sync"))
        .when(is_call | is_enqueue)
        .then(pl.lit("launch"))
        # Loops, branches and calls only hand their bodies to threads.
        .when(_op.is_null() | (is_xla & _op.is_in(opcodes.CONTROL_FLOW_EVENTS)))
        .then(pl.lit("range"))
        .otherwise(pl.lit("op")),
        op=pl.coalesce(_op, "display_name", _name),
        event_ns="duration_ns",
        input_shapes=pl.when(pl.col("node").is_not_null()).then("shape"),
    )
    finished = events.filter(is_xla, _kind == "op")
    # Older versions of XLA write no end markers, and their events are all that there is.
    if events["name"].str.starts_with("end: ").any():
        finished = pool.until_finished(finished, events).with_columns(
            pl.when(pl.col("duration_ns") >= 0).then("duration_ns").otherwise("event_ns")
        )
    says_nothing = _name.str.contains(names.NOISE) | (pl.col("duration_ns") == 0)
    # Step markers become steps, and an eager function's own ops stand for it.
    is_spare = says_nothing | pl.col("step_num").is_not_null() | (_name == names.EAGER_KERNEL)
    if not has_accelerator:
        is_plumbing = _name.str.contains(names.PLUMBING) & ~_name.str.starts_with("Iterator::")
        is_spare |= is_plumbing | pl.col("tf_function_call").is_not_null()
    others = events.filter(~(is_xla & (_kind == "op")), ~((_kind == "range") & is_spare))
    ops = pl.concat([others, finished.select(others.columns)])
    return _without_repeats(ops.sort("start_ns", -pl.col("event_ns"), "event"))


def nested(ops: pl.DataFrame) -> pl.Series:
    """Each op's parent. An op that went on in the pool does not hold what its thread did next."""
    return intervals.nest(ops.with_columns(duration_ns="event_ns"), ["line_id"])


def _eager_ops(events: pl.DataFrame) -> pl.Series:
    """An eager kernel's event has no name. The request around it has."""
    requests = events.filter(_name.str.starts_with(names.EAGER_REQUEST)).with_columns(
        id=pl.int_range(pl.len())
    )
    times = events.select("line_id", time_ns="start_ns")
    found = requests["name"].gather(intervals.enclosing(times, requests, ["line_id"]))
    op = pl.lit(found).str.strip_prefix(names.EAGER_REQUEST)
    is_kernel = (_name == names.EAGER_KERNEL) & ~op.str.starts_with("__")
    return events.select(pl.when(is_kernel).then(op)).to_series()


def _in_pipeline(events: pl.DataFrame) -> pl.Series:
    """Whether each event is tf.data's work. Its functions can borrow the model's own threads."""
    runs = events.filter(_name.str.starts_with(names.PIPELINE_CALL))["run"].drop_nulls()
    turns = events.filter(_name == names.EXECUTOR_TURN).with_columns(id="run")
    run = intervals.enclosing(events.select("line_id", time_ns="start_ns"), turns, ["line_id"])
    on_its_thread = events["lane"].str.contains(names.PIPELINE_THREAD)
    return on_its_thread | run.is_in(runs.implode()).fill_null(False)


def _without_repeats(ops: pl.DataFrame) -> pl.DataFrame:
    """An op can have two events, of which one has no node name."""
    ops = ops.with_columns(id=pl.int_range(pl.len()))
    # An eager op can run as a function of one node, on any thread.
    inner = ops.filter(pl.col("node") == _op).select("op", time_ns="start_ns")
    outer = intervals.enclosing(inner, ops.drop_nulls("eager"), ["op"])
    ops = ops.filter(~pl.col("id").is_in(outer.drop_nulls().implode()))
    repeats = intervals.repeats_ancestor(nested(ops), ops["op"])
    return ops.filter(~(_name.str.ends_with("Op::DoCompute") & repeats))
