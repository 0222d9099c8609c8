"""The file that a log is appended to.

A line goes to the system at once, which keeps it whatever then happens to the process. Only rows
of brief steps are held back, and then made and written together, which is far quicker.
"""

import _thread
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from . import descriptors, log_format, shortage
from .faults import ignoring, reraise_the_jobs

# If the job hangs, what was held back is written after this long at most.
_LONGEST_HOLD_SECONDS = 0.25
# That takes a thread, which a job with only a few brief steps is spared.
_ROWS_BEFORE_HOLDING = 256


Row = TypeVar("Row")


class LogFile(Generic[Row]):
    def __init__(self, path: Path, to_lines: Callable[[list[Row]], bytes]) -> None:
        self._to_lines = to_lines
        self._descriptor = descriptors.opened(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        with ignoring(OSError):  # Not every file system has locks.
            log_format.mark_as_being_written(self._descriptor)
        self._owner = os.getpid()
        self._held: list[Row] = []
        self._brief_rows = 0
        # The arguments of the error that any further write is to raise.
        self._failure: tuple[object, ...] = ()
        # A signal handler may write a note in the middle of a write.
        self._writing = _thread.RLock()
        self._while_open = _thread.allocate_lock()
        self._while_open.acquire()
        # Takes a row that may wait for the next `write`.
        self.write_soon: Callable[[Row], None] = self._write_until_holding

    def write(self, line: bytes = b"") -> None:
        """After any rows that were held back."""
        with self._writing:
            if self._failure:
                raise OSError(*self._failure)
            if count := len(self._held):
                line = self._to_lines(self._held[:count]) + line
                del self._held[:count]
            if line:
                try:
                    descriptors.append(self._descriptor, line)
                except OSError as error:
                    reraise_the_jobs(error)
                    self._failure = error.args  # It may have torn a line, so nothing must follow.
                    raise

    def close(self) -> None:
        # What a forked child finds held back is its parent's to write.
        if os.getpid() == self._owner:
            with ignoring(OSError):
                self.write()
            with self._writing:
                self._failure = ("the log is closed",)
            self._while_open.release()
        with ignoring(OSError):
            os.close(self._descriptor)

    def _write_until_holding(self, row: Row) -> None:
        self.write(self._to_lines([row]))
        self._brief_rows += 1
        # A thread takes tens of megabytes of address space, which the job may need.
        if self._brief_rows == _ROWS_BEFORE_HOLDING and shortage.address_limit_bytes() is None:
            with ignoring(RuntimeError):
                _thread.start_new_thread(self._write_now_and_then, ())
                self.write_soon = self._held.append

    def _write_now_and_then(self) -> None:
        # A job that waits for a signal itself must not lose it to this thread.
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # The job's thread meets the same error at its next write.
        with ignoring(OSError):
            while not self._while_open.acquire(timeout=_LONGEST_HOLD_SECONDS):
                with ignoring(MemoryError):
                    self.write()
