"""What the names of PyTorch's ops, ranges, types and allocators mean."""
