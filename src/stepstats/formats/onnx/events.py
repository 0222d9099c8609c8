"""The events of an ONNX Runtime profile, as runs and the nodes that each executed."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepstats.dialects.onnx.nodes import RUN_BODIES
from stepstats.dialects.onnx.providers import memory_device, placement
from stepstats.dialects.onnx.tensors import TensorType, dtype_of_name
from stepstats.formats.onnx.graph import Node

Event = Mapping[str, Any]

_SUFFIX = "_kernel_time"
_READING_KEYS = (
    *("mem_bytes_in_use", "mem_in_use_delta"),
    *("mem_bytes_requested_in_use", "mem_requested_in_use_delta"),
    *("mem_arena_held", "mem_arena_held_delta", "mem_in_use_peak"),
)


class Reading(NamedTuple):
    """An arena's counters around one op. What is held is in whole blocks, so more than is asked."""

    held_before_bytes: int
    held_bytes: int
    asked_before_bytes: int
    asked_bytes: int
    reserved_before_bytes: int
    peak_bytes: int


class ArenaCount(NamedTuple):
    """One arena in one run. The fields are as in the table `allocators`."""

    peak_bytes: int
    row: int | None
    doubt: str | None
    # What it held before the session's first run, which is weights.
    idle_bytes: int
    planned_bytes: int
    planned_held_bytes: int


class Kernel(NamedTuple):
    name: str
    stream: str
    start_ns: int
    duration_ns: int
    # The row of its run's execution that launched it.
    launch: int | None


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
    reading: Reading | None = None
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


@dataclass(eq=False)
class Run:
    start_ns: int
    end_ns: int
    executions: list[Execution] = field(default_factory=list)
    # The profile ends inside it, so its bounds are only those of the nodes that were written.
    is_cut: bool = False
    # The one that called it.
    thread: str | None = None
    kernels: list[Kernel] = field(default_factory=list)
    # By device.
    arenas: dict[str, ArenaCount] = field(default_factory=dict)

    @property
    def work_end_ns(self) -> int:
        ends = [one.end_ns for one in self.executions]
        ends += [one.start_ns + one.duration_ns for one in self.kernels]
        return max(ends, default=self.end_ns)


def is_run(event: Event) -> bool:
    return bool(event.get("cat") == "Session" and event.get("name") == "model_run")


def runs_of(
    events: Sequence[Event],
    origin_ns: int,
    device_ids: Mapping[str, int],
    is_sequential: bool = False,
) -> tuple[list[Run], list[Execution]]:
    """The runs in order, and the executions that lie in none.

    Pass `is_sequential` if every op is known to run on the thread that called its run.
    """
    runs: list[Run] = []
    by_thread: dict[str, list[Run]] = defaultdict(list)
    for event in sorted(filter(is_run, events), key=lambda event: _span(event, 0)):
        runs.append(Run(*_span(event, origin_ns), thread=str(event["tid"])))
        by_thread[str(event["tid"])].append(runs[-1])
    executions: list[Execution] = []
    # Each kernel's event, and the execution that comes before it in the file.
    kernels: list[tuple[Event, Execution | None]] = []
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith(_SUFFIX):
            executions.append(_execution(event, origin_ns, device_ids))
        elif event.get("cat") == "Kernel":
            kernels.append((event, executions[-1] if executions else None))
    # A run's own event is written after those of its nodes.
    if executions and not runs:
        start_ns = min(one.start_ns for one in executions)
        runs.append(Run(start_ns, max(one.end_ns for one in executions), is_cut=True))
    strays: list[Execution] = []
    for execution in sorted(executions, key=lambda one: (one.start_ns, -one.end_ns)):
        # Runs on different threads can overlap. A thread that starts none is a run's worker.
        candidates = by_thread.get(execution.thread, [] if is_sequential else runs)
        run = _run_at(candidates, execution.start_ns)
        (run.executions if run else strays).append(execution)
    for run in runs:
        _nest(run.executions)
    if kernels:
        _add_kernels(runs, strays, kernels, origin_ns)
    return runs, strays


def _run_at(runs: list[Run], time_ns: int) -> Run | None:
    after = bisect_right(runs, time_ns, key=lambda run: run.start_ns)
    return runs[after - 1] if after and time_ns <= runs[after - 1].end_ns else None


def _add_kernels(
    runs: list[Run],
    strays: list[Execution],
    kernels: list[tuple[Event, Execution | None]],
    origin_ns: int,
) -> None:
    """A kernel belongs to the run that launched it, however late it runs.

    ONNX Runtime writes it just after the node that launched it, and names that node's op. Newer
    versions name the node too. One that no node launched, such as a feed's copy, goes by its time.
    """
    places = {one: (run, row) for run in runs for row, one in enumerate(run.executions)}
    by_name: dict[str, list[Execution]] = defaultdict(list)
    for one in sorted([*places, *strays], key=lambda one: one.start_ns):
        by_name[one.name].append(one)
    for event, launch in kernels:
        args, (start_ns, end_ns) = event.get("args", {}), _span(event, origin_ns)
        name = args.get("parent_name", "").removesuffix(_SUFFIX)
        is_named = launch and (launch.name == name if name else launch.op == args.get("op_name"))
        # The two clocks differ a little, so a kernel can seem to start before its own node.
        if not (launch and is_named) or (
            launch in places and start_ns < places[launch][0].start_ns
        ):
            after = bisect_right(by_name[name], start_ns, key=lambda one: one.start_ns)
            launch = by_name[name][after - 1] if after else None
        run, row = places.get(launch, (None, None)) if launch else (_run_at(runs, start_ns), None)
        if run:
            stream = str(args.get("stream", 0))
            run.kernels.append(Kernel(event["name"], stream, start_ns, end_ns - start_ns, row))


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
        _reading(args),
    )


def _reading(args: Mapping[str, Any]) -> Reading | None:
    if any(key not in args for key in _READING_KEYS):
        return None
    values = (int(args[key]) for key in _READING_KEYS)
    held, held_rise, asked, asked_rise, reserved, reserved_rise, peak = values
    return Reading(
        held - held_rise, held, asked - asked_rise, asked, reserved - reserved_rise, peak
    )
