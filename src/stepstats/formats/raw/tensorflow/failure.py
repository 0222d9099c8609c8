"""TensorFlow's out-of-memory error as a Trace. A failed step leaves nothing but that text."""

import re
from collections.abc import Mapping
from typing import cast

import polars as pl

from stepstats.dialects.tensorflow import dtypes, lanes, scopes
from stepstats.trace.dtypes import size_bytes
from stepstats.trace.making import make_trace
from stepstats.trace.model import Trace

_TENSOR = re.compile(r"OOM when allocating tensor (?:with|of) shape ?\[([\d,]*)\] and type (\w+)")
_BYTES = re.compile(r"to allocate (\d+) bytes")
_PLACE = re.compile(r" on (/\S+) by allocator (\S+)")
_NODE = re.compile(r"\{\{node ([^}]+)\}\}|\[\[(?:node|Node:) ([^\s\]]+)")
_USAGE = re.compile(r"Current usage from device: (\S+), allocator: (\S+)\n((?: +\S.*\n?)*)")
_SIZE = r"(?P<number>\d+(?:\.\d+)?)(?P<unit>[KMGTPE]i)?B"
_HOLDER = re.compile(rf"{_SIZE} from (?P<node>\S+)")
_REMAINDER = re.compile(rf"Remaining (?P<count>\d+) nodes with {_SIZE}")
_UNITS = [None, "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]


def trace_of(text: str, op_types: Mapping[str, str]) -> Trace:
    """The failed request and its holders. The optimiser's own nodes are not in `op_types`."""
    usages = list(_USAGE.finditer(text))
    place = _PLACE.search(text) or next(iter(usages), None)
    device = lanes.parse(place[1]).device if place else None
    allocator = place[2] if place else None
    # The error can have a section for each allocator of each device.
    listing = next((m[3] for m in usages if place and m.group(1, 2) == place.group(1, 2)), "")

    holders = [(match["node"], _rounded_size(match)) for match in _HOLDER.finditer(listing)]
    failed = [match[1] or match[2]] if (match := _NODE.search(text)) else []
    nodes = list(dict.fromkeys([*failed, *(node for node, _ in holders)]))
    buffers: list[tuple[int | None, int, str | None]] = [
        (nodes.index(node), size, None) for node, size in holders
    ]
    if rest := _REMAINDER.search(listing):
        buffers.append((None, _rounded_size(rest), f"{rest['count']} smaller holders"))

    ops = pl.DataFrame(
        [(node, op_types.get(node, "unknown")) for node in nodes],
        schema={"node": pl.String, "op": pl.String},
        orient="row",
    )
    where = {"allocator": pl.lit(allocator, pl.String), "device": pl.lit(device, pl.String)}
    allocations = pl.DataFrame(
        buffers, schema={"op_id": pl.Int64, "bytes": pl.Int64, "label": pl.String}, orient="row"
    )
    failures = pl.DataFrame(
        {"requested_bytes": [_request(text)], "op_id": [0 if failed else None], "message": [text]}
    ).with_columns(**where)
    warning = (
        "TensorFlow rounds the holders' sizes, and leaves out times and what was held before "
        "the step"
        if buffers
        else "TensorFlow's error names no holders; it lists only what finished ops of this step "
        "hold, and only when a session is asked to"
    )
    return make_trace(
        "TensorFlow",
        [warning],
        ops=scopes.with_scopes(ops).with_columns(device=where["device"], start_ns=0, duration_ns=0),
        allocations=allocations.with_columns(alloc_ns=0, **where),
        allocators=failures.select("allocator", "device", inferred=True).drop_nulls(),
        failures=failures,
    )


def _request(text: str) -> int | None:
    if tensor := _TENSOR.search(text):
        shape = pl.lit([int(size) for size in tensor[1].split(",") if size], pl.List(pl.Int64))
        dtype = pl.lit(dtypes.RENAMED.get(tensor[2], tensor[2]))
        return cast(int | None, pl.select(size_bytes(shape, dtype)).item())
    return int(stated[1]) if (stated := _BYTES.search(text)) else None


def _rounded_size(match: re.Match[str]) -> int:
    return round(float(match["number"]) * (1 << 10 * _UNITS.index(match["unit"])))
