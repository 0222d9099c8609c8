"""Protobuf messages to and from Polars columns. This is the one place that uses ptars."""

from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import polars as pl
from google.protobuf.message import Message


@cache
def _handler(descriptor: Any) -> Any:
    # It brings in Arrow, which other formats do without.
    import ptars

    return ptars.HandlerPool([descriptor.file]).get_for_message(descriptor)


def decode(message_type: type[Message], payloads: Sequence[bytes]) -> pl.DataFrame:
    """A row per serialised message. Raises ValueError on a malformed one."""
    batch = _handler(message_type.DESCRIPTOR).list_to_record_batch(list(payloads))
    return cast(pl.DataFrame, pl.from_arrow(batch))


def encode(message_type: type[Message], rows: pl.DataFrame) -> list[bytes]:
    """A serialised message per row. Columns are matched to fields by name; nulls stay unset."""
    import pyarrow as pa

    handler = _handler(message_type.DESCRIPTOR)
    fields = handler.schema()
    table = rows.select(name for name in rows.columns if name in fields.names).to_arrow(
        compat_level=pl.CompatLevel.oldest()
    )

    # ptars takes only the exact types of its own schema, which Polars does not produce.
    def narrowed(given: Any, wanted: Any) -> Any:
        if pa.types.is_struct(wanted):
            return pa.struct((f.name, narrowed(f.type, wanted.field(f.name).type)) for f in given)
        if pa.types.is_list(wanted):
            return pa.list_(narrowed(given.value_type, wanted.value_type))
        return wanted

    table = table.cast(pa.schema(narrowed(pa.struct(table.schema), pa.struct(fields))))
    encoded = (handler.record_batch_to_array(batch) for batch in table.to_batches())
    return [payload for array in encoded for payload in array.to_pylist()]


def flatten(rows: pl.DataFrame, column: str) -> pl.DataFrame:
    """A row per element of a repeated field, with a message's fields as columns."""
    elements = rows.explode(column, empty_as_null=False, keep_nulls=False)
    return elements.unnest(column) if elements.schema[column] == pl.Struct else elements
