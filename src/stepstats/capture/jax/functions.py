"""Following arrays from one compiled call to the next, without keeping any of them alive.

JAX has no optimizer to hook. What shows a training step is that its results come back as its
arguments, and the same flow shows which arguments could have been donated.
"""

import time
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from ..faults import Warn, attempt
from ..step_functions import Function
from ..window import Call
from . import internals
from .modules import Modules
from .program import Program

# Outside the window, a function's arrays are followed for its first calls only. That is enough to
# find an update that comes after many calls for gradients.
_FOLLOWED_CALLS = 100
# A function whose shapes keep changing must not keep all its programs alive.
_MOST_PROGRAMS = 16


@dataclass(eq=False)
class Seen:
    """An array that went into or came out of a call. Positions count the followed calls."""

    number: int
    reference: "weakref.ref[Any]"
    # 0 for a scalar or an array of integers, neither of which is a weight.
    weight_bytes: int
    shape: tuple[int, ...]
    first_at: int
    read_at: int = 0
    # The first call that began with the array gone.
    gone_at: int | None = None
    maker: "Maker | None" = None
    # Its position among the maker's results.
    result: int = 0


@dataclass(eq=False)
class Maker:
    """What an array remembers of the call that returned it."""

    function: Function
    program: Program
    # The numbers of that call's arguments.
    read: frozenset[int]


@dataclass(eq=False)
class Ran:
    """One call. It has an entry for each leaf of its trees, which is None for what is no array."""

    function: Function
    program: Program
    position: int
    start_ns: int
    arguments: list[Seen | None]
    results: list[Seen | None] = field(default_factory=list)


class Script:
    """What the compiled functions of one script have in common."""

    def __init__(self, warn: Warn) -> None:
        self.warn, self.modules = warn, Modules(warn)
        self.compiles = self.backward_passes = self.position = 0
        self.weight_shapes: set[tuple[int, ...]] = set()
        self._count = 0
        self._by_id: dict[int, Seen] = {}

    def next_call(self) -> None:
        # Looking costs more than a callback would, but a callback swallows a signal's exception.
        self.position += 1
        for key, seen in list(self._by_id.items()):
            if seen.reference() is None:
                seen.gone_at = self.position
                del self._by_id[key]

    def see(self, value: Any) -> Seen | None:
        if not isinstance(value, jax.Array):
            return None
        seen = self._by_id.get(id(value))
        if seen is not None and seen.reference() is value:
            return seen
        if seen is not None:
            seen.gone_at = self.position + 1
        self._count += 1
        size = value.nbytes if value.ndim and internals.is_floating(value) else 0
        seen = self._by_id[id(value)] = Seen(
            self._count, weakref.ref(value), size, value.shape, self.position
        )
        return seen


class Tracked(Function):
    """A jitted, mapped or compiled function. Calling this calls it, and takes notes."""

    def __init__(self, target: Any, script: Script, static_positions: tuple[int, ...] = ()) -> None:
        super().__init__(internals.function_name(target))
        self.target = target
        self._script, self._static_positions = script, static_positions
        # The window sets this for a call that it needs to know of.
        self.is_watched = False
        # The program of the latest call, and that call if it was followed.
        self.program: Program | None = None
        self.ran: Ran | None = None
        self._programs: list[Program] = []
        self._before: Ran | None = None
        self._has_run = self._awaits_update = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        script, call = self._script, Call(self.target, args, kwargs)
        compiles, start_ns, self.ran = script.compiles, time.time_ns(), None
        backward_passes = script.backward_passes
        with script.modules.named(now=not self._has_run):
            result = call()
        # Old versions of JAX mark a gradient in the program only if it lies in a named scope.
        self.differentiates |= backward_passes != script.backward_passes
        is_new = not self._has_run or compiles != script.compiles
        is_followed = self.is_watched or self.calls < _FOLLOWED_CALLS
        self._has_run = True
        if is_new or (is_followed and len(self._programs) > 1):
            self.program = None
            describe = partial(self._describe_cached, call)
            attempt(describe, f"ops of {self.name} have only times", script.warn)
        if is_followed and self.program:
            follow = partial(self._follow, self.program, call, result, start_ns)
            attempt(follow, f"ops of {self.name} have only times", script.warn)
        else:
            self._before = None
        return result

    def describe(self, call: Call) -> Program:
        """Find the program for these arguments. If there is none yet, JAX makes it now."""
        with self._script.modules.named(now=not self._has_run):
            program = Program(call, self._static_positions)
        known = next(filter(program.is_same_as, self._programs), None)
        if known is None:
            program.study(call, self._script.warn)
            self._programs = [*self._programs[1 - _MOST_PROGRAMS :], program]
            self.differentiates |= program.differentiates
        self.program, self._has_run = known or program, True
        return self.program

    def _describe_cached(self, call: Call) -> None:
        # To trace again would repeat whatever the function prints or counts.
        with internals.never_tracing():
            self.describe(call)

    def _follow(self, program: Program, call: Call, result: Any, start_ns: int) -> None:
        script = self._script
        script.next_call()
        arguments = [script.see(leaf) for leaf in program.leaves(call)]
        ran = Ran(self, program, script.position, start_ns, arguments)
        before, self._before = self._before, None
        if before and len(before.arguments) == len(arguments):
            _note_carried(before, ran)
            if self.differentiates:
                self._note_updates(before, ran)
        read = [seen for seen in arguments if seen]
        # Shapes tell even where the arrays are copies, or averages, of those that are trained.
        shared = script.weight_shapes & {seen.shape for seen in read if seen.weight_bytes}
        self.runs_weights = program.has_products and 2 * len(shared) > len(script.weight_shapes)
        for seen in read:
            seen.read_at = ran.position
        maker = Maker(self, program, frozenset(seen.number for seen in read))
        ran.results = [script.see(leaf) for leaf in jax.tree_util.tree_leaves(result)]
        for index, made in enumerate(ran.results):
            if made and made.first_at == ran.position and made.number not in maker.read:
                made.maker, made.result = maker, index
        self.ran = self._before = ran

    def _note_updates(self, before: Ran, ran: Ran) -> None:
        """A function updates if it took one of this one's arguments, and gave the next value."""
        replaced_bytes: Counter[Function] = Counter()
        for old, new in zip(before.arguments, ran.arguments, strict=True):
            if not (old and new and new.weight_bytes and (maker := new.maker)):
                continue
            if old.number in maker.read and new.result not in maker.program.unchanged:
                replaced_bytes[maker.function] += new.weight_bytes
                self._script.weight_shapes.add(new.shape)
        own_bytes = replaced_bytes.pop(self, 0)
        for function, size in replaced_bytes.items():
            function.updates = True
            # This one may carry only a sum of gradients, which is no larger than the weights.
            self._awaits_update |= not function.differentiates and size >= own_bytes
        self.updates = (self.updates or own_bytes > 0) and not self._awaits_update


def _note_carried(before: Ran, ran: Ran) -> None:
    """Which results of a function's last call have come back in place of its arguments."""
    results = {seen: index for index, seen in enumerate(before.results) if seen}
    for position, (old, new) in enumerate(zip(before.arguments, ran.arguments, strict=True)):
        if old and new and new is not old and new in results:
            was_dropped = old.gone_at is not None and old.read_at == before.position
            for program in (before.program, ran.program):
                program.carried[results[new]] = position, was_dropped
