"""Importing this gives the CPU build of PyTorch 2.13 two accelerators, `sim:0` and `sim:1`.

The dispatcher, autograd's device threads and the profiler are PyTorch's own. Each op is a launch
and a kernel of a set length, on one stream per device that runs behind the host. The counters in
`torch.get_device_module("sim")` do not depend on the profiler.

The import changes PyTorch for the rest of the process, so tests do it in a script of their own.
There are no convolutions, recurrent layers, collectives or graphs, and blocks are never split.
"""

import torch

from . import module
from .native import counters, settings

torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", module)


def set_kernel_ns(length_ns):
    """How long each kernel that is launched from now on takes."""
    settings.kernel_ns = length_ns


def set_limit_bytes(limit_bytes):
    """How much each device can hold before it raises `torch.OutOfMemoryError`."""
    settings.limit_bytes = limit_bytes


def report_kernels(on):
    """Off, a profile has launches and no work on the device, as when CUPTI is refused."""
    settings.report_kernels = on


def report_memory(on):
    """Off, a profile has no events for device memory, as under `cudaMallocAsync`."""
    settings.report_memory = on


def synchronise_count(device=None):
    """How often anyone has synchronised `device`, or any device. A copy's wait does not count."""
    chosen = counters if device is None else [counters[module.index_of(device)]]
    return sum(counter.synchronise_count for counter in chosen)
