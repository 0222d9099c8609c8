"""The graphs of the torch.compile regions that ran in a step.

Dynamo and Inductor both keep their graph as straight-line Python.
"""

import ast
from typing import Any

import polars as pl

from stepstats.dialects.pytorch.ops import compiled_graph, compiled_region
from stepstats.messages import GraphDef, RunMetadata
from stepstats.trace import intervals


def function_graphs(
    ops: pl.DataFrame, before: dict[str, str], after: dict[str, str]
) -> list[RunMetadata.FunctionGraphs]:
    """Per region, Dynamo's graph, and Inductor's forward and backward graphs after its passes.

    `before` has the source of Dynamo's by region, and `after` that of Inductor's by cache key.
    """
    region = ops.select(compiled_region).to_series()
    if region.is_null().all():
        return []
    # A backward graph runs outside its region, but its forward op ran inside.
    region = intervals.inherit(ops["parent"], region)
    region = intervals.inherit(ops["parent"], region.fill_null(region.gather(ops["forward"])))
    calls = ops.select(region=region, key=compiled_graph).drop_nulls("region")
    results = []
    for name, keys in (
        calls.group_by("region", maintain_order=True)
        .agg(pl.col("key").drop_nulls().unique(maintain_order=True))
        .iter_rows()
    ):
        graphs = RunMetadata.FunctionGraphs()
        _add_nodes(graphs.pre_optimization_graph, before.get(name), "")
        for number, key in enumerate(keys):
            _add_nodes(graphs.post_optimization_graph, after.get(key), "gradients/" * number)
        if graphs.ByteSize():
            results.append(graphs)
    return results


def _add_nodes(graph: GraphDef, source: str | None, scope: str) -> None:
    functions = (n for n in ast.walk(ast.parse(source or "")) if isinstance(n, ast.FunctionDef))
    if (function := next(functions, None)) is None:
        return
    names: dict[str, str] = {}

    def add(variable: str, op: str, expression: ast.AST | None = None) -> None:
        used = [n.id for n in ast.walk(expression or ast.Pass()) if isinstance(n, ast.Name)]
        inputs = [names[name] for name in used if name in names]
        # A GraphDef's names cannot begin with an underscore.
        names[variable] = scope + ("." if variable[0] == "_" else "") + variable
        graph.node.add(name=names[variable], op=op, input=inputs)

    for argument in function.args.args[1:]:
        add(argument.arg, "_Arg")
    for statement in function.body:
        match statement:
            case ast.Assign(value=ast.Constant(value=None)):
                pass  # FX lets go of a value after its last use.
            case ast.Assign(targets=[ast.Name(id=variable)], value=value):
                add(variable, _op(value, names), value)
            case ast.AnnAssign(target=ast.Name(id=variable), value=ast.expr() as value):
                add(variable, _op(value, names), value)
            case ast.Return(value=value):
                add("return", "_Retval", value)


def _op(expression: Any, variables: dict[str, str]) -> str:
    match expression:
        case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr=method)) if (
            owner in variables
        ):
            return method
        case ast.Call(func=function):
            return ast.unparse(function).removeprefix("torch.ops.")
        case ast.BinOp(op=operator) | ast.UnaryOp(op=operator):
            return type(operator).__name__
    return {"Name": "Identity", "Subscript": "getitem"}.get(
        type(expression).__name__, type(expression).__name__
    )
