"""Modules, lines and buffers for the work inside Inductor's graphs.

The loops here are over the calls of graphs, since each follows a program of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property

import polars as pl

from stepstats.dialects.pytorch.inductor import origins
from stepstats.dialects.pytorch.inductor.graph import Node
from stepstats.dialects.pytorch.inductor.wrapper import Call
from stepstats.dialects.pytorch.ops import compiled_graph, compiled_region
from stepstats.formats.pytorch.ops import allocating_ops
from stepstats.formats.raw.pytorch.compiled.interruptions import line_of
from stepstats.formats.raw.pytorch.compiled.modules import Modules
from stepstats.formats.raw.pytorch.compiled.programs import Program
from stepstats.formats.raw.pytorch.observed import Observed
from stepstats.formats.raw.sidecar import RawWindow
from stepstats.trace import intervals
from stepstats.trace.schema import Int, Text, end_ns, is_host

# A module and a line.
_Place = tuple[str | None, str | None]
_Placer = Callable[[frozenset[Node]], _Place]
_NOT_KEPT = "PyTorch has not kept its graphs"
_REPLAYED = "its calls are not among the profiler's events, as when a CUDA graph replays them"


@dataclass
class _Run:
    """One call of a compiled graph. Its numbers are rows of the window's events."""

    row: int
    program: Program
    rows: dict[Call, int]
    place: _Placer | None = None
    # Of a forward graph: its region, and the module of each of that region's ops.
    region: str = ""
    modules: tuple[int | None, ...] = field(default=(), repr=False)


class Inside:
    def __init__(self, window: RawWindow, observed: Observed) -> None:
        self._window, self._observed = window, observed
        self._regions = window.observed["compiled"]["regions"]
        self._modules = Modules(window.observed["modules"], observed.names)
        self._programs: dict[str, list[Program]] = defaultdict(list)
        texts = window.observed["compiled"]["graphs"]
        for key, graph, wrapper in {(one["key"], one["graph"], one["wrapper"]) for one in texts}:
            self._programs[key].append(Program(graph, wrapper))
        self._runs: list[_Run] = []
        # Steps repeat their calls.
        self._origins, self._placer = cache(self._find_origins), cache(self._make_placer)
        self._modules_of = cache(self._find_modules)
        # Why some graphs were left whole.
        self.faults: set[str] = set()

    def with_kernels(self, events: pl.DataFrame) -> pl.DataFrame:
        rows = events.select("op", "kind", "lane", "start_ns", "duration_ns").with_row_index("row")
        graphs = rows.select("row", "start_ns", end_ns, key=compiled_graph).drop_nulls("key")
        if graphs.is_empty():
            return events
        host = rows.filter(is_host)
        inner = host.with_columns(end_ns, parent=host["row"].gather(intervals.nest(host, ["lane"])))
        inner = inner.filter(pl.col("parent").is_in(graphs["row"].implode()), kind="op")
        by_graph = inner.partition_by("parent", as_dict=True)
        added: list[tuple[int, str, int, int]] = []
        for row, from_ns, until_ns, key in graphs.iter_rows():
            own = by_graph.get((row,), inner.clear())
            names = own["op"].to_list()
            if (program := self._program(key, names)) is None:
                continue
            matched = program.matched(names)
            run = _Run(row, program, {call: own["row"][at] for call, at in matched.items()})
            ends_ns, starts_ns = [from_ns, *own["end_ns"]], [*own["start_ns"], until_ns]
            for kernels, at in program.unreported(matched, len(names)):
                run.rows |= dict.fromkeys(kernels, len(events) + len(added))
                name = " + ".join(kernel.name for kernel in kernels)
                added.append((row, name, ends_ns[at] + 1, max(starts_ns[at] - ends_ns[at] - 2, 0)))
            if program.wrapper.calls and not run.rows:
                self.faults.add(_REPLAYED)
            self._runs.append(run)
        columns = {"row": Int, "op": Text, "start_ns": Int, "duration_ns": Int}
        new = pl.DataFrame(added, columns, orient="row")
        where = events.select("device", "lane", "step", kind=pl.lit("op"))[new["row"]]
        new = new.drop("row").hstack(where)
        joined = pl.concat([events, new], how="diagonal").with_row_index("row")
        joined = joined.sort("start_ns", -pl.col("duration_ns"), maintain_order=True)
        moved = joined["row"].arg_sort().to_list()
        for run in self._runs:
            run.row, run.rows = moved[run.row], {call: moved[at] for call, at in run.rows.items()}
        return joined.drop("row")

    def _program(self, key: str, events: list[str]) -> Program | None:
        try:
            found = self._programs[key]
            # Graphs that are not cached all have the same key.
            found = [one for one in found if len(found) == 1 or one.makes(events)]
            if len(found) == 1 and found[0].fusion:
                return found[0]
            self.faults.add(_NOT_KEPT)
        except (SyntaxError, ValueError) as error:
            self.faults.add(str(error))
        return None

    def placed(self, ops: pl.DataFrame) -> pl.DataFrame:
        if not self._runs:
            return ops
        parent = ops["parent"]
        region = intervals.inherit(parent, ops.select(compiled_region).to_series())
        # The op around a backward graph's call points to the op around the forward graph's.
        forward_op = intervals.inherit(parent, ops["forward"])
        forward_runs: dict[int, _Run] = {}
        found: list[tuple[int, str | None, str | None]] = []
        for run in self._runs:
            forward = run
            if run.program.is_backward:
                forward = forward_runs.get(forward_op[run.row], run)
            elif region[run.row] in self._regions:
                forward_runs[parent[run.row]], run.region = run, region[run.row]
                parameters = self._parameters(ops, run)
                run.modules = self._modules_of(run.region, ops["module"][run.row], parameters)
            if not forward.region:
                continue
            run.place = self._placer(forward.region, forward.program, run.program, forward.modules)
            by_row: dict[int, list[Call]] = defaultdict(list)
            for call, row in run.rows.items():
                by_row[row].append(call)
            for row, calls in by_row.items():
                parts = [run.program.fusion.computed.get(call, set()) for call in calls]
                if run.place and all(parts):
                    found.append((row, *run.place(frozenset().union(*parts))))
        places = pl.DataFrame(found, {"row": Int, "module": Text, "line": Text}, orient="row")
        return ops.with_columns(
            intervals.inherit(
                parent, ops[name].clear(len(ops)).scatter(places["row"], places[name])
            )
            .fill_null(ops[name])
            .alias(name)
            for name in ("module", "line")
        )

    def _parameters(self, ops: pl.DataFrame, run: _Run) -> frozenset[int]:
        """The ids of the parameters that a run's calls read."""
        events = ops["external_id"].gather(list(run.rows.values()))
        return frozenset(owner for event in events for owner in self._read.get(event, ()))

    @cached_property
    def _read(self) -> dict[int, list[int]]:
        if (inputs := self._observed.inputs()) is None:
            return {}
        owners = self._observed.sightings.filter(category="parameter")
        read = inputs.join(
            owners.select("device", "address", "owner").unique(), ["device", "address"]
        )
        return dict(read.group_by("external_id").agg("owner").iter_rows())

    def _find_modules(
        self, region: str, running: str | None, parameters: frozenset[int]
    ) -> tuple[int | None, ...]:
        return tuple(self._modules.of_ops(self._regions[region]["nodes"], running, parameters))

    def _find_origins(self, region: str, forward: Program, own: Program) -> origins.Origins | None:
        try:
            traced = origins.Traced(self._regions[region]["nodes"])
            return traced.origins(forward.graph, None if own is forward else own.graph)
        except ValueError as error:
            self.faults.add(str(error))
            return None

    def _make_placer(
        self, region: str, forward: Program, own: Program, modules: tuple[int | None, ...]
    ) -> _Placer | None:
        if (found := self._origins(region, forward, own)) is None:
            return None
        traced = self._regions[region]["nodes"]

        @cache
        def place(nodes: frozenset[Node]) -> _Place:
            bits = [found.get(node, 0) for node in own.deciding(nodes)]
            if not (bits and all(bits)):
                return None, None
            candidates = {at for one in set(bits) for at in origins.places(one)}
            module = self._modules.common_parent(modules[at] for at in candidates)
            lines = {line_of(self._window, traced[at]["line"]) for at in candidates}
            name = None if module is None else self._modules.names.get(module)
            return name, lines.pop() if len(lines) == 1 else None

        return place

    def with_makers(self, allocations: pl.DataFrame, ops: pl.DataFrame) -> pl.DataFrame:
        if not self._runs:
            return allocations
        runs = {run.row: run for run in self._runs}
        rows = pl.Series("run", list(runs), Int)
        # The wrapper allocates between its events: so far in the op around the graph's call, or in
        # a kernel that has no event.
        callers = allocating_ops(ops, rows)
        around = dict(zip(callers, callers, strict=True))
        for run, caller in zip(self._runs, callers, strict=True):
            around |= {row: caller for call, row in run.rows.items() if not call.event}
        spans = ops.select("start_ns", end_ns)[rows].with_columns(rows, caller=callers)
        caller = pl.col("op_id").replace_strict(around, default=None, return_dtype=Int)
        made = (
            allocations.select("alloc_ns", "alloc_order", caller=caller)
            .with_row_index("at")
            .drop_nulls()
            .sort("alloc_order")
            .join_asof(
                spans, left_on="alloc_ns", right_on="start_ns", by="caller", check_sortedness=False
            )
            .filter(pl.col("alloc_ns") <= pl.col("end_ns"))
        )
        found = []
        for row, places in made.group_by("run").agg("at").iter_rows():
            makers = list(_makers(runs[row], ops))
            # A buffer with no elements has no event, and then the two cannot be lined up.
            if len(makers) != len(places):
                makers = [_maker(ops, row)] * len(places)
            found += [(at, *maker) for at, maker in zip(places, makers, strict=True)]
        columns = {"at": Int, "op_id": Int, "module": Text, "line": Text, "label": Text}
        new = pl.DataFrame(found, columns, orient="row")
        # A buffer with a name, such as a parameter's gradient, already has its module.
        named = allocations.select("module", "label")[new["at"]]
        new = new.with_columns(
            named[name].zip_with(named["label"].is_not_null(), new[name]) for name in named.columns
        )
        return allocations.with_columns(
            allocations[name].clone().scatter(new["at"], new[name]) for name in new.columns[1:]
        )


_Maker = tuple[int, str | None, str | None, str | None]


def _maker(ops: pl.DataFrame, row: int) -> _Maker:
    return row, ops["module"][row], ops["line"][row], None


def _makers(run: _Run, ops: pl.DataFrame) -> Iterable[_Maker]:
    """For each of the wrapper's allocations: the op that first fills it, and whose it is.

    A buffer that is reused goes by the last thing that it holds, since that is what outlives the
    graph. It then needs a label, as its op and its module do not go together.
    """
    for values in run.program.wrapper.allocations:
        written = [value for value in values if value.writers]
        if not written:
            yield _maker(ops, run.row)
            continue
        first, last = (
            run.rows.get(value.writers[0], run.row) for value in (written[0], written[-1])
        )
        _, module, line, _ = _maker(ops, last)
        # A kernel that is fused over several modules can still write the result of just one.
        if run.place and (nodes := run.program.fusion.held.get(written[-1])):
            own_module, own_line = run.place(frozenset(nodes))
            module, line = own_module or module, own_line or line
        is_reused = module and first != last
        yield first, module, line, f"{module}: {written[-1].writers[0].name}" if is_reused else None
