"""Modules and phases from the scope that JAX gives an instruction."""

import re
from collections import Counter
from collections.abc import Collection

import polars as pl

from stepstats.capture.jax.observed import MODEL_MARK

# Scopes that JAX adds among the user's own, and the formula that names an einsum.
_JAX_ADDED = re.compile(
    r"(?<![^/])(while/(body|cond)|cond/branch_\d+_fun|closed_call|checkpoint|rematted_computation"
    r"|shard_map|custom_(jvp|vjp)_call|[^/]*->[^/]*)(?![^/])"
)
_MODEL = re.compile(rf"(?<![^/]){MODEL_MARK}([^/]*)(/?)")
# Equinox names a scope after each module's class. After the module's own name, it adds nothing.
_EQUINOX_CLASS = re.compile(r"/eqx\.nn\.\w+")


def jax_module(op_name: str) -> str | None:
    """'layer2/mlp' for 'jit(step)/transpose(jvp(layer2))/mlp/dot_general'."""
    # Inside its random number generator, JAX repeats the name of the outermost function.
    path = re.sub(r"jit\(_?threefry.*", "", op_name.split(";")[0].rpartition("/")[0])
    path = re.sub(r"p?jit\([^()]*\)", "", path)
    # The backward pass of a checkpoint repeats its scopes.
    path = re.sub(r"transpose\(.*/(?=jvp\()", "", path)
    path = _JAX_ADDED.sub("", re.sub(r"\w+\(|\)", "", path))
    path = "/".join(filter(None, path.split("/")))
    return (_EQUINOX_CLASS.sub("", path) if MODEL_MARK in path else path) or None


def without_marks(modules: Collection[str]) -> dict[str, str]:
    """The names to show for scopes such as '~Net~model/up', which capture gives to modules.

    As in PyTorch, the parts of a lone model go by their own names. With several models, each name
    begins with the model's class, or with its variable where two have one class.
    """
    # A model with no parts, such as a loss, does not count as a second one.
    models = {found[1] for name in modules if (found := _MODEL.search(name)) and found[2]}
    classes = Counter(model.partition(MODEL_MARK)[0] for model in models)

    def shown(found: re.Match[str]) -> str:
        kind, _, variable = found[1].partition(MODEL_MARK)
        if models == {found[1]}:
            return "" if found[2] else f"{kind} (self)"
        return (variable if classes[kind] > 1 and variable else kind) + found[2]

    return {name: _MODEL.sub(shown, name) for name in modules}


def is_from_jax(scope: pl.Expr) -> pl.Expr:
    """JAX's scopes begin with a call, such as "jit(step)". TensorFlow's have no brackets."""
    return scope.str.contains("(", literal=True)


def is_gradient(scope: str) -> bool:
    """JAX makes the backward pass by transposing the forward one's derivative."""
    return "transpose(" in scope


def is_recomputed(scope: str) -> bool:
    return "rematted_computation" in scope


def is_differentiated(scope: pl.Expr) -> pl.Expr:
    return scope.str.contains("jvp(", literal=True)


def jax_phase(scope: str) -> str:
    if is_gradient(scope):
        return "recompute" if is_recomputed(scope) else "backward"
    return "optimizer" if "/optimizer/" in scope else "forward"


def argument_category(label: str) -> str:
    """JAX does not know what an argument is for, so this goes by the usual names."""
    if re.match(r"(batch|data|inputs?)\b", label):
        return "input"
    if re.search(r"(?<![a-z])(opt|optimi[sz]er)(?![a-z])", label):
        return "optimizer state"
    if re.match(r"\w*grad(s|ients?)?\b", label):
        return "gradient"
    is_weight = re.search("param|batch_stats|(?<!sample_)(?<!class_)(?<!loss_)weight", label)
    return "parameter" if is_weight else "input"
