"""A trace's dataflow as TensorFlow's cost graph and partition graphs."""

import polars as pl

from stepstats.dialects.tensorflow import dtypes
from stepstats.formats.codecs import columns
from stepstats.messages import CostGraphDef, DataType, GraphDef
from stepstats.trace import intervals, lifetimes
from stepstats.trace.model import Trace
from stepstats.trace.schema import end_ns, full_device_name, is_device_work, is_host

_PERSISTENT = ["parameter", "optimizer state"]


def input_names(trace: Trace) -> pl.DataFrame:
    """Each op's `inputs` as TensorFlow spells them: "node", "node:1", then "^node"."""
    edges = trace.edges.drop_nulls("producer").sort("control", maintain_order=True)
    named = edges.select(
        id="consumer", inputs=_input_name(pl.lit(trace.ops["node"].gather(edges["producer"])))
    )
    return named.group_by("id").agg("inputs")


def partition_graphs(trace: Trace) -> list[GraphDef]:
    """A graph per device, with a node for each name in step_stats.

    An op that ran inside another has that one as its control input. An edge between devices
    becomes a _Send and a _Recv, so that each graph is complete by itself.
    """
    nodes = _nodes(trace)
    ops = trace.ops
    # An op that reads what ran inside it already follows that, and cannot also precede it.
    readers = trace.edges.filter(
        ops["start_ns"].gather(trace.edges["producer"])
        >= ops["start_ns"].gather(trace.edges["consumer"])
    )["consumer"]
    nesting = ops.filter(is_host, ~pl.col("parent").is_in(readers.implode())).select(
        producer="parent", consumer="id", control=True
    )
    edges = _between(nodes, ops, pl.concat([trace.edges, nesting], how="diagonal"))
    graphs = {device: GraphDef() for device in nodes["home"].unique().sort()}
    defs = {}
    # NodeDef is recursive, which the column encoder cannot write.
    for id_, name, op, device in nodes.select("id", "node", "op", "home").iter_rows():
        defs[id_] = graphs[device].node.add(name=name, op=op, device=device)
    edges = edges.drop_nulls("producer").with_columns(name=_input_name(pl.col("node")))
    received: dict[tuple[str, str], str] = {}
    for producer, consumer, name in edges.select("producer", "consumer", "name").iter_rows():
        source, target = defs[producer].device, defs[consumer].device
        if source != target:
            if (name, target) not in received:
                received[name, target] = _transfer(graphs, name, source, target, len(received))
            name = ("^" if name.startswith("^") else "") + received[name, target]
        defs[consumer].input.append(name)
    return list(graphs.values())


def cost_graph(trace: Trace) -> CostGraphDef:
    """The ops that dataflow connects, each with the costs of all that ran inside it.

    Node 0 is _SOURCE, whose outputs are the buffers that existed before the step.
    """
    ops, allocations = trace.ops, trace.allocations
    owner = _owners(trace)
    nodes = _nodes(trace).filter(pl.col("node").is_in(ops["node"].gather(owner).implode()))

    # On an accelerator an op costs what its kernels take, as in TensorFlow.
    device_ns = pl.col("duration_ns").filter(is_device_work).sum()
    host_ns = pl.col("self_ns").filter(is_host).sum()
    times = ops.group_by(ops["node"].gather(owner)).agg(
        compute_cost=(pl.when(device_ns > 0).then(device_ns).otherwise(host_ns) + 500) // 1000
    )
    makers = ops.select("node", end_ns, execution="id").select(
        pl.all().gather(owner.gather(allocations["op_id"]))
    )
    size = pl.col("bytes")
    memory = (
        allocations.hstack(makers)
        .group_by("node", "execution")
        .agg(
            temporary_memory_size=size.filter(
                pl.col("free_ns") <= pl.col("end_ns"),
                ~pl.col("id").is_in(trace.tensors["allocation"].implode()),
            ).sum(),
            persistent_memory_size=size.filter(pl.col("category").is_in(_PERSISTENT)).sum(),
        )
        # The turns of a loop reuse their temporaries, but not what they keep.
        .group_by("node")
        .agg(pl.col("temporary_memory_size").max(), pl.col("persistent_memory_size").sum())
    )

    held = allocations.filter(lifetimes.held_before).with_row_index("port")
    edges = _between(nodes, ops, trace.edges).with_columns(
        port=pl.col("allocation").replace_strict(
            held["id"], held["port"], default=None, return_dtype=pl.Int64
        )
    )
    from_op = pl.col("producer").is_not_null()
    data = edges.filter(~pl.col("control"), from_op | pl.col("port").is_not_null()).with_columns(
        input_port=pl.int_range(pl.len()).over("consumer")
    )
    inputs = data.group_by(id="consumer").agg(
        input_info=pl.struct(
            preceding_node=(pl.col("producer") + 1).fill_null(0),
            preceding_port=pl.when(from_op).then("slot").otherwise("port"),
        )
    )
    controls = edges.filter("control", from_op).group_by(id="consumer")
    for extra, key in (
        (times, "node"),
        (memory, "node"),
        (inputs, "id"),
        (controls.agg(control_input=pl.col("producer") + 1), "id"),
        (_output_info(trace, nodes, data), "id"),
    ):
        nodes = nodes.join(extra, on=key, how="left", maintain_order="left")

    graph = CostGraphDef()
    source = graph.node.add(name="_SOURCE", persistent_memory_size=int(held["bytes"].sum()))
    source.output_info.extend(
        CostGraphDef.Node.OutputInfo(size=size_bytes, alias_input_port=-1)
        for size_bytes in held["bytes"]
    )
    fields = nodes.with_columns(pl.col("id") + 1, name="node", device="home")
    graph.node.extend(map(CostGraphDef.Node.FromString, columns.encode(CostGraphDef.Node, fields)))
    return graph


def _input_name(node: pl.Expr) -> pl.Expr:
    return (
        pl.when(pl.col("control"))
        .then("^" + node)
        .when(pl.col("slot") > 0)
        .then(pl.format("{}:{}", node, "slot"))
        .otherwise(node)
    )


def _nodes(trace: Trace) -> pl.DataFrame:
    """A graph node per name. One that ran many times, in a loop, takes its first execution's id."""
    rank = trace.steps["rank"][0]
    nodes = (
        trace.ops.filter(is_host, pl.col("node") != "_SOURCE")
        .sort("start_ns", "id")
        .unique("node", keep="first")
    )
    home = nodes.select(pl.coalesce("placement", "device")).to_series()
    names = {device: full_device_name(device, rank) for device in home.unique()}
    return nodes.select("id", "node", "op", home=home.replace(names)).sort("id")


def _between(nodes: pl.DataFrame, ops: pl.DataFrame, edges: pl.DataFrame) -> pl.DataFrame:
    """The edges into `nodes`, data before control, with the producer as a node's id and name."""
    edges = edges.filter(pl.col("consumer").is_in(nodes["id"].implode()))
    edges = edges.with_columns(node=ops["node"].gather(edges["producer"])).join(
        nodes.select("node", first="id"), on="node", how="left", maintain_order="left"
    )
    repeated = pl.col("control") & ~pl.struct("first", "consumer", "control").is_first_distinct()
    return (
        edges.filter(pl.col("producer").is_null() | (pl.col("first") != pl.col("consumer")))
        .filter(~repeated)
        .with_columns(producer="first")
        .sort("control", maintain_order=True)
    )


def _owners(trace: Trace) -> pl.Series:
    """The op that each op's costs go to: the innermost one in the dataflow, or else itself.

    A kernel's go to its launch.
    """
    ops, parent = trace.ops, trace.ops["parent"]
    linked = pl.concat([trace.edges["consumer"], trace.edges["producer"], trace.tensors["op_id"]])
    on_host = ops.select(is_host).to_series()
    in_flow = on_host & ops["id"].is_in(linked.implode())
    return intervals.nearest(parent, in_flow).fill_null(intervals.nearest(parent, on_host))


def _output_info(trace: Trace, nodes: pl.DataFrame, data_edges: pl.DataFrame) -> pl.DataFrame:
    """A port is a position, so an output that was not recorded still takes its place."""
    tensors = trace.tensors.with_columns(node=trace.ops["node"].gather(trace.tensors["op_id"]))
    aliases = data_edges.group_by("allocation", op_id="consumer").agg(pl.col("input_port").min())
    # In a loop, each slot is described by its largest tensor.
    outputs = (
        tensors.join(nodes.select("node", "id"), on="node")
        .join(aliases, on=["op_id", "allocation"], how="left")
        .sort("bytes", "input_port", descending=True, nulls_last=True)
        .unique(["id", "slot"], keep="first")
    )
    read = data_edges.select(id="producer", slot="slot").drop_nulls()
    ports = (
        pl.concat([outputs.select("id", "slot"), read])
        .group_by("id")
        .agg(pl.col("slot").max())
        .with_columns(slot=pl.int_ranges(pl.col("slot") + 1))
    )
    info = pl.struct(
        size=pl.col("bytes").fill_null(-1),
        alias_input_port=pl.col("input_port").fill_null(-1),
        shape=dtypes.as_shape_proto,
        dtype=dtypes.as_data_type,
    )
    outputs = columns.flatten(ports, "slot").join(outputs, on=["id", "slot"], how="left")
    return outputs.sort("slot").select("id", output_info=info).group_by("id").agg("output_info")


def _transfer(graphs: dict[str, GraphDef], tensor: str, source: str, target: str, n: int) -> str:
    """Add a _Send and a _Recv for `tensor`, and return the name of the _Recv."""
    stem = tensor.lstrip("^").split(":")[0]
    if tensor.startswith("^"):
        # A _Send needs data. As in TensorFlow, an empty constant carries the order across.
        token = graphs[source].node.add(
            name=f"{stem}/ctrl/_{2 * n}", op="Const", device=source, input=[tensor]
        )
        token.attr["dtype"].type = token.attr["value"].tensor.dtype = DataType.DT_FLOAT
        token.attr["value"].tensor.tensor_shape.dim.add(size=0)
        tensor = token.name
    send = graphs[source].node.add(name=f"{stem}/_{2 * n}", op="_Send", device=source)
    send.input.append(tensor)
    recv = graphs[target].node.add(name=f"{stem}/_{2 * n + 1}", op="_Recv", device=target)
    for end in (send, recv):
        end.attr["tensor_name"].s = f"edge_{n}_{stem}".encode()
        end.attr["send_device"].s = source.encode()
        end.attr["recv_device"].s = target.encode()
    return recv.name
