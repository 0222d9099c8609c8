"""Gives a twin the room that the failed run had: enough to get as far, and no more."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import onnxruntime

from ..faults import reraise_the_jobs
from ..shortage import address_space_bytes
from ..window import Call
from . import calls, internals
from .options import FATAL_ONLY

if sys.platform != "win32":
    import resource


def release_arenas(call: Call) -> None:
    """Have the user's arenas give back what the failed run left free.

    They do that at the end of a run, even of one that is stopped before its first op.
    """
    session = calls.session_of(call)
    gpus = [
        f"gpu:{n}" for provider, n in calls.device_ids(session).items() if calls.is_gpu(provider)
    ]
    for device in ("cpu:0", *gpus):
        try:
            options = onnxruntime.RunOptions()
            options.terminate, options.log_severity_level = True, FATAL_ONLY
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", device)
            internals.run_unchecked(session, calls.feeds_of(call), options)
        except Exception as error:
            reraise_the_jobs(error)


def left_under(limit_bytes: int | None) -> int | None:
    return None if limit_bytes is None else limit_bytes - address_space_bytes()


@contextmanager
def limited_to(room_bytes: int | None) -> Iterator[None]:
    """The soft limit is lifted while a failure is saved. A twin must not fill the machine."""
    if room_bytes is None:
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    wanted = address_space_bytes() + room_bytes
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
