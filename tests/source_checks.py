"""Reads Python source for two faults: matching a runtime's names, and using private members."""

import ast
import re
from collections import defaultdict

# Methods of str, re and Polars that look for a text.
SEARCHES = re.compile(
    r"contains(_any)?|(starts|ends)_?with|(remove|strip_)(prefix|suffix)|is_in|(eq|ne)(_missing)?"
    r"|replace(_all|_many|_strict)?|extract(_all|_many|_groups)?|count_matches|find(all|iter)?"
    r"|compile|(full|fn)?match|search|subn?|r?split|r?partition"
)
# The generated message classes are for every layer. The underscore only tells users that they are
# not part of the public `stepstats.messages`.
SHARED_PRIVATELY = "stepstats.messages._schema."
# These are public, despite the underscore.
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def words(text):
    """The words of a name or a pattern, in lower case: `cudaMalloc` has "cuda" and "malloc"."""
    plain = re.sub(r"\\.|\(\?[a-z]+|\[[^\]]*\]", " ", text)
    return {word.lower() for word in re.findall(r"[A-Z]{2,}(?![a-z])|[A-Za-z][a-z]+", plain)}


def matched_texts(source):
    """Each text that the code compares or searches with, as (line, text, whether with an op name).

    A text is followed through variables, loops and the parameters of the file's own functions.
    """
    tree = ast.parse(source)
    values = _values_by_name(tree)
    for subjects, operands in _matches(tree):
        of_op = any(_is_op_name(subject, values) for subject in subjects)
        for operand in operands:
            for text in _texts(operand, values, frozenset()):
                yield text.lineno, text.value, of_op


def _matches(tree):
    """For each place that matches: what is looked in, and what is looked for."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare(left=left, comparators=rest):
                yield [left, *rest], [left, *rest]
            case ast.MatchValue(value=value):
                yield [], [value]
            case ast.Call(func=ast.Attribute(attr="filter"), keywords=keywords):
                for keyword in keywords:
                    column = ast.parse(f"pl.col({keyword.arg!r})", mode="eval").body
                    yield [column], [keyword.value]
            case ast.Call(func=ast.Attribute(attr=method, value=subject), args=[first, *_]):
                if SEARCHES.fullmatch(method):
                    yield [subject], [first]


def _values_by_name(tree):
    """All that each name in the file may stand for. Scopes are not told apart."""
    values = defaultdict(list)
    functions = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}

    def bind(target, value):
        for name in target.elts if isinstance(target, ast.Tuple) else [target]:
            if isinstance(name, ast.Name):
                values[name.id].append(value)

    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=parts)):
                for name, part in zip(names, parts, strict=False):
                    bind(name, part)
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target, _, value):
                bind(target, value)
            case ast.For(target, value) | ast.comprehension(target, value):
                bind(target, value)
            case ast.Call(func=ast.Name(id=name)) if name in functions:
                for parameter, value in zip(functions[name].args.args, node.args, strict=False):
                    values[parameter.arg].append(value)
                for keyword in node.keywords:
                    values[keyword.arg].append(keyword.value)
    return values


def _texts(node, values, seen, with_values=False):
    match node:
        case ast.Constant(value=str()):
            yield node
            return
        case ast.Name(id=name) if name not in seen:
            parts, seen = values[name], seen | {name}
        case ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Set(elts=parts):
            pass
        case ast.JoinedStr(values=parts):
            pass
        case ast.Dict():
            parts = [*node.keys, *node.values] if with_values else node.keys
        case ast.BinOp(left=left, right=right):
            parts = [left, right]
        case ast.FormattedValue(value=value) | ast.Starred(value=value):
            parts = [value]
        case ast.Call(func=ast.Attribute(attr="items" | "keys" | "values", value=value)):
            parts, with_values = [value], True
        case ast.Call(
            func=ast.Attribute(attr="join" | "lit", value=ast.Constant() | ast.Name("pl"))
        ):
            parts = node.args
        case _:
            return
    for part in parts:
        yield from _texts(part, values, seen, with_values)


def _is_op_name(node, values):
    """Whether `node` is the column or key `op` or `node`, or a variable that holds it."""
    match node:
        case ast.Call(func=ast.Attribute(attr="col"), args=[ast.Constant(value="op" | "node")]):
            return True
        case ast.Subscript(slice=ast.Constant(value="op" | "node")):
            return True
        case ast.Attribute(attr="str", value=value):
            return _is_op_name(value, values)
        case ast.Name(id=name):
            return any(_is_op_name(value, defaultdict(list)) for value in values[name])
    return False


def private_uses(source, module):
    """The lines on which `module` imports or reads a private name of another stepstats module.

    A private module or package belongs to the package that it is in.
    """
    tree, imported = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if (name := prefix + alias.name).startswith("stepstats"):
                    bound = alias.asname or alias.name.partition(".")[0]
                    imported[bound] = name if prefix or alias.asname else bound
                    if _is_private_to_another(name, module):
                        yield node.lineno
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _is_private(node.attr):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and _is_private_to_another(f"{imported[first]}.{rest}", module):
                yield node.lineno


def _is_private_to_another(name, module):
    if name.startswith(SHARED_PRIVATELY):
        return False
    parts, own = name.split("."), module.split(".")
    return any(_is_private(part) and own[:at] != parts[:at] for at, part in enumerate(parts))


def _is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in OF_NAMED_TUPLES
