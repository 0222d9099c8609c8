"""What the windows of sessions and of functions share."""

import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from . import internals

# The same error type also stands for a full disk, or too many open files.
_ABOUT_MEMORY = re.compile(r"OOM when|[Oo]ut of memory|[Ff]ailed to allocate")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, tf.errors.ResourceExhaustedError):
        return _ABOUT_MEMORY.search(error.message) is not None
    return isinstance(error, MemoryError)


def text_of(error: BaseException) -> str:
    """The runtime's own words. Older versions add a Python stack to them in `str`."""
    return getattr(error, "message", None) or str(error)


def accelerators(device_names: Iterable[str]) -> list[dict[str, Any]]:
    found = (re.search(r"device:((?!(?:XLA_)?CPU)\w+:\d+)", name) for name in device_names)
    return [{"device": name} for name in sorted({match[1] for match in found if match})]


def wait() -> None:
    """A call returns once its work is queued on an accelerator. On a CPU it is done by then."""
    if accelerators(device.name for device in tf.config.list_logical_devices()):
        tf.test.experimental.sync_devices()


def without_constants(profile: bytes) -> bytes:
    """A profile holds XLA's programs, and they hold the arrays that their functions close over."""
    if b"Hlo Proto" not in profile:
        return profile
    space = internals.parsed_profile(profile)
    for plane in space.planes:
        for metadata in plane.event_metadata.values() if plane.name == "/host:metadata" else ():
            for stat in metadata.stats:
                if stat.bytes_value:
                    stat.bytes_value = internals.program_without_constants(stat.bytes_value)
    return bytes(space.SerializeToString())


def drop_values(graph: Any) -> None:
    """Leave a GraphDef its wiring alone, for a user who asked to record no graphs."""
    graph.ClearField("library")
    for node in graph.node:
        for attribute in node.attr.values():
            if attribute.HasField("tensor"):
                attribute.tensor.Clear()
