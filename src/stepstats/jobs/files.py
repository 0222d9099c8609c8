"""One function over many files. A file that fails gives its error, and the rest go on."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from stepstats.errors import StepstatsError
from stepstats.formats.source import UnreadableError
from stepstats.jobs import cluster, processes

T = TypeVar("T")

# Up to these, starting processes takes longer than it saves.
FEW_FILES = 16
FEW_BYTES = 8 << 20
QUIET_S = 2
LOG_EVERY_S = 10


def map_files(
    work: Callable[[Path], T], paths: list[Path], scheduler: str | None = None
) -> dict[Path, T | StepstatsError]:
    """`work` must be importable, and its result small: every result is kept."""
    guarded = partial(_guarded, work)
    # Each gives a path and its result, None for a result if the worker died, and None in place
    # of both when a second has passed.
    results: Generator[tuple[Path, Any] | None, None, None]
    if scheduler is not None and paths:
        results = cluster.results(guarded, paths, scheduler)
    elif len(paths) < 2 or (len(paths) <= FEW_FILES and _size_bytes(paths) <= FEW_BYTES):
        results = ((path, guarded(path)) for path in paths)
    else:
        results = processes.results(guarded, paths)
    done: dict[Path, T | StepstatsError] = {}
    with closing(results), closing(_Progress(len(paths))) as progress:
        for result in results:
            if result:
                path, value = result
                done[path] = _died(path) if value is None else value
            progress.show(len(done))
    return done


def _guarded(work: Callable[[Path], T], path: Path) -> T | StepstatsError:
    try:
        return work(path)
    except StepstatsError as error:
        # A fresh one, since a traceback would keep the file's tables alive.
        return type(error)(str(error))
    except (Exception, pl.exceptions.PanicException) as error:
        first_line = str(error).strip().partition("\n")[0]
        return UnreadableError(f"{path}: {type(error).__name__}: {first_line[:200]}")


def _died(path: Path) -> UnreadableError:
    return UnreadableError(f"{path}: each process that read it died, perhaps for lack of memory")


def _size_bytes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


class _Progress:
    """Nothing for short work. Then one line in a terminal, or a line now and then in a log."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._due_s = time.monotonic() + QUIET_S
        self._in_place = ""

    def show(self, done: int) -> None:
        if time.monotonic() < self._due_s:
            return
        line = f"stepstats: read {done:,} of {self._total:,} files"
        if sys.stderr.isatty():
            self._in_place = line
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        else:
            self._due_s = time.monotonic() + LOG_EVERY_S
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._in_place:
            print("\r" + " " * len(self._in_place), end="\r", file=sys.stderr, flush=True)
