"""How far a backward pass got before it failed, and the gradients that it was passing on.

Autograd drops those before Python hears of the error. But it runs its nodes newest first, and each
lets go of what it saved. So the graph shows roughly where it stopped. The pass is followed up to
there with tensors that have shapes and no memory, until it makes a request of the size that failed.
"""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..faults import reraise_the_jobs
from . import graphs
from .census import storage_of
from .graphs import Node, Saves

# Allocators round a request, and their messages round it again.
_SIZE_TOLERANCE, _BLOCK_BYTES = 0.01, 512


class Dropped(NamedTuple):
    """A tensor that only the backward pass held."""

    size_bytes: int
    dtype: torch.dtype
    shape: list[int]
    device: torch.device
    # The node that made a gradient, or that had saved anything else.
    maker: Node
    is_gradient: bool = True


class Stop(NamedTuple):
    """A request at which the pass may have failed."""

    node: Node
    op: str | None
    dropped: list[Dropped]

    @property
    def held_bytes(self) -> int:
        return sum(one.size_bytes for one in self.dropped)


class Recomputed:
    """What checkpoints have made again. One keeps nothing that it has handed to a node, so those
    tensors go with the node's failure."""

    def __init__(self) -> None:
        # By what a node has saved in a tensor's place.
        self._by_holder: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = (
            weakref.WeakKeyDictionary()
        )

    def note(self, holder: Any, tensor: Any) -> None:
        if type(tensor) is torch.Tensor and (storage := storage_of(tensor)) is not None:
            described = storage.nbytes(), tensor.dtype, list(tensor.shape), tensor.device
            self._by_holder[holder] = weakref.ref(storage), *described

    def gone(self, node: Node, saves: Saves) -> list[Dropped]:
        own = filter(None, map(self._by_holder.get, saves.of(node).holders))
        # Python gives all who ask for a weak reference to one storage the same one.
        distinct = {id(row[0]): row for row in own}.values()
        return [
            Dropped(size_bytes, dtype, shape, device, node, is_gradient=False)
            for storage, size_bytes, dtype, shape, device in distinct
            if storage() is None
        ]


def possible_stops(
    roots: list[Node], saves: Saves, requested_bytes: int | None, running: Node | None
) -> list[Stop]:
    """In the order of the pass, and so each with more held than the one before.

    `running` is the node that failed, if that is known.
    """
    order = graphs.reachable(roots)[::-1]
    saved = [saves.of(node) for node in order]
    # Between these two are nodes that save nothing, and so show no sign of having run.
    ran = max((at for at, one in enumerate(saved) if one.was_released), default=-1)
    waits = next((at for at in range(ran + 1, len(order)) if saved[at].is_kept), len(order))
    if running is not None and running in order:
        waits = order.index(running)
        ran = waits - 1
    flow = _Flow(order, roots, requested_bytes)
    for at, node in enumerate(order[: waits + 1]):
        flow.is_in_doubt = at > ran
        before = Stop(node, None, flow.held()) if at == waits else None
        given = flow.run(node, can_run=saved[at].can_run and node is not running)
        if before:
            return flow.stops or [before]
        flow.is_in_doubt = at >= ran
        flow.pass_on(node, given)
    return flow.stops


class _Flow:
    def __init__(self, order: list[Node], roots: list[Node], requested_bytes: int | None) -> None:
        self.stops: list[Stop] = []
        # Whether the pass may have failed in what is being followed now.
        self.is_in_doubt = False
        self._requested_bytes, self._most_bytes = requested_bytes, 0
        self._alive: weakref.WeakKeyDictionary[Any, Dropped] = weakref.WeakKeyDictionary()
        self._givers = Counter(taker for node in order for taker, _ in _takers(node))
        # By the node that is to take it, and its place there. A loss is given a gradient of one.
        self._waiting = {root: {0: self._new(root, root, 0)} for root in roots}

    def held(self) -> list[Dropped]:
        return list(self._alive.values())

    def run(self, node: Node, *, can_run: bool) -> list[torch.Tensor]:
        """What the node gives, for each of `_takers`."""
        taken = self._waiting.pop(node, {})
        results = self._on_shapes(node, taken[0]) if can_run and list(taken) == [0] else ()
        given: list[Any] = []
        for at, (taker, place) in enumerate(graphs.edges(node)):
            if taker is not None:
                result = results[at] if at < len(results) else None
                # Autograd sums a gradient down to the shape of an input that was broadcast.
                fits = result is not None and result.shape == graphs.taken_by(taker, place).shape
                given.append(result if fits else self._new(node, taker, place))
        return given

    def pass_on(self, node: Node, given: list[torch.Tensor]) -> None:
        for taker, place in _takers(node):
            taken, gradient = self._waiting.setdefault(taker, {}), given.pop(0)
            if place not in taken:
                taken[place] = gradient
            elif not self._can_add_to(taken[place]):
                taken[place] = self._new(node, taker, place)
            self._givers[taker] -= 1
            # It goes into `.grad` as soon as it is complete.
            if not self._givers[taker] and graphs.leaf_of(taker) is not None:
                self._alive.pop(self._waiting.pop(taker)[place].untyped_storage(), None)

    def _can_add_to(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        waiting = (one for taken in self._waiting.values() for one in taken.values())
        is_shared = sum(one.untyped_storage() is storage for one in waiting) > 1
        return not is_shared and storage.nbytes() == tensor.nbytes

    def _on_shapes(self, node: Node, taken: torch.Tensor) -> tuple[Any, ...]:
        device = graphs.taken_by(node, 0).device
        try:
            return graphs.run_on_shapes(
                node, taken, lambda op, new: self._note(node, op, new, device)
            )
        except Exception as error:  # Some ops need values.
            reraise_the_jobs(error)
            return ()

    def _new(self, maker: Node, taker: Node, place: int) -> torch.Tensor:
        shape, dtype, device = graphs.taken_by(taker, place)
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._note(maker, None, [tensor], device)
        return tensor

    def _note(
        self, node: Node, op: str | None, made: Iterable[torch.Tensor], device: torch.device
    ) -> None:
        for tensor in made:
            storage = tensor.untyped_storage()
            if self.is_in_doubt:
                stop = Stop(node, op, self.held())
                # A request cannot have failed if as much had just been granted.
                needed_bytes = stop.held_bytes + storage.nbytes()
                if needed_bytes > self._most_bytes and self._is_the_request(storage.nbytes()):
                    self.stops.append(stop)
                self._most_bytes = max(self._most_bytes, needed_bytes)
            shape = list(tensor.shape)
            self._alive[storage] = Dropped(storage.nbytes(), tensor.dtype, shape, device, node)

    def _is_the_request(self, size_bytes: int) -> bool:
        if (requested_bytes := self._requested_bytes) is None:
            return False
        tolerance_bytes = _SIZE_TOLERANCE * requested_bytes
        rounded_bytes = -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES
        return (
            abs(size_bytes - requested_bytes) <= tolerance_bytes or rounded_bytes == requested_bytes
        )


def _takers(node: Node) -> list[tuple[Node, int]]:
    return [(taker, place) for taker, place in graphs.edges(node) if taker is not None]
