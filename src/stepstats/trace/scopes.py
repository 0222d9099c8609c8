"""How modules nest, and what to call work outside any."""

import polars as pl

# Taking this off a module's name gives the module above it.
LAST_SEGMENT = r"[./]*[^./]*$"
# An op's module. Work outside any goes by its phase, in brackets.
module_or_phase = pl.coalesce(
    "module",
    pl.col("phase").replace_strict(
        {phase: f"({phase})" for phase in ("optimizer", "data", "communication")},
        default="(no module)",
    ),
)
