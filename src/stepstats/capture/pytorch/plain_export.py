"""PyTorch's export, for builds that lack Kineto, the library that writes it.

Some of conda-forge's are built so. Their profiler still has ops and allocations, but no kernels.
Only `internals` calls this, with the profiler's private results.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_USER_SCOPE = 7
_DEVICE_TYPES = {"cpu": 0, "cuda": 1, "xpu": 12, "mps": 13}
_CUSTOM_DEVICE_TYPE = 20


def write(path: Path, results: Any, script_thread: int) -> None:
    ops = [event for event in results.events() if event.correlation_id()]
    # Events have PyTorch's own numbers for threads. Whichever ran the first op is the script's.
    first = min(ops, key=lambda event: event.start_ns(), default=None)
    threads = {first.start_thread_id(): script_thread} if first else {}
    with path.open("w") as file:
        file.write('{"schemaVersion":1,"traceEvents":[\n')
        for events in (map(_op, ops), _memory(results)):
            for start_ns, thread, event in events:
                text = json.dumps(event | {"pid": 0, "tid": threads.get(thread, -thread)})
                # Through a float, the time would lose its nanoseconds.
                file.write(f'{text[:-1]},"ts":{start_ns // 1000}.{start_ns % 1000:03d}}},\n')
        file.write('{"ph":"M"}],"traceName":""}')


def _op(event: Any) -> tuple[int, int, dict[str, Any]]:
    arguments = {
        "External id": event.correlation_id(),
        "Sequence number": event.sequence_nr(),
        "Fwd thread id": event.fwd_thread_id(),
    }
    if shapes := event.shapes():
        values = ["" if value is None else str(value) for value in event.concrete_inputs()]
        arguments |= {"Input Dims": shapes, "Input type": event.dtypes(), "Concrete Inputs": values}
    category = "user_annotation" if event.scope() == _USER_SCOPE else "cpu_op"
    fields = {"name": event.name(), "cat": category, "dur": event.duration_ns() / 1000}
    return event.start_ns(), event.start_thread_id(), fields | {"ph": "X", "args": arguments}


def _memory(results: Any) -> Iterator[tuple[int, int, dict[str, Any]]]:
    pending = results.experimental_event_tree()[::-1]
    while pending:
        event = pending.pop()
        pending += event.children[::-1]
        if not hasattr(fields := event.extra_fields, "alloc_size"):
            continue
        device = fields.device
        arguments = {
            "Addr": fields.ptr,
            "Bytes": fields.alloc_size,
            "Total Allocated": fields.total_allocated,
            "Total Reserved": fields.total_reserved,
            "Device Type": _DEVICE_TYPES.get(device.type, _CUSTOM_DEVICE_TYPE),
            "Device Id": device.index,
        }
        yield (
            event.start_time_ns,
            event.start_tid,
            {"ph": "i", "name": "[memory]", "args": arguments},
        )
