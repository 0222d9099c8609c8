"""Finding the live objects of some classes, through the garbage collector."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

from . import frames


def instances(*bases: type) -> list[Any]:
    # Matching on exact types stays in C, and never wakes a lazy proxy as isinstance would.
    types, pending = set(), list(bases)
    while pending:
        if (subclass := pending.pop()) not in types:
            types.add(subclass)
            pending += type.__subclasses__(subclass)
    everything = _with_frozen(gc.get_objects()) if gc.get_freeze_count() else gc.get_objects()
    return list(compress(everything, map(types.__contains__, map(type, everything))))


@contextmanager
def collector_paused() -> Iterator[None]:
    """Making many objects would start collections, which are slow and free the job's tensors at
    another moment than in a plain run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _with_frozen(listed: list[Any]) -> list[Any]:
    """The collector does not list what `gc.freeze` froze, and unfreezing cannot be undone. So this
    follows references from all that it does list, the modules, and the running functions."""
    reached = [*listed, sys.modules, *(value for _, value in frames.variables())]
    found: dict[int, Any] = {}
    while reached:
        tracked = list(filter(gc.is_tracked, reached))
        by_id = dict(zip(map(id, tracked), tracked, strict=True))
        new = {key: by_id[key] for key in by_id.keys() - found.keys()}
        found.update(new)
        reached = gc.get_referents(*new.values())
    return list(found.values())
