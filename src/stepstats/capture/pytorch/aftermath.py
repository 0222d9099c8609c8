"""A step that ran out of memory while no profiler ran: what is still alive, and what it is for.

The builder matches autograd's nodes with a step that was recorded in full, to learn the op, module
and line that made each tensor.
"""

import time
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from .. import objects, variables
from ..faults import attempt, ignoring
from ..variables import Variable
from ..window import Call, Context, Step, Window
from . import backward, devices, graphs, internals, shortages, tracer
from .alarm import Alarm
from .census import Census, storage_of
from .graphs import Node

# In the cache of the windows' context: the Alarm, and the ids of the modules that windows saw run.
ALARM, CALLED = "alarm", "called modules"

_RUN_BACKWARD = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)
_MOST_TRIAL_REQUESTS = 32
_NO_GRAPH = (
    "this version of PyTorch cannot show what autograd has saved while a checkpoint is alive, so "
    "activations are missing"
)
_NO_STOP = "the gradients that the backward pass was passing on are missing"
# The category of a running function's own tensors, by the phase that it is in.
_LOCAL = {"forward": "activation", "recompute": "activation", "data": "input"}


class Aftermath(Window):
    BUILDER = "pytorch aftermath"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._room_bytes: int | None = None
        self._found: dict[str, Any] = {}
        self._columns: dict[str, array[int]] = {}
        self._accelerator: devices.Accelerator | None = None

    def look_back(self, step: Step, error: BaseException, call: Call | None) -> bool:
        is_on_host = "CPUAllocator" in str(error)
        if is_on_host and any(one.f_code in _RUN_BACKWARD for one, _ in variables.frames_of(error)):
            self._room_bytes = _room_bytes(shortages.requested_bytes(str(error)) or 0)
        if alarm := self.context.cache.get(ALARM):
            alarm.make_room()
        return True

    def fail(self, step: Step, error: BaseException) -> None:
        self.warnings.clear()
        self._accelerator = accelerator = devices.in_use()
        indices = accelerator.indices if accelerator else []
        counters = [(index, *accelerator.counters(index)) for index in indices if accelerator]
        alarm: Alarm | None = self.context.cache.get(ALARM)
        with objects.collector_paused(), internals.plain_tensors():
            scene = _Scene(error, (alarm and alarm.inputs) or (), self.warnings)
            census = scene.census
            called = self.context.cache.get(CALLED, ())
            numbers = census.modules.numbers
            self._found = scene.describe(alarm.recomputed if alarm else backward.Recomputed())
            self._found |= census.describe()
            self._found |= {
                "accelerator": accelerator and devices.device_kind(accelerator.name),
                "counters": {step.number: [(time.time_ns(), counters)]},
                "called": [numbers[key] for key in called if key in numbers] + scene.modules,
                "variables": list(census.name_modules(self.context.cache).items()),
                "room_bytes": self._room_bytes,
                "op": alarm.op if alarm else None,
                "holds_inputs": bool(alarm and alarm.inputs is not None),
            }
            self._columns = census.columns()
            census.stop()

    def is_out_of_memory(self, error: BaseException) -> bool:
        return shortages.is_shortage(error)

    def write(self, folder: Path, steps: list[Step]) -> dict[str, Any]:
        for name, numbers in self._columns.items():
            (folder / f"{name}.int64").write_bytes(numbers)
        return self._found

    def devices(self) -> list[dict[str, Any]]:
        accelerator = self._accelerator
        return list(map(accelerator.describe, accelerator.indices)) if accelerator else []


class _Scene:
    """It holds the job's tensors, so it must not outlive the look at them."""

    def __init__(self, error: BaseException, inputs: Sequence[Any], warnings: list[str]) -> None:
        """`inputs` are the failed op's, as far as they may have no name."""
        self._message, self._inputs, self._warnings = str(error), inputs, warnings
        self._saves = graphs.Saves()
        warnings += [] if self._saves.can_be_read else [_NO_GRAPH]
        tensors = objects.instances(torch.Tensor)
        roots = [*map(graphs.node_of, tensors), *objects.instances(graphs.PYTHON_NODE)]
        self._nodes = graphs.reachable(roots)
        # A tensor, a node, and whether that only saved it. Otherwise its op made it.
        self._made = [(tensor, graphs.maker_of(tensor), False) for tensor in tensors]
        for node in self._nodes:
            saved = self._saves.of(node)
            self._made += [(tensor, node, False) for tensor in saved.results]
            for tensor in saved.inputs:
                self._made += [(tensor, graphs.maker_of(tensor), False), (tensor, node, True)]
        # The saved tensors have Python objects now, through which a census finds them.
        self.census = Census(is_for_profiler=False)
        for tensor, *_ in self._made:
            self.census.look_at(tensor)

        self.phase: str | None = None
        # The numbers of the modules that were running, from the outermost.
        self.modules: list[int] = []
        self._line: tuple[str, int] | None = None
        self._backward: dict[str, Any] | None = None
        # PyTorch's own variables mostly pass on what the job's have a better name for.
        self._roots: list[Variable] = []
        self._pytorchs_roots: list[Variable] = []
        for frame, line in variables.frames_of(error):
            self._enter(frame, line)

    def describe(self, recomputed: backward.Recomputed) -> dict[str, Any]:
        place = {id(node): at for at, node in enumerate(self._nodes)}
        stops: list[backward.Stop] = []
        if self._backward is not None:
            attempt(lambda: stops.extend(self._find_stops()), _NO_STOP, self._warnings.append)
        return {
            "phase": self.phase,
            "module": self.modules[-1] if self.modules else None,
            "line": self._line,
            "next_number": graphs.next_number(),
            "nodes": [(graphs.number_of(n), n.name(), _leaves_of(n)) for n in self._nodes],
            "made": [
                (*_where(tensor), place[id(node)], only_saved)
                for tensor, node, only_saved in self._made
                if id(node) in place and storage_of(tensor) is not None
            ],
            "named": list(self._named()),
            "stops": [
                (
                    place[id(node)],
                    op,
                    [_described(one, place) for one in held + recomputed.gone(node, self._saves)],
                )
                for node, op, held in stops
                if id(node) in place
            ],
        }

    def _enter(self, frame: FrameType, line: int) -> None:
        code, own = frame.f_code, variables.of_frame(frame)
        if code is internals.MODULE_CALL:
            if not self.modules and self.phase in (None, "optimizer"):
                self.census.look_at((own["args"], own["kwargs"]), "input")
            if self.phase != "data":
                self.phase = "forward" if self._backward is None else "recompute"
            self.modules.append(self.census.modules.numbers[id(own["self"])])
        elif code in _RUN_BACKWARD:
            self.phase, self._backward, self.modules = "backward", own, []
        elif code is internals.OPTIMIZER_STEP:
            self.phase = "optimizer"
        elif code.co_name == "__next__" and code.co_filename.endswith("dataloader.py"):
            self.phase = "data"
        if tracer.is_users(code):
            self._line = code.co_filename, line
            self._roots += _roots(frame.f_globals, (None, None))
        roots = self._roots if tracer.is_users(code) else self._pytorchs_roots
        roots += _roots(own, self._origin())

    def _origin(self) -> tuple[str | None, int | None]:
        """The category and module of the innermost function's own tensors."""
        category = self.phase and _LOCAL.get(self.phase, "temporary")
        return category, self.modules[-1] if self.modules else None

    def _named(self) -> Iterator[tuple[str, int, str, str | None, int | None]]:
        """A device and an address, with a variable, category and module. The best comes first."""
        roots, numbers = list(self._roots), self.census.modules.numbers
        for module in self.census.modules.alive():
            roots += _roots(dict(variables.attributes(module)), (None, numbers[id(module)]))
        inputs = [Variable("the failed op's input", one, self._origin()) for one in self._inputs]
        for some in (roots, inputs, self._pytorchs_roots):
            for path, tensor, (category, module) in variables.reaching(
                torch.Tensor, some, torch.nn.Module
            ):
                if storage_of(tensor) is not None:
                    yield *_where(tensor), path, category, module

    def _find_stops(self) -> list[backward.Stop]:
        own = self._backward or {}
        running = graphs.running_node()
        # A graph that is retained shows no sign of which nodes have run.
        if running is None and own.get("retain_graph"):
            return []
        outputs = own.get("tensors", own.get("outputs", ()))
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        roots = [graphs.node_of(one) for one in outputs if isinstance(one, torch.Tensor)]
        if not all(graphs.shows_shapes(root) for root in roots if root):
            return []
        requested_bytes = shortages.requested_bytes(self._message)
        return backward.possible_stops(
            [*filter(None, roots)], self._saves, requested_bytes, running
        )


def _room_bytes(requested_bytes: int) -> int | None:
    """About how much the host would give now, which is what the failure has set free.

    The host has no counter to tell that. These tensors are never touched, so they take no RAM.
    """
    granted: list[torch.Tensor] = []
    with ignoring(RuntimeError, MemoryError), internals.plain_tensors():
        while len(granted) < _MOST_TRIAL_REQUESTS:
            granted.append(torch.empty(requested_bytes, dtype=torch.uint8, device="cpu"))
    count = len(granted)
    granted.clear()
    return None if count == _MOST_TRIAL_REQUESTS else count * requested_bytes + requested_bytes // 2


def _roots(named: dict[str, Any], origin: Any) -> list[Variable]:
    return [Variable(name, value, origin) for name, value in list(named.items())]


def _where(tensor: torch.Tensor) -> tuple[str, int]:
    device = devices.device_name(tensor.device.type, tensor.device.index)
    return device, tensor.untyped_storage().data_ptr()


def _leaves_of(node: Node) -> list[int]:
    """The addresses of the parameters that the node's op was given."""
    leaves = (graphs.leaf_of(taker) for taker, _ in graphs.edges(node))
    storages = (storage_of(leaf) for leaf in leaves if isinstance(leaf, torch.nn.Parameter))
    return [storage.data_ptr() for storage in storages if storage is not None]


def _described(dropped: backward.Dropped, place: dict[int, int]) -> list[Any]:
    size_bytes, dtype, shape, device, maker, is_gradient = dropped
    where = devices.device_name(device.type, device.index)
    return [where, size_bytes, str(dtype), shape, place.get(id(maker)), is_gradient]
