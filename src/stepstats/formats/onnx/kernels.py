"""A GPU's work in an ONNX Runtime profile, as rows of `ops` under the nodes that launched it."""

from collections.abc import Sequence

import polars as pl

from stepstats.dialects.gpu import classes, kernels
from stepstats.dialects.onnx.providers import is_device_copy, is_device_memset
from stepstats.formats.onnx.events import Run
from stepstats.trace.schema import conform


def with_kernels(ops: pl.DataFrame, runs: Sequence[Run], steps: Sequence[int]) -> pl.DataFrame:
    """`ops` has a row for each execution of these runs, in order."""
    rows, first = [], 0
    for run, step in zip(runs, steps, strict=True):
        rows += [
            (step, *one[:4], None if one.launch is None else first + one.launch)
            for one in run.kernels
        ]
        first += len(run.executions)
    if not rows:
        return ops
    schema = {"step": pl.Int64, "op": pl.String, "lane": pl.String}
    schema |= dict.fromkeys(["start_ns", "duration_ns", "parent"], pl.Int64)
    work = pl.DataFrame(rows, schema, orient="row")
    name = pl.col("op")
    # The profile does not say which GPU ran a kernel, and a session has only one.
    gpus = ops.filter(kind="launch")["placement"].drop_nulls()
    work = work.with_columns(
        ops["module"].gather(work["parent"]),
        node=name,
        kind=pl.when(is_device_copy(name))
        .then(pl.lit("copy"))
        .when(is_device_memset(name))
        .then(pl.lit("memset"))
        .otherwise(kernels.kind(name)),
        device=pl.lit(gpus[0] if len(gpus) else "GPU:0"),
        lane="stream " + pl.col("lane"),
        phase=pl.lit("forward"),
    )
    # A node is now the op that its kernels are charged to, and not just a launch.
    both = conform("ops", pl.concat([ops.with_columns(kind=pl.lit("op")), conform("ops", work)]))
    return both.with_columns(kernel_class=classes.of_ops(both))
