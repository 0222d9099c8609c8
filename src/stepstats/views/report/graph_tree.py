"""Nesting the ops of a dataflow in their modules' calls, so that no collapsed picture has a loop.

One box for each module would not do. A block that adds twice, or an activation that is called
twice, would feed itself. Here every box holds ops that are neighbours in one order in which each op
follows its inputs. So however many boxes are collapsed, all arrows point the same way.

The loops over ops are needed, since each choice depends on those before it.
"""

import heapq
import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import repeat

# More boxes than this side by side are put into numbered parts.
MAX_SIBLINGS = 40
_SEGMENT = re.compile(r"[./]*[^./]+")


@dataclass
class Box:
    """One `call` of a module, one of its `own` ops, or a `part` of a long list of boxes."""

    kind: str
    module: str
    ops: list[int]
    # Of `module` in the tree of modules.
    depth: int
    children: list["Box"] = field(default_factory=list)


class Dataflow:
    def __init__(self, modules: dict[int, str], edges: list[tuple[int, int]]) -> None:
        """`modules` has each op's module, or "" for none, in the order that the ops ran.

        An edge is a producer and a consumer. A negative producer is an input of the model.
        """
        self._modules = modules
        self._chains = {module: prefixes(module) for module in set(modules.values())}
        self._inputs: dict[int, list[int]] = defaultdict(list)
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._fed = {consumer for producer, consumer in edges if producer < 0}
        for producer, consumer in edges:
            if producer >= 0:
                self._inputs[consumer].append(producer)
        self.order = self._on_demand()
        place = {op: index for index, op in enumerate(self.order)}
        for op in self.order:
            # Only a damaged trace has an op that feeds an earlier one.
            self._inputs[op] = [other for other in self._inputs[op] if place[other] < place[op]]
            for other in self._inputs[op]:
                self._readers[other].append(op)

    def tree(self, max_boxes: int) -> tuple[Box, bool]:
        """The root, filled in from the top down, and whether all fitted in `max_boxes`."""
        root = Box("call", "", self.order, 0)
        waiting, count, is_whole = deque([root]), 0, True
        while waiting:
            box = waiting.popleft()
            children = self._children(box) if count < max_boxes else None
            if children is None or (box is not root and count + len(children) > max_boxes):
                is_whole = False
                continue
            box.children, count = children, count + len(children)
            waiting.extend(child for child in children if child.kind != "own")
        return root, is_whole

    def _on_demand(self) -> list[int]:
        """Each op as late as it can be, so that a constant or a weight stands by what reads it."""
        height: dict[int, int] = {}
        for op in self._modules:
            inputs = self._inputs[op]
            height[op] = 1 + max(map(height.get, inputs, repeat(0))) if inputs else 1
        is_read = {other for inputs in self._inputs.values() for other in inputs}
        order, seen = [], set()
        stack = [(op, False) for op in sorted(self._modules, key=is_read.__contains__)][::-1]
        while stack:
            op, has_inputs = stack.pop()
            if has_inputs:
                order.append(op)
            elif op not in seen:
                seen.add(op)
                stack.append((op, True))
                # The longest chain of inputs is taken first, or of equal ones the earliest.
                if len(inputs := self._inputs[op]) > 1:
                    inputs = sorted(inputs, key=lambda other: (height[other], -other))
                stack += zip(inputs, repeat(False))
        return order

    def _children(self, box: Box) -> list[Box]:
        def owner(op: int) -> str | int:
            """The submodule that holds an op. The module's own ops each stand alone."""
            chain = self._chains[self._modules[op]]
            return chain[box.depth] if len(chain) > box.depth else op

        children: list[Box] = []
        lone: dict[int, Box] = {}
        for name, ops in self._runs({op: owner(op) for op in box.ops}):
            if isinstance(name, str):
                children.append(Box("call", name, ops, box.depth + 1))
                continue
            for chain in self._constants_of(name):
                if all(op in lone for op in chain):
                    ops = [lone[op].ops.pop() for op in reversed(chain)] + ops
            lone[name] = Box("own", self._modules[name], ops, box.depth)
            children.append(lone[name])
        return _in_parts(box, [child for child in children if child.ops])

    def _constants_of(self, op: int) -> list[list[int]]:
        """The chains that only fetch a weight or a constant for `op`. They share its box."""
        chains = []
        for other in self._inputs[op]:
            chain = [other, *self._inputs[other]]
            is_private = all(len(self._readers[one]) == 1 and one not in self._fed for one in chain)
            if is_private and len(chain) <= 2 and not self._inputs[chain[-1]]:
                chains.append(chain)
        # Where nothing else comes in, these may be the model's first ops.
        has_data = op in self._fed or len(chains) < len(self._inputs[op])
        return chains if has_data else []

    def _runs(self, owners: dict[int, str | int]) -> list[tuple[str | int, list[int]]]:
        """Runs of one owner's ops, each after its inputs. An owner is split only if need be."""
        members: dict[str | int, deque[int]] = defaultdict(deque)
        for op, owner in owners.items():
            members[owner].append(op)
        names = list(members)
        place = {name: index for index, name in enumerate(names)}
        # How many inputs from other owners each op, and each owner, still waits for.
        op_waits, waits = dict.fromkeys(owners, 0), dict.fromkeys(names, 0)
        for op, owner in owners.items():
            for other_op in self._inputs[op]:
                if owners.get(other_op, owner) != owner:
                    op_waits[op] += 1
                    waits[owner] += 1
        ready = [place[name] for name in names if not waits[name]]
        left, runs = deque(owners), []
        while left:
            if left[0] not in op_waits:
                left.popleft()
                continue
            # If every owner waits for another, the earliest one goes as far as it can.
            name = names[heapq.heappop(ready)] if ready else owners[left[0]]
            run = []
            while members[name] and not op_waits[members[name][0]]:
                run.append(members[name].popleft())
            runs.append((name, run))
            for op in run:
                del op_waits[op]
                for reader in self._readers[op]:
                    if (other := owners.get(reader, name)) != name:
                        op_waits[reader] -= 1
                        waits[other] -= 1
                        if not waits[other]:
                            heapq.heappush(ready, place[other])
        return runs


def _in_parts(box: Box, children: list[Box]) -> list[Box]:
    if len(children) <= MAX_SIBLINGS:
        return children
    size = MAX_SIBLINGS // 2
    while len(children) > size * MAX_SIBLINGS:
        size *= MAX_SIBLINGS // 2
    parts = (children[first : first + size] for first in range(0, len(children), size))
    return [
        Box("part", box.module, [op for child in part for op in child.ops], box.depth)
        for part in parts
    ]


def prefixes(module: str) -> list[str]:
    """The modules that hold this one, outermost first, and itself."""
    return [module[: segment.end()] for segment in _SEGMENT.finditer(module)]
