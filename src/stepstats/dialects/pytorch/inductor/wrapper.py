"""The Python that Inductor writes to run a graph: its calls in order, and their buffers."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_LIBRARY = re.compile(r"extern_kernels\.(?:bias_)?(\w+)|(?:torch\.ops\.)?(\w+)\.(\w+)(?:\.\w+)?")
_OUTSIDE_THE_GRAPH = ("torch.", "args.", "self.")
_ALIASES = ("reinterpret_tensor", "copy_if_misaligned")
_NUMBER = re.compile(r"buf(\d+)")


@dataclass(eq=False)
class Value:
    """What a buffer holds, until it is reused for something else."""

    # Its place among the wrapper's allocations, if it has one of those.
    allocation: int | None = None
    writers: list["Call"] = field(default_factory=list)
    # What the buffer held before, which a kernel that works in place reads.
    previous: "Value | None" = None


@dataclass(eq=False)
class Call:
    name: str
    # The profiler's name for it. It has no event for a kernel in C++, unless it is asked to.
    event: str | None
    # For a call of a library, its op. None for a kernel that Inductor wrote.
    op: str | None
    reads: list[Value]
    writes: list[Value]
    # Buffers are numbered in the order of the graph, though calls may run in another.
    number: int | None = None


class Wrapper:
    def __init__(self, source: str) -> None:
        self.calls: list[Call] = []
        self.inputs: list[Value] = []
        self.outputs: list[Value | None] = []
        # For each allocation, the values that it holds in turn.
        self.allocations: list[list[Value]] = []
        self._values: dict[str, Value] = {}
        self._lines = source.splitlines()
        module = ast.parse(source)
        self._kernels = dict(_kernels(module))
        functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
        if (function := next((one for one in functions if one.name == "call"), None)) is None:
            raise ValueError("the wrapper is not written in Python")
        self._follow(function.body)

    def _follow(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.With(body=body):
                    self._follow(body)
                case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Name(id="args")):
                    self.inputs = [Value() for _ in names]
                    self._values |= zip(map(ast.unparse, names), self.inputs, strict=True)
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self._assign(name, value, self._lines[statement.lineno - 1].endswith("# reuse"))
                case ast.Expr(value=ast.Call() as call):
                    self._call(call, None)
                case ast.Return(value=ast.Tuple(elts=results)):
                    self.outputs = [self._value(result) for result in results]

    def _assign(self, name: str, expression: ast.expr, is_reuse: bool) -> None:
        if value := self._value(expression):
            if is_reuse:
                value = Value(value.allocation, previous=value)
                if value.allocation is not None:
                    self.allocations[value.allocation].append(value)
            self._values[name] = value
        elif isinstance(expression, ast.Call):
            if ast.unparse(expression.func).startswith("empty_strided"):
                self._values[name] = Value(len(self.allocations))
                self.allocations.append([self._values[name]])
            else:
                self._call(expression, name)

    def _value(self, expression: ast.expr) -> Value | None:
        match expression:
            case ast.Name(id=name):
                return self._values.get(name)
            case ast.Subscript(value=whole):
                return self._value(whole)
            case ast.Call(func=ast.Name(id=function), args=[first, *_]) if function in _ALIASES:
                return self._value(first)
        return None

    def _call(self, call: ast.Call, result: str | None) -> None:
        function = ast.unparse(call.func)
        if (name := function.removesuffix(".run")) in self._kernels:
            made = self._kernel_call(name, function != name, call)
        elif (found := _LIBRARY.fullmatch(function)) and (
            function.startswith("torch.ops.") or not function.startswith(_OUTSIDE_THE_GRAPH)
        ):
            made = self._library_call(found[2] or "aten", found[1] or found[3], call, result)
        else:
            return
        self.calls.append(made)
        for value in made.writes:
            value.writers.append(made)

    def _kernel_call(self, name: str, has_event: bool, call: ast.Call) -> Call:
        made = Call(name, name if has_event else None, None, [], [])
        for role, argument in zip(self._kernels[name], call.args, strict=False):
            if (value := self._value(argument)) is None:
                continue
            (made.reads if role == "in" else made.writes).append(value)
            if role == "in_out":
                made.reads.append(value if value.writers else value.previous or value)
        return made

    def _library_call(self, space: str, op: str, call: ast.Call, result: str | None) -> Call:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        out = keywords.pop("out", None)
        arguments = [
            item
            for argument in (*call.args, *keywords.values())
            for item in (argument.elts if isinstance(argument, ast.List) else [argument])
        ]
        reads = list(filter(None, map(self._value, arguments)))
        if result:
            self._values[result] = Value()
        written = self._values[result] if result else out and self._value(out)
        number = _NUMBER.search(result or (ast.unparse(out) if out else ""))
        writes = [written] if written else reads[:1] if op.endswith("_") else []
        return Call(op, f"{space}::{op}", op, reads, writes, int(number[1]) if number else None)


def _kernels(module: ast.Module) -> Iterator[tuple[str, list[str]]]:
    """Each kernel's name, and whether each of its parameters is `in`, `out` or `in_out`."""
    for statement in module.body:
        match statement:
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Call(
                    func=ast.Attribute(value=ast.Name(id="async_compile")),
                    args=[*_, ast.Constant(value=str(source))],
                ),
            ):
                found = re.search(rf"(?:def {name}|void\s+kernel)\(([^)]*)\)", source)
                yield name, list(map(_role, found[1].split(","))) if found else []


def _role(parameter: str) -> str:
    if "in_out_ptr" in parameter:
        return "in_out"
    is_written = "out_ptr" in parameter or ("*" in parameter and "const " not in parameter)
    return "out" if is_written else "in"
