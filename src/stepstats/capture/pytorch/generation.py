"""Telling the prefill and decode calls of a text generator, and finding its cache."""

import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import places
from . import internals
from .calls import ModelCall

BOUNDARY = "one token, from a call of the model to the next"

_CACHE_NAME = re.compile(
    r"(^|_)(k|v|kv|keys?|values?)_?caches?$|^_?caches?(_(k|v|kv|keys?|values?|params))?$"
    r"|^past(_|$)|^presents?$|^_?kvs?$",
    re.IGNORECASE,
)
_MAX_DEPTH = 10


def kind_of(call: ModelCall, previous: ModelCall | None, kwargs: Mapping[str, Any]) -> str | None:
    """`decode` or `prefill` where the call shows it. `previous` is the module's call before.

    A prefill that is given no cache shows only afterwards, when a decode call follows it.
    """
    if call.tokens is None or (call.has_gradients and call.is_training):
        return None
    batch, length = call.tokens
    caches = _named_as_caches(kwargs) if kwargs else ()
    if caches and any(cache is not None and not isinstance(cache, bool) for cache in caches):
        is_filled = any(True for _ in _tensors_below(caches))
        return "decode" if length == 1 and is_filled else "prefill"
    if previous is None or previous.tokens is None or previous.tokens[0] != batch:
        return None
    # Without a cache, a generator runs the whole text again, one token longer.
    if length == previous.tokens[1] + 1 and places.is_in_function(call.place, "generate"):
        return "decode"
    return "decode" if length == 1 and (previous.tokens[1] > 1 or previous.decodes) else None


class Caches:
    """Keys and values are passed in and out of the model, or kept in its modules."""

    def __init__(self) -> None:
        # By model, the modules that have an attribute which is named as a cache is.
        self._keepers: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = (
            weakref.WeakKeyDictionary()
        )

    def in_call(
        self, model: torch.nn.Module, values: Sequence[Any], named: Mapping[str, Any]
    ) -> list[torch.Tensor]:
        """`values` and `named` are a call's arguments, or its results."""
        if model not in self._keepers:
            below = torch.nn.Module.modules(model)
            self._keepers[model] = [
                weakref.ref(one) for one in below if _named_as_caches(_attributes(one))
            ]
        # A bare tensor among the arguments is the input, and among the results the logits.
        found = [value for value in values if not issubclass(type(value), torch.Tensor)]
        found += _named_as_caches(named)
        for keeper in filter(None, (reference() for reference in self._keepers[model])):
            found += _named_as_caches(_attributes(keeper))
        return list(_tensors_below(found))


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    children, tensors = internals.module_parts(module)
    return vars(module) | children | tensors


def _named_as_caches(named: Mapping[str, Any]) -> list[Any]:
    return [value for name, value in named.items() if _CACHE_NAME.search(str(name))]


def _tensors_below(value: Any, depth: int = _MAX_DEPTH) -> Iterator[torch.Tensor]:
    """Those that can hold keys or values, in containers and in objects that are named as caches."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        with internals.plain_tensors():
            is_cache = value.ndim >= 3 and value.dtype is not torch.bool and value.numel() > 0
        if is_cache:
            yield value
    elif depth and issubclass(kind, dict | list | tuple):
        for item in value.values() if issubclass(kind, dict) else value:
            yield from _tensors_below(item, depth - 1)
    elif depth and any("Cache" in base.__name__ for base in kind.__mro__):
        yield from _tensors_below(list(getattr(value, "__dict__", {}).values()), depth - 1)
