"""Forward work that a checkpoint runs again, inside the backward op of some other module."""

from collections import defaultdict

import polars as pl

from stepstats.trace import intervals
from stepstats.trace.schema import end_ns

# PyTorch numbers an op only while gradients are being recorded.
records_gradients = (pl.col("sequence") >= 0) & (pl.col("forward_thread").fill_null(0) == 0)


def starts(ops: pl.DataFrame, backward_root: pl.Series) -> pl.Series:
    """Whether each op is recomputed, and lies directly in the autograd node that asked for it.

    A node recomputes before it does its own work. That shows as a module that is called, or as
    ops that record gradients where the node's last op does not. Under `create_graph` they all do.
    """
    none = pl.repeat(False, len(ops), eager=True)
    in_backward = backward_root.is_not_null()
    calls_module = ops["module"].is_not_null()
    if calls_module.any():
        calls_module &= ops["module"].ne_missing(ops["module"].gather(backward_root))
    records = ops.select(records_gradients).to_series().fill_null(False)
    signs = in_backward & (calls_module | records)
    if not signs.any():
        return none
    node = intervals.nearest(ops["parent"], ops["kind"] == "op").gather(ops["parent"])
    is_autograd_node = (ops["forward_thread"] > 0) & ~ops["wraps_backward"]
    inside = ops.select(
        "id",
        "start_ns",
        end_ns,
        node=node,
        is_op=pl.col("kind") == "op",
        records=records,
        module=calls_module,
    ).filter(
        ops["on_host"] & is_autograd_node.gather(node) & node.is_in(node.filter(signs).implode())
    )
    start, is_op = pl.col("start_ns"), pl.col("is_op")
    stops_recording = ~pl.col("records").filter(is_op).last().over("node")
    is_sign = is_op & (pl.col("module") | pl.col("records") & stops_recording)
    inside = inside.with_columns(
        first_ns=start.filter(is_sign).min().over("node"),
        last_ns=pl.col("end_ns").filter(is_sign).max().over("node"),
    )
    resumes_ns = start.filter(is_op & (start >= pl.col("last_ns"))).min().over("node")
    redone = inside.filter(
        start < pl.col("last_ns"),
        pl.col("end_ns") > pl.col("first_ns"),
        (pl.col("end_ns") <= resumes_ns).fill_null(True),
    )
    return none.scatter(redone["id"], True)


def own_modules(
    ops: pl.DataFrame, redone: pl.Series, backward_root: pl.Series, forward: pl.Series
) -> pl.Series:
    """`module`, in which each recomputed op has the one that it had the first time.

    Python's stack holds only the modules that the checkpoint itself calls, and none above them.
    """
    module = ops["module"]
    if not (module.count() and redone.any()):
        return module
    outer_root = intervals.outermost(ops["parent"], backward_root == ops["id"])
    is_called = redone & module.is_not_null() & module.ne_missing(module.gather(outer_root))
    paths = _full_paths(module.filter(is_called), module.filter(backward_root.is_null()))
    module = module.zip_with(~redone, module.replace(paths).set(~is_called, None))

    # The ops outside those modules belong to the one that called the checkpoint. Each repeats the
    # last op like it, up to the forward op of the node that asked for it.
    asked_by = forward.gather(backward_root)
    rows = ops.select(
        "id",
        "start_ns",
        root=backward_root,
        asked_by=asked_by,
        until_ns=end_ns.gather(asked_by),
        key=pl.struct("op", "line", "input_shapes").hash(),
    )
    is_open = redone & ops["on_host"] & ~is_called & asked_by.is_not_null()
    # Each round settles one more level of checkpoints inside checkpoints.
    while (is_ready := is_open & ~is_open.gather(asked_by).fill_null(False)).any():
        firsts = rows.select("key", "start_ns", module=module, is_found=True).filter(
            ops["on_host"] & (backward_root.is_null() | redone) & ~is_open
        )
        found = _with_callers(rows.filter(is_ready), firsts)
        nearby = module.gather(found["asked_by"])
        module = module.scatter(found["id"], found["module"].zip_with(found["is_found"], nearby))
        is_open &= ~is_ready
    return module


def _with_callers(redone: pl.DataFrame, firsts: pl.DataFrame) -> pl.DataFrame:
    """The ops of one node vote, since the checkpoint's own few ops repeat nothing."""
    callers = (
        redone.sort("until_ns")
        .join_asof(
            firsts.sort("start_ns"),
            left_on="until_ns",
            right_on="start_ns",
            by="key",
            check_sortedness=False,
        )
        .drop_nulls("is_found")
        .group_by("root", "module")
        .agg(votes=pl.col("key").n_unique(), latest_ns=pl.col("start_ns_right").max())
        .sort("votes", "latest_ns")
        .unique("root", keep="last")
    )
    return redone.join(callers, on="root", how="left").with_columns(
        is_found=pl.col("votes").is_not_null()
    )


def _full_paths(redone: pl.Series, first: pl.Series) -> dict[str, str]:
    """Where a module's name is its path on the stack, the longer one that it had at first."""
    known = first.drop_nulls().unique(maintain_order=True).to_list()
    by_last_part = defaultdict(list)
    for path in known:
        by_last_part[path.rpartition(".")[2]].append(path)
    return {
        name: next(
            (p for p in by_last_part[name.rpartition(".")[2]] if p.endswith(f".{name}")), name
        )
        for name in set(redone.unique()) - set(known)
    }
