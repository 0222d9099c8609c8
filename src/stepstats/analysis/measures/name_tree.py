"""Modules' names as a tree of their parts. A graph can have a million, so it is held as columns."""

import numpy as np
import polars as pl

from stepstats.trace import distinct
from stepstats.trace.distinct import Ints, Rows

# A part has the separators before it, and a NUL only divides two.
_PART = r"[./]*[^./\x00]+|[./]+"
_ROOT = "^"
# Each level takes its time, so a name with more parts than this counts as one part.
MAX_DEPTH = 200


class NameTree:
    """Nodes are numbered level by level, from the root. `levels` has the nodes of each.

    A node has a `parent`, a `part` such as ".fc1" or " (self)", and a `pattern`, in which a star
    stands for the number that ends the part. The last two are places in `words`.
    """

    def __init__(self, names: pl.Series) -> None:
        marked = f"{_ROOT}\0" + names.str.replace(r"(^|[^./])( \(self\))$", "${1}\0${2}")
        parts = marked.str.extract_all(_PART)
        if (is_deep := parts.list.len() > MAX_DEPTH).any():
            whole = pl.concat_list(pl.lit(_ROOT), pl.lit(names))
            parts = pl.select(pl.when(is_deep).then(whole).otherwise(parts)).to_series()
        self._lengths = parts.list.len().to_numpy().astype(np.int64)
        self._starts = np.cumsum(self._lengths) - self._lengths
        each = parts.explode(empty_as_null=False)
        firsts, places = distinct.numbered(each.to_frame())
        words = pl.concat([each[firsts], each[firsts].str.replace(r"\d+$", "*")])
        kept, of_word = distinct.numbered(words.to_frame())
        self.words = words[kept]

        # For each part of each name, its node.
        self._nodes = np.zeros(len(each), np.int64)
        self.levels = [slice(0, 1)]
        word, rows, ends = places.to_numpy(), self._starts, self._starts + self._lengths
        examples = [rows[:1]]
        while (goes_on := rows + 1 < ends).any():
            rows, ends, size = rows[goes_on] + 1, ends[goes_on], self.levels[-1].stop
            new, place = distinct.numbered_keys(self._nodes[rows - 1] * len(firsts) + word[rows])
            self._nodes[rows] = place + size
            self.levels.append(slice(size, size + len(new)))
            examples.append(rows[new])
        rows = np.concatenate(examples)
        self.size = len(rows)
        self.parent = np.append(-1, self._nodes[rows[1:] - 1])
        self.part = word[rows].astype(np.int64)
        self.pattern = of_word.to_numpy()[len(firsts) + self.part].astype(np.int64)
        self.of_name = self._nodes[self._starts + self._lengths - 1]

    def spelled(self, names: Rows, words: Ints) -> pl.Series:
        """Some names, with one of `words` for each node."""
        lengths = self._lengths[names]
        owners = np.repeat(np.arange(len(names)), lengths)
        shifts = self._starts[names] - (np.cumsum(lengths) - lengths)
        nodes = self._nodes[np.arange(len(owners)) + shifts[owners]]
        parts = pl.DataFrame({"owner": owners, "part": self.words.gather(words[nodes])})
        texts = parts.group_by("owner", maintain_order=True).agg("part")["part"].list.join("")
        return texts.str.strip_prefix(_ROOT)
