"""The .proto files, and the modules that `make messages` generates from them."""

from google.protobuf.descriptor_pool import DescriptorPool

# The default pool would refuse TensorFlow's own copy of these names, and break its import.
POOL = DescriptorPool()
