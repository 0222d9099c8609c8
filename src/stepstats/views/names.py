"""Fitting a column of long names into a width, so that they can still be told apart."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from rich.cells import cell_len, chop_cells

# A name is cut between its parts if that is enough, else between words, else anywhere.
# A file's name stays with its ending and its line's number.
_PARTS = re.compile(r"(?<=[./])(?![a-z]+:\d)|(?<=:)(?![:\d ])|(?<=: )")
_WORDS = re.compile(rf"{_PARTS.pattern}|(?<=[_ <,])")
_LAYER_NUMBER = re.compile(r"(\w+_)?(\d+|\*)[./]")
_BRANCHES = re.compile("[│├└ ]*")
_CUT = "…"


def shortened(text: str, width: int) -> str:
    """Cut from the middle: both ends of a name say something."""
    if cell_len(text) <= width:
        return text
    half = max((width - 1) // 2, 2)
    tail = chop_cells(text[::-1][:width], max(width - 1 - half, 2))[0][::-1]
    return f"{chop_cells(text[:width], half)[0]}{_CUT}{tail}"


def shortened_apart(names: Sequence[str], width: int) -> list[str]:
    """Each keeps its end, its layer's number, and wherever it differs from one that is like it."""
    # For each name, the characters at which it parts from the others that it was mistaken for.
    telling: dict[str, list[int]] = {name: [] for name in names}
    labels = {name: _label(name, width, []) for name in telling}
    while groups := _alike(labels):
        added = [(name, _first_difference(group)) for group in groups for name in group]
        added = [(name, place) for name, place in added if place not in telling[name]]
        if not added:
            break
        for name, place in added:
            telling[name].append(place)
            labels[name] = _label(name, width, telling[name])
    numbered = [name for group in _alike(labels) for name in group]
    for number, name in enumerate(numbered, 1):
        labels[name] = f"{shortened(name, width - len(f' #{number}'))} #{number}"
    return [labels[name] for name in names]


def _alike(labels: dict[str, str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name, label in labels.items():
        groups[label].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _first_difference(names: list[str]) -> int:
    low, high = min(names), max(names)
    pairs = enumerate(zip(low, high, strict=False))
    return next((place for place, (one, other) in pairs if one != other), len(low))


def _label(name: str, width: int, telling: list[int]) -> str:
    if cell_len(name) <= width:
        return name
    # The lines that draw a tree stay, unless they would leave no room.
    drawn = len(name) - len(_BRANCHES.sub("", name, count=1))
    if 0 < drawn <= width // 2:
        return name[:drawn] + _label(name[drawn:], width - drawn, [at - drawn for at in telling])
    for pattern in (_PARTS, _WORDS):
        pieces = list(filter(None, pattern.split(name)))
        kept = {len(pieces) - 1, *(_piece_at(pieces, place) for place in telling)}
        if cell_len(_joined(pieces, kept)) <= width:
            return _filled(pieces, kept, width, from_both_ends=pattern is _WORDS)
    return shortened(name, width)


def _piece_at(pieces: list[str], place: int) -> int:
    for index, piece in enumerate(pieces):
        if (place := place - len(piece)) < 0:
            return index
    return len(pieces) - 1


def _filled(pieces: list[str], kept: set[int], width: int, from_both_ends: bool) -> str:
    """With as many more pieces as fit. A path says most at its end, and other names at both."""

    def add(indices: Iterable[int]) -> None:
        for index in indices:
            if cell_len(_joined(pieces, kept | {index})) > width:
                return
            kept.add(index)

    places = range(len(pieces))
    if from_both_ends:
        add(index for pair in zip(places, reversed(places), strict=True) for index in pair)
    else:
        # The last part alone can be as bare as "default" or "weight".
        add(places[-2:])
        add(index for index in places if _LAYER_NUMBER.fullmatch(pieces[index]))
    add(reversed(places))
    add(places)
    label = _joined(pieces, kept)
    # One long piece can leave most of the width unused.
    if 0 not in kept and (room := width - cell_len(label)) >= width // 3:
        return chop_cells(pieces[0], room)[0] + label
    return label


def _joined(pieces: list[str], kept: set[int]) -> str:
    text = ""
    for is_kept, run in groupby(range(len(pieces)), kept.__contains__):
        text = text + "".join(pieces[i] for i in run) if is_kept else text.rstrip(".") + _CUT
    return text
