"""Workers of a Dask cluster that someone else runs."""

import re
import time
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from stepstats.errors import StepstatsError

CONNECT_S = 10
# Long enough for a cluster that starts its workers on demand.
NO_WORKERS_S = 120
_ADDRESS = re.compile(r"((tcp|tls|ucx|wss?)://)?([\w.-]+|\[[\w:.%]+\]):\d{1,5}")


def results(
    work: Callable[[Path], Any], paths: list[Path], address: str
) -> Generator[tuple[Path, Any] | None, None, None]:
    try:
        import distributed
    except ImportError:
        raise StepstatsError("--scheduler needs Dask: in a clone, pip install '.[dask]'") from None
    # Given no host, Dask would guess at one. Given a malformed one, it takes long to give up.
    if not _ADDRESS.fullmatch(address):
        raise StepstatsError(f"--scheduler takes an address like tcp://HOST:8786, not {address!r}")
    try:
        client = distributed.Client(address, timeout=CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise StepstatsError(
            f"{address}: cannot reach a Dask scheduler: {_brief(error)}"
        ) from error
    try:
        yield from _gathered(client, work, paths, distributed.KilledWorker)
    except CancelledError as error:
        raise StepstatsError(
            f"{address}: the scheduler went away, or cancelled the work"
        ) from error
    except Exception as error:
        raise StepstatsError(f"{address}: the cluster failed: {_brief(error)}") from error
    finally:
        # The scheduler drops what a client that has left asked for.
        client.close()


def _gathered(
    client: Any, work: Callable[[Path], Any], paths: list[Path], killed: type[Exception]
) -> Generator[tuple[Path, Any] | None, None, None]:
    finished: SimpleQueue[Any] = SimpleQueue()
    waiting = {}
    for future, path in zip(client.map(work, paths, pure=False), paths, strict=True):
        waiting[future.key] = path
        future.add_done_callback(finished.put)
    alive_s = time.monotonic()
    while waiting:
        try:
            future = finished.get(timeout=1)
        except Empty:
            if client.nthreads():
                alive_s = time.monotonic()
            elif time.monotonic() - alive_s > NO_WORKERS_S:
                raise TimeoutError(f"it has had no workers for {NO_WORKERS_S} s") from None
            yield None
            continue
        try:
            value = future.result(timeout=1)
        except killed:
            value = None
        except TimeoutError:
            # Its worker died with the result, and it is being done again.
            future.add_done_callback(finished.put)
            continue
        alive_s = time.monotonic()
        yield waiting.pop(future.key), value
        future.release()


def _brief(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
