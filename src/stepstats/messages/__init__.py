"""TensorFlow's step-tracing messages, wire-compatible and without TensorFlow."""

from typing import TYPE_CHECKING

from stepstats.messages._schema.cost_graph_pb2 import CostGraphDef
from stepstats.messages._schema.debug_info_pb2 import GraphDebugInfo
from stepstats.messages._schema.graph_pb2 import (
    AttrValue,
    FullTypeDef,
    FullTypeId,
    FunctionDef,
    FunctionDefLibrary,
    GradientDef,
    GraphDef,
    NameAttrList,
    NodeDef,
    OpDef,
    OpDeprecation,
    RegisteredGradient,
    VersionDef,
)
from stepstats.messages._schema.run_metadata_pb2 import ExecutorOpts, RunMetadata, SessionMetadata
from stepstats.messages._schema.run_options_pb2 import DebugOptions, DebugTensorWatch, RunOptions
from stepstats.messages._schema.step_stats_pb2 import (
    AllocationDescription,
    AllocationRecord,
    AllocatorMemoryUsed,
    DeviceStepStats,
    MemoryStats,
    NodeExecStats,
    NodeOutput,
    StepStats,
    TensorDescription,
)
from stepstats.messages._schema.tensor_pb2 import (
    DataType,
    ResourceHandleProto,
    TensorProto,
    TensorShapeProto,
    VariantTensorDataProto,
)

__all__ = [
    "AllocationDescription",
    "AllocationRecord",
    "AllocatorMemoryUsed",
    "AttrValue",
    "CostGraphDef",
    "DataType",
    "DebugOptions",
    "DebugTensorWatch",
    "DeviceStepStats",
    "ExecutorOpts",
    "FullTypeDef",
    "FullTypeId",
    "FunctionDef",
    "FunctionDefLibrary",
    "GradientDef",
    "GraphDebugInfo",
    "GraphDef",
    "MemoryStats",
    "NameAttrList",
    "NodeDef",
    "NodeExecStats",
    "NodeOutput",
    "OpDef",
    "OpDeprecation",
    "RegisteredGradient",
    "ResourceHandleProto",
    "RunMetadata",
    "RunOptions",
    "SessionMetadata",
    "StepStats",
    "TensorDescription",
    "TensorProto",
    "TensorShapeProto",
    "VariantTensorDataProto",
    "VersionDef",
]

# DT_FLOAT and the other values of DataType, as in TensorFlow's types_pb2.
if TYPE_CHECKING:

    def __getattr__(name: str) -> DataType.ValueType: ...

else:
    globals().update(DataType.items())
    __all__ += DataType.keys()
