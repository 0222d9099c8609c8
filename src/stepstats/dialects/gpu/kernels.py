"""What a piece of an accelerator's work is, from its name."""

import polars as pl

from stepstats.dialects import collectives

_COPIES = (
    r"^(Memcpy|MEMCPY|__amd_rocclr_copy|copy-(start|done)|(in|out)feed|host (send|recv)"
    r"|(send|recv)(-done)?$)"
)
_MEMSETS = "^(Memset|MEMSET|__amd_rocclr_fill)"


def kind(name: pl.Expr) -> pl.Expr:
    """For a format that does not say which work is a kernel, a copy or a memset."""
    return (
        pl.when(collectives.is_kernel(name))
        .then(pl.lit("collective"))
        .when(name.str.contains(_COPIES))
        .then(pl.lit("copy"))
        .when(name.str.contains(_MEMSETS))
        .then(pl.lit("memset"))
        .otherwise(pl.lit("kernel"))
    )
