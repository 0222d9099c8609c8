"""`torch.sim`, with the names and meanings of `torch.cuda`."""

import torch

from .native import DEVICE_COUNT, counters, synchronise


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else range(DEVICE_COUNT)[index]


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return DEVICE_COUNT


def current_device():
    return torch.accelerator.current_device_index()


def set_device(device):
    torch.accelerator.set_device_index(index_of(device))


def device(device):
    return torch.accelerator.device_index(index_of(device))


def synchronize(device=None):
    synchronise(index_of(device))


def memory_allocated(device=None):
    return counters[index_of(device)].allocated_bytes


def max_memory_allocated(device=None):
    return counters[index_of(device)].peak_bytes


def memory_reserved(device=None):
    return counters[index_of(device)].reserved_bytes


def reset_peak_memory_stats(device=None):
    counters[index_of(device)].peak_bytes = memory_allocated(device)


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


# Random ops draw from the CPU's generator, so the device has no state of its own to seed or keep.
def manual_seed_all(seed):
    pass


def get_rng_state(device=None):
    return torch.empty(0, dtype=torch.uint8)


def set_rng_state(state, device=None):
    pass


def _is_in_bad_fork():
    return False
