"""Where in the job's program a call was made, and which of its loops it was made in."""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import NamedTuple

# From the outermost running function inward: the id of its code, and its instruction's offset.
Place = tuple[tuple[int, int], ...]

# This also keeps those ids in use.
_codes: dict[int, tuple[CodeType, bytes]] = {}
# A loop comes back to the same few places in every step.
MOST_CACHED = 256
_known: dict[tuple[int, ...], Place] = {}
_CACHE = dis.opmap.get("CACHE")


class Loop(NamedTuple):
    """One loop of a function that was called from `outside`."""

    outside: Place
    code: int
    first_offset: int
    last_offset: int

    def has(self, place: Place) -> bool:
        depth = len(self.outside)
        if len(place) <= depth or place[:depth] != self.outside:
            return False
        code, offset = place[depth]
        return code == self.code and self.first_offset <= offset <= self.last_offset


def of(frame: FrameType | None, depth: int = sys.maxsize) -> Place:
    """Where `frame` and its callers stand, or only the innermost `depth` of them."""
    seen: list[int] = []
    innermost = frame
    while frame and depth:
        seen += id(frame.f_code), frame.f_lasti
        frame, depth = frame.f_back, depth - 1
    if (place := _known.get(key := tuple(seen))) is None:
        if len(_known) >= MOST_CACHED:
            _known.clear()
        place = _known[key] = _worked_out(innermost, len(seen) // 2)
    return place


def _worked_out(frame: FrameType | None, depth: int) -> Place:
    found: list[tuple[int, int]] = []
    while frame and len(found) < depth:
        code, offset = frame.f_code, frame.f_lasti
        if id(code) not in _codes:
            _codes[id(code)] = code, code.co_code
        # Depending on how Python made a call, it stands at the call or in the padding after it.
        instructions = _codes[id(code)][1]
        while offset > 0 and instructions[offset] == _CACHE:
            offset -= 2
        found.append((id(code), offset))
        frame = frame.f_back
    return tuple(reversed(found))


def codes(place: Place) -> list[CodeType]:
    return [_codes[code][0] for code, _ in place]


@functools.lru_cache(MOST_CACHED)
def loops(place: Place) -> list[Loop]:
    """The loops around `place`, from the innermost."""
    return [
        Loop(place[:depth], code, first, last)
        for depth, (code, offset) in reversed(list(enumerate(place)))
        for first, last in _loops_in(code)
        if first <= offset <= last
    ]


def shared_loop(first: Place, second: Place) -> Loop | None:
    """The innermost loop around both."""
    return next((loop for loop in loops(first) if loop.has(second)), None)


def distance(first: Place, second: Place) -> int:
    """Positive if `second` comes later in the program's text, and negative if earlier.

    It is 0 if they part at one instruction, which called different functions or the same one.
    """
    for (code, offset), (other_code, other_offset) in zip(first, second, strict=False):
        if code != other_code:
            break
        if offset != other_offset:
            return other_offset - offset
    return 0


def is_in_function(place: Place, word: str) -> bool:
    """Whether a running function has `word` in its name."""
    return any(word in code.co_name for code in codes(place))


@functools.cache
def _loops_in(code: int) -> list[tuple[int, int]]:
    """The first and last offset of each loop, the shortest first. A loop ends in a jump back."""
    ends = {}
    for instruction in dis.get_instructions(_codes[code][0]):
        # From Python 3.12 on, exception handlers come last, and jump back without being loops.
        if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break
        if "JUMP" in instruction.opname and instruction.argval <= instruction.offset:
            ends[instruction.argval] = instruction.offset
    return sorted(ends.items(), key=lambda loop: loop[1] - loop[0])
