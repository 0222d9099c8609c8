"""Recording Session.run, where TensorFlow fills the RunMetadata itself."""

import inspect
from typing import Any

import tensorflow as tf

from stepstats.formats.runmetadata import graphs, read
from stepstats.messages import ExecutorOpts, RunMetadata
from stepstats.recorders.capture import Call, Capture, Captured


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
        self._arguments = inspect.signature(call.target).bind(*call.args, **call.kwargs).arguments
        self._arguments["options"] = run_options(self.opts, self._arguments.get("options"))
        if self._arguments.get("run_metadata") is None:
            self._arguments["run_metadata"] = tf.compat.v1.RunMetadata()
        self._filled = self._arguments["run_metadata"]

    def run(self, call: Call) -> Any:
        return call.target(**self._arguments)

    def stop(self) -> None:
        self._arguments = {}

    def collect(self) -> Captured:
        payload = self._filled.SerializeToString()
        message = RunMetadata.FromString(payload)
        if not self.opts.record_costs:
            message.ClearField("cost_graph")
        elif not message.cost_graph.node:
            message.cost_graph.CopyFrom(graphs.cost_graph(read.from_payload(payload)))
        if not self.opts.record_timeline:
            message.ClearField("step_stats")
        if not self.opts.record_partition_graphs:
            message.ClearField("partition_graphs")
        return Captured(message=message)
