"""What the log reads from the host. A figure that this system does not give is None."""

import ctypes
import gc
import mmap
import os
import sys
import time
from collections import deque
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from . import cgroup, descriptors
from .cgroup import number_after
from .descriptors import KernelFile
from .faults import ignoring

if sys.platform == "linux":
    import resource

# Enough for any loader. A job with more children is not worth the time that reading them takes.
_MOST_CHILDREN = 256
# A malloc that has handed out less than this is not the one that the runtime uses.
_LEAST_HEAP_BYTES = 1 << 20


class _HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used_bytes", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


class Host:
    def __init__(self) -> None:
        pid = os.getpid()
        self._memory = KernelFile("/proc/self/statm")
        self._machine = KernelFile("/proc/meminfo")
        # The main thread has the process's id.
        self._schedule = KernelFile(f"/proc/self/task/{pid}/schedstat")
        self._children = KernelFile(f"/proc/self/task/{pid}/children")
        self._files = [self._memory, self._machine, self._schedule, self._children]
        self._sleeps: int | None = None
        self._heap: Any = getattr(descriptors.libc, "mallinfo2", None)
        if self._heap:
            self._heap.restype = _HeapFigures
        self.machine_bytes = _kibibytes(b"MemTotal", self._machine.read())
        self.cgroup_bytes: int | None = None
        if limited := cgroup.tightest():
            self._group, self.cgroup_bytes = limited
            self._usage = KernelFile(f"{self._group.folder}/{self._group.names.usage}")
            self._uses = KernelFile(f"{self._group.folder}/memory.stat")
            self._files += [self._usage, self._uses]

    def rss_bytes(self) -> int | None:
        return _resident_bytes(self._memory.read())

    def queued_ns(self) -> int | None:
        """How long the main thread has been ready to run, and had no core."""
        text = self._schedule.read()
        return int(text.split(None, 2)[1]) if text else None

    def has_slept(self) -> bool:
        """Whether the calling thread may have chosen to wait, since this was last asked."""
        if sys.platform != "linux":
            return True
        before, self._sleeps = self._sleeps, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        return self._sleeps != before

    def workers_rss_bytes(self) -> int | None:
        if sys.platform != "linux":
            return None
        # Not every kernel lists children, and a fork server's are not ours.
        known = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
        pids = {*map(int, self._children.read().split()), *(child.pid for child in list(known))}
        if len(pids) > _MOST_CHILDREN:
            return None
        total = 0
        for pid in pids:
            with ignoring(OSError):  # It has just ended.
                total += _resident_bytes(Path(f"/proc/{pid}/statm").read_bytes()) or 0
        return total

    def heap_bytes(self) -> int | None:
        if not self._heap:
            return None
        figures = self._heap()
        size: int = figures.used_bytes + figures.mapped_bytes
        return size if size >= _LEAST_HEAP_BYTES else None

    def room_bytes(self) -> int | None:
        rooms = [_kibibytes(b"MemAvailable", self._machine.read())]
        if self.cgroup_bytes is not None and (usage := self._usage.read()):
            cached = number_after(self._group.names.cache, self._uses.read()) or 0
            rooms.append(max(self.cgroup_bytes - int(usage) + cached, 0))
        return min((room for room in rooms if room is not None), default=None)

    def close(self) -> None:
        for file in self._files:
            file.close()


class CollectorClock:
    """Adds up the time that Python's garbage collector takes.

    Python drops whatever a callback of the collector raises. In a callback that is written in
    Python, that could be Ctrl-C, or the exception of a signal handler. So this one is put together
    from built-in parts, between which no handler runs.
    """

    def __init__(self) -> None:
        # The sums of the times at which collections began, and of those at which they ended.
        self._starts, self.ends = deque([0], 1), deque([0], 1)

        def adding_the_time_to(total: deque[int]) -> property:
            additions = map(total.append, accumulate(iter(time.perf_counter_ns, None)))
            return property(partial(next, additions))

        phases = {
            "start": adding_the_time_to(self._starts),
            "stop": adding_the_time_to(self.ends),
        }
        # The collector passes the name of its phase, and so this gets that attribute.
        self._callback = partial(getattr, type("Phases", (), phases)())
        self._read_ns = 0
        gc.callbacks.append(self._callback)

    def since_last_ns(self) -> int:
        # It is negative while another thread is in the middle of a collection.
        passed_ns = self.ends[0] - self._starts[0] - self._read_ns
        if passed_ns <= 0:
            return 0
        self._read_ns += passed_ns
        return passed_ns

    def close(self) -> None:
        with ignoring(ValueError):
            gc.callbacks.remove(self._callback)


def _resident_bytes(statm: bytes) -> int | None:
    return int(statm.split(None, 2)[1]) * mmap.PAGESIZE if statm else None


def _kibibytes(name: bytes, text: bytes) -> int | None:
    number = number_after(name, text)
    return None if number is None else number << 10
