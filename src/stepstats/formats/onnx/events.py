"""The events of an ONNX Runtime profile, as runs and the nodes that each executed."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepstats.dialects.onnx.nodes import RUN_BODIES
from stepstats.dialects.onnx.providers import memory_device, placement
from stepstats.dialects.onnx.tensors import TensorType, dtype_of_name
from stepstats.formats.onnx.graph import Node

Event = Mapping[str, Any]

_SUFFIX = "_kernel_time"


@dataclass(eq=False)
class Execution:
    name: str
    op: str
    placement: str
    thread: str
    start_ns: int
    end_ns: int
    # As the profile lists them: only tensors, and no pre-packed weights.
    listed_inputs: list[TensorType]
    listed_outputs: list[TensorType]
    arena_peak_bytes: int | None = None
    arena_held_bytes: int | None = None
    # Since the profile began.
    needless_growth_bytes: int | None = None
    # Rows of its run.
    parent: int | None = None
    # From a graph. These types go by position, with None where one is absent or unknown.
    node: Node | None = None
    inputs: list[TensorType | None] = field(default_factory=list)
    outputs: list[TensorType | None] = field(default_factory=list)

    @property
    def memory_device(self) -> str:
        return memory_device(self.placement)


@dataclass
class Run:
    start_ns: int
    end_ns: int
    executions: list[Execution] = field(default_factory=list)
    # The profile ends inside it, so its bounds are only those of the nodes that were written.
    is_cut: bool = False


def is_run(event: Event) -> bool:
    return bool(event.get("cat") == "Session" and event.get("name") == "model_run")


def runs_of(
    events: Sequence[Event], origin_ns: int, device_ids: Mapping[str, int]
) -> tuple[list[Run], int]:
    """The runs in order, and the number of executions that lie in none."""
    runs: list[Run] = []
    by_thread: dict[str, list[Run]] = defaultdict(list)
    for event in sorted(filter(is_run, events), key=lambda event: _span(event, 0)):
        runs.append(Run(*_span(event, origin_ns)))
        by_thread[str(event["tid"])].append(runs[-1])
    executions = [
        _execution(event, origin_ns, device_ids)
        for event in events
        if event.get("cat") == "Node" and event["name"].endswith(_SUFFIX)
    ]
    # A run's own event is written after those of its nodes.
    if executions and not runs:
        start_ns = min(one.start_ns for one in executions)
        runs.append(Run(start_ns, max(one.end_ns for one in executions), is_cut=True))
    for execution in sorted(executions, key=lambda one: (one.start_ns, -one.end_ns)):
        # Runs on different threads can overlap. A thread that starts none is a run's worker.
        candidates = by_thread.get(execution.thread, runs)
        after = bisect_right(candidates, execution.start_ns, key=lambda run: run.start_ns)
        if after and execution.start_ns <= candidates[after - 1].end_ns:
            candidates[after - 1].executions.append(execution)
    for run in runs:
        _nest(run.executions)
    return runs, len(executions) - sum(len(run.executions) for run in runs)


def _nest(executions: list[Execution]) -> None:
    # Times are whole microseconds, so a short op can seem to lie inside any neighbour.
    open_rows: dict[str, list[int]] = defaultdict(list)
    for row, execution in enumerate(executions):
        stack = open_rows[execution.thread]
        while stack and executions[stack[-1]].end_ns <= execution.start_ns:
            stack.pop()
        execution.parent = stack[-1] if stack else None
        if execution.op in RUN_BODIES:
            stack.append(row)


def _span(event: Event, origin_ns: int) -> tuple[int, int]:
    start_ns = origin_ns + int(event["ts"]) * 1000
    return start_ns, start_ns + int(event["dur"]) * 1000


def _execution(event: Event, origin_ns: int, device_ids: Mapping[str, int]) -> Execution:
    args = event["args"]

    def types(key: str) -> list[TensorType]:
        return [
            TensorType(dtype_of_name(dtype), tuple(map(int, shape)))
            for entry in args.get(key, [])
            for dtype, shape in entry.items()
        ]

    def counter(key: str) -> int | None:
        return int(args[key]) if key in args else None

    return Execution(
        event["name"].removesuffix(_SUFFIX),
        args["op_name"],
        placement(args.get("provider") or "CPU", device_ids),
        str(event["tid"]),
        *_span(event, origin_ns),
        types("input_type_shape"),
        types("output_type_shape"),
        counter("mem_in_use_peak"),
        counter("mem_arena_held"),
    )
