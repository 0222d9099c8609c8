"""The steps of a Session. TensorFlow filled each RunMetadata itself, but for the cost graph."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from stepstats.capture.plan import Plan
from stepstats.capture.tensorflow.observed import SessionFailure, run_metadata_file
from stepstats.formats.raw.sidecar import Built, RawWindow
from stepstats.formats.raw.tensorflow import failure
from stepstats.formats.runmetadata import graphs, read
from stepstats.messages import CostGraphDef, NodeExecStats, RunMetadata, StepStats


def build(window: RawWindow) -> Iterator[Built]:
    failures = msgspec.convert(
        window.observed["failures"], dict[int, SessionFailure], str_keys=True
    )
    for step in window.steps:
        if step.error:
            yield Built(step, failure.trace_of(*failures[step.number]))
        else:
            payload = (window.folder / run_metadata_file(step.number)).read_bytes()
            yield Built(step, message=_message(payload, window.plan))


def _message(payload: bytes, plan: Plan) -> RunMetadata:
    message = RunMetadata.FromString(payload)
    # A session's own cost graph has ids that collide across workers, and false aliases.
    message.ClearField("cost_graph")
    if plan.record_costs:
        message.cost_graph.CopyFrom(graphs.cost_graph(read.from_payload(payload)))
        _complete(message.cost_graph, message.step_stats)
    if not plan.record_timeline:
        message.ClearField("step_stats")
    if not plan.record_partition_graphs:
        message.ClearField("partition_graphs")
        message.ClearField("function_graphs")
    return message


def _complete(costs: CostGraphDef, step_stats: StepStats) -> None:
    """Add what the tables lack, because constants, variables and feeds have no allocation records:
    their persistent memory, and the outputs that are views of them."""
    records: defaultdict[str, list[NodeExecStats]] = defaultdict(list)
    for device in step_stats.dev_stats:
        for record in device.node_stats:
            records[record.node_name].append(record)
    # Addresses are reused, so those of a node that ran many times prove nothing.
    addresses = {
        (node.id, output.slot): output.tensor_description.allocation_description.ptr
        for node in costs.node
        if len(records[node.name]) == 1
        for output in records[node.name][0].output
    }
    for node in costs.node:
        stated = (record.memory_stats.persistent_memory_size for record in records[node.name])
        node.persistent_memory_size = max([node.persistent_memory_size, *stated])
        inputs = [addresses.get((i.preceding_node, i.preceding_port)) for i in node.input_info]
        for slot, output in enumerate(node.output_info):
            if (address := addresses.get((node.id, slot))) and address in inputs:
                output.alias_input_port = inputs.index(address)
