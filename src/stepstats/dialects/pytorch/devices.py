"""PyTorch's devices and allocators, by our names."""

import polars as pl

# c10::DeviceType. HIP builds call their devices CUDA.
_DEVICE_TYPES = {0: "CPU", 1: "GPU", 6: "GPU", 12: "XPU", 13: "MPS", 15: "HPU", 19: "MTIA"}
# PrivateUse1, which any maker of an accelerator can take.
_CUSTOM_DEVICE_TYPE = 20


def kind_of_type(device_type: pl.Expr, accelerator: str) -> pl.Expr:
    """ "GPU" for 1. `accelerator` is the kind that the trace's kernels ran on."""
    kinds = _DEVICE_TYPES | {_CUSTOM_DEVICE_TYPE: accelerator}
    return device_type.replace_strict(kinds, default="DEVICE")


def accelerator_of(categories: pl.Series) -> str:
    """The kind of accelerator, from the categories of a trace's events."""
    return str(categories.str.extract("^(mtia|xpu|hpu|privateuse1)_").min() or "gpu").upper()


def allocator_name(device: pl.Expr) -> pl.Expr:
    """What PyTorch's users call the device: "cpu" or "cuda:0"."""
    return device.str.to_lowercase().str.replace("^gpu", "cuda").str.replace("^cpu:0$", "cpu")
