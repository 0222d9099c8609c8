"""The steps of a tf.function or of Keras: the profiler's kernels, joined to the graph that ran."""

from collections.abc import Iterator

import msgspec
import polars as pl

from stepstats.capture.tensorflow.observed import PROFILE_FILE, FunctionStep, Graph
from stepstats.capture.window import Step
from stepstats.dialects.tables import interpreted_trace
from stepstats.dialects.tensorflow.events import COMPILING
from stepstats.dialects.tensorflow.ops import XLA_LAUNCH
from stepstats.formats.raw.sidecar import Built, RawWindow
from stepstats.formats.raw.tensorflow import failure, kernels
from stepstats.formats.raw.tensorflow.dataflow import Dataflow
from stepstats.formats.raw.tensorflow.program import Program
from stepstats.formats.xspace import planes
from stepstats.messages import RunMetadata
from stepstats.trace.model import Trace
from stepstats.trace.schema import Int, Text, conform

_COUNTER = "tf.config.experimental.get_memory_info"
_ONLY_HELD_BEFORE = (
    "a warm-up step shows only what was held before it; record with skip=0 to see what its ops held"
)

Tables = dict[str, pl.DataFrame]


def build(window: RawWindow) -> Iterator[Built]:
    steps = msgspec.convert(window.observed["steps"], dict[int, FunctionStep], str_keys=True)
    graphs = msgspec.convert(window.observed["graphs"], list[Graph])
    payloads = [(window.folder / graph.file).read_bytes() for graph in graphs]
    messages = [RunMetadata.FunctionGraphs.FromString(payload) for payload in payloads]
    optimised = [(g, m.post_optimization_graph) for g, m in zip(graphs, messages, strict=True)]
    profile = _Profile(window) if any(step.kept for step in window.steps) else None
    for step in window.steps:
        observed = steps[step.number]
        program = Program(observed.variable_names, window.shortened)
        for index, call in enumerate(observed.dispatches):
            program.add(index, call, None if call.graph is None else optimised[call.graph])
        flow = Dataflow(program, observed.dispatches, profile.kernels(step) if profile else None)
        warnings = []
        if profile and profile.compiled_during(step):
            warnings.append("XLA compiled during this step, which its time includes: use skip=1")
        if observed.traced:
            warnings.append("a function was traced between this step's eager ops: use skip=1")

        if observed.error_text is not None:
            tables = _failed_tables(flow, observed.error_text)
            warnings = warnings if step.kept else [_ONLY_HELD_BEFORE]
            yield Built(step, _trace(tables, observed, warnings, complete=step.kept))
            continue
        if flow.ops.is_empty():
            warnings.append("the step ran no TensorFlow kernels")
        built = Built(step, _trace(flow.tables(), observed, warnings, complete=True))
        if window.plan.record_partition_graphs:
            by_name = {c.name: c.graph for c in observed.dispatches if c.graph is not None}
            built.message.function_graphs.extend(messages[graph] for graph in by_name.values())
        yield built


class _Profile:
    """The profiler's events, which all the steps of a window share."""

    def __init__(self, window: RawWindow) -> None:
        events = planes.decode((window.folder / PROFILE_FILE).read_bytes())
        self._kernels = kernels.kernels(events)
        self._compiling = events.events.filter(pl.col("name").str.contains(COMPILING))

    def kernels(self, step: Step) -> pl.DataFrame:
        return kernels.keep(self._kernels, _began_in(self._kernels, step))

    def compiled_during(self, step: Step) -> bool:
        return _began_in(self._compiling, step).any()


def _began_in(events: pl.DataFrame, step: Step) -> pl.Series:
    return events["start_ns"].is_between(step.start_ns, step.end_ns or step.error_ns)


def _failed_tables(flow: Dataflow, error_text: str) -> Tables:
    stated = failure.trace_of(error_text, {})
    ops, failures = flow.ops, stated.failures
    named = stated.ops.gather(failures["op_id"].drop_nulls())
    attempts = ops.filter(pl.col("kernel").is_in(named["node"].implode())).sort("start_ns")
    failed = attempts["id"][-1] if len(attempts) else None
    tables = flow.tables(failed, finished=False)
    if failed is not None:
        failures = failures.with_columns(op_id=failed, time_ns=ops["start_ns"][failed])
    elif len(named):
        named = named.with_columns(start_ns=ops["end_ns"].max() or 0)
        tables["ops"] = pl.concat([conform("ops", ops), conform("ops", flow.described(named))])
        failures = failures.with_columns(op_id=len(ops))
    device = failures["device"][0] or "CPU:0"
    allocator = failures["allocator"][0] or device.partition(":")[0].lower()
    tables["failures"] = failures.with_columns(device=pl.lit(device), allocator=pl.lit(allocator))
    tables["allocations"] = tables["allocations"].with_columns(
        allocator=pl.when(device=device).then(pl.lit(allocator)).otherwise("allocator")
    )
    return tables


def _trace(tables: Tables, observed: FunctionStep, warnings: list[str], complete: bool) -> Trace:
    ops, tensors = tables["ops"], tables["tensors"]
    gaps = []
    if (ops["op"] == XLA_LAUNCH).any():
        gaps.append(
            "XLA's ops have times, but no shapes, modules, FLOPs or memory: record with "
            "jit_compile=False to see those"
        )
    elif ops["parent"].is_not_null().any():
        gaps.append("ops of a function that was not inlined have no shapes, FLOPs or memory")
    is_unsized = pl.col("shape").is_null() & ~pl.col("dtype").is_in(["resource", "variant"])
    if unsized := len(tensors.filter(is_unsized)):
        gaps.append(
            f"{unsized} of {len(tensors)} tensors have shapes that depend on values, and "
            "count towards neither FLOPs nor memory"
        )
    if (ops["kind"] == "launch").any():
        warnings.append("only the launches of accelerator work are timed, not its kernels")
    # Capture has warned of a function whose graph it could not get.
    has_graphs = all(
        call.graph is not None
        for call in observed.dispatches
        if call.is_function and not call.is_compiled
    )
    peaks = pl.DataFrame(
        list(observed.peak_bytes.items()), {"device": Text, "counter_peak_bytes": Int}, orient="row"
    )
    allocators = (
        tables["allocations"]
        .select("allocator", "device")
        .unique(maintain_order=True)
        .join(peaks.with_columns(counter=pl.lit(_COUNTER)), on="device", how="left")
        .with_columns(inferred=True, baseline_known=complete and has_graphs and not gaps)
    )
    return interpreted_trace("TensorFlow", [*warnings, *gaps], allocators=allocators, **tables)
