"""The cost graph, partition graphs and standard fields that are written from a Trace."""

import graphlib
import re

import polars as pl
import pytest
import torch

import stepstats
from stepstats.formats.runmetadata import read, write
from stepstats.messages import RunMetadata
from stepstats.trace.making import make_trace

EVERYTHING = stepstats.ExecutorOpts(
    record_costs=True, record_timeline=True, record_partition_graphs=True
)
VALID_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./-]*")


def op(node, start, micros, **fields):
    times = {"start_ns": start * 1000, "duration_ns": micros * 1000}
    return {"node": node, "op": node.title(), "kind": "op", "device": "CPU:0", **times, **fields}


def buffer(op_id, size, alloc=None, free=None, **fields):
    times = {"alloc_ns": alloc and alloc * 1000, "free_ns": free and free * 1000}
    return {"op_id": op_id, "bytes": size, "allocator": "cpu", "device": "CPU:0", **times, **fields}


def built(ops, edges=(), tensors=(), allocations=()):
    def table(rows, *names):
        return pl.DataFrame(list(rows), schema=dict.fromkeys(names, pl.Int64), orient="row")

    return make_trace(
        "test",
        ops=pl.DataFrame(ops),
        edges=table(edges, "producer", "slot", "consumer", "allocation").with_columns(
            control=pl.col("producer").is_not_null() & pl.col("slot").is_null()
        ),
        tensors=table(tensors, "op_id", "slot", "bytes", "allocation"),
        allocations=pl.DataFrame(list(allocations)),
    )


def two_devices():
    """Work goes from one device to the other and back. `split` has only its second output."""
    return built(
        [
            op("init", 1, 1),
            op("split", 10, 10),
            op("view", 30, 5, device="CPU:1"),
            op("add", 40, 20),
            op("helper", 45, 5, parent=3),
        ],
        edges=[
            (None, None, 1, 0),
            (0, None, 2, None),
            (0, None, 2, None),
            (1, 1, 2, 1),
            (2, 0, 3, 1),
            (1, 1, 3, 1),
        ],
        tensors=[(1, 1, 64, 1), (2, 0, 64, 1), (3, 0, 64, 2)],
        allocations=[
            buffer(None, 500),
            buffer(1, 64, 11, 70),
            buffer(3, 64, 41),
            buffer(4, 32, 46, 55),
            buffer(4, 8, 47, category="optimizer state"),
        ],
    )


def loop():
    """Three turns inside a call that reads their result. `switch` leaves by its other slot."""
    ops, edges, tensors, allocations = [op("call", 1, 400)], [], [], []
    for turn in range(3):
        start, switch = 10 + 100 * turn, len(ops)
        ops += [op("switch", start, 10, parent=0), op("body", start + 20, 30, parent=0)]
        edges += [(switch, 1, switch + 1, None)] + [(switch - 1, 0, switch, None)] * bool(turn)
        tensors += [(switch, 1, 4, None), (switch + 1, 0, 4 + turn, None)]
        allocations.append(buffer(switch + 1, 100, start + 21, start + 40))
    ops += [op("switch", 310, 10, parent=0), op("exit", 330, 10, parent=0)]
    edges += [(6, 0, 7, None), (7, 0, 8, None), (8, 0, 0, None)]
    return built(ops, edges, [*tensors, (7, 0, 16, None)], allocations)


def kernels(tasks=("",)):
    ops = []
    for task in tasks:
        first, gpu, name = len(ops), f"{task}GPU:0", f"conv{len(ops)}"
        host = {"device": f"{task}CPU:0", "placement": gpu, "lane": "main"}
        work = {"device": gpu, "parent": first + 1, "op": "void gemm<float, 2>(a::b*)"}
        ops += [
            op(name, 1, 20, **host),
            op(f"{name}/launch", 5, 5, kind="launch", parent=first, **host),
            op(name, 30, 100, kind="kernel", lane="stream 7", **work),
            op(name, 30, 100, kind="kernel", lane="stream 8", **work),
            op(name, 120, 30, kind="collective", lane="stream 9", **work),
            op(name, 200, 7, kind="copy", lane="stream 7", **work),
            op(name, 210, 3, kind="memset", lane=None, **work),
            op(name, 150, 50, kind="wait", lane="stream 7", **work),
        ]
    return built(ops, tensors=[(0, 0, 4, None)])


def cluster():
    return kernels(["/job:worker/task:0/", "/job:worker/task:1/"])


def pytorch():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(True), torch.nn.Linear(16, 2))
    optimizer, recorder = torch.optim.Adam(model.parameters()), stepstats.Recorder()
    with recorder.step():
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
    return read.from_payload(recorder.run_metadata.SerializeToString())


def written(trace):
    return RunMetadata.FromString(write.to_payload(trace, EVERYTHING))


def cost_nodes(trace):
    return {node.name: node for node in written(trace).cost_graph.node}


@pytest.fixture(
    scope="module",
    params=[two_devices, loop, kernels, cluster, pytest.param(pytorch, marks=pytest.mark.torch)],
)
def case(request):
    trace = request.param()
    return trace, written(trace)


def test_every_reference_in_the_cost_graph_resolves(case):
    nodes = case[1].cost_graph.node
    by_id = {node.id: node for node in nodes}
    assert len(by_id) == len({node.name for node in nodes}) == len(nodes) > 1
    for node in nodes:
        assert set(node.control_input) <= by_id.keys()
        for source in node.input_info:
            assert 0 <= source.preceding_port < len(by_id[source.preceding_node].output_info)
        assert all(-1 <= out.alias_input_port < len(node.input_info) for out in node.output_info)


def test_partition_graphs_are_valid_and_name_what_ran(case):
    message = case[1]
    before, sent, computing = {}, {}, set()
    for graph in message.partition_graphs:
        names = {node.name for node in graph.node}
        assert len({node.device for node in graph.node}) == 1
        for node in graph.node:
            assert VALID_NAME.fullmatch(node.name) and node.name not in before
            before[node.name] = {name.lstrip("^").split(":")[0] for name in node.input}
            assert before[node.name] <= names
            control = [name.startswith("^") for name in node.input]
            assert control == sorted(control)
            if node.op == "_Send":
                assert control == [False]
                sent[node.attr["tensor_name"].s] = node.name
            elif node.op != "_Recv" and "/ctrl/" not in node.name:
                computing.add((node.device, node.name))
    for node in (node for graph in message.partition_graphs for node in graph.node):
        if node.op == "_Recv":
            before[node.name].add(sent[node.attr["tensor_name"].s])
    graphlib.TopologicalSorter(before).prepare()  # Raises on a cycle.
    assert computing == {
        (device.device, record.node_name)
        for device in message.step_stats.dev_stats
        for record in device.node_stats
        if re.search(r"device:\w+:\d+$", device.device) and record.node_name != "_SOURCE"
    }


def test_two_devices():
    nodes = cost_nodes(two_devices())
    assert {name: node.compute_cost for name, node in nodes.items()} == {
        "_SOURCE": 0, "init": 1, "split": 10, "view": 5, "add": 20,
    }  # fmt: skip
    assert [output.size for output in nodes["split"].output_info] == [-1, 64]
    assert [nodes[n].output_info[0].alias_input_port for n in ("view", "add")] == [0, -1]
    assert list(nodes["view"].control_input) == [nodes["init"].id]
    assert (nodes["add"].temporary_memory_size, nodes["add"].persistent_memory_size) == (32, 8)
    [source] = nodes["split"].input_info
    assert nodes["_SOURCE"].output_info[source.preceding_port].size == 500


def test_a_loop_adds_up_its_time_but_not_its_temporaries():
    nodes = cost_nodes(loop())
    assert (nodes["body"].compute_cost, nodes["body"].temporary_memory_size) == (90, 100)
    assert [output.size for output in nodes["switch"].output_info] == [16, 4]
    assert sum(node.compute_cost for node in nodes.values()) == 400


def test_an_accelerator_op_costs_what_its_kernels_take():
    costs = {name: node.compute_cost for name, node in cost_nodes(kernels()).items()}
    assert costs == {"_SOURCE": 0, "conv0": 100 + 100 + 30 + 7 + 3}


@pytest.mark.torch
def test_pytorch_costs_count_once_and_aliases_are_true():
    trace = pytorch()
    nodes = cost_nodes(trace)
    outermost_micros = trace.ops.filter(pl.col("parent").is_null())["duration_ns"].sum() / 1000
    total = sum(node.compute_cost for node in nodes.values())
    assert total == pytest.approx(outermost_micros, abs=len(nodes) / 2)  # Each is rounded.
    for name, shares in {"relu_": True, "linear": False, "sum": False}.items():
        ran = trace.ops.filter(op=f"aten::{name}", phase="forward")["node"]
        outputs = [out for node in ran if node in nodes for out in nodes[node].output_info]
        assert {out.alias_input_port for out in outputs} == {0 if shares else -1}, name


@pytest.mark.parametrize("build", [kernels, cluster])
def test_the_standard_fields_alone_give_the_same_busy_time(build):
    def busy(trace):
        return {d["name"]: d["busy_ns"] for d in stepstats.summary(trace)["devices"]}

    trace = build()
    standard = written(trace)
    standard.DiscardUnknownFields()
    found = busy(read.from_payload(standard.SerializeToString()))
    assert found == busy(trace)
    assert set(found.values()) == {20_000, 130_000}
