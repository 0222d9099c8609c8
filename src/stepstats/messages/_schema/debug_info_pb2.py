# Generated from debug_info.proto by `make messages`. Do not edit.
from google.protobuf.internal import builder as _builder

from stepstats.messages._schema import POOL as _POOL

DESCRIPTOR = _POOL.AddSerializedFile(b'\n+stepstats/messages/_schema/debug_info.proto\x12\ntensorflow"\xc2\x07\n\x0eGraphDebugInfo\x12\x14\n\x05files\x18\x01 \x03(\tR\x05files\x12L\n\x0cframes_by_id\x18\x04 \x03(\x0b2*.tensorflow.GraphDebugInfo.FramesByIdEntryR\nframesById\x12L\n\x0ctraces_by_id\x18\x06 \x03(\x0b2*.tensorflow.GraphDebugInfo.TracesByIdEntryR\ntracesById\x12>\n\x06traces\x18\x02 \x03(\x0b2&.tensorflow.GraphDebugInfo.TracesEntryR\x06traces\x12V\n\x10name_to_trace_id\x18\x05 \x03(\x0b2-.tensorflow.GraphDebugInfo.NameToTraceIdEntryR\rnameToTraceId\x1az\n\x0bFileLineCol\x12\x1d\n\nfile_index\x18\x01 \x01(\x05R\tfileIndex\x12\x12\n\x04line\x18\x02 \x01(\x05R\x04line\x12\x10\n\x03col\x18\x03 \x01(\x05R\x03col\x12\x12\n\x04func\x18\x04 \x01(\tR\x04func\x12\x12\n\x04code\x18\x05 \x01(\tR\x04code\x1ay\n\nStackTrace\x12L\n\x0efile_line_cols\x18\x01 \x03(\x0b2&.tensorflow.GraphDebugInfo.FileLineColR\x0cfileLineCols\x12\x1d\n\x08frame_id\x18\x02 \x03(\x06B\x02\x10\x01R\x07frameId\x1ae\n\x0fFramesByIdEntry\x12\x10\n\x03key\x18\x01 \x01(\x06R\x03key\x12<\n\x05value\x18\x02 \x01(\x0b2&.tensorflow.GraphDebugInfo.FileLineColR\x05value:\x028\x01\x1ad\n\x0fTracesByIdEntry\x12\x10\n\x03key\x18\x01 \x01(\x06R\x03key\x12;\n\x05value\x18\x02 \x01(\x0b2%.tensorflow.GraphDebugInfo.StackTraceR\x05value:\x028\x01\x1a`\n\x0bTracesEntry\x12\x10\n\x03key\x18\x01 \x01(\tR\x03key\x12;\n\x05value\x18\x02 \x01(\x0b2%.tensorflow.GraphDebugInfo.StackTraceR\x05value:\x028\x01\x1a@\n\x12NameToTraceIdEntry\x12\x10\n\x03key\x18\x01 \x01(\tR\x03key\x12\x14\n\x05value\x18\x02 \x01(\x06R\x05value:\x028\x01')
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
GraphDebugInfo.FileLineCol.__qualname__ = "GraphDebugInfo.FileLineCol"
GraphDebugInfo.FileLineCol.__reduce__ = lambda self: (type(self), (), self.__getstate__())
GraphDebugInfo.StackTrace.__qualname__ = "GraphDebugInfo.StackTrace"
GraphDebugInfo.StackTrace.__reduce__ = lambda self: (type(self), (), self.__getstate__())
