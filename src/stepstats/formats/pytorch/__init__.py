"""PyTorch's profiler events as ops and buffers, for its exports and our recordings alike."""
