"""TensorFlow's execution records as ops and edges, with each piece of work counted once."""

from collections.abc import Iterable, Sequence

import polars as pl

from stepstats.formats import clock, columns
from stepstats.formats.runmetadata import lanes
from stepstats.messages import GraphDef
from stepstats.trace import intervals, scopes, units
from stepstats.trace.schema import conform, end_ns, is_device_work

# A function that was not inlined is recorded along with the ops of its body.
_CALL = (
    r"^((Stateful)?PartitionedCall|(Stateless)?(While|If|Case)|SymbolicGradient|__inference_.*)$"
)


def to_ops(executions: pl.DataFrame, devices: Sequence[str], warnings: list[str]) -> pl.DataFrame:
    """The ops table, with each op's `record`, `task` and `inputs` (text) as further columns.

    `executions` is as in `Records`.
    """
    lane_of_entry = pl.DataFrame(
        [lanes.parse(name) for name in devices],
        schema=dict.fromkeys(("task", "placement", "role", "lane", "kind"), pl.String),
        orient="row",
    )
    rows = executions.hstack(lane_of_entry[executions["entry"]])
    rows = _named(_counted_once(clock.possible(rows, warnings), warnings))
    on_host = pl.col("role").is_in(["executor", "host"])
    on_cpu = pl.col("placement").str.contains("CPU:", literal=True)
    thread = pl.when(pl.col("thread_id") != 0).then(pl.format("thread {}", "thread_id"))
    rows = scopes.with_scopes(rows).with_columns(
        # An accelerator's executor records are its launches, which take the host's time.
        device=pl.when(on_host & ~on_cpu).then(pl.col("task") + "CPU:0").otherwise("placement"),
        lane=pl.when(on_host).then(pl.coalesce("thread_name", thread)).otherwise("lane"),
        kind=pl.when(pl.col("op") == "RecvTensor")
        .then(pl.lit("transfer"))
        .when(on_host)
        .then(pl.lit("op"))
        .otherwise(pl.coalesce("kind", _stream_kind())),
    )
    ops = conform("ops", rows).hstack(rows.select("record", "task", "inputs"))
    return ops.with_columns(parent=_parents(ops))


def to_edges(ops: pl.DataFrame, graphs: Iterable[GraphDef]) -> pl.DataFrame:
    """Join each input in a label to the execution that made it: the latest one to have ended."""
    senders, constants = _unlabelled(graphs)
    inputs = (
        pl.col("node").replace_strict(constants, default=pl.col("inputs"))
        if constants
        else "inputs"
    )
    consumers = ops.select("start_ns", inputs=inputs, consumer="id").filter(pl.col("inputs") != "")
    name = pl.col("input").str.strip_chars()
    parsed = (
        columns.flatten(
            consumers.select(pl.col("inputs").unique()).with_columns(
                input=pl.col("inputs").str.split(",")
            ),
            "input",
        )
        .with_columns(control=name.str.starts_with("^"), input=name.str.strip_prefix("^"))
        .with_columns(name.replace(senders))
        .select(
            "inputs",
            "control",
            node=name.str.replace(r":\d+$", ""),
            slot=pl.when(~pl.col("control")).then(
                name.str.extract(r":(\d+)$").cast(pl.Int64, strict=False).fill_null(0)
            ),
        )
    )
    uses = consumers.join(parsed, on="inputs", maintain_order="left_right").drop("inputs")
    producers = ops.select("id", "node", time_ns=end_ns).filter(ops["kind"] == "op")
    edges = uses.with_columns(producer=_latest(uses, producers))
    return conform("edges", edges.filter(pl.col("producer") != pl.col("consumer")))


def _unlabelled(graphs: Iterable[GraphDef]) -> tuple[dict[str, str], dict[str, str]]:
    """What only graphs tell: the tensor at the other end of each Recv, since neither end has a
    record, and the control inputs of each constant, which its label leaves out."""
    sent, received, constants = {}, {}, {}
    for node in (node for graph in graphs for node in graph.node):
        if node.op in ("_Send", "_HostSend") and node.input:
            sent[node.attr["tensor_name"].s] = node.input[0]
        elif node.op in ("_Recv", "_HostRecv"):
            received[node.name] = node.attr["tensor_name"].s
        elif node.op == "Const" and node.input:
            constants[node.name] = ", ".join(node.input)
    return {name: sent[tensor] for name, tensor in received.items() if tensor in sent}, constants


def _counted_once(rows: pl.DataFrame, warnings: list[str]) -> pl.DataFrame:
    role = pl.col("role")
    roles = set(rows["role"].unique())
    if roles <= {"executor"}:
        return rows
    if unclassified := len(rows.filter(role == "unclassified")):
        warnings.append(f"set aside {units.count(unclassified, 'GPU event')} of no known stream")
    # The host's own lane repeats the executor's records.
    rows = rows.filter(
        ~role.is_in(["unclassified", "host"] if "executor" in roles else ["unclassified"])
    )
    # Copies of stream events can have mangled names, so they are matched by time.
    same_time = ["placement", "start_ns", "duration_ns"]
    preference = role.replace_strict({"stream": 0, "memcpy": 1, "all": 2}, default=None)
    is_copy = (role == "memcpy").any().over(same_time) & preference.is_not_null()
    return rows.with_columns(kind=pl.when(is_copy).then(pl.lit("copy")).otherwise("kind")).filter(
        preference.is_null() | (preference == preference.min().over(same_time))
    )


def _named(rows: pl.DataFrame) -> pl.DataFrame:
    """Split names and labels. The label's op is the one that ran, whatever the node is called."""
    node, label = pl.col("node"), pl.col("label")
    call = label.str.extract_groups(r"^.*? = (?<op>[^(]*)\((?<inputs>.*)\)$").struct
    labels = rows.select(label.unique()).with_columns(call.unnest())
    rows = rows.join(labels, on="label", how="left", maintain_order="left")
    if (rows["role"] == "executor").all() and not rows["op"].has_nulls():
        return rows
    # Kernels and host events are named "node:Op", perhaps followed by "#id=…#" or "@@kernel".
    plain = node.str.replace(r"#id=.*#|@@.*", "")
    typed = pl.when(pl.col("role") != "executor").then(
        plain.str.extract_groups(r"^([^:]+):([^:]+)$")
    )
    return rows.with_columns(
        node=pl.coalesce(typed.struct[0], plain),
        op=pl.coalesce(
            "op",
            typed.struct[1],
            pl.when(label.str.starts_with(plain + ":")).then(label.str.extract(r":(\w+)")),
            plain,
        ),
    )


def _stream_kind() -> pl.Expr:
    name = pl.col("node") + " " + pl.col("op")
    return (
        pl.when(name.str.contains(r"(?i)\bmemcpy"))
        .then(pl.lit("copy"))
        .when(name.str.contains(r"(?i)\bmemset"))
        .then(pl.lit("memset"))
        .when(pl.col("op").str.contains(r"^(?i:nccl)|^Collective"))
        .then(pl.lit("collective"))
        .otherwise(pl.lit("kernel"))
    )


def _parents(ops: pl.DataFrame) -> pl.Series:
    parent = ops["parent"].clone()
    host = ops.select("id", "task", "lane", "node", "op", "start_ns", "duration_ns").filter(
        ops["kind"] == "op"
    )
    # Where threads are known, time alone shows what encloses what.
    threaded = host.drop_nulls("lane")
    parent.scatter(
        threaded["id"], threaded["id"].gather(intervals.nest(threaded, ["task", "lane"]))
    )

    # Elsewhere ops overlap by chance, and only a call can enclose another op.
    loose = host.filter(pl.col("lane").is_null())
    calls = loose.filter(pl.col("op").str.contains(_CALL))
    if len(calls):
        parent.scatter(calls["id"], calls["id"].gather(intervals.nest(calls, ["task"])))
        bodies = loose.join(calls, on="id", how="anti").with_columns(time_ns="start_ns")
        parent.scatter(bodies["id"], intervals.enclosing(bodies, calls, ["task"]))

    kernels = ops.filter(is_device_work)
    if len(kernels):
        parent.scatter(kernels["id"], _latest(kernels, host.with_columns(time_ns="start_ns")))
    return parent


def _latest(users: pl.DataFrame, executions: pl.DataFrame) -> pl.Series:
    """For each user, the `id` of its `node`'s last execution with a `time_ns` before its start."""
    # A node that ran once needs no matching by time, so clocks that disagree do no harm.
    time_ns = pl.when(pl.col("node").is_unique()).then(-1).otherwise("time_ns")
    candidates = executions.select("id", "node", start_ns=time_ns).sort("start_ns")
    return (
        users.select("node", "start_ns")
        .with_row_index("row")
        .sort("start_ns")
        .join_asof(candidates, on="start_ns", by="node", check_sortedness=False)
        .sort("row")["id"]
    )
