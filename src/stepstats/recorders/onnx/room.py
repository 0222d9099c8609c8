"""Gives a twin the room that the failed run had: enough to get as far, and no more."""

import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnxruntime

from stepstats.formats.onnx.events import placement
from stepstats.recorders.capture import Call
from stepstats.recorders.onnx import twin

if sys.platform != "win32":
    import resource


def address_limit_bytes() -> int | None:
    if sys.platform != "linux":
        return None
    soft, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if soft == resource.RLIM_INFINITY else soft


def release_arenas(call: Call) -> None:
    """Have the user's arenas give back what the failed run left free.

    They do that at the end of a run, even of one that is stopped before its first op.
    """
    session = twin.session_of(call)
    for provider, given in session.get_provider_options().items():
        options = onnxruntime.RunOptions()
        options.terminate, options.log_severity_level = True, twin.FATAL_ONLY
        device = placement(provider, {provider: int(given.get("device_id", 0))})
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", device.lower())
        with suppress(Exception):
            outputs = [value.name for value in session.get_outputs()]
            session._sess.run(outputs, twin.feeds_of(call), options)


def left_under(limit_bytes: int | None) -> int | None:
    return None if limit_bytes is None else limit_bytes - _used_bytes()


@contextmanager
def limited_to(room_bytes: int | None) -> Iterator[None]:
    """The Recorder lifts the soft limit for its report. A twin must not fill the machine."""
    if room_bytes is None:
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    wanted = _used_bytes() + room_bytes
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _used_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
