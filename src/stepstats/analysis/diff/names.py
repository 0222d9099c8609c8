"""Which row of one trace is which row of another: shifted numbering, and kinds of op."""

import re

import polars as pl

from stepstats.trace import intervals

# Matched against whole words of a name, in this order: `FusedBatchNormV3` is "fused batch norm v".
_KINDS = {
    "attention": r"attention|attn|sdpa|fmha",
    "communication": r"nccl\w*|rccl\w*|gloo|c d|collective|all ?(reduce|gather|to all)"
    r"|reduce ?scatter|send|recv",
    "convolution": r"conv|convolution",
    "recurrent": r"lstm|gru|rnn",
    "matrix product": r"mat ?mul|\w*gem[mv]|(add|b|badd?b|addb)?mm|(add)?mv|linear|dot|einsum",
    "normalisation": r"(batch|layer|group|instance|rms)?norm(ali[sz]ation)?|lrn",
    "softmax": r"softmax",
    "pooling": r"(max|avg)?pool(ing)?",
    "reduction": r"reduce|sum|mean|prod|a?max|a?min|arg(max|min)|var|std|cumsum|top ?k|sort|loss",
    "data movement": r"copy|memcpy|memset|clone|contiguous|to|cast|convert|transpose|t|permute"
    r"|reshape|view|flatten|(un)?squeeze|expand|broadcast|cat|concat(enate)?|stack|split|chunk"
    r"|unbind|slice|select|narrow|index|gather|scatter|embedding|pad|tile|repeat|reorder|identity"
    r"|empty|zeros?|ones|fill|detach|strided|shape|pack|unpack|bitcast",
    "elementwise": r"add|r?sub(tract)?|mul(tiply)?|div(ide)?|neg|abs|pow|exp|log|r?sqrt|square|erf"
    r"|sin|cos|tanh|sigmoid|relu|gelu|silu|elu|softplus|hard\w*|threshold|clamp|clip|where|dropout"
    r"|maximum|minimum|reciprocal|lerp|addc(mul|div)|eq|equal|less|greater|elementwise",
}
_PATTERNS = {kind: re.compile(rf"\b({words})\b") for kind, words in _KINDS.items()}


def kind_of(op: str) -> str | None:
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", op)).lower()
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.search(words)), None)


def op_kinds(ops: pl.DataFrame) -> pl.Series:
    """The kind of the outermost op that has one: a copy inside a convolution is convolution."""
    known = {op: kind_of(op) for op in ops["op"].drop_nulls().unique()}
    kinds = ops["op"].replace_strict(known, default=None, return_dtype=pl.String)
    marked = kinds.is_not_null() & ~ops["kind"].is_in(["range", "launch", "sync"])
    return kinds.gather(intervals.outermost(ops["parent"], marked)).fill_null("other")


def paired(base: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """`name` in the base and `name_new`, for what is the same thing in both.

    Each table has a row per op, with the `name` of its group, `op` and `input_shapes`.
    """
    names = base.select("name").unique()
    if names["name"].sort().equals(new["name"].unique().sort()):
        return names.with_columns(name_new="name")
    left, right = _described(base), _described(new)
    found = []
    for keys in (["stem"], ["stem", "types", "shapes"], ["stem", "types"], ["name"]):
        matched = _paired(left, right, keys)
        found.append(matched)
        left = left.join(matched, on="name", how="anti", maintain_order="left")
        right = right.join(
            matched, left_on="name", right_on="name_new", how="anti", maintain_order="left"
        )
    return pl.concat(found)


def _described(ops: pl.DataFrame) -> pl.DataFrame:
    """A row per name, in numerical order, with what identifies it apart from its numbers."""
    name = pl.col("name")
    padded = name.str.replace_all(r"\d+", "00000000$0").str.replace_all(r"0*(\d{9})", "$1")
    return (
        ops.group_by("name")
        .agg(
            types=(pl.col("op").hash() // 2**32).unique().sum(),
            shapes=(pl.col("input_shapes").hash() // 2**32).unique().sum(),
        )
        .with_columns(stem=name.str.replace_all(r"[_.]?\d+", ""))
        .sort(padded, "name")
    )


def _paired(left: pl.DataFrame, right: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Within groups alike in `keys`: by name if no number moved, and otherwise in order."""
    left, right = (
        side.select("name", group=pl.struct(keys).hash()).with_columns(
            place=pl.int_range(pl.len()).over("group"), size=pl.len().over("group")
        )
        for side in (left, right)
    )
    # A stem alone says too little to reorder by, so there the names must all be the same.
    by_stem = keys == ["stem"]
    needed = (pl.max_horizontal if by_stem else pl.min_horizontal)("size", "size_new")
    kept = left.join(right, on=["group", "name"], suffix="_new").filter(
        pl.len().over("group") == needed
    )
    same = kept.select("name", name_new="name")
    if by_stem:
        return same
    moved = left.join(kept, on="group", how="anti").join(
        right, on=["group", "place"], suffix="_new"
    )
    return pl.concat([same, moved.select("name", "name_new")])
