"""Modules and phases from the scope that JAX gives an instruction."""

import re

import polars as pl

# Scopes that JAX adds among the user's own, and the formula that names an einsum.
_JAX_ADDED = re.compile(
    r"(?<![^/])(while/(body|cond)|cond/branch_\d+_fun|closed_call|checkpoint|rematted_computation"
    r"|shard_map|custom_(jvp|vjp)_call|[^/]*->[^/]*)(?![^/])"
)


def jax_module(op_name: str) -> str | None:
    """'layer2/mlp' for 'jit(step)/transpose(jvp(layer2))/mlp/dot_general'."""
    path = re.sub(r"p?jit\([^()]*\)", "", op_name.split(";")[0].rpartition("/")[0])
    # The backward pass of a checkpoint repeats its scopes.
    path = re.sub(r"transpose\(.*/(?=jvp\()", "", path)
    path = _JAX_ADDED.sub("", re.sub(r"\w+\(|\)", "", path))
    return "/".join(filter(None, path.split("/"))) or None


def is_from_jax(scope: pl.Expr) -> pl.Expr:
    """JAX's scopes begin with a call, such as "jit(step)". TensorFlow's have no brackets."""
    return scope.str.contains("(", literal=True)


def is_gradient(scope: str) -> bool:
    """JAX makes the backward pass by transposing the forward one's derivative."""
    return "transpose(" in scope


def is_differentiated(scope: pl.Expr) -> pl.Expr:
    return scope.str.contains("jvp(", literal=True)


def jax_phase(scope: str) -> str:
    if is_gradient(scope):
        return "backward"
    return "optimizer" if "/optimizer/" in scope else "forward"


def argument_category(label: str) -> str:
    """JAX does not know what an argument is for, so this goes by the usual names."""
    if re.search(r"(?<![a-z])(opt|optimi[sz]er)(?![a-z])", label):
        return "optimizer state"
    return "parameter" if re.search("param|weight", label) else "input"
