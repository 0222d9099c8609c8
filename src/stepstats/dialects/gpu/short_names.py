"""C++ kernel names, cut down to what tells them apart."""

import re
from functools import lru_cache

_LENGTH = re.compile(r"(?<![SiLT\d])\d{1,3}(?=[A-Za-z_])")
_NAMESPACES = re.compile(r"(?:\(anonymous namespace\)::|\w+::)+")
# In a template's arguments, the functor or inner kernel says what a generic kernel does.
_TELLING = re.compile(r"\w*(?:Functor|Ops?\b|[kK]ernel|_impl|[gG]emm|Epilogue)\w*")
_GENERIC = re.compile(
    r"gpu_kernel_impl\w*|[AB]?(Unary|Binary)Functor|\w*ReduceOp|TensorListMetadata"
)
# CUTLASS and CK start every kernel through one function, whose first argument is the real one.
_LAUNCHER = re.compile(r"Kernel\d?|device_kernel|kentry")
_ARGUMENT = re.compile(r"[A-Z]\w+|cutlass_\w+")


@lru_cache(maxsize=4096)
def short_kernel_name(name: str) -> str:
    """'vectorized_elementwise_kernel<MulFunctor>' for a few hundred characters of template.

    Other names stay as they are.
    """
    if name.startswith("_Z"):
        return _from_mangled(name)
    if not re.match(r"void |[\w:]+[<(].*[>)]$", name):
        return name
    plain = _NAMESPACES.sub("", name.removeprefix("void "))
    base, rest = re.split(r"(?=[<(])|$", plain, maxsplit=1)
    telling = [word for word in _TELLING.findall(rest) if not _GENERIC.fullmatch(word)]
    if not base:
        return name
    if _LAUNCHER.fullmatch(base) and not telling:
        telling = _ARGUMENT.findall(rest)
    return f"{base}<{telling[0]}>" if telling and rest.startswith("<") else base


def _from_mangled(name: str) -> str:
    """Each identifier in a mangled name follows its length."""
    words, offset = [], 0
    while length := _LENGTH.search(name, offset):
        offset = length.end() + int(length[0])
        words.append(name[length.end() : offset])
    telling = [word for word in words if _TELLING.fullmatch(word)]
    for at, word in enumerate(words):
        if _LAUNCHER.fullmatch(word):
            telling = [word, *filter(_ARGUMENT.fullmatch, words[at + 1 :])]
            break
    if not telling:
        return name
    return f"{telling[0]}<{telling[1]}>" if telling[1:] else telling[0]
