"""The kernels that a step ran, from the events of TensorFlow's profiler."""

import polars as pl

from stepstats.capture.tensorflow.observed import MARK
from stepstats.dialects.tensorflow.events import (
    EAGER_KERNEL,
    EAGER_REQUEST,
    EXECUTOR_TURN,
    NEXT_BATCH,
)
from stepstats.dialects.tensorflow.ops import RECEIVES
from stepstats.dialects.xla import opcodes
from stepstats.formats.xspace import pool
from stepstats.formats.xspace.planes import Planes
from stepstats.trace import intervals
from stepstats.trace.schema import Flag, Int, Text, end_ns

SCHEMA = {
    **dict.fromkeys(["id", "parent", "start_ns", "duration_ns", "end_ns"], Int),
    **dict.fromkeys(["line_id", "program_id"], Int),
    **dict.fromkeys(["kernel", "op", "lane", "hlo_op", "hlo_module"], Text),
    "is_xla": Flag,
    "is_sure": Flag,
}

_name = pl.col("name")
_COLUMNS = ["kernel", "op", "lane", "line_id", "start_ns", "duration_ns", "run", "is_xla"]
_COLUMNS += ["hlo_op", "hlo_module", "program_id", "whole_ns"]


def kernels(planes: Planes) -> pl.DataFrame:
    """A table of SCHEMA, where `id` and `parent` are row numbers.

    A kernel has a parent if it ran inside another, or in a function that another called. What
    other threads of the program set going, such as a dataset's prefetching, is left out. A
    kernel that is not `is_sure` belongs to the step only if the step's graph has it.
    """
    numbers, texts = ["id", "step_id", "program_id", "correlation_id"], ["hlo_op", "hlo_module"]
    events = planes.with_stats(*numbers, *texts).with_columns(
        pl.col(numbers).cast(Int, strict=False),
        pl.col(texts).cast(Text),
        whole_ns="duration_ns",
        lane=pl.col("line"),
        async_name=_stat(planes, "name"),
        async_op=_stat(planes, "kernel_type"),
    )
    events = events.filter(pl.col("plane") == "/host:CPU", pl.col("correlation_id").is_null())
    caller = events.filter(_name == MARK)["line_id"][0]

    def inside(rows: pl.DataFrame, spans: pl.DataFrame) -> pl.Series:
        """The `id` of the innermost span that each row begins in, on the same thread."""
        return intervals.enclosing(rows.select("line_id", time_ns="start_ns"), spans, ["line_id"])

    # Each run of a function has an id, which the executor repeats whenever it works on it.
    turns = events.filter(_name == EXECUTOR_TURN)
    is_xla = pl.col("hlo_op").is_not_null()
    plain = events.filter(is_xla | _name.str.contains(r"^[^:\s]+:[^:\s]+$")).with_columns(
        kernel=_name.str.replace(":.*", ""),
        op=pl.when(is_xla)
        .then(opcodes.without_number(_name))
        .otherwise(_name.str.replace(".*:", "")),
        is_xla=is_xla,
    )
    # Loops, branches and calls only hand their bodies to threads.
    plain = plain.filter(~(is_xla & pl.col("op").is_in(opcodes.CONTROL_FLOW_EVENTS)))
    if events["name"].str.starts_with("end: ").any():
        xla = plain.filter(is_xla).with_columns(device=0)
        whole_ns = pool.until_finished(xla, events)["duration_ns"]
        xla = xla.with_columns(whole_ns=pl.max_horizontal(whole_ns, "duration_ns"))
        plain = pl.concat([plain.filter(~is_xla), xla.drop("device")])
    plain = plain.with_columns(run=inside(plain, turns)).select(_COLUMNS)
    # An eager op's kernel has no event of its own, only one for its execution.
    requests = events.filter(_name.str.starts_with(EAGER_REQUEST)).with_columns(
        id=pl.int_range(pl.len())
    )
    eager = events.filter(_name == EAGER_KERNEL)
    op = requests["name"].str.strip_prefix(EAGER_REQUEST).gather(inside(eager, requests))
    eager = eager.with_columns(kernel=op, op=op, run=pl.lit(None, Int), is_xla=False)
    is_function = pl.col("op").str.starts_with("__")
    plain = pl.concat([eager.filter(~is_function).select(_COLUMNS), plain])
    # A kernel that returns at once, and ends later on any thread, has an event for each end.
    key = ["step_id", "async_name", "turn"]
    begun, done = (
        events.filter(_name == f"ExecutorState::ProcessAsync::{end}")
        .sort("start_ns")
        .with_columns(turn=pl.int_range(pl.len()).over(key[:2]))
        for end in ("Start", "Done")
    )
    # The last kernel hands the call its result in its second event, so the profile can stop before
    # that event has ended. Such a kernel lasted as long as the call.
    calls = events.filter(_name == EAGER_KERNEL, line_id=caller)
    begun = begun.with_columns(
        returned_ns=intervals.enclosing(
            begun.select(time_ns="start_ns", everywhere=0),
            calls.with_columns(id=end_ns, everywhere=0),
            ["everywhere"],
        )
    )
    waited = (
        begun.filter(~pl.col("async_op").is_in(RECEIVES))
        .join(done.select(*key, done_ns="start_ns"), on=key, how="left")
        .with_columns(pl.col("done_ns").fill_null(pl.col("returned_ns")))
        .drop_nulls("done_ns")
        .with_columns(kernel="async_name", op="async_op", run="step_id", is_xla=False)
        .with_columns(whole_ns=(pl.col("done_ns") - pl.col("start_ns")).clip(lower_bound=0))
    )
    rows = pl.concat([plain, waited.select(_COLUMNS)]).with_columns(id=pl.int_range(pl.len()))

    runs = events.filter(_name == "FunctionRun").sort("start_ns").unique("id", keep="first")
    runs = runs.select(
        run="id", owner=inside(runs, rows), is_callers=pl.col("line_id") == caller
    ).drop_nulls("run")
    rows = rows.with_columns(around=intervals.nest(rows, ["line_id"]))
    rows = rows.join(runs, on="run", how="left", maintain_order="left").with_columns(
        duration_ns="whole_ns",
        parent=pl.coalesce("owner", "around"),
    )
    # XLA's threads say nothing of their caller, and nor does a turn that never ended.
    is_adrift = pl.col("run").is_null() & pl.col("lane").str.starts_with("tf_Compute")
    is_call = pl.col("op").str.contains("Xla|^__|PartitionedCall") & ~pl.col("is_xla")
    launches = rows.filter(is_call)
    launch = intervals.enclosing(
        rows.select(time_ns="start_ns", everywhere=0),
        launches.with_columns(everywhere=0),
        ["everywhere"],
    )
    by_time = pl.when(pl.col("is_xla") | (is_adrift & ~is_call)).then(launch)
    rows = rows.with_columns(pl.col("parent").fill_null(by_time))

    is_top = pl.col("parent").is_null()
    # The call can return before the executor's last turn has ended, which then has no event.
    rows = rows.with_columns(is_sure=pl.col("run").is_not_null() | (pl.col("line_id") == caller))
    is_ours = pl.col("is_callers").fill_null((pl.col("line_id") == caller) | ~pl.col("is_sure"))
    top = intervals.nearest(rows["parent"], rows.select(is_top).to_series())
    rows = keep(rows, rows.select(is_ours).to_series().gather(top))
    # With no prefetcher, a dataset's ops run inside the one that asks for a batch.
    asks = rows["op"].str.starts_with(NEXT_BATCH)
    rows = keep(rows, ~intervals.has_ancestor(rows["parent"], asks))
    # Some eager ops run as a function of one node, which is the same work again.
    is_repeat = pl.col("kernel") == pl.col("kernel").gather("parent")
    is_leaf = ~pl.col("id").is_in(pl.col("parent").drop_nulls().implode())
    rows = keep(rows, ~rows.select((is_repeat & is_leaf).fill_null(False)).to_series())
    return rows.with_columns(end_ns).select(list(SCHEMA))


def keep(rows: pl.DataFrame, wanted: pl.Series) -> pl.DataFrame:
    """Filter rows, and renumber `id` and `parent`."""
    wanted = wanted.fill_null(False)
    new_id = intervals.new_rows(wanted)
    return rows.with_columns(id=new_id, parent=new_id.gather(rows["parent"])).filter(wanted)


def _stat(planes: Planes, name: str) -> pl.Series:
    """A text stat, which may share its name with a column of the events."""
    found = planes.stats.filter(_name == name)
    empty = pl.Series(dtype=pl.String).extend_constant(None, len(planes.events))
    return empty.scatter(found["event"], found["text"])
