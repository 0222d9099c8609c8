"""Local workers, each a fresh interpreter.

Not multiprocessing's: a fork hangs once Polars has threads, a spawn runs the caller's script
again, and one death breaks its whole pool.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

# Each holds a whole file's tables.
MAX_WORKERS = 8
# A worker imports from our sys.path, and not from the working folder. Python 3.10 has no -P.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def results(
    work: Callable[[Path], Any], paths: list[Path]
) -> Generator[tuple[Path, Any] | None, None, None]:
    cores = pl.thread_pool_size()
    count = min(cores, MAX_WORKERS, len(paths))
    queue, retried = deque(paths), set()
    started: list[_Worker] = []
    idle: list[_Worker] = []
    running: dict[Future[Any], tuple[_Worker, Path]] = {}
    with ThreadPoolExecutor(count) as threads:
        try:
            while queue or running:
                while queue and len(running) < count:
                    if not idle:
                        started.append(_Worker(threads=cores // count))
                        idle.append(started[-1])
                    worker, path = idle.pop(), queue.popleft()
                    running[threads.submit(worker.ask, work, path)] = worker, path
                for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                    worker, path = running.pop(future)
                    if (value := future.result()) is not None:
                        idle.append(worker)
                    elif path not in retried:
                        # The death may have had nothing to do with this file.
                        retried.add(path)
                        queue.append(path)
                        continue
                    yield path, value
                yield None
        finally:
            for worker in started:
                worker.kill()
            threads.shutdown()
            for worker in started:
                worker.close()


class _Worker:
    def __init__(self, threads: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"POLARS_MAX_THREADS": str(threads)},
            # Ctrl-C reaches only the parent, which ends its workers.
            start_new_session=True,
        )

    def ask(self, work: Callable[[Path], Any], path: Path) -> Any:
        """The result, or None if the process died."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((work, path), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            return None

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with suppress(OSError), self._process:
            pass


def serve() -> None:
    """Answer until the parent closes the pipe, as it also does by dying."""
    with suppress(EOFError, BrokenPipeError), os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # A stray print must not land among the answers.
        while True:
            work, path = pickle.load(sys.stdin.buffer)
            pickle.dump(work(path), answers)
            answers.flush()
