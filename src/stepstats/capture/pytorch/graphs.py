"""Reading autograd's graph, most of which is private. Nothing here changes it, or unpacks a saved
tensor through a hook, which could run a checkpoint again."""

import functools
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from .. import objects
from ..faults import ignoring, reraise_the_jobs
from ..patches import Patches
from ..tracebacks import skip_our_frames
from . import internals

Node = Any
OnOp = Callable[[str, list[torch.Tensor]], None]
# A node that the job wrote in Python. It can be held with no tensor that leads to it.
PYTHON_NODE: type = torch.autograd.function.BackwardCFunction

_RAW = "_raw_saved_"
_RAW_RESULTS = (f"{_RAW}result", f"{_RAW}output")
_GENERATED = re.compile(r"\w+Backward\d+")


class Saved(NamedTuple):
    # What its op was given, and what that gave.
    inputs: list[torch.Tensor]
    results: list[torch.Tensor]
    # What stands for tensors that a checkpoint does not have at the moment.
    holders: list[Any]
    # Whether the node has run, which lets go of what it saved.
    was_released: bool = False
    # Whether it has anything left. A hook may have packed that into something else.
    is_kept: bool = False
    # Whether `run_on_shapes` is safe: it is PyTorch's own, and no hook would have to unpack.
    can_run: bool = False


class Taken(NamedTuple):
    """A gradient that a node takes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def reachable(roots: Iterable[Node]) -> list[Node]:
    """The nodes that stand for ops, in the order in which those ran."""
    # A node's Python object lives only while it is held, and its id with it.
    found, pending = {}, [root for root in roots if root is not None]
    while pending:
        if id(node := pending.pop()) not in found:
            found[id(node)] = node
            pending += (following for following, _ in edges(node) if following is not None)
    numbered = (node for node in found.values() if leaf_of(node) is None and _is_attached(node))
    return sorted(numbered, key=number_of)


def edges(node: Node) -> tuple[tuple[Node | None, int], ...]:
    """For each gradient that the node gives, the node that takes it, and in which place."""
    try:
        return tuple(node.next_functions)
    except RuntimeError as error:  # A Python node can outlive its place in the graph.
        reraise_the_jobs(error)
        return ()


def leaf_of(node: Node) -> torch.Tensor | None:
    """The tensor whose `.grad` this node fills, if it is such a node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def number_of(node: Node) -> int:
    """The profiler gives the same number to the op that made the node."""
    return int(node._sequence_nr())


def next_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def maker_of(tensor: torch.Tensor) -> Node | None:
    """The node of the op that allocated it. Asking a view for its own could make a new node."""
    with ignoring(RuntimeError):
        return (tensor if tensor._base is None else tensor._base).grad_fn
    return None


def node_of(tensor: torch.Tensor) -> Node | None:
    with ignoring(RuntimeError):
        return tensor.grad_fn
    return None


def shows_shapes(node: Node) -> bool:
    """Whether this version of PyTorch has what `taken_by` needs."""
    return hasattr(node, "_input_metadata")


def taken_by(node: Node, place: int) -> Taken:
    described = node._input_metadata[place]
    return Taken(tuple(described.shape), described.dtype, described.device)


def run_on_shapes(node: Node, gradient: torch.Tensor, on_op: OnOp) -> tuple[Any, ...]:
    """What the node would give for a gradient on the meta device. It allocates nothing, calls no
    hook, and keeps what it saved. `on_op` is told of each op's new tensors."""
    with torch._C._AutoDispatchBelowAutograd(), _OnShapes(on_op):
        return _several(node(gradient))


class _OnShapes(TorchDispatchMode):
    def __init__(self, on_op: OnOp) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_op = on_op

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_without_memory, (args, kwargs or {}))
        results = op(*args, **kwargs)
        given = {id(one.untyped_storage()) for one in _tensors_in((args, kwargs))}
        new = [one for one in _tensors_in(results) if id(one.untyped_storage()) not in given]
        self._on_op(op._schema.name, new)
        return results


def _without_memory(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_meta:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Saves:
    """What nodes have saved for the backward pass."""

    def __init__(self) -> None:
        # Old versions show a saved tensor only by unpacking it.
        self._is_open = hasattr(torch._C._autograd.SavedTensor, "data")
        checkpoints = objects.instances(kind) if (kind := _checkpoint_class()) else []
        self.can_be_read = self._is_open or not checkpoints
        # By its handle, each tensor that a checkpoint has made again and no node has taken yet.
        self.recomputed = {
            handle: tensor
            for one in checkpoints
            for by_handle in getattr(one, "recomputed", {}).values()
            for handle, tensor in by_handle.items()
        }

    def of(self, node: Node) -> Saved:
        kind: Any = type(node)
        names, saved = _saved_names(kind), Saved([], [], [])
        is_kept, can_run = False, bool(_GENERATED.fullmatch(type(node).__name__))
        for name in names if self.can_be_read else ():
            try:
                found, is_packed = self._contents(node, name)
            except RuntimeError as error:
                reraise_the_jobs(error)
                if "freed" in str(error):
                    return Saved([], [], [], was_released=True)
                found, is_packed = [None], True
            is_kept, can_run = is_kept or bool(found), can_run and not is_packed
            tensors = saved.results if name.startswith(_RAW_RESULTS) else saved.inputs
            tensors += (value for value in found if isinstance(value, torch.Tensor))
            saved.holders.extend(filter(_is_holder, found))
        can_run &= not isinstance(node, PYTHON_NODE) and (self.can_be_read or not names)
        return saved._replace(is_kept=is_kept, can_run=can_run)

    def _contents(self, node: Node, name: str) -> tuple[list[Any], bool]:
        """With whether a hook has packed any of them."""
        raws = _several(getattr(node, name)) if self._is_open else ()
        if kept := [raw for raw in raws if raw.unpack_hook or raw.data is not None]:
            return [self._behind(raw.data) for raw in kept], any(raw.unpack_hook for raw in kept)
        # With nothing there, only unpacking tells whether there once was.
        is_python = isinstance(node, PYTHON_NODE)
        unpacked = getattr(node, "saved_tensors" if is_python else name.removeprefix("_raw"))
        return [value for value in _several(unpacked) if value is not None], False

    def _behind(self, packed: Any) -> Any:
        """A checkpoint packs a tensor into a holder of handles."""
        handles = packed.handles.values() if _is_holder(packed) else ()
        return next((self.recomputed[one] for one in handles if one in self.recomputed), packed)


def watch_recomputing(patches: Patches, note: Callable[[Any, Any], None]) -> None:
    """Give `note` each tensor that a checkpoint makes again, after its holder. That happens on
    whichever thread runs the backward pass."""
    name = "check_recomputed_tensors_match"
    if (original := getattr(_checkpoint_class(), name, None)) is None:
        return

    @internals.never_compiled
    @functools.wraps(original)
    def note_and_check(checkpoint: Any, turn: Any) -> Any:
        with ignoring(Exception), internals.plain_tensors():
            for holder in (reference() for reference in checkpoint.weak_holders):
                if holder and (handle := holder.handles.get(turn)):
                    note(holder, checkpoint.recomputed[turn].get(handle))
        try:
            return original(checkpoint, turn)
        except BaseException as error:
            skip_our_frames(error)
            raise

    patches.replace(_checkpoint_class(), name, note_and_check)


def _checkpoint_class() -> type | None:
    return getattr(sys.modules.get("torch.utils.checkpoint"), "_CheckpointFrame", None)


def _is_holder(packed: Any) -> bool:
    return type(packed).__name__ == "_Holder"


def _several(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_attached(node: Node) -> bool:
    return not isinstance(node, PYTHON_NODE) or bool(edges(node))


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_RAW)]
