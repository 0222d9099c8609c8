# Generated from event.proto by `make messages`. Do not edit.
from google.protobuf.internal import builder as _builder

from stepstats.messages._schema import POOL as _POOL

DESCRIPTOR = _POOL.AddSerializedFile(b'\n&stepstats/messages/_schema/event.proto\x12\x15stepstats.tensorboard"\x9c\x02\n\x05Event\x12\x1b\n\twall_time\x18\x01 \x01(\x01R\x08wallTime\x12\x12\n\x04step\x18\x02 \x01(\x03R\x04step\x12#\n\x0cfile_version\x18\x03 \x01(\tH\x00R\x0bfileVersion\x12\x1d\n\tgraph_def\x18\x04 \x01(\x0cH\x00R\x08graphDef\x12:\n\x07summary\x18\x05 \x01(\x0b2\x1e.stepstats.tensorboard.SummaryH\x00R\x07summary\x12Z\n\x13tagged_run_metadata\x18\x08 \x01(\x0b2(.stepstats.tensorboard.TaggedRunMetadataH\x00R\x11taggedRunMetadataB\x06\n\x04what"H\n\x11TaggedRunMetadata\x12\x10\n\x03tag\x18\x01 \x01(\tR\x03tag\x12!\n\x0crun_metadata\x18\x02 \x01(\x0cR\x0brunMetadata"D\n\x07Summary\x129\n\x05value\x18\x01 \x03(\x0b2#.stepstats.tensorboard.SummaryValueR\x05value"\xa1\x01\n\x0cSummaryValue\x12\x10\n\x03tag\x18\x01 \x01(\x0cR\x03tag\x12;\n\x06tensor\x18\x08 \x01(\x0b2#.stepstats.tensorboard.StringTensorR\x06tensor\x12B\n\x08metadata\x18\t \x01(\x0b2&.stepstats.tensorboard.SummaryMetadataR\x08metadata"-\n\x0cStringTensor\x12\x1d\n\nstring_val\x18\x08 \x03(\x0cR\tstringVal"U\n\x0fSummaryMetadata\x12B\n\x0bplugin_data\x18\x01 \x01(\x0b2!.stepstats.tensorboard.PluginDataR\npluginData"-\n\nPluginData\x12\x1f\n\x0bplugin_name\x18\x01 \x01(\tR\npluginNameb\x06proto3')
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
