"""From the paths that Dynamo gives to modules, such as `L['self'].blocks.0`, to the modules."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

from stepstats.formats.raw.pytorch.names import Tree

_VARIABLE = re.compile(r"[LG]\['\w+'\]")
_PART = re.compile(r"\w+")

# A variable of the traced function, and the names of the children that lead on from it.
_Path = tuple[str, ...]


class Modules:
    """Modules go by their numbers in the tree that capture stored."""

    def __init__(self, tree: Tree, names: dict[int, str]) -> None:
        self._tree, self.names = tree, names

    def of_ops(
        self, ops: list[dict[str, Any]], running: str | None, parameters: Collection[int]
    ) -> list[int | None]:
        """The module of each of a region's ops, in one call of it.

        One graph serves every instance of a class. So its variables are the module that was
        `running` if that fits, or else those that own the `parameters` which the call read.
        """
        own = [number for number, name in self.names.items() if name == running]
        # A wrapper has the name of the module inside it.
        own = [number for number in own if not self._tree[number].get("wraps")] or own
        owners = {above for one in parameters for above in self._line(self._owners.get(one))}
        entries = {tuple(entry) for op in ops for entry in op["modules"]}
        variables = list(self._variables({_parsed(text): kind for text, kind in entries}, 1))
        found: dict[_Path, int | None] = {}
        for fitting, paths in variables:
            is_running = [one for one in fitting if one in own] if len(variables) == 1 else []
            bases = is_running or [one for one in fitting if one in owners] or fitting
            for whole, rest in paths.items():
                if numbers := [
                    one for base in bases if (one := self._fit(base, *rest)) is not None
                ]:
                    found[whole] = self.common_parent(numbers)

        def module(op: dict[str, Any]) -> int | None:
            paths = (_parsed(text) for text, _ in reversed(op["modules"]))
            known = (found[path] for path in paths if path in found)
            return next(known, own[0] if len(own) == 1 else None)

        return list(map(module, ops))

    def common_parent(self, modules: Iterable[int | None]) -> int | None:
        first, *others = [self._line(module) for module in set(modules)] or [[]]
        return next((one for one in first if all(one in other for other in others)), None)

    def _variables(
        self, classes: dict[_Path, str], length: int
    ) -> Iterator[tuple[list[int], dict[_Path, tuple[_Path, str]]]]:
        """For each start of this `length`, the modules that it can be, and what lies below it.

        A start that is no module, such as `L['args']` or a trainer, is made longer.
        """
        groups: dict[_Path, dict[_Path, tuple[_Path, str]]] = defaultdict(dict)
        for path, kind in classes.items():
            if len(path) >= length:
                groups[path[:length]][path] = path[length:], kind
        for paths in groups.values():
            counts = [
                sum(self._fit(base, *rest) is not None for rest in paths.values())
                for base in range(len(self._tree))
            ]
            # A few paths may go through a plain list or a property, which the tree does not have.
            if (best := max(counts, default=0)) > len(paths) / 2:
                yield [base for base, count in enumerate(counts) if count == best], paths
            else:
                yield from self._variables({path: classes[path] for path in paths}, length + 1)

    def _fit(self, base: int, path: _Path, kind: str) -> int | None:
        """The module at `path` below `base`, if there is one of that class."""
        for name in path:
            children = self._tree[base].get("children", {})
            # torch.compile's wrapper passes attributes on.
            if name not in children and (wrapped := self._tree[base].get("wraps")):
                children = self._tree[children[wrapped]].get("children", {})
            if name not in children:
                return None
            base = children[name]
        return base if self._tree[base]["class"] == kind else None

    def _line(self, module: int | None) -> list[int]:
        """It, and those above it."""
        found: list[int] = []
        while module is not None and module not in found:
            found.append(module)
            module = self._parents.get(module)
        return found

    @cached_property
    def _parents(self) -> dict[int, int]:
        """Of a shared module's parents, the one that it is named after."""
        parents: dict[int, int] = {}
        for number, module in enumerate(self._tree):
            for name, child in module.get("children", {}).items():
                if self.names.get(child) == f"{self.names.get(number)}.{name}":
                    parents[child] = number
                parents.setdefault(child, number)
        return parents

    @cached_property
    def _owners(self) -> dict[int, int]:
        return {
            owner: number
            for number, module in enumerate(self._tree)
            for owner, *_ in module.get("tensors", {}).values()
        }


def _parsed(text: str) -> _Path:
    # A slice of a list numbers its items anew.
    if not (variable := _VARIABLE.search(text)) or "slice(" in text:
        return ()
    parts = _PART.findall(text[variable.end() :])
    return variable[0], *(part for part in parts if part != "_modules")
