"""Every call of JAX that is private, or that its documentation does not promise to keep."""

import sys
from typing import Any

import jax

from ..faults import CaptureError
from . import hlo

# Where the profiler is, from the newest version to the oldest. Importing JAX has loaded it.
_PROFILERS = ("jaxlib._profiler", "jaxlib.xla_extension.profiler")
_VERBOSE = 3
# In an HloProto.
_ASSIGNMENT_FIELD = 3


def start_profiler() -> Any:
    """The public start_trace gives its result only as files, and makes JSON of it on the way."""
    modules: list[Any] = [sys.modules.get(name) for name in _PROFILERS]
    profiler = next((module for module in modules if hasattr(module, "ProfileOptions")), None)
    if profiler is None:
        raise CaptureError(f"JAX {jax.__version__} has no profiler that stepstats knows")
    options = profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    if (0, 6) <= jax.__version_info__ < (0, 8):
        options.host_tracer_level = _VERBOSE  # At the usual level, a CPU's ops have no events.
    return profiler.ProfilerSession(options)


def optimised_module(executable: Any) -> bytes:
    return hlo.without_constants(executable.hlo_modules()[0].as_serialized_hlo_module_proto())


def original_module(lowered: Any) -> bytes:
    return hlo.without_constants(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto())


def buffer_assignment(memory_analysis: Any) -> bytes:
    payload: bytes = getattr(memory_analysis, "serialized_buffer_assignment_proto", b"")
    older: bytes = getattr(memory_analysis, "serialized_hlo_proto", b"")
    if payload := payload or hlo.field(older, _ASSIGNMENT_FIELD):
        return payload
    raise CaptureError(f"JAX {jax.__version__} does not show XLA's buffer assignment")


def device_name(device: Any) -> str:
    return f"{device.platform.upper()}:{device.local_hardware_id or 0}"
