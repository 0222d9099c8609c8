"""The tensors, modules and optimizers that exist, found through the garbage collector.

PyTorch's profiler knows nothing of what was allocated before it started, not even the frees.
"""

import gc
import time
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import polars as pl
import torch

from stepstats.formats.pytorch_memory import HELD_COLUMNS
from stepstats.recorders.pytorch import internals


class Sighting(NamedTuple):
    """A tensor seen at an address at some time, and what it was for."""

    time_ns: int
    device: str
    address: int
    shape: list[int]
    dtype: str
    category: str | None
    # For a parameter, its gradient or its state: the id() of the parameter.
    owner: int | None = None
    label: str | None = None


SIGHTING_COLUMNS = {
    "time_ns": pl.Int64(),
    "device": pl.String(),
    "address": pl.Int64(),
    "shape": pl.List(pl.Int64),
    "dtype": pl.String(),
    "category": pl.String(),
    "owner": pl.Int64(),
    "label": pl.String(),
}


class Census:
    """Holds no reference that would keep a tensor alive."""

    def __init__(self) -> None:
        profiler = torch.autograd.profiler.profile
        found = instances(torch.Tensor, torch.nn.Module, torch.optim.Optimizer, profiler)
        self._profilers = [weakref.ref(item) for item in found if isinstance(item, profiler)]
        modules = [item for item in found if isinstance(item, torch.nn.Module)]
        optimizers = [item for item in found if isinstance(item, torch.optim.Optimizer)]
        tensors = [item for item in found if isinstance(item, torch.Tensor)]
        self.modules = [weakref.ref(module) for module in modules]
        self.sightings: list[Sighting] = []
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]
        self._held: dict[tuple[str, int], tuple[int, str]] = {}
        self._freed_ns: dict[tuple[str, int], int] = {}
        self._watchers = []
        with torch._C.DisableTorchFunction():
            leaves = [tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad]
            self._leaves = [weakref.ref(leaf) for leaf in leaves]
            # A gradient has no Python object until someone asks for it.
            tensors += [leaf.grad for leaf in leaves if leaf.grad is not None]
            for tensor in tensors:
                if (storage := internals.storage_of(tensor)) is None:
                    continue
                key = (internals.device_name(storage.device), storage.data_ptr())
                if storage.nbytes() > self._held.get(key, (0,))[0]:
                    category = "input" if tensor.is_leaf else "activation"
                    self._held[key] = (storage.nbytes(), category)
                    self._watchers.append(
                        weakref.ref(storage, partial(_stamp, self._freed_ns, key))
                    )
        self.look_at_state()

    def profilers(self) -> list[torch.autograd.profiler.profile]:
        return _alive(self._profilers)

    def look_at(self, value: Any, category: str | None = None) -> None:
        """Note where the tensors in `value` are now."""
        for tensor in _tensors_in(value):
            self._sight(tensor, category)

    def look_at_gradients(self) -> None:
        with torch._C.DisableTorchFunction():
            for leaf in _alive(self._leaves):
                if leaf.is_leaf and leaf.grad is not None:
                    self._sight(leaf.grad, "gradient", leaf, "grad")

    def look_at_state(self) -> None:
        """Note where parameters, buffers, gradients and optimizer state are now."""
        for module in _alive(self.modules):
            for tensor in own_tensors(module).values():
                self._sight(tensor, "parameter", tensor)
        for optimizer in _alive(self._optimizers):
            for group in getattr(optimizer, "param_groups", ()):
                for parameter in group["params"]:
                    self._sight(parameter, "parameter", parameter)
                    for name, state in optimizer.state.get(parameter, {}).items():
                        for tensor in _tensors_in(state):
                            self._sight(tensor, "optimizer state", parameter, str(name))
        self.look_at_gradients()

    def meet(self, newcomer: torch.nn.Module | torch.optim.Optimizer) -> None:
        """Include a module or optimizer that may have been made during the step."""
        if isinstance(newcomer, torch.optim.Optimizer):
            if not any(known is newcomer for known in _alive(self._optimizers)):
                self._optimizers.append(weakref.ref(newcomer))
        elif not any(known is newcomer for known in _alive(self.modules)):
            self.modules += [weakref.ref(module) for module in newcomer.modules()]
            self._leaves += [weakref.ref(parameter) for parameter in newcomer.parameters()]

    def stop(self) -> None:
        self._watchers.clear()

    def held(self) -> pl.DataFrame:
        """What existed at the start: device, address, bytes, category and free_ns."""
        rows = [(*key, *held, self._freed_ns.get(key)) for key, held in self._held.items()]
        held = pl.DataFrame(rows, schema=HELD_COLUMNS, orient="row").sort("device", "address")
        # Tensors over one NumPy array or mapped file can lie inside each other.
        end = pl.col("address") + pl.col("bytes")
        return held.filter(end > end.cum_max().shift().over("device").fill_null(0))

    def _sight(
        self, tensor: Any, category: str | None, owner: Any = None, label: str | None = None
    ) -> None:
        if (storage := internals.storage_of(tensor)) is not None:
            with torch._C.DisableTorchFunction():
                shape = [] if tensor.is_nested else list(tensor.shape)
                dtype = internals.dtype_name(tensor.dtype)
            where = (time.time_ns(), internals.device_name(storage.device), storage.data_ptr())
            owner_id = None if owner is None else id(owner)
            self.sightings.append(Sighting(*where, shape, dtype, category, owner_id, label))


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A module's own parameters and buffers. It may be only half built."""
    named = {**vars(module).get("_parameters", {}), **vars(module).get("_buffers", {})}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


@internals.never_compiled
def _stamp(freed_ns: dict[tuple[str, int], int], key: tuple[str, int], _: object) -> None:
    freed_ns[key] = time.time_ns()


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    return [item for reference in references if (item := reference()) is not None]


def instances(*bases: type) -> list[Any]:
    # Matching on exact types stays in C, and never wakes a lazy proxy as isinstance would.
    types, pending = set(), list(bases)
    while pending:
        if (subclass := pending.pop()) not in types:
            types.add(subclass)
            pending += type.__subclasses__(subclass)
    everything = gc.get_objects()
    return list(compress(everything, map(types.__contains__, map(type, everything))))


def _tensors_in(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, dict | list | tuple) and len(value) < 1000:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth - 1)
