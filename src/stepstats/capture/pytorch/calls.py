"""Outermost module calls, and which of them make one iteration of a loop that has no optimizer."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Any

import torch

from .. import places
from . import internals

BOUNDARY = "one iteration of the loop that calls the model"
_ID_TYPES = (torch.int64, torch.int32)


class ModelCall:
    """It keeps neither the module nor its arguments alive."""

    def __init__(self, module: torch.nn.Module, caller: FrameType | None) -> None:
        self.module = weakref.ref(module)
        self.module_id = id(module)
        self.place = places.of(caller)
        self.has_gradients = torch.is_grad_enabled()
        self.is_training = bool(vars(module).get("training"))
        # The batch size and length of the tokens that it was given, if it was given any.
        self.tokens: tuple[int, int] | None = None
        self.decodes = False

    def look_at(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        embedded: Any = kwargs.get("inputs_embeds")
        given = args[:1]
        if kwargs:
            named = kwargs.get("decoder_input_ids"), kwargs.get("input_ids"), embedded
            given = [*named, *(given or list(kwargs.values())[:1])]
        with internals.plain_tensors():
            for value in given:
                if issubclass(type(value), torch.Tensor) and not value.is_nested:
                    are_ids = value.dtype in _ID_TYPES and value.ndim == 2
                    if are_ids or (value is embedded and value.ndim == 3):
                        self.tokens = tuple(value.shape)[:2]
                        return


class Relation(Enum):
    """Of a call, to the iteration that is running."""

    WITHIN = auto()
    NEXT = auto()
    # The program has left that iteration's loop.
    ELSEWHERE = auto()


class Iteration:
    """It lasts until one of its calls comes round again."""

    def __init__(self, first: ModelCall) -> None:
        self.calls = [first]
        self._loop = next(iter(places.loops(first.place)), None)
        self._modules = {first.module_id}
        self._by_place = {first.place: [first]}

    def has_in_loop(self, call: ModelCall) -> bool:
        return self._loop is not None and self._loop.has(call.place)

    def is_repeated_by(self, call: ModelCall) -> bool:
        """Whether it had only one call, which has now come round in its loop."""
        last = self.calls[-1]
        is_same = last.module is call.module and last.place is call.place
        return is_same and self._loop is not None and len(self.calls) == 1

    def take(self, call: ModelCall) -> Relation:
        """A call that is within it becomes part of it."""
        if not self.has_in_loop(call) and (self._loop or call.module_id in self._modules):
            return Relation.ELSEWHERE
        # A module that is made anew in each iteration comes round as well.
        earlier = self._by_place.setdefault(call.place, [])
        if any(one.module() is None or one.module_id == call.module_id for one in earlier):
            return Relation.NEXT
        earlier.append(call)
        self.calls.append(call)
        self._modules.add(call.module_id)
        return Relation.WITHIN


def is_model(module: torch.nn.Module) -> bool:
    """Whether it has weights, which a loss, a metric or a transform of the data does not."""
    pending, seen = [module], {id(module)}
    while pending:
        children, tensors = internals.module_parts(pending.pop())
        if tensors:
            return not isinstance(module, internals.LOSS)
        pending += [child for child in children.values() if id(child) not in seen]
        seen.update(map(id, children.values()))
    return False


def is_outermost(caller: FrameType | None) -> bool:
    """False inside another module, and wherever an op is open, which a profiler must outlast."""
    while caller:
        if _encloses_calls(caller.f_code):
            return False
        caller = caller.f_back
    return True


@functools.lru_cache(places.MOST_CACHED)
def is_outermost_at(place: places.Place) -> bool:
    return not any(map(_encloses_calls, places.codes(place)))


def _encloses_calls(code: CodeType) -> bool:
    if code is internals.MODULE_CALL or code is internals.FUNCTION_APPLY:
        return True
    return internals.enters_compiled_code(code) or internals.is_compiler(code)
