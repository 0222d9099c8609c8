"""What the names of TensorFlow's nodes, ops, events and allocators mean."""
