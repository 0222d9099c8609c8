"""Room to write an out-of-memory report, when memory is what has run out."""

import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import polars as pl

from stepstats.analysis.failure import failures
from stepstats.formats.runmetadata import write
from stepstats.messages import ExecutorOpts
from stepstats.trace.model import make_trace

if sys.platform != "win32":
    import resource

RESERVE_BYTES = 128 << 20


class Reserve:
    """Address space that is held during a step and let go after it. It is never touched, so it
    takes no RAM, but it counts against the limits that make an allocation fail."""

    def __init__(self) -> None:
        self._mapping: mmap.mmap | None = None

    def take(self) -> None:
        # Under a tight limit, leave most of the room to the step.
        with suppress(OSError, ValueError):
            self._mapping = mmap.mmap(-1, min(RESERVE_BYTES, _headroom_bytes() // 8))

    def release(self) -> None:
        if self._mapping is not None:
            self._mapping.close()
            self._mapping = None


@cache
def rehearse() -> None:
    """Report a made-up failure, so that every library is loaded and every thread started."""
    row = {"node": "n", "op": "n", "device": "CPU:0", "start_ns": 0, "duration_ns": 1}
    row |= {"allocator": "cpu", "bytes": 1, "alloc_ns": 0, "op_id": 0}
    tables = dict.fromkeys(("ops", "allocations", "failures"), pl.DataFrame([row]))
    trace = make_trace("", (), **tables)
    failures(trace)
    write.to_payload(trace, ExecutorOpts(record_costs=True, record_partition_graphs=True))


@contextmanager
def limits_lifted() -> Iterator[None]:
    """Raise this process's soft limit on address space to its hard one, and put it back."""
    if sys.platform != "linux":
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _headroom_bytes() -> int:
    if sys.platform != "linux":
        return sys.maxsize
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit_bytes == resource.RLIM_INFINITY:
        return sys.maxsize
    return limit_bytes - int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
