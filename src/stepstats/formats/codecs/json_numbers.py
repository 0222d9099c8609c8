"""The numbers in the text of JSON events, found and read with no loop over them in Python.

This does not understand JSON, so what it finds must be checked. It may miss a number, see one in a
string, or take an object inside an event for the next event.
"""

import re

import numpy as np
from numpy.typing import NDArray

from stepstats.trace.distinct import Ints

# Group 2 holds all that `zeroed` changes, and the exponent if there is one.
NUMBER = re.compile(rb'(:[\0-"]{0,2})([-./0-9][-+./0-9eE]{0,127})')

Text = NDArray[np.uint8]
Words = NDArray[np.uint64]

# Each block is passed over several times, which is quicker while it fits in the CPU's cache.
_BLOCK_BYTES = 128 << 10
_WORD_BYTES = 8
# By count: the last so many bytes of a word.
_LAST_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], np.uint64)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def zeroed(text: Text, out: Text) -> Ints:
    """Copy `text` to `out`, with zeros for the digits of each number that follows a key.

    Gives the offsets at which events seem to start.
    """
    colon, filler, brace, numeric = _classes(text)
    after_key = _advanced(colon)
    for _ in range(2):
        after_key |= _advanced(after_key & filler)
    starts = _set_bits(brace & ~after_key)
    # A brace in the name of a kernel has no quote or space after it.
    starts = np.append(0, starts[text[starts + 1] <= ord('"')][1:])
    # Adding its lowest bit to a run of ones clears the run. The carry goes one word further,
    # so at most 128 bytes are cleared.
    cleared = numeric + (after_key & numeric)
    cleared[1:] += (cleared < numeric)[:-1]
    outside = cleared | ~numeric
    for start in range(0, len(text), _BLOCK_BYTES):
        block = text[start : start + _BLOCK_BYTES]
        limits = _flags(outside[start // 64 : (start + _BLOCK_BYTES) // 64])[: len(block)]
        # This leaves 255 outside numbers. A sign and a point come before "0" in ASCII.
        np.negative(limits, out=limits)
        limits |= ord("0")
        np.minimum(limits, block, out=out[start : start + len(block)])
    return starts


def integers(text: Text, ends: Ints, counts: Ints) -> Ints:
    """The value of the `counts` digits before each of `ends`."""
    found = _words(text, ends, counts)
    # Neighbours are joined into numbers of two digits, then four, then eight.
    for digits, mask in ((1, 0x0F0F0F0F0F0F0F0F), (2, 0x00FF00FF00FF00FF), (4, 0xFFFF0000FFFF)):
        found &= np.uint64(mask)
        found *= np.uint64((10**digits << 8 * digits) + 1)
        found >>= np.uint64(8 * digits)
    values: Ints = found.view(np.int64)
    if counts.max(initial=0) > _WORD_BYTES:
        values += integers(text, ends - _WORD_BYTES, counts - _WORD_BYTES) * 10**_WORD_BYTES
    return values


def hashes(text: Text, ends: Ints, counts: Ints, seeds: Ints) -> Words:
    """Of the `counts` bytes before each of `ends`."""
    found = _words(text, ends, counts) + seeds.view(np.uint64) * _MIXER
    for _ in range(2):
        found ^= found >> np.uint64(32)
        found *= _MIXER
    if len(long := np.flatnonzero(counts > _WORD_BYTES)):
        rest = ends[long] - _WORD_BYTES, counts[long] - _WORD_BYTES
        found[long] = hashes(text, *rest, seeds=found[long].view(np.int64))
    return found


def _words(text: Text, ends: Ints, counts: Ints) -> Words:
    """The `counts` bytes before each of `ends`, up to a word, with zeros before them."""
    every = np.ndarray(len(text) - _WORD_BYTES + 1, "<u8", text.data, strides=(1,))
    starts = ends - _WORD_BYTES
    if starts.min(initial=0) >= 0:
        found: Words = every[starts]
    else:
        missing_bytes = np.clip(-starts, 0, _WORD_BYTES - 1)
        found = every[np.maximum(starts, 0)] << (8 * missing_bytes).view(np.uint64)
    found &= _LAST_BYTES.take(counts, mode="clip")
    return found


def _classes(text: Text) -> Words:
    """Which bytes are colons, spaces or quotes, opening braces, and parts of plain numbers.

    Each has a bit for each byte, so that one operation works on 64 bytes.
    """
    bits = np.zeros((4, (len(text) + 63) // 64 * 8), np.uint8)
    for start in range(0, len(text), _BLOCK_BYTES):
        block = text[start : start + _BLOCK_BYTES]
        is_numeric = block - np.uint8(ord("-")) <= ord("9") - ord("-")
        flags = block == ord(":"), block <= ord('"'), block == ord("{"), is_numeric
        for row, flag in zip(bits, flags, strict=True):
            row[start // 8 : (start + len(block) + 7) // 8] = np.packbits(flag, bitorder="little")
    return bits.view("<u8")


def _advanced(bits: Words) -> Words:
    """Each bit moved to the next byte of text."""
    moved = bits << np.uint64(1)
    moved[1:] |= bits[:-1] >> np.uint64(63)
    return moved


def _flags(bits: Words) -> NDArray[np.uint8]:
    return np.unpackbits(bits.view(np.uint8), bitorder="little")


def _set_bits(bits: Words) -> Ints:
    used = np.flatnonzero(bits != 0)
    places = np.flatnonzero(_flags(bits[used]).view(bool))
    found: Ints = used[places >> 6] << 6 | places & 63
    return found
