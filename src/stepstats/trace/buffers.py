"""A trace's buffers, each held once however many steps it lives through.

The table `allocations` has a row per buffer and step, so in a run that leaks it grows with the
square of the number of steps. Analyses therefore ask this class, and never for that whole table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import polars as pl

from stepstats.trace import distinct, intervals
from stepstats.trace.lifetimes import held_before
from stepstats.trace.schema import ALLOCATOR_KEY, STEP_KEY, Int, conform

_first, _last, _place = pl.col("first"), pl.col("last"), pl.col("place")
_step_count = _last - _first + 1
_ALLOCATOR = ["allocator", "device"]


@dataclass(frozen=True, eq=False)
class Buffers:
    """`steps` has a `rank` and a `step` in each row, and a step's *place* is its row number there.

    `rows` has a row per buffer, which is held in every step from place `first` to place `last`.
    Its other columns are those of `allocations`, without `rank` and `step`. `alloc_ns` is in the
    first step, and `free_ns` in the last. `id` is its row of `allocations` in the first step, and
    its rows for the later steps follow that one.
    """

    rows: pl.DataFrame
    steps: pl.DataFrame

    @staticmethod
    def of(allocations: pl.DataFrame) -> "Buffers":
        """From rows of `allocations`. Each row counts as a buffer that is held in one step."""
        if allocations.is_empty():
            allocations = conform("allocations")
        opens_step = pl.any_horizontal(
            pl.col(name).ne_missing(pl.col(name).shift()) for name in STEP_KEY
        )
        place = opens_step.cast(Int).cum_sum() - 1
        rows = allocations.with_columns(first=place).with_columns(last=_first).drop(STEP_KEY)
        return Buffers(rows, allocations.select(STEP_KEY).filter(opens_step))

    @staticmethod
    def lasting(allocations: pl.DataFrame, last_step: pl.Series, steps: pl.DataFrame) -> "Buffers":
        """Each row is held from its `step` to its `last_step`, and in all that began between."""
        steps = steps.sort("rank", "start_ns", maintain_order=True).select(STEP_KEY)
        places = steps.with_columns(place=pl.int_range(pl.len()))

        def place_of(step: pl.Series) -> pl.Series:
            keys = allocations.select("rank", step=step)
            return keys.join(places, on=STEP_KEY, how="left", maintain_order="left")["place"]

        first, last = place_of(allocations["step"]), place_of(last_step.cast(Int))
        if not (first <= last).fill_null(False).all():
            raise ValueError("a buffer's last step is unknown, or comes before its first")
        rows = allocations.drop(STEP_KEY).with_columns(first=first, last=last)
        return Buffers(_numbered(rows), steps)

    @staticmethod
    def joined(parts: Sequence["Buffers"]) -> "Buffers":
        """One after another. Their ids must already be distinct."""
        offsets = accumulate((len(part.steps) for part in parts), initial=0)
        rows = (
            part.rows.with_columns(_first + offset, _last + offset)
            for part, offset in zip(parts, offsets, strict=False)
        )
        steps = (part.steps for part in parts)
        return Buffers(pl.concat(rows, rechunk=True), pl.concat(steps, rechunk=True))

    def __len__(self) -> int:
        """The number of rows of `allocations`."""
        return int(self.rows.select(_step_count.sum()).item())

    def where(self, *conditions: pl.Expr) -> "Buffers":
        """The buffers that meet conditions on columns that no step changes, such as `bytes`."""
        return Buffers(self.rows.filter(*conditions), self.steps)

    @cached_property
    def allocations(self) -> pl.DataFrame:
        """The whole table, with a row per buffer and step."""
        return self._allocations_in(self._places(pl.lit(True)))

    def in_step(self, rank: int, step: int) -> pl.DataFrame:
        """One step's rows of `allocations`."""
        wanted = (pl.col("rank") == rank) & (pl.col("step") == step)
        return self._allocations_in(self._places(wanted))

    def with_ids(self, ids: pl.Series) -> pl.DataFrame:
        """The rows of `allocations` that have one of these ids."""
        found = _located(self.rows, ids.drop_nulls().unique().sort()).drop_nulls()
        return self._as_allocations(self.rows[found["row"]].with_columns(found["place"]))

    def selected(self, wanted: pl.Expr) -> tuple["Buffers", Callable[[pl.Series], pl.Series]]:
        """What is held in the `wanted` steps, and a function from old ids to new ones or null."""
        places = self._places(wanted)
        rows = self._held_in(places).with_columns(old_id="id", old_first="first", old_last="last")
        rows = rows.with_columns(
            *_own_events(places.gather(rows["low"]), places.gather(rows["high"])),
            first="low",
            last="high",
        )
        rows = _numbered(rows)
        spans = rows.select(
            id="old_id", first="old_first", last="old_last", shift=pl.col("id") - _first
        )
        no_places = pl.repeat(None, len(self.steps), dtype=Int, eager=True)
        new_places = no_places.scatter(places, pl.int_range(len(places), eager=True))

        def new_ids(ids: pl.Series) -> pl.Series:
            found = _located(spans, ids)
            return spans["shift"].gather(found["row"]) + new_places.gather(found["place"])

        return Buffers(rows.select(self.rows.columns), self.steps[places]), new_ids

    def changes(self) -> pl.DataFrame:
        """Every allocation and then every free, with a signed `delta_bytes`."""

        def of_kind(kind: str, place: pl.Expr, sign: int) -> pl.DataFrame:
            return self.rows.select(
                *_ALLOCATOR,
                _id_at(place),
                "op_id",
                order=f"{kind}_order",
                time_ns=f"{kind}_ns",
                delta_bytes=sign * pl.col("bytes"),
                place=place,
            ).drop_nulls("time_ns")

        return self._with_steps(
            pl.concat([of_kind("alloc", _first, 1), of_kind("free", _last, -1)])
        )

    def events(self) -> pl.DataFrame:
        """`changes`, in the order that they happened."""
        changes = self.changes()
        # Allocations and frees each come nearly in order, which NumPy's sort makes use of.
        rows = np.argsort(changes["order"].fill_null(-(2**63)).to_numpy(), kind="stable")
        firsts, steps = distinct.numbered(changes[STEP_KEY])
        if len(firsts) > 1:
            places = changes[STEP_KEY][firsts].select(pl.arg_sort_by(STEP_KEY).arg_sort())
            rows = rows[intervals.grouped(places.to_series().gather(steps).to_numpy()[rows])]
        return changes[rows]

    @cached_property
    def baselines(self) -> pl.DataFrame:
        """For each allocator and step that has buffers, `baseline_bytes`: what it starts with."""
        opening = self.rows.group_by(*_ALLOCATOR, place="first", maintain_order=True).agg(
            baseline_bytes=pl.col("bytes").filter(held_before).sum()
        )
        lasting = self.rows.filter(_last > _first)
        parts = [opening, _carried_over(lasting)] if len(lasting) else [opening]
        return (
            self._with_steps(pl.concat(parts))
            .group_by(ALLOCATOR_KEY, maintain_order=True)
            .agg(pl.col("baseline_bytes").sum())
        )

    @cached_property
    def levels(self) -> pl.DataFrame:
        """`events`, each with `held_bytes`: all that its allocator holds afterwards."""
        events = self.events()
        firsts, places = distinct.numbered(events[ALLOCATOR_KEY])
        keys = events[ALLOCATOR_KEY][firsts]
        before = keys.join(self.baselines, on=ALLOCATOR_KEY, how="left", maintain_order="left")
        growth = pl.col("delta_bytes").cum_sum()
        return events.with_columns(before["baseline_bytes"].gather(places)).with_columns(
            held_bytes=pl.col("baseline_bytes") + (growth.over(places) if len(keys) > 1 else growth)
        )

    def _places(self, wanted: pl.Expr) -> pl.Series:
        return self.steps.with_columns(place=pl.int_range(pl.len())).filter(wanted)["place"]

    def _held_in(self, places: pl.Series) -> pl.DataFrame:
        """The buffers held at any of `places`: from `places[low]` to `places[high]`."""
        if places.is_empty():
            return self.rows.clear().with_columns(low=_first, high=_last)
        rows = self.rows.filter(_first <= places[-1], _last >= places[0])
        low = places.search_sorted(rows["first"], side="left").cast(Int)
        high = places.search_sorted(rows["last"], side="right").cast(Int) - 1
        return rows.with_columns(low=low, high=high).filter(low <= high)

    def _allocations_in(self, places: pl.Series) -> pl.DataFrame:
        rows = self._held_in(places)
        if (rows["low"] < rows["high"]).any():
            each = pl.int_ranges("low", pl.col("high") + 1)
            rows = rows.with_columns(low=each).explode("low", empty_as_null=False)
        rows = rows.with_columns(place=places.gather(rows["low"]))
        return self._as_allocations(rows.drop("low", "high"))

    def _as_allocations(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Buffers as the step at each one's `place` sees them."""
        rows = rows.with_columns(_id_at(_place), *_own_events(_place, _place))
        return self._with_steps(rows).select("id", pl.exclude("id", "first", "last"))

    def _with_steps(self, rows: pl.DataFrame) -> pl.DataFrame:
        """With `rank` and `step` instead of `place`."""
        return self.steps[rows["place"]].hstack(rows.drop("place"))


def _numbered(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(id=_step_count.cum_sum() - _step_count)


def _id_at(place: pl.Expr) -> pl.Expr:
    return pl.col("id") + place - _first


def _own_events(from_place: pl.Expr | pl.Series, to_place: pl.Expr | pl.Series) -> list[pl.Expr]:
    """Seen from only some steps, a buffer has no allocation or free that happened in another."""
    return [
        pl.when(_first == from_place).then(pl.col("alloc_ns", "alloc_order")),
        pl.when(_last == to_place).then(pl.col("free_ns", "free_order")),
    ]


def _located(rows: pl.DataFrame, ids: pl.Series) -> pl.DataFrame:
    """For each id of `allocations`, its buffer's `row` and its step's `place`, or else nulls."""
    spans = rows.select("id", "first", "last").with_row_index("row").sort("id")
    following = spans["id"].search_sorted(ids.fill_null(-1), side="right").cast(Int)
    spans = spans.select(pl.all().gather((following - 1).set(following == 0, None)))
    spans = spans.with_columns(place=_first + ids - pl.col("id"))
    return spans.select(pl.when(_place <= _last).then(pl.col("row", "place")))


def _carried_over(lasting: pl.DataFrame) -> pl.DataFrame:
    """For each allocator and place, the bytes that are left from earlier steps."""
    size = pl.col("bytes")
    arrivals = lasting.select(*_ALLOCATOR, size, place=_first + 1, count=1)
    departures = lasting.select(*_ALLOCATOR, -size, place=_last + 1, count=-1)
    return (
        pl.concat([arrivals, departures])
        .group_by(*_ALLOCATOR, "place")
        .sum()
        .sort("place", *_ALLOCATOR)
        .with_columns(
            pl.col("bytes", "count").cum_sum().over(_ALLOCATOR),
            until=_place.shift(-1).over(_ALLOCATOR),
        )
        .filter(pl.col("count") > 0)
        # A total stands in each step up to the next one that changes it.
        .select(*_ALLOCATOR, place=pl.int_ranges("place", "until"), baseline_bytes=size)
        .explode("place", empty_as_null=False)
    )
