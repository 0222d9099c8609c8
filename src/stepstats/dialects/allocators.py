"""What the names of allocators mean, in any runtime."""

import polars as pl


def holds_host_memory(allocator: pl.Expr, device: pl.Expr) -> pl.Expr:
    """Pinned memory is the host's, though it is listed under the accelerator that reads it."""
    return pl.concat_str(allocator, device).str.contains("(?i)cpu|host_|pinned")


def is_pytorch_cuda(allocator: str) -> bool:
    """Whether PYTORCH_CUDA_ALLOC_CONF configures this allocator."""
    return allocator.startswith("cuda:")
