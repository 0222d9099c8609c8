"""What the script calls each array that it passes to a compiled function, and what kind it is."""

import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax

from .. import frames, keras_slots
from ..faults import OUR_FOLDER, ignoring
from ..window import Call
from . import internals, modules
from .observed import OTHER_STATE, Named

_OPTIMIZER_STATE, _PARAMETER = "optimizer state", "parameter"
# By the name of a class of variables in NNX.
_NNX_KINDS = {
    "OptState": _OPTIMIZER_STATE,
    "Param": _PARAMETER,
    "BatchStat": _PARAMETER,
    "Cache": "cache",
}
_LIBRARY_FILE = re.compile(r"[/\\](flax[/\\]nnx|equinox)[/\\]")
# What Keras passes as the state of a step, in order. A test step lacks the optimizer's.
_KERAS_STATE = ("trainable_variables", "non_trainable_variables", "optimizer", "metrics_variables")


def names(call: Call, leaves: list[Any]) -> list[Named | None]:
    """For each of the call's `leaves`."""
    by_id = dict(_of_keras(call))
    for label, value in _bound(_as_the_script_made_it(call)):
        for leaf, named in _walk(value, Named(label), None):
            by_id.setdefault(id(leaf), named)
    found = [by_id.get(id(leaf)) for leaf in leaves]
    # An optimizer keeps its state in trees of the same shape as the model.
    parameters = (each for each in found if each and each.category == _PARAMETER)
    owners = {_keys(each.label)[1:]: each.module for each in parameters}

    def with_owner(named: Named) -> Named:
        keys = _keys(named.label)
        known = (owners[keys[at:]] for at in range(len(keys)) if keys[at:] in owners)
        return named._replace(module=next(known, named.module))

    return [with_owner(n) if n and n.category == _OPTIMIZER_STATE else n for n in found]


def _keys(label: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", label))


def _as_the_script_made_it(call: Call) -> Call:
    """NNX and Equinox flatten their arguments before JAX sees them. Their frames have the trees."""
    for frame in frames.stack():
        file = frame.f_code.co_filename
        if file.startswith(OUR_FOLDER):
            continue
        if not _LIBRARY_FILE.search(file):
            break
        values = frame.f_locals
        if isinstance(values.get("args"), tuple):
            target = values.get("self", call.target)
            call = Call(target, values["args"], values.get("kwargs", {}))
        del values
        frames.drop_copy_of_variables(frame)
    return call


def _bound(call: Call) -> list[tuple[str, Any]]:
    with ignoring(TypeError, ValueError):
        return list(
            inspect.signature(call.target).bind(*call.args, **call.kwargs).arguments.items()
        )
    return [("args", call.args), *call.kwargs.items()]


def _walk(node: Any, named: Named, inside: str | None) -> Iterator[tuple[Any, Named]]:
    """`inside` is the path from the outermost module above, or None if there is none."""
    if named.category != _OPTIMIZER_STATE:
        named = named._replace(category=_category(node) or named.category)
    if isinstance(node, modules.base_classes()):
        inside = inside or ""
        named = named._replace(module=inside.lstrip("/") or None)
    if _is_nnx_variable(node):
        yield from ((leaf, named) for leaf in jax.tree_util.tree_leaves(node))
        return
    children, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda x: x is not node)
    for path, child in children:
        if not path:
            is_weight = named.category != _PARAMETER or internals.is_floating(child)
            yield child, named if is_weight else named._replace(category=None)
            continue
        key = jax.tree_util.keystr(path)
        below = None if inside is None else "/".join([inside, *_keys(key)])
        yield from _walk(child, named._replace(label=named.label + key), below)


def _is_nnx_variable(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _category(node: Any) -> str | None:
    if _is_nnx_variable(node):
        kinds = (_NNX_KINDS.get(kind.__name__) for kind in type(node).__mro__)
        return next(filter(None, kinds), OTHER_STATE)
    if modules.library_of(type(node)) == "optax":
        return _OPTIMIZER_STATE
    is_equinox = isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))
    return _PARAMETER if is_equinox else None


def _of_keras(call: Call) -> Iterator[tuple[int, Named]]:
    """Keras passes bare lists of values, in the order of the model's variables."""
    model = internals.keras_model(call.target)
    if model is None or not call.args or not isinstance(call.args[0], tuple):
        return
    state = call.args[0]
    parts = _KERAS_STATE if len(state) == 4 else [*_KERAS_STATE[:2], _KERAS_STATE[3]]
    layers: dict[str, str | None] = {}
    for part, values in zip(parts, state, strict=False):
        variables = model.optimizer.variables if part == "optimizer" else getattr(model, part)
        for variable, value in zip(variables, values, strict=False):
            layer = variable.path.removeprefix(f"{model.name}/").rpartition("/")[0] or None
            if part == "optimizer":
                owner = layers.get(keras_slots.owner(variable.name, layers) or "")
                yield id(value), Named(variable.path, _OPTIMIZER_STATE, owner)
            elif part != "metrics_variables" and internals.is_floating(value):
                layers[keras_slots.flat_name(variable.path)] = layer
                yield id(value), Named(variable.path, _PARAMETER, layer)
            else:
                yield id(value), Named(variable.path, OTHER_STATE)
