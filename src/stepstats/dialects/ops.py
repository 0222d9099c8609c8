"""What an op's name says about it, in whichever runtime it ran."""

import re

import polars as pl

from stepstats.dialects import collectives

# Matched against whole words of a name, in this order: `FusedBatchNormV3` is "fused batch norm v".
_FAMILIES = {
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
_PATTERNS = {family: re.compile(rf"\b({words})\b") for family, words in _FAMILIES.items()}


def family_of(op: str) -> str | None:
    """Such as "matrix product" for `aten::addmm`, `MatMul` and `dot` alike."""
    if collectives.is_kernel_name(op):
        return "communication"
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", op)).lower()
    return next((family for family, pattern in _PATTERNS.items() if pattern.search(words)), None)


def hides_its_reads(op: pl.Expr) -> pl.Expr:
    """A compiled region or a captured graph can use a buffer with no edge to show it."""
    return op.str.contains("(?i)compiled|xla|graphlaunch")


def short_name(op: str) -> str:
    """The name without the prefix that most ops of its runtime share: `addmm`, `MulBackward0`."""
    return re.sub("^aten::|^autograd::engine::evaluate_function: ", "", op)
