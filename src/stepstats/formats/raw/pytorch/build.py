"""A PyTorch window's steps: the export, read as anyone's would be, and what capture added to it."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from stepstats.capture.pytorch import shortages
from stepstats.capture.window import Step
from stepstats.dialects.pytorch.devices import allocator_name
from stepstats.dialects.tables import interpreted_trace
from stepstats.errors import StepstatsError
from stepstats.formats import streams
from stepstats.formats.kineto.read import Export
from stepstats.formats.pytorch import memory as pytorch_memory
from stepstats.formats.pytorch import ops as pytorch_ops
from stepstats.formats.raw.ending import run_peaks
from stepstats.formats.raw.pytorch import buffers, counters, dataflow, handover
from stepstats.formats.raw.pytorch.compiled import Compiled
from stepstats.formats.raw.pytorch.observed import Observed
from stepstats.formats.raw.sidecar import Built, RawWindow
from stepstats.formats.source import Source
from stepstats.trace import intervals, lifetimes
from stepstats.trace.schema import Int, end_ns, inside_ns, is_host, is_work
from stepstats.trace.tables import built

# Of ops that ran between two steps, or in one that raised.
_NO_STEP = -1
_NEVER_NS = 2**62
_PREFETCHED = (
    "the DataLoader's workers got ahead while the Recorder saved each step, so waiting for input, "
    "and the step, can be longer than recorded; `stepstats record` makes no such pause"
)
_UNTRACED = (
    "a debugger, a tracer or a signal handler's exception displaced our trace function, so a step "
    "has no modules or lines"
)
_ONLY_IN_WARM_UP = (
    "the only prefill was in the warm-up, so its time may include work that is done just once"
)
_NO_DATAFLOW = "this version of PyTorch does not say which tensors ops read, so there are no edges"

# By its sidecar, what the window that was built last left. Windows are mostly built in order.
_last_left: dict[Path, pl.DataFrame] = {}


def build(window: RawWindow) -> Iterator[Built]:
    whole = Whole(window, _left_for(window))
    _last_left.clear()
    _last_left[window.sidecar] = handover.left_by(whole.allocations)
    return map(whole.one_step, window.steps)


def _left_for(window: RawWindow) -> pl.DataFrame | None:
    """What the windows left that ran before this one, with no step between any two."""
    unbuilt: list[RawWindow] = []
    left = None
    for earlier in window.just_before():
        if (left := _last_left.get(earlier.sidecar)) is not None:
            break
        unbuilt.append(earlier)
    try:
        for earlier in reversed(unbuilt):
            left = handover.left_by(Whole(earlier, left).allocations)
    except Exception:  # That window's own reader says what is wrong with it.
        return None
    return left


class Whole:
    """All that the window saw. Buffers outlive steps, so they are followed through all of it."""

    def __init__(self, window: RawWindow, left: pl.DataFrame | None = None) -> None:
        """`left` is from `handover.left_by`, for the window just before."""
        self._window, self._stored = window, window.observed
        self._observed = observed = Observed(window)
        export = Export(
            Source(window.folder / "kineto.json"),
            self._stored["accelerator"],
            drop_odd_names=bool(self._stored["odd_names"]),
        )
        events = _in_own_step(export.take_events(_bounds(window.watched)), window.watched)
        events = _with_names(events, dict(self._stored["odd_names"]))
        self._compiled = compiled = Compiled(window, observed)
        events = self._placed_in_source(compiled.with_kernels(events))
        ops = pytorch_ops.to_ops(events)
        # A device that is far behind can still be running what was launched before the window.
        ops = ops.with_columns(ops["step"].set(streams.is_from_before(ops), _NO_STEP))
        self.ops = ops = compiled.placed(ops)
        self._memory, self._failures = export.memory_events(ops)
        self.inputs = inputs = observed.inputs()
        self.allocations, self._allocators = buffers.to_tables(
            ops, self._memory, observed.held(), observed.sightings, observed.parameters, inputs
        )
        self.allocations = compiled.with_makers(self.allocations, ops)
        if left is not None:
            self.allocations = handover.with_origins(self.allocations, left)
        self._stated = self._stated_tables(export)
        self._warnings = export.warnings + [_PREFETCHED] * self._stored["loader_got_ahead"]
        self._warnings += [_NO_DATAFLOW] * (self.inputs is None) + compiled.warnings

    def one_step(self, step: Step) -> Built:
        is_own = self.ops["step"] == step.number
        # For each of the window's ops, its row in this step.
        new_id = intervals.new_rows(is_own)
        ops = self.ops.filter(is_own)
        ops = ops.with_columns(*_renumbered(ops, new_id, "id", "parent", "forward"), step=0)
        if ops.is_empty() and self._window.steps == [step] and not step.error:
            raise StepstatsError("no PyTorch op ran; for another runtime, pass its own callable")
        warnings = self._warnings + [_UNTRACED] * (step.number in self._stored["untraced_steps"])
        warnings += [_ONLY_IN_WARM_UP] * step.is_on_trial
        tables = self._memory_of(step, new_id, warnings)
        tables |= self._dataflow_of(step, ops, tables["allocations"])
        stated, readings = self._stated["collectives"], self._stated["counters"]
        tables |= {
            "devices": self._stated["devices"],
            "collectives": stated.with_columns(_renumbered(stated, new_id, "op_id")),
            "counters": pl.concat(
                [readings.filter(step=step.number), run_peaks(self._window, step)], how="diagonal"
            ).with_columns(step=0),
            "calls": self._observed.calls.filter(
                pl.col("start_ns") >= step.start_ns, pl.col("end_ns") <= step.until_ns
            ),
            "interruptions": self._compiled.interruptions(step, ops),
        }
        if step.error:
            tables["failures"] = self._failure_of(step, new_id)
        bounds = {"start_ns": step.start_ns, "end_ns": step.until_ns}
        steps = pl.DataFrame([bounds | {"previous_end_ns": self._previous_end_ns(step)}])
        linked = ops.with_columns(forward_op="forward")
        trace = interpreted_trace("", warnings, steps=steps, ops=linked, **tables)
        return Built(step, trace, self._compiled.message(step, ops))

    def _stated_tables(self, export: Export) -> dict[str, pl.DataFrame]:
        tables = export.stated_tables(self.ops, self._memory, _bounds(self._window.watched))
        stated = {name: built(tables[name]) for name in ("devices", "collectives", "counters")}
        # The export describes every device of the machine, and each step's file would repeat them.
        used = [device["device"] for device in self._window.run["devices"]]
        return stated | {"devices": stated["devices"].filter(pl.col("device").is_in(used))}

    def _placed_in_source(self, events: pl.DataFrame) -> pl.DataFrame:
        """Add the `module`, `line` and `gap_module` that Python was in."""
        # If one stretch of Python fills most of a gap between ops, it covers the gap's middle.
        idle_since_ns = pl.when(pl.col("kind") == "op").then(end_ns).cum_max().forward_fill()
        gap_ns = pl.col("start_ns") - idle_since_ns.shift().over("lane", "step")
        middle_ns = pl.when(gap_ns > 0).then(pl.col("start_ns") - gap_ns // 2)
        followed = is_host & ~pl.col("step").is_in(self._stored["untraced_steps"])

        def at(time_ns: pl.Expr, changes: pl.DataFrame) -> pl.Series:
            times = events.select("lane", time_ns=pl.when(followed).then(time_ns).fill_null(0))
            found = times.with_row_index().sort("time_ns")
            found = found.join_asof(changes, on="time_ns", by="lane", check_sortedness=False)
            return found.sort("index")[changes.columns[-1]]

        modules = self._observed.modules()
        return events.with_columns(
            line=at(inside_ns, self._observed.lines()),
            module=at(inside_ns, modules),
            gap_module=at(middle_ns, modules),
        )

    def _until_ns(self, step: Step) -> int:
        """As in an export, a step's memory runs from its start to the next one's."""
        later = (other.start_ns for other in self._window.watched if other.start_ns > step.start_ns)
        return step.until_ns if step.error else next(later, _NEVER_NS)

    def _memory_of(
        self, step: Step, new_id: pl.Series, warnings: list[str]
    ) -> dict[str, pl.DataFrame]:
        until_ns = self._until_ns(step)
        allocations = lifetimes.within(self.allocations, step.start_ns, until_ns)
        # What an earlier step left behind is no longer temporary.
        is_left = lifetimes.held_before & (pl.col("category") == "temporary")
        allocations = allocations.with_columns(
            *_renumbered(allocations, new_id, "op_id", "node"),
            category=pl.when(is_left).then(pl.lit("input")).otherwise("category"),
        )
        events = self._memory.filter(pl.col("time_ns").is_between(step.start_ns, until_ns, "left"))
        stated = pytorch_memory.counters_of(
            events.with_columns(_renumbered(events, new_id, "op_id"))
        )
        allocators = (
            self._allocators.select("allocator", "device", "baseline_known")
            .join(allocations, on="device", how="semi", maintain_order="left")
            .join(stated, on="device", how="left", maintain_order="left")
        )
        readings = self._observed.counters(step.number)
        warnings += counters.disagreements(allocations, allocators, readings)
        for device in self._silent_devices(readings):
            *stand_ins, warning = counters.stand_in(readings.filter(device=device), step.start_ns)
            allocations, allocators = (
                pl.concat([rows.filter(pl.col("device") != device), more], how="diagonal_relaxed")
                for rows, more in zip((allocations, allocators), stand_ins, strict=True)
            )
            warnings.append(warning)
        allocations = allocations.with_columns(id=pl.int_range(pl.len()))
        return {"allocations": allocations, "allocators": allocators}

    def _silent_devices(self, readings: pl.DataFrame) -> list[str]:
        """Those that ops worked on, though their allocator reported nothing in the whole window."""
        used = {*self.ops["device"].unique(), *self.ops["placement"].unique()}
        if self.inputs is not None:
            used.update(self.inputs["device"].unique())
        return sorted(set(readings["device"]) & used - set(self._memory["device"].unique()))

    def _dataflow_of(
        self, step: Step, ops: pl.DataFrame, allocations: pl.DataFrame
    ) -> dict[str, pl.DataFrame]:
        if self.inputs is None:
            return {}
        op_ids = ops.filter(pl.col("kind").is_in(["op", "range"])).select("external_id", op_id="id")
        inputs = self.inputs.join(
            op_ids.unique("external_id", keep="first"), on="external_id", maintain_order="left"
        ).sort("op_id", maintain_order=True)
        sightings = self._observed.sightings.filter(
            pl.col("time_ns").is_between(step.start_ns, self._until_ns(step))
        )
        tensors, edges = dataflow.to_tables(ops, inputs, allocations, sightings)
        return {"tensors": tensors, "edges": edges}

    def _failure_of(self, step: Step, new_id: pl.Series) -> pl.DataFrame:
        reported = self._failures.filter(pl.col("time_ns").is_between(step.start_ns, step.until_ns))
        row = reported.with_columns(_renumbered(reported, new_id, "op_id")).tail(1)
        if row.is_empty():  # The allocator reported no event.
            stated = {
                "device": shortages.device(step.error or "", self._stored["accelerator"]),
                "requested_bytes": shortages.requested_bytes(step.error or ""),
            }
            row = pl.DataFrame([stated])
        allocator = allocator_name(pl.col("device"))
        return row.with_columns(allocator=allocator, message=pl.lit(step.error))

    def _previous_end_ns(self, step: Step) -> int | None:
        if not self._window.step_before(step):
            return None
        earlier = self.ops.filter(is_work, pl.col("step").is_between(0, step.number - 1))
        reached_ns: int | None = earlier.select(end_ns.max()).item()
        return reached_ns


def _bounds(watched: list[Step]) -> pl.DataFrame:
    # A step that never finished has no end that a range could reach past.
    rows = [
        (step.start_ns, step.end_ns, step.number if step.end_ns or step.error else _NO_STEP)
        for step in watched
    ]
    columns = dict.fromkeys(("start_ns", "end_ns", "step"), Int)
    return pl.DataFrame([(0, 0, _NO_STEP), *rows], columns, orient="row")


def _in_own_step(events: pl.DataFrame, watched: list[Step]) -> pl.DataFrame:
    """Take out of its step what began on the host after that had ended."""
    ends = {step.number: step.until_ns for step in watched if step.end_ns or step.error}
    is_late = is_host & (pl.col("start_ns") > pl.col("step").replace_strict(ends, default=0))
    return events.with_columns(step=pl.when(is_late).then(_NO_STEP).otherwise("step"))


def _with_names(events: pl.DataFrame, names: dict[int, str]) -> pl.DataFrame:
    name = pl.col("external_id").replace_strict(names, default=None, return_dtype=pl.String)
    is_op = pl.col("kind").is_in(["op", "range"])
    return events.with_columns(op=pl.coalesce(pl.when(is_op).then(name), "op"))


def _renumbered(rows: pl.DataFrame, new_id: pl.Series, *columns: str) -> list[pl.Series]:
    return [new_id.gather(rows[name]).alias(name) for name in columns]
