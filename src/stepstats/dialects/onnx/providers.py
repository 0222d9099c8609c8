"""ONNX Runtime's execution providers, as devices."""

from collections.abc import Mapping

_DEVICE_KINDS = {"CUDA": "GPU", "ROCM": "GPU"}
_ON_THE_HOST = {"CPU", "XNNPACK", "DNNL", "ACL", "ARMNN", "AZURE"}


def placement(provider: str, device_ids: Mapping[str, int]) -> str:
    """'GPU:0' for 'CUDAExecutionProvider'."""
    kind = "".join(filter(str.isalnum, provider.removesuffix("ExecutionProvider"))).upper()
    return f"{_DEVICE_KINDS.get(kind, kind)}:{device_ids.get(provider, 0)}"


def memory_device(device: str) -> str:
    """Some providers, such as XNNPACK, are libraries that work in the host's memory."""
    return "CPU:0" if device.split(":")[0] in _ON_THE_HOST else device
