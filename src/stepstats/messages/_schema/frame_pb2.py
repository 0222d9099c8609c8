# Generated from frame.proto by `make messages`. Do not edit.
from google.protobuf.internal import builder as _builder

from stepstats.messages._schema import POOL as _POOL

DESCRIPTOR = _POOL.AddSerializedFile(b'\n&stepstats/messages/_schema/frame.proto\x12\tstepstats"\xd0\x01\n\x0bDeviceFrame\x12\x16\n\x06device\x18\x01 \x01(\tR\x06device\x12\x1d\n\nnode_stats\x18\x02 \x03(\x0cR\tnodeStats\x12J\n\x0cthread_names\x18\x03 \x03(\x0b2\'.stepstats.DeviceFrame.ThreadNamesEntryR\x0bthreadNames\x1a>\n\x10ThreadNamesEntry\x12\x10\n\x03key\x18\x01 \x01(\rR\x03key\x12\x14\n\x05value\x18\x02 \x01(\tR\x05value:\x028\x01"E\n\x0eStepStatsFrame\x123\n\tdev_stats\x18\x01 \x03(\x0b2\x16.stepstats.DeviceFrameR\x08devStats"\xc5\x02\n\x10RunMetadataFrame\x128\n\nstep_stats\x18\x01 \x01(\x0b2\x19.stepstats.StepStatsFrameR\tstepStats\x12"\n\ncost_graph\x18\x02 \x01(\x0cH\x00R\tcostGraph\x88\x01\x01\x12)\n\x10partition_graphs\x18\x03 \x03(\x0cR\x0fpartitionGraphs\x12\'\n\x0ffunction_graphs\x18\x04 \x03(\x0cR\x0efunctionGraphs\x12.\n\x10session_metadata\x18\x05 \x01(\x0cH\x01R\x0fsessionMetadata\x88\x01\x01\x12\x1f\n\x07details\x18\xd4\xa6\x01 \x01(\x0cH\x02R\x07details\x88\x01\x01B\r\n\x0b_cost_graphB\x13\n\x11_session_metadataB\n\n\x08_detailsb\x06proto3')
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
