"""Recording Session.run, where TensorFlow fills the RunMetadata itself."""

from collections import defaultdict
from typing import Any

import tensorflow as tf

from stepstats.errors import StepstatsError
from stepstats.formats.runmetadata import graphs, read
from stepstats.messages import CostGraphDef, ExecutorOpts, NodeExecStats, RunMetadata, StepStats
from stepstats.recorders.capture import Call, Capture, Captured
from stepstats.recorders.tensorflow import failure
from stepstats.trace.model import Trace


def run_options(opts: ExecutorOpts, given: Any = None) -> Any:
    """The RunOptions that make a session collect `opts`, on top of the caller's own."""
    options = tf.compat.v1.RunOptions()
    if given is not None:
        options.MergeFromString(given.SerializeToString())
    # The cost model is a setting of the whole session. Ours comes from the trace and the graphs.
    if opts.record_timeline or opts.record_costs:
        options.trace_level = tf.compat.v1.RunOptions.FULL_TRACE
    options.output_partition_graphs |= opts.record_partition_graphs or opts.record_costs
    options.report_tensor_allocations_upon_oom |= opts.report_tensor_allocations_upon_oom
    return options


class SessionCapture(Capture):
    def start(self, call: Call | None) -> None:
        assert call is not None
        if call.target.__name__ != "run":
            raise StepstatsError("of a session's methods, only run can be recorded")
        # Both can come by position, after the fetches and the feeds.
        by_position = dict(zip(("options", "run_metadata"), call.args[2:], strict=False))
        if len(call.args) > 4 or by_position.keys() & call.kwargs.keys():
            raise StepstatsError("these are not the arguments of Session.run")
        kwargs = {**by_position, **call.kwargs}
        opts = self.opts
        if self.warm_up:
            opts = ExecutorOpts(
                report_tensor_allocations_upon_oom=opts.report_tensor_allocations_upon_oom
            )
        elif kwargs.get("run_metadata") is None:
            kwargs["run_metadata"] = tf.compat.v1.RunMetadata()
        kwargs["options"] = run_options(opts, kwargs.get("options"))
        self._filled: Any = kwargs.get("run_metadata")
        self._graph = call.target.__self__.graph  # type: ignore[attr-defined]
        self._kwargs = kwargs

    def run(self, call: Call) -> Any:
        return call.target(*call.args[:2], **self._kwargs)

    def stop(self) -> None:
        self._kwargs = {}

    def collect(self) -> Captured:
        payload, self._filled = self._filled.SerializeToString(), None
        message = RunMetadata.FromString(payload)
        # A session's own cost graph has ids that collide across workers, and false aliases.
        message.ClearField("cost_graph")
        if self.opts.record_costs:
            message.cost_graph.CopyFrom(graphs.cost_graph(read.from_payload(payload)))
            _complete(message.cost_graph, message.step_stats)
        if not self.opts.record_timeline:
            message.ClearField("step_stats")
        if not self.opts.record_partition_graphs:
            message.ClearField("partition_graphs")
            message.ClearField("function_graphs")
        return Captured(message=message)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return failure.is_out_of_memory(error)

    def out_of_memory(self, error: BaseException) -> Trace:
        return failure.trace_of(error, self._graph)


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
