# Generated from run_metadata.proto by `make messages`. Do not edit.
from google.protobuf.internal import builder as _builder

from stepstats.messages._schema import POOL as _POOL
from stepstats.messages._schema import cost_graph_pb2
from stepstats.messages._schema import graph_pb2
from stepstats.messages._schema import step_stats_pb2

DESCRIPTOR = _POOL.AddSerializedFile(b'\n-stepstats/messages/_schema/run_metadata.proto\x12\ntensorflow\x1a+stepstats/messages/_schema/cost_graph.proto\x1a&stepstats/messages/_schema/graph.proto\x1a+stepstats/messages/_schema/step_stats.proto"\xde\x01\n\x0cExecutorOpts\x12!\n\x0crecord_costs\x18\x01 \x01(\x08R\x0brecordCosts\x12\'\n\x0frecord_timeline\x18\x03 \x01(\x08R\x0erecordTimeline\x126\n\x17record_partition_graphs\x18\x04 \x01(\x08R\x15recordPartitionGraphs\x12J\n"report_tensor_allocations_upon_oom\x18\x05 \x01(\x08R\x1ereportTensorAllocationsUponOom"?\n\x0fSessionMetadata\x12\x12\n\x04name\x18\x01 \x01(\tR\x04name\x12\x18\n\x07version\x18\x02 \x01(\x03R\x07version"\xc4\x04\n\x0bRunMetadata\x124\n\nstep_stats\x18\x01 \x01(\x0b2\x15.tensorflow.StepStatsR\tstepStats\x127\n\ncost_graph\x18\x02 \x01(\x0b2\x18.tensorflow.CostGraphDefR\tcostGraph\x12?\n\x10partition_graphs\x18\x03 \x03(\x0b2\x14.tensorflow.GraphDefR\x0fpartitionGraphs\x12O\n\x0ffunction_graphs\x18\x04 \x03(\x0b2&.tensorflow.RunMetadata.FunctionGraphsR\x0efunctionGraphs\x12F\n\x10session_metadata\x18\x05 \x01(\x0b2\x1b.tensorflow.SessionMetadataR\x0fsessionMetadata\x1a\xeb\x01\n\x0eFunctionGraphs\x12?\n\x10partition_graphs\x18\x01 \x03(\x0b2\x14.tensorflow.GraphDefR\x0fpartitionGraphs\x12J\n\x16pre_optimization_graph\x18\x02 \x01(\x0b2\x14.tensorflow.GraphDefR\x14preOptimizationGraph\x12L\n\x17post_optimization_graph\x18\x03 \x01(\x0b2\x14.tensorflow.GraphDefR\x15postOptimizationGraphb\x06proto3')
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
RunMetadata.FunctionGraphs.__qualname__ = "RunMetadata.FunctionGraphs"
RunMetadata.FunctionGraphs.__reduce__ = lambda self: (type(self), (), self.__getstate__())
