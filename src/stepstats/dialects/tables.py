"""A reader's tables as a Trace, with the columns that follow from the names in them."""

from collections.abc import Iterable

from stepstats.dialects import collectives
from stepstats.trace.making import make_trace
from stepstats.trace.model import Table, Trace, changed
from stepstats.trace.schema import conform


def interpreted_trace(format: str, warnings: Iterable[str] = (), **tables: Table) -> Trace:
    """As `make_trace`, and it also fills `collectives`.

    A reader gives as `collectives` only what its file states.
    """
    stated = tables.pop("collectives", None)
    assert not callable(stated)
    trace = make_trace(format, warnings, **tables)
    build = collectives.table_builder(trace.ops, conform("collectives", stated))
    return changed(trace, collectives=lambda: conform("collectives", build()))
