"""Pickles of plain data, made safe for the `pickle` module to load.

Even with classes forbidden, its loader reserves whatever a length or a memo index asks for, and
hashes keys that can be made to take for ever. So every instruction is looked at first. Those that
name code are refused, lengths and indexes are checked, and the loader hashes nothing but text.
Objects can still be shared, or hold themselves: walk them with care.
"""

import io
import pickle
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from stepstats.errors import StepstatsError

# Most instructions take a few bytes, and make a number or nothing.
BYTES_PER_OBJECT = 4

# A binary protocol's opening, or the name of a function in the text protocol.
_OPENING = re.compile(rb"\x80[\x02-\x05][\x95\x8c}\](cX]|c[\w.]+\n[\w.]+\n\(")
_CORRUPT = "its pickle is cut short or corrupt"
_NAMING = b"ci\x93\x82\x83\x84"
# By instruction, how many bytes hold its argument, or the length of that.
_PUTS = {0x94: 0, ord("q"): 1, ord("r"): 4}
_TEXTS = {0x8C: 1, ord("X"): 4, 0x8D: 8}
_SIZED = {**_TEXTS, ord("C"): 1, ord("B"): 4, 0x8E: 8, 0x96: 8}
_SKIPPED = {0x80: 1, 0x95: 8}  # The protocol, and a frame's length.

# These pass the last object, or the last two, through `_Loader.persistent_load`.
_CHECK_ONE, _SET_PAIRS = pickle.TUPLE1 + pickle.BINPERSID, pickle.TUPLE2 + pickle.BINPERSID
_REPLACED = {
    pickle.SETITEMS: pickle.LIST + _SET_PAIRS,
    pickle.SETITEM: pickle.TUPLE2 + _SET_PAIRS,
    pickle.ADDITEMS: pickle.APPENDS,
    **dict.fromkeys([pickle.EMPTY_TUPLE, pickle.EMPTY_SET], pickle.EMPTY_LIST),
    **dict.fromkeys([pickle.TUPLE, pickle.FROZENSET], pickle.LIST),
    **{code: code + _CHECK_ONE for code in (pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)},
}


class NamesCodeError(StepstatsError):
    """The pickle names a class or function."""


class TooManyObjectsError(StepstatsError):
    """The pickle could make more objects than it was allowed."""


def is_pickle(head: bytes) -> bool:
    return bool(_OPENING.match(head))


def loads(data: bytes, max_objects: int) -> Any:
    """Tuples and sets come as lists, and keys that are numbers or tuples are left out.

    Raises ValueError if the pickle is malformed.
    """
    if len(data) > max_objects and (
        len(data) > BYTES_PER_OBJECT * max_objects or sum(map(data.count, b"]}")) > max_objects
    ):
        raise TooManyObjectsError
    try:
        safe = io.BytesIO()
        safe.writelines(_disarmed(data, max_objects))
        safe.seek(0)
        # With a buffer, the loader reads ahead, and not an instruction at a time.
        return _Loader(io.BufferedReader(safe, 1 << 20)).load()
    except (LookupError, OverflowError, TypeError, AttributeError, pickle.PickleError) as error:
        raise ValueError(_CORRUPT) from error


@cache
def _harmless() -> re.Pattern[bytes]:
    """A run of whole instructions that can be loaded as they are. Nearly all of a snapshot's can.

    It sets items only in a whole dict, whose keys are short texts or come from the memo. It puts
    in the memo only a short text, a list or a dict, at an index below 2**20. Its repeats are
    bounded, as each turn takes memory.
    """
    put = rb"(?:\x94|q.|r..[\x00-\x0f]\x00|)"
    get = rb"h.|j...."
    lengths = (rb"\x%02x[\x00-\x7f]{%d}" % (size, size) for size in range(17))
    text = rb"\x8c(?:%b)%b" % (b"|".join(lengths), put)
    widths = (rb"\x%02x%b" % (size, b"." * size) for size in (6, 7, 5, 8, 9))
    scalar = rb"K.|J....|\x8a(?:%b)|M..|G........|N|\x88|\x89" % b"|".join(widths)
    shared = rb"\]%b(?:\((?:%b){0,1000}e%b|)" % (put, get, put)
    pair = rb"(?:%b|%b)(?:%b|%b|%b|%b)" % (get, text, get, scalar, shared, text)
    whole = rb"\}%b\((?:%b){0,32}u%b" % (put, pair, put)
    others = rb"%b|%b|%b|\]%b|\}%b|\(|e|a" % (get, scalar, text, put, put)
    return re.compile(rb"(?:%b|%b){0,32}" % (whole, others), re.DOTALL)


def _disarmed(data: bytes, max_turns: int) -> Iterator[bytes | memoryview]:
    """The pickle in pieces, without its frames and with other instructions for those that hash."""
    view, harmless = memoryview(data), _harmless().match
    at = 0
    for _ in range(max_turns):
        start = at
        while (after := harmless(data, at).end()) > at:  # type: ignore[union-attr]
            at = after
        yield view[start:at]
        code, start = data[at], at
        at += 1
        if replacement := _REPLACED.get(data[start:at]):
            yield replacement
        elif code in _PUTS:
            at += _PUTS[code]
            # Writers count up, and the loader reserves room for every index below.
            if int.from_bytes(data[start + 1 : at], "little") > len(data) // 2:
                raise ValueError(_CORRUPT)
            yield _CHECK_ONE + data[start:at]
        elif code in _SIZED:
            first = at + _SIZED[code]
            at = first + int.from_bytes(data[at:first], "little")
            content, is_text = data[first:at], code in _TEXTS
            if is_text:
                content = content.decode(errors="replace").encode()
            kind = pickle.BINUNICODE8 if is_text else pickle.BINBYTES8
            yield kind + len(content).to_bytes(8, "little") + content
        elif code == pickle.LONG1[0]:
            at += 1 + data[at]
            yield view[start:at]
        elif code in _SKIPPED:
            at += _SKIPPED[code]
        elif code == pickle.STOP[0]:
            yield pickle.STOP
            return
        else:
            raise NamesCodeError if code in _NAMING else ValueError(_CORRUPT)
    raise TooManyObjectsError


class _Loader(pickle.Unpickler):
    def __init__(self, file: io.BufferedReader) -> None:
        super().__init__(file)
        self._texts: dict[str | bytes, str | bytes] = {}

    def find_class(self, module: str, name: str) -> Any:
        raise NamesCodeError

    def persistent_load(self, objects: tuple[Any, ...]) -> Any:
        if len(objects) == 1:
            return self._checked(objects[0])
        target, items = objects
        if not isinstance(target, dict):
            raise ValueError(_CORRUPT)
        for at in range(1, len(items), 2):
            key = items[at - 1]
            if type(key) is str and len(key) < 1000:
                target[key] = items[at]
        return target

    def _checked(self, value: object) -> object:
        """What goes in the memo can come back as a key."""
        if isinstance(value, str | bytes):
            # Equal texts that are one object need no comparing, however long they are.
            return self._texts.setdefault(value, value)
        if isinstance(value, int | float):
            raise ValueError(_CORRUPT)
        return list(value) if isinstance(value, tuple) else value
