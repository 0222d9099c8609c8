"""The JSON that PyTorch's profiler exports, from 2021 to today."""
