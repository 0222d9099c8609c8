"""A PyTorch step that ran out of memory with no profiler on, from the census taken then."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from stepstats.capture.pytorch import shortages
from stepstats.dialects.pytorch.devices import allocator_name
from stepstats.formats.raw.pytorch import buffers
from stepstats.formats.raw.pytorch.build import Whole
from stepstats.formats.raw.pytorch.matching import Node, Place, Traced
from stepstats.formats.raw.pytorch.observed import Observed
from stepstats.formats.raw.sidecar import Built, RawWindow
from stepstats.trace import units
from stepstats.trace.labels import BUCKET, COUNTED_ONLY, UNEXPLAINED
from stepstats.trace.making import make_trace
from stepstats.trace.model import Trace
from stepstats.trace.schema import Int, Text

_WHERE = ["device", "address"]
_SHAPE = {"dtype": Text, "shape": pl.List(Int)}
_UNKNOWN_OP = "an unknown op"
_CENSUS = (
    "step {} was not traced, so its holders come from a census taken when it failed, which misses "
    "what the failing op had allocated for itself, and may miss what a checkpoint recomputed for it"
)
_LATE = (
    "that census came after Python had dropped what only the failing call held, which can be a "
    "part of the autograd graph"
)
_NO_STOP = (
    "the graph does not show where the backward pass stopped, so the gradients that it was passing "
    "on are missing"
)
_DOUBT = (
    "the backward pass makes several requests of that size in a row, so it may have held up to {} "
    "more or less"
)
# A device's counter includes the rounding of each block.
_ROUNDING_BYTES = 512


class _Stop(NamedTuple):
    """A request at which the backward pass may have failed."""

    node: int
    op: str | None
    # Each with its device, bytes, dtype, shape, its node, and whether it is a gradient.
    dropped: list[list[Any]]

    @property
    def held_bytes(self) -> int:
        return sum(tensor[1] for tensor in self.dropped)


def build(window: RawWindow) -> Iterator[Built]:
    (step,) = window.steps
    yield Built(step, _Aftermath(window).to_trace())


class _Aftermath:
    def __init__(self, window: RawWindow) -> None:
        self._window, self._stored = window, window.observed
        self._step, self._observed = window.steps[0], Observed(window)
        self._message = self._step.error or ""
        self._device = shortages.device(self._message, self._stored["accelerator"])
        self._nodes = [Node(*row) for row in self._stored["nodes"]]
        self._held = self._observed.held().drop("free_ns").with_row_index("id").cast({"id": Int})
        # The rows of `ops`, each of which stands for an op that was not timed.
        self._ops: dict[Place, int] = {}

        self._readings = self._observed.counters(self._step.number).filter(device=self._device)
        self._stops = self._likely_stops()
        self._stop = self._stops[len(self._stops) // 2] if self._stops else None

        self._module = self._observed.names.get(self._stored["module"])
        file, number = self._stored["line"] or (None, None)
        self._line = file and f"{window.shortened(file)}:{number}"
        self._places: list[Place | None] = [None] * len(self._nodes)
        self._matched_failure: Place | None = None
        self._whole, traced = _traced_earlier(window) if self._nodes else (None, None)
        if traced:
            self._places, self._matched_failure = traced.match(
                self._nodes, self._stored["next_number"], self._module, self._line
            )

    def to_trace(self) -> Trace:
        step, device = self._step, pl.col("device")
        failure = {
            "device": self._device,
            "requested_bytes": shortages.requested_bytes(self._message),
            "op_id": self._op_id(self._failed_op()),
            "message": self._message,
        }
        held = pl.concat([self._census(), self._dropped(), self._buckets()], how="diagonal")
        held = pl.concat([held, self._uncounted(held)], how="diagonal")
        held = held.with_columns(id=pl.int_range(pl.len()), allocator=allocator_name(device))
        ops = pl.DataFrame(list(self._ops), dict.fromkeys(Place._fields, Text), orient="row")
        shapes = held.drop_nulls("op_id").select("op_id", "bytes", *_SHAPE, allocation="id")
        return make_trace(
            "",
            self._warnings(),
            steps=pl.DataFrame({"start_ns": [step.start_ns], "end_ns": [step.until_ns]}),
            ops=ops.with_columns(
                pl.col("node").fill_null(pl.col("op").str.replace_all(r"\W+", "_")),
                device=pl.lit("CPU:0"),
                start_ns=step.until_ns,
                duration_ns=0,
            ),
            allocations=held.with_columns(alloc_ns=step.until_ns),
            tensors=shapes.with_columns(slot=pl.int_range(pl.len()).over("op_id")),
            allocators=held.select(
                "allocator", "device", inferred=True, counter_doubt=pl.lit("census")
            ).unique(maintain_order=True),
            failures=pl.DataFrame([failure]).with_columns(allocator=allocator_name(device)),
        )

    def _warnings(self) -> list[str]:
        stored = self._stored
        in_backward = stored["phase"] == "backward"
        warnings = [_CENSUS.format(self._step.number)]
        if not (stored["holds_inputs"] or in_backward):
            warnings.append(
                _LATE + "; --until-oom takes it earlier" * (not self._window.plan.until_oom)
            )
        warnings += [_NO_STOP] * (in_backward and not self._stop)
        if self._stop and len(self._stops) > 1:
            doubt_bytes = max(abs(one.held_bytes - self._stop.held_bytes) for one in self._stops)
            warnings.append(_DOUBT.format(units.size(doubt_bytes)))
        return warnings

    def _likely_stops(self) -> list[_Stop]:
        """What the failure set free can tell which it was."""
        stops = [_Stop(*row) for row in self._stored["stops"]]
        if stops and (room_bytes := self._stored["room_bytes"]) is not None:
            return [min(stops, key=lambda stop: abs(stop.held_bytes - room_bytes))]
        for _, _, held_bytes, peak_bytes in self._readings.drop_nulls().iter_rows():
            gone_bytes = (shortages.held_bytes(self._message) or peak_bytes) - held_bytes
            for stop in stops:
                if abs(gone_bytes - stop.held_bytes) <= _ROUNDING_BYTES * len(stop.dropped):
                    return [stop]
        return stops

    def _failed_op(self) -> Place:
        stored, matched = self._stored, self._matched_failure
        if stored["phase"] == "backward":
            if stop := self._stop:
                place = self._backward_op(stop.node)
                return place._replace(op=stop.op or place.op)
            return Place(_UNKNOWN_OP, None, self._line, "backward")
        op = stored["op"] or (matched.op if matched else _UNKNOWN_OP)
        return Place(op, self._module, self._line, stored["phase"] or (matched and matched.phase))

    def _forward_op(self, at: int) -> Place:
        """Without a match, all that is known of a node's op is the node's own name."""
        return self._places[at] or Place(self._nodes[at].name, None, None, "forward")

    def _backward_op(self, at: int) -> Place:
        _, module, line, *_ = self._forward_op(at)
        return Place(self._nodes[at].name, module, line, "backward")

    def _op_id(self, place: Place) -> int:
        return self._ops.setdefault(place, len(self._ops))

    def _census(self) -> pl.DataFrame:
        held, observed = self._held, self._observed
        ids = held.select(*_WHERE, allocation="id")
        sighted = observed.sightings.join(ids, on=_WHERE, maintain_order="left")
        purposes = buffers.purposes(sighted.drop_nulls("category"), observed.parameters)
        # Of a storage's views, the largest shows its shape best.
        count = pl.col("shape").list.eval(pl.element().product()).list.first()
        shapes = sighted.sort(count, descending=True, maintain_order=True)
        shapes = shapes.unique("allocation", keep="first").select(*_SHAPE, id="allocation")
        held = (
            held.join(purposes, on="id", how="left", maintain_order="left")
            .join(shapes, on="id", how="left", maintain_order="left")
            .join(self._named(), on=_WHERE, how="left", maintain_order="left")
            .join(self._made(), on=_WHERE, how="left", maintain_order="left")
        )
        # A node also saves what no op of the graph made, such as a parameter or the batch.
        is_older = pl.col("only_saved") & (
            pl.col("purpose").is_not_null() | pl.col("variable").is_not_null()
        )
        is_state = pl.col("purpose").is_not_null() & (pl.col("purpose") != "input")
        at = held.select(pl.when(~is_older & ~is_state).then("node")).to_series()
        op_ids = [None if one is None else self._op_id(self._forward_op(one)) for one in at]
        holding_module = pl.when(pl.col("purpose").is_null()).then("holding_module")
        has_maker = at.is_not_null()
        is_matched = pl.Series([one is not None and bool(self._places[one]) for one in at])
        return held.select(
            "device",
            "bytes",
            *_SHAPE,
            op_id=pl.Series(op_ids, dtype=Int),
            category=pl.when(has_maker)
            .then(pl.lit("activation"))
            .otherwise(pl.coalesce("purpose", "local", "category")),
            label=pl.when(~is_matched).then(pl.coalesce("label", "variable")),
            module=pl.when(~has_maker).then(pl.coalesce("module", holding_module)),
        )

    def _named(self) -> pl.DataFrame:
        columns = {"device": Text, "address": Int, "variable": Text, "local": Text, "number": Int}
        named = pl.DataFrame(self._stored["named"], columns, orient="row")
        modules = [self._observed.names.get(number) for number in named["number"]]
        return named.with_columns(holding_module=pl.Series(modules, dtype=Text)).unique(
            _WHERE, keep="first"
        )

    def _made(self) -> pl.DataFrame:
        """The earliest `node` that made each storage, or if none did, that saved it."""
        columns = {"device": Text, "address": Int, "node": Int, "only_saved": pl.Boolean()}
        made = pl.DataFrame(self._stored["made"], columns, orient="row")
        return made.sort("only_saved", "node").unique(_WHERE, keep="first")

    def _dropped(self) -> pl.DataFrame:
        rows = []
        for *described, at, is_gradient in self._stop.dropped if self._stop else ():
            place_of = self._backward_op if is_gradient else self._forward_op
            op_id = None if at is None else self._op_id(place_of(at))
            rows.append((*described, op_id, "temporary" if is_gradient else "activation"))
        columns = {"device": Text, "bytes": Int, **_SHAPE, "op_id": Int, "category": Text}
        table = pl.DataFrame(rows, columns, orient="row")
        return table.with_columns(pl.col("dtype").str.strip_prefix("torch."))

    def _buckets(self) -> pl.DataFrame:
        """Python cannot reach DDP's buckets, but they last, and the traced step saw them."""
        if self._whole is None:
            return pl.DataFrame()
        lasting = self._whole.allocations.filter(
            pl.col("free_ns").is_null(), pl.col("label") == BUCKET
        )
        missed = lasting.join(self._held, on=_WHERE, how="anti")
        return missed.select("device", "bytes", "category", "label")

    def _uncounted(self, held: pl.DataFrame) -> pl.DataFrame:
        """What the device's own counter had beyond the census, such as libraries' workspaces."""
        # The counter was read after the backward pass had dropped its gradients.
        dropped_bytes = self._stop.held_bytes if self._stop else 0
        read_bytes = [size + dropped_bytes for size in self._readings["held_bytes"].drop_nulls()]
        counted_bytes = shortages.held_bytes(self._message) or max(read_bytes, default=0)
        size_bytes = counted_bytes - int(held.filter(device=self._device)["bytes"].sum())
        row = {"device": self._device, "bytes": size_bytes, "category": UNEXPLAINED}
        return pl.DataFrame([row | {"label": COUNTED_ONLY}]).filter(pl.col("bytes") > 0)


def _traced_earlier(window: RawWindow) -> tuple[Whole | None, Traced | None]:
    """The process's latest window with a backward pass, and its last such step."""
    for earlier in window.earlier():
        steps = [s for s in earlier.steps if s.end_ns and s.kind in (None, "train") and not s.error]
        if earlier.builder == "pytorch" and steps:
            whole = _whole_of(earlier.sidecar)
            for step in reversed(steps):
                if traced := Traced(whole.ops, whole.inputs, step.number):
                    return whole, traced
    return None, None


@lru_cache(maxsize=1)
def _whole_of(sidecar: Path) -> Whole:
    """A job may fail in several steps. Raw files never change, and no two have the same name."""
    return Whole(RawWindow(sidecar))
