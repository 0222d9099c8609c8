"""TensorFlow's execution records as ops, with each piece of work counted once."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from stepstats.dialects.tensorflow import lanes, scopes
from stepstats.dialects.tensorflow import ops as meanings
from stepstats.formats import clock
from stepstats.formats.runmetadata import labels
from stepstats.trace import distinct, intervals, units
from stepstats.trace.schema import conform, is_device_work


def to_ops(executions: pl.DataFrame, devices: Sequence[str], warnings: list[str]) -> pl.DataFrame:
    """The ops table, with each op's `record`, `task` and `inputs` as further columns.

    `executions` is as in `Records`.
    """
    on_host = pl.col("role").is_in(["executor", "host"])
    on_cpu = pl.col("placement").str.contains("CPU:", literal=True)
    entries = pl.DataFrame(
        [lanes.parse(name) for name in devices],
        schema=dict.fromkeys(("task", "placement", "role", "lane", "kind"), pl.String),
        orient="row",
    ).with_columns(
        # An accelerator's executor records are its launches, which take the host's time.
        device=pl.when(on_host & ~on_cpu).then(pl.col("task") + "CPU:0").otherwise("placement"),
        kind=pl.when(on_host).then(pl.lit("op")).otherwise("kind"),
    )
    rows = clock.possible(executions, warnings)
    rows = distinct.beside(rows, entries, rows["entry"])
    if (entries["role"] != "executor").any() or rows["op"].has_nulls():
        rows = _named(_counted_once(rows, warnings))
        rows = rows.with_columns(kind=pl.coalesce("kind", meanings.stream_kind()))
    if (rows["thread_id"] != 0).any() or rows["thread_name"].count():
        thread = pl.when(pl.col("thread_id") != 0).then(pl.format("thread {}", "thread_id"))
        lane = pl.when(on_host).then(pl.coalesce("thread_name", thread)).otherwise("lane")
        rows = rows.with_columns(distinct.each(rows, lane=lane))
    if (transfers := rows["op"] == meanings.TRANSFER).any():
        rows = rows.with_columns(rows["kind"].set(transfers, "transfer"))
    parts = [conform("ops", scopes.with_scopes(rows)), rows.select("record", "task", "inputs")]
    ops = pl.concat(parts, how="horizontal")
    return ops.with_columns(parent=_parents(ops))


def with_op_ids(rows: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
    """Replace `record` by `op_id`, leaving out the rows of records that did not become ops."""
    count = 1 + max(table.select(pl.col("record").max()).item() or 0 for table in (rows, ops))
    if count == len(ops):
        return rows.rename({"record": "op_id"}).cast({"op_id": pl.Int64})
    op_of_record = ops["id"].clear(count).scatter(ops["record"], ops["id"])
    return (
        rows.with_columns(op_id=op_of_record.gather(rows["record"]))
        .drop("record")
        .drop_nulls("op_id")
    )


def _counted_once(rows: pl.DataFrame, warnings: list[str]) -> pl.DataFrame:
    role = pl.col("role")
    roles = set(rows["role"].unique())
    if unclassified := len(rows.filter(role == "unclassified")):
        warnings.append(f"set aside {units.count(unclassified, 'GPU event')} of no known stream")
    # The host's own lane repeats the executor's records.
    rows = rows.filter(
        ~role.is_in(["unclassified", "host"] if "executor" in roles else ["unclassified"])
    )
    # Copies of stream events can have mangled names, so they are matched by time.
    same_time = ["step", "placement", "start_ns", "duration_ns"]
    preference = role.replace_strict({"stream": 0, "memcpy": 1, "all": 2}, default=None)
    is_copy = (role == "memcpy").any().over(same_time) & preference.is_not_null()
    return rows.with_columns(kind=pl.when(is_copy).then(pl.lit("copy")).otherwise("kind")).filter(
        preference.is_null() | (preference == preference.min().over(same_time))
    )


def _named(rows: pl.DataFrame) -> pl.DataFrame:
    """Fill in `op` where no label gave it. A label's op is the one that ran, and comes first."""
    node = pl.col("node")
    # Kernels and host events are named "node:Op", perhaps followed by "#id=…#" or "@@kernel".
    plain = node.str.replace(r"#id=.*#|@@.*", "")
    typed = pl.when(pl.col("role") != "executor").then(
        plain.str.extract_groups(r"^([^:]+):([^:]+)$")
    )
    return rows.with_columns(
        node=pl.coalesce(typed.struct[0], plain),
        op=pl.coalesce("op", typed.struct[1], plain),
    )


def _parents(ops: pl.DataFrame) -> pl.Series:
    parent = ops["parent"].clone()
    host = ops.select("id", "step", "task", "lane", "node", "op", "start_ns", "duration_ns").filter(
        ops["kind"] == "op"
    )
    # Where threads are known, time alone shows what encloses what.
    threaded = host.drop_nulls("lane")
    parent.scatter(
        threaded["id"], threaded["id"].gather(intervals.nest(threaded, ["step", "task", "lane"]))
    )

    # Elsewhere ops overlap by chance, and only a call can enclose another op.
    loose = host.filter(pl.col("lane").is_null())
    calls = distinct.where(loose, pl.col("op").str.contains(meanings.CALL))
    if len(calls):
        parent.scatter(calls["id"], calls["id"].gather(intervals.nest(calls, ["step", "task"])))
        bodies = loose.join(calls, on="id", how="anti").with_columns(time_ns="start_ns")
        parent.scatter(bodies["id"], intervals.enclosing(bodies, calls, ["step", "task"]))

    kernels = ops.filter(is_device_work)
    if len(kernels):
        node_key = in_step(labels.key(pl.col("node")))
        launches = host.select("id", key=node_key, time_ns="start_ns")
        launch = latest(launches, kernels.select(node_key).to_series(), kernels["start_ns"])
        parent.scatter(kernels["id"], launch)
    return parent


def in_step(key: pl.Expr) -> pl.Expr:
    """A node's key within its `step`."""
    return key ^ pl.col("step").hash()


def latest(runs: pl.DataFrame, keys: pl.Series, times: pl.Series) -> pl.Series:
    """For each key, the `id` of the last of its `runs` whose `time_ns` is not after its time."""
    if len(keys) < len(runs):
        runs = runs.filter(pl.col("key").is_in(keys.implode()))
    if runs.is_empty():
        return runs["id"].clear(len(keys))
    nodes = distinct.codes(pl.concat([runs["key"], keys]).to_frame())
    own, wanted = nodes[: len(runs)], nodes[len(runs) :]
    counts = np.bincount(own, minlength=nodes.max() + 1)
    # A node that ran once needs no matching by time, so clocks that disagree do no harm.
    any_run = np.full(len(counts), -1)
    any_run[own] = np.arange(len(own))
    found = any_run[wanted]
    if len(rows := np.flatnonzero(counts[wanted] > 1)):
        # A run's node and its place in time make one number, so that one search finds the latest.
        run_ns = runs["time_ns"].to_numpy()
        order = np.argsort(run_ns, kind="stable")
        ranked = np.sort(own[order] * len(own) + np.arange(len(own)))
        so_far = np.searchsorted(run_ns[order], times.to_numpy()[rows], side="right")
        lowest = wanted[rows] * len(own)
        place = np.searchsorted(ranked, lowest + so_far) - 1
        turn = ranked[place] - lowest
        is_found = (place >= 0) & (turn >= 0)
        found[rows] = np.where(is_found, order[turn * is_found], -1)
    return runs["id"].gather(intervals.as_links(found))
