"""An XSpace's events, with the stats that are read of them."""

from dataclasses import replace

import polars as pl

from stepstats.dialects.tensorflow.events import EXECUTOR_TURN, PIPELINE_CALL
from stepstats.formats.xspace import memory, planes, pool
from stepstats.trace.schema import Int, Text

_STATS = {
    **dict.fromkeys(["tf_op", "level 0", "scope", "shape", "source", "step_name"], Text),
    **dict.fromkeys(["hlo_op", "hlo_module", "hlo_category", "memcpy_details"], Text),
    "tf_function_call": Text,
    **dict.fromkeys(["correlation_id", "program_id", "device_ordinal", "_p", "_c"], Int),
    **dict.fromkeys(["run", "step_num", "group_id", "flops", "bytes_accessed"], Int),
    **memory.STATS,
}
_STATED = {"scope": "name", "run": "id"}
WANTED = [_STATED.get(name, name) for name in _STATS]
_name = pl.col("name").fill_null("")
# Half of a host's events can be these two kinds, which matter only beside certain others.
is_read = ~(
    (_name.str.starts_with(pool.LISTENER) & ~_name.str.starts_with(pool.END).any())
    | ((_name == EXECUTOR_TURN) & ~_name.str.starts_with(PIPELINE_CALL).any())
)


def with_stats(decoded: planes.Planes) -> pl.DataFrame:
    """Every event in order of time, with a column per stat that is read."""
    line, line_id = pl.col("line").replace("", None).fill_null("thread"), pl.col("line_id")
    lines = decoded.lines.select(
        "plane",
        "line_id",
        line,
        # Threads can share a name.
        lane=pl.when(line_id.n_unique().over("plane", line) > 1)
        .then(pl.format("{}/{}", line, line_id))
        .otherwise(line),
    )
    # XLA calls its scope "name", and a function's run has an "id". Ops have those columns too.
    kinds = decoded.kinds.select("display_name", event_name=pl.col("name").fill_null("unnamed"))
    events = replace(decoded, lines=lines, kinds=kinds).outer_first().with_stats(*WANTED)
    names = {theirs: ours for ours, theirs in _STATED.items()} | {"event_name": "name"}
    return events.rename(names).with_columns(
        pl.col(name).cast(dtype, strict=False) for name, dtype in _STATS.items()
    )
