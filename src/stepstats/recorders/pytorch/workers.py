"""DataLoader workers stand still while the recorder works. Otherwise they would fill their queues
meanwhile, and a step that waits for them would seem not to."""

import multiprocessing
import os
import signal
import subprocess
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from stepstats.recorders.pytorch import internals

# Its input closes if this process is killed, and it then wakes the workers, so that they can end.
_WAKER = ["sh", "-c", 'read line; kill -CONT "$@" 2>/dev/null', "sh"]


class Workers:
    def __init__(self) -> None:
        self.got_ahead = False
        self._children: set[int | None] = set()
        self._loaders: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextmanager
    def paused(self) -> Iterator[None]:
        children = {child.pid for child in multiprocessing.active_children()}
        if children - self._children:
            self._loaders.update(internals.loaders_with_workers())
        self._children = children
        # Held, since a loader that is collected waits for its workers to end.
        loaders = list(self._loaders)
        pids = [pid for each in loaders for pid in internals.worker_ids(each) if pid in children]
        with ExitStack() as undo:
            self.got_ahead = bool(pids)
            if pids and os.name == "posix":
                with suppress(OSError):
                    _pause(pids, undo)
                    self.got_ahead = False
            yield


def _pause(pids: list[int], undo: ExitStack) -> None:
    command = [*_WAKER, *map(str, pids)]
    waker = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    undo.enter_context(waker)
    undo.callback(waker.kill)
    for pid in pids:
        undo.callback(_wake, pid)
        os.kill(pid, signal.SIGSTOP)


def _wake(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)
