"""ONNX Runtime's execution providers, as devices."""

from collections.abc import Mapping

import polars as pl

_DEVICE_KINDS = {"CUDA": "GPU", "ROCM": "GPU"}
_ON_THE_HOST = {"CPU", "XNNPACK", "DNNL", "ACL", "ARMNN", "AZURE"}


def placement(provider: str, device_ids: Mapping[str, int]) -> str:
    """'GPU:0' for 'CUDAExecutionProvider'."""
    kind = "".join(filter(str.isalnum, provider.removesuffix("ExecutionProvider"))).upper()
    return f"{_DEVICE_KINDS.get(kind, kind)}:{device_ids.get(provider, 0)}"


def memory_device(device: str) -> str:
    """Some providers, such as XNNPACK, are libraries that work in the host's memory."""
    return "CPU:0" if device.split(":")[0] in _ON_THE_HOST else device


def is_device_copy(name: pl.Expr) -> pl.Expr:
    """The CUDA provider calls one MemcpyHostToDevice, and the ROCm one hipMemcpyAsync."""
    return name.str.contains("^(hip)?Memcpy")


def is_device_memset(name: pl.Expr) -> pl.Expr:
    return name.str.contains("^(hip)?Memset")
