"""Every call of JAX that is private, or that its documentation does not promise to keep."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax._src import core, profiler, source_info_util
from jax._src.interpreters import ad

from ..faults import OUR_FOLDER, CaptureError, reraise_the_jobs
from ..tracebacks import unseen
from . import hlo

# Where the profiler is, from the newest version to the oldest. Importing JAX has loaded it.
_PROFILERS = ("jaxlib._profiler", "jaxlib.xla_extension.profiler")
_VERBOSE = 3
# In an HloProto.
_ASSIGNMENT_FIELD = 3
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_TRACE_EVENT = "/jax/core/compile/jaxpr_trace_duration"


def start_profiler() -> Any:
    """The public start_trace gives its result only as files, and makes JSON of it on the way."""
    modules: list[Any] = [sys.modules.get(name) for name in _PROFILERS]
    found = next((module for module in modules if hasattr(module, "ProfileOptions")), None)
    if found is None:
        raise CaptureError(f"JAX {jax.__version__} has no profiler that stepstats knows")
    options = found.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    if (0, 6) <= jax.__version_info__ < (0, 8):
        options.host_tracer_level = _VERBOSE  # At the usual level, a CPU's ops have no events.
    return found.ProfilerSession(options)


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


def tells_calls_apart(device: Any) -> bool:
    """Whether a profile shows which call an op belongs to, even if it ran during a later one."""
    platform: str = device.platform
    return platform == "gpu" or (platform == "cpu" and jax.__version_info__ >= (0, 8))


def wait_for_devices() -> bool:
    """Say whether all work succeeded. JAX has no call for this, but work ends in arrays."""
    succeeded = True
    for array in jax.live_arrays():
        try:
            array.block_until_ready()
        except (RuntimeError, ValueError) as error:
            reraise_the_jobs(error)
            succeeded = False  # The job meets the error itself, when it reads the array.
    return succeeded


def runs_compiled() -> bool:
    """False under a transformation, where a jitted function is only a part of something larger."""
    return bool(core.trace_state_clean()) and not getattr(jax.config, "jax_disable_jit", False)


def never_tracing() -> AbstractContextManager[Any]:
    return jax.no_tracing(True) if hasattr(jax, "no_tracing") else nullcontext()


def hide_our_frames() -> None:
    """Keep them out of the source lines that JAX notes for each op, and quotes in errors."""
    source_info_util.register_exclusion(OUR_FOLDER)


def on_compile(action: Callable[[], None]) -> None:
    """After each program is compiled, or fetched from the cache on disk."""
    jax.monitoring.register_event_duration_secs_listener(_listener(_COMPILE_EVENT, action))


def on_trace(action: Callable[[], None]) -> None:
    """Before each function is traced. Old versions do not say."""
    if hasattr(jax.monitoring, "register_scalar_listener"):
        jax.monitoring.register_scalar_listener(_listener(_TRACE_EVENT, action))


def on_gradients(action: Callable[[], None]) -> None:
    """Before each backward pass, whether that is traced or run op by op."""
    for name in ("backward_pass", "backward_pass3"):
        _announce(ad, name, action)


def on_profile(action: Callable[[], None]) -> None:
    """Before the script starts a profile of its own."""
    for owner in (jax.profiler, profiler):  # `jax.profiler.trace` uses the second.
        _announce(owner, "start_trace", action)


def _announce(owner: Any, name: str, action: Callable[[], None]) -> None:
    if (original := getattr(owner, name, None)) is None:
        return

    @unseen
    @functools.wraps(original)
    def announce(*args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    setattr(owner, name, announce)


def _listener(wanted: str, action: Callable[[], None]) -> Any:
    return lambda event, *_, **__: action() if event == wanted else None


def function_name(target: Any) -> str:
    if isinstance(target, jax.stages.Compiled):
        return "a function compiled ahead of time"
    inner = getattr(target, "__wrapped__", target)
    inner = getattr(inner, "func", inner)  # A partial has no name of its own.
    return str(getattr(inner, "__name__", type(inner).__name__))


def static_arguments(target: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names of those that a jitted function compiles in."""
    state = target.__getstate__() if type(target).__name__ == "PjitFunction" else {}
    return tuple(state.get("static_argnums", ())), tuple(state.get("static_argnames", ()))


def kept_arguments(compiled: Any) -> list[int]:
    """For each of the program's parameters, its leaf among the arguments. Unused ones have none."""
    return sorted(compiled._executable._kept_var_idx)


def unchanged_results(traced: Any) -> frozenset[int]:
    """Those that are only an argument handed back, as NNX does with a model."""
    jaxpr = traced.jaxpr.jaxpr
    given = set(map(id, jaxpr.invars))
    return frozenset(index for index, value in enumerate(jaxpr.outvars) if id(value) in given)


def is_floating(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.numpy.issubdtype(value.dtype, jax.numpy.inexact)


def keras_model(target: Any) -> Any:
    """The model whose step a jitted function is, or None."""
    kind = getattr(sys.modules.get("keras"), "Model", ())
    pending = [getattr(target, "__wrapped__", None)]
    for value in pending:
        if isinstance(owner := getattr(value, "__self__", value), kind):
            return owner
        if inspect.isfunction(value) and value.__module__.startswith("keras."):
            # Several steps in one call, and prediction, are closures around the model's method.
            held = inspect.getclosurevars(value).nonlocals.values()
            pending += [getattr(each, "__wrapped__", each) for each in held if each is not value]
    return None
