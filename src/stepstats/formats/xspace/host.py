"""What the host's threads did: operators, launches, waits and annotations."""

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.schema import end_ns

# "dense/MatMul:MatMul", which is a node and its type.
TENSORFLOW_OP = r"^([\w.][\w./>-]*):([A-Z_]\w*)$"
_EAGER = "EagerLocalExecute: "
_END = "end: "
_TASK = "ThreadpoolListener::StartRegion"
_RESUMED = "ThunkExecutor::Execute"
# Python's own calls, and bookkeeping that says nothing of the model.
_NOISE = (
    r"^(\$|end: |ThreadpoolListener::|Memory(A|Dea)llocation$|Executor(State::|Propagate|Done)"
    r"|ThunkExecutor::|TFE_|ValidateInputType|Eager(Execute$|LocalExecute|CopyToDevice)"
    r"|KernelAndDevice)"
)
_SYNCS = (
    r"^(cu|hip)\w*Synchronize|BlockHostUntil|BlockUntilReady|::Await$|^Acquire semaphore$"
    r"|^ComputeSemaphoreAcquire$|^np\.asarray\(jax\.Array\)$"
)
_name, _op, _kind = pl.col("name"), pl.col("op"), pl.col("kind")


def to_ops(events: pl.DataFrame, *, has_accelerator: bool) -> pl.DataFrame:
    """Rows of `ops` in order of start. A launch has the `link` that it shares with its work."""
    events = events.filter(
        pl.col("plane").str.starts_with("/host:"), pl.col("plane") != "/host:python-tracer"
    )
    is_call = pl.col("correlation_id").is_not_null()
    is_enqueue = _name == "DoEnqueueProgram"
    is_xla = pl.col("hlo_op").is_not_null() & ~is_call
    # TensorFlow names a launch after its kernel, which would read as the kernel's own time.
    call = pl.when(_name.str.contains("^(cu(da)?[A-Z]|hip[A-Z]|Mem(cpy|set))")).then(_name)
    events = events.with_columns(eager=_eager_ops(events)).with_columns(
        op=pl.coalesce(
            pl.when(is_call).then(call.fill_null("KernelLaunch")),
            pl.when(is_xla).then(pl.col("hlo_op").str.replace(r"(\.\d+|\.clone)+$", "")),
            _name.str.extract(TENSORFLOW_OP, 2),
            _name.str.extract(r"^(IteratorGetNext\w*)Op::DoCompute$"),
            "eager",
        ),
        node=pl.when(~is_call).then(_name.str.extract(TENSORFLOW_OP, 1)),
        link=pl.when(is_enqueue)
        .then(pl.format("program {}", "_p"))
        .otherwise(pl.format("call {}", "correlation_id")),
        device=pl.format("CPU:{}", pl.when(is_xla).then("device_ordinal").fill_null(0)),
    )
    events = events.with_columns(
        kind=pl.when(_name.str.contains(_SYNCS) & has_accelerator)
        .then(pl.lit("sync"))
        .when(is_call | is_enqueue)
        .then(pl.lit("launch"))
        # Loops, branches and calls only hand their bodies to threads.
        .when(_op.is_null() | (is_xla & _op.is_in(["while", "conditional", "cond", "call"])))
        .then(pl.lit("range"))
        .otherwise(pl.lit("op")),
        op=pl.coalesce(_op, "display_name", _name),
        input_shapes=pl.when(pl.col("node").is_not_null()).then("shape"),
    )
    finished = until_finished(events.filter(is_xla, _kind == "op"), events)
    says_nothing = _name.str.contains(_NOISE) | (pl.col("duration_ns") == 0)
    # Step markers become steps, and an eager function's own ops stand for it.
    is_spare = says_nothing | pl.col("step_num").is_not_null() | (_name == "EagerKernelExecute")
    others = events.filter(~(is_xla & (_kind == "op")), ~((_kind == "range") & is_spare))
    ops = pl.concat([others, finished.select(others.columns)])
    return _without_repeats(ops.sort("start_ns", -pl.col("duration_ns"), "event"))


def _eager_ops(events: pl.DataFrame) -> pl.Series:
    """An eager kernel's event has no name. The request around it has."""
    requests = events.filter(_name.str.starts_with(_EAGER)).with_columns(id=pl.int_range(pl.len()))
    times = events.select("line_id", time_ns="start_ns")
    found = requests["name"].gather(intervals.enclosing(times, requests, ["line_id"]))
    op = pl.lit(found).str.strip_prefix(_EAGER)
    is_kernel = (_name == "EagerKernelExecute") & ~op.str.starts_with("__")
    return events.select(pl.when(is_kernel).then(op)).to_series()


def _without_repeats(ops: pl.DataFrame) -> pl.DataFrame:
    """An op can have two events, of which one has no node name."""
    ops = ops.with_columns(id=pl.int_range(pl.len()))
    # An eager op can run as a function of one node, on any thread.
    inner = ops.filter(pl.col("node") == _op).select("op", time_ns="start_ns")
    outer = intervals.enclosing(inner, ops.drop_nulls("eager"), ["op"])
    ops = ops.filter(~pl.col("id").is_in(outer.drop_nulls().implode()))
    repeats = intervals.repeats_ancestor(intervals.nest(ops, ["line_id"]), ops["op"])
    return ops.filter(~(_name.str.ends_with("Op::DoCompute") & repeats))


def until_finished(ops: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """The event of an XLA op that uses the thread pool covers only handing the work out.

    The pool's task that finishes the op goes on to run all that waited for it, and only then
    writes a marker. So the op ended at the marker, or as that task began other work.
    """
    events = events.sort("start_ns").with_columns(
        task_ns=pl.when(_name == _TASK).then("start_ns").forward_fill().over("line_id")
    )
    markers = events.filter(_name.str.starts_with(_END)).select(
        "task_ns", hlo_op=_name.str.strip_prefix(_END), marker_ns="start_ns", finisher="line_id"
    )
    other_work = events.filter(pl.col("hlo_op").is_not_null() | (_name == _RESUMED)).select(
        finisher="line_id", next_ns="start_ns"
    )
    ops = _with_next(ops.with_row_index("row"), "start_ns", markers, "marker_ns", by="hlo_op")
    ops = ops.with_columns(since_ns=pl.max_horizontal("start_ns", "task_ns") + 1)
    done_ns = pl.min_horizontal("marker_ns", "next_ns").fill_null(end_ns)
    # A marker names no device, so with several it may be another's, and can only lengthen an op.
    shared = pl.col("device").n_unique() > 1
    done_ns = pl.when(shared).then(pl.max_horizontal(end_ns, done_ns)).otherwise(done_ns)
    return (
        _with_next(ops, "since_ns", other_work, "next_ns", by="finisher")
        .with_columns(event_ns="duration_ns", duration_ns=done_ns - pl.col("start_ns"))
        .sort("row")
    )


def _with_next(
    rows: pl.DataFrame, after: str, others: pl.DataFrame, time: str, by: str
) -> pl.DataFrame:
    return rows.sort(after).join_asof(
        others, left_on=after, right_on=time, by=by, strategy="forward", check_sortedness=False
    )
