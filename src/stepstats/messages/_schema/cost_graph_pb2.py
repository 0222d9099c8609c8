# Generated from cost_graph.proto by `make messages`. Do not edit.
from google.protobuf.internal import builder as _builder

from stepstats.messages._schema import POOL as _POOL
from stepstats.messages._schema import tensor_pb2

DESCRIPTOR = _POOL.AddSerializedFile(b'\n+stepstats/messages/_schema/cost_graph.proto\x12\ntensorflow\x1a\'stepstats/messages/_schema/tensor.proto"\x8c\t\n\x0cCostGraphDef\x121\n\x04node\x18\x01 \x03(\x0b2\x1d.tensorflow.CostGraphDef.NodeR\x04node\x12;\n\x04cost\x18\x02 \x03(\x0b2\'.tensorflow.CostGraphDef.AggregatedCostR\x04cost\x1a\xc7\x07\n\x04Node\x12\x12\n\x04name\x18\x01 \x01(\tR\x04name\x12\x16\n\x06device\x18\x02 \x01(\tR\x06device\x12\x0e\n\x02id\x18\x03 \x01(\x05R\x02id\x12F\n\ninput_info\x18\x04 \x03(\x0b2\'.tensorflow.CostGraphDef.Node.InputInfoR\tinputInfo\x12I\n\x0boutput_info\x18\x05 \x03(\x0b2(.tensorflow.CostGraphDef.Node.OutputInfoR\noutputInfo\x122\n\x15temporary_memory_size\x18\x06 \x01(\x03R\x13temporaryMemorySize\x124\n\x16persistent_memory_size\x18\x0c \x01(\x03R\x14persistentMemorySize\x125\n\x15host_temp_memory_size\x18\n \x01(\x03B\x02\x18\x01R\x12hostTempMemorySize\x129\n\x17device_temp_memory_size\x18\x0b \x01(\x03B\x02\x18\x01R\x14deviceTempMemorySize\x12E\n\x1ddevice_persistent_memory_size\x18\x10 \x01(\x03B\x02\x18\x01R\x1adevicePersistentMemorySize\x12!\n\x0ccompute_cost\x18\t \x01(\x03R\x0bcomputeCost\x12!\n\x0ccompute_time\x18\x0e \x01(\x03R\x0bcomputeTime\x12\x1f\n\x0bmemory_time\x18\x0f \x01(\x03R\nmemoryTime\x12\x19\n\x08is_final\x18\x07 \x01(\x08R\x07isFinal\x12#\n\rcontrol_input\x18\x08 \x03(\x05R\x0ccontrolInput\x12\x1e\n\ninaccurate\x18\x11 \x01(\x08R\ninaccurate\x1aY\n\tInputInfo\x12%\n\x0epreceding_node\x18\x01 \x01(\x05R\rprecedingNode\x12%\n\x0epreceding_port\x18\x02 \x01(\x05R\rprecedingPort\x1a\xaa\x01\n\nOutputInfo\x12\x12\n\x04size\x18\x01 \x01(\x03R\x04size\x12(\n\x10alias_input_port\x18\x02 \x01(\x03R\x0ealiasInputPort\x122\n\x05shape\x18\x03 \x01(\x0b2\x1c.tensorflow.TensorShapeProtoR\x05shape\x12*\n\x05dtype\x18\x04 \x01(\x0e2\x14.tensorflow.DataTypeR\x05dtype\x1aB\n\x0eAggregatedCost\x12\x12\n\x04cost\x18\x01 \x01(\x02R\x04cost\x12\x1c\n\tdimension\x18\x02 \x01(\tR\tdimensionb\x06proto3')
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
CostGraphDef.Node.__qualname__ = "CostGraphDef.Node"
CostGraphDef.Node.__reduce__ = lambda self: (type(self), (), self.__getstate__())
CostGraphDef.Node.InputInfo.__qualname__ = "CostGraphDef.Node.InputInfo"
CostGraphDef.Node.InputInfo.__reduce__ = lambda self: (type(self), (), self.__getstate__())
CostGraphDef.Node.OutputInfo.__qualname__ = "CostGraphDef.Node.OutputInfo"
CostGraphDef.Node.OutputInfo.__reduce__ = lambda self: (type(self), (), self.__getstate__())
CostGraphDef.AggregatedCost.__qualname__ = "CostGraphDef.AggregatedCost"
CostGraphDef.AggregatedCost.__reduce__ = lambda self: (type(self), (), self.__getstate__())
