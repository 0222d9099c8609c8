"""C++ kernel names, cut down to what tells them apart."""

import re

_NAMESPACES = re.compile(r"(?:\(anonymous namespace\)::|\w+::)+")
# In a template's arguments, the functor or inner kernel says what a generic kernel does.
_TELLING = re.compile(r"\w*(?:Functor|Ops?\b|[kK]ernel|_impl|[gG]emm|Epilogue)\w*")
_GENERIC = re.compile(
    r"gpu_kernel_impl\w*|[AB]?(Unary|Binary)Functor|\w*ReduceOp|TensorListMetadata"
)


def short_kernel_name(name: str) -> str:
    """'vectorized_elementwise_kernel<MulFunctor>' for a few hundred characters of template.

    Other names stay as they are.
    """
    if not name.startswith("void ") and "<" not in name and not re.search(r"::.*\)$", name):
        return name
    plain = _NAMESPACES.sub("", name.removeprefix("void "))
    base, rest = re.split(r"(?=[<(])|$", plain, maxsplit=1)
    telling = [word for word in _TELLING.findall(rest) if not _GENERIC.fullmatch(word)]
    if not base:
        return name
    return f"{base}<{telling[0]}>" if telling and rest.startswith("<") else base
