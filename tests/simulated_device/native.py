"""The variables and the function that the C++ side exports."""

import ctypes

from .build import compiled_library

DEVICE_COUNT = 2


def _integers(*names):
    fields = [(name, ctypes.c_int64) for name in names]
    return type("Integers", (ctypes.Structure,), {"_fields_": fields})


_Settings = _integers("kernel_ns", "limit_bytes", "report_kernels", "report_memory")
_Counters = _integers("allocated_bytes", "peak_bytes", "reserved_bytes", "synchronise_count")

_library = ctypes.CDLL(str(compiled_library()))
settings = _Settings.in_dll(_library, "settings")
counters = (_Counters * DEVICE_COUNT).in_dll(_library, "counters")
synchronise = _library.synchronise
