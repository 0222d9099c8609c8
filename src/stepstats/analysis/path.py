"""The chain of work and waiting that set a step's length."""

from typing import TypedDict, cast

import numpy as np
import polars as pl

from stepstats.analysis.measures import dependencies, missing_kernels, op_costs
from stepstats.analysis.measures.step_times import MIN_QUEUED_NS
from stepstats.errors import StepstatsError
from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import is_device_work

NO_DATAFLOW = (
    "the trace has no dataflow edges, so dataflow_ns is unknown; `stepstats record` keeps them, "
    "and an ONNX Runtime profile has them with --model"
)


class Node(TypedDict):
    id: int
    # None for work from before the trace.
    step: int | None
    node: str
    op: str
    kind: str
    module: str | None
    start_ns: int
    duration_ns: int
    work_ns: int
    wait_ns: int
    slack_ns: int


class Part(TypedDict):
    name: str
    work_ns: int
    wait_ns: int


class Path(TypedDict):
    steps: int
    length_ns: int
    work_ns: int
    wait_ns: int
    dataflow_ns: int | None
    parts: list[Part]
    modules: list[Part]
    nodes: list[Node]
    off_path: list[Node]
    warnings: list[str]


def path(trace: Trace, *, limit: int = 0) -> Path:
    """The critical path through all the trace's steps, and every op's slack.

    `nodes` is in order of time, and `off_path` longest first. A `limit` keeps the largest of each.
    """
    if limit < 0:
        raise StepstatsError("the limit cannot be negative")
    missing = missing_kernels.warnings(trace)
    trace, notes = dependencies.slowest_rank(trace)
    graph = dependencies.build(trace)
    ops = trace.ops
    pieces = critical_pieces(graph)
    sums = pl.col("work_ns", "wait_ns").sum()

    def parts(names: pl.Series) -> list[Part]:
        rows = pieces.group_by(name=names).agg(sums)
        whole_ns = pl.col("work_ns") + pl.col("wait_ns")
        return cast(list[Part], rows.filter(whole_ns > 0).sort(-whole_ns, "name").to_dicts())

    by_op = pieces.group_by("id").agg(sums)
    nodes = ops.with_columns(
        *(intervals.by_row(by_op["id"], by_op[name], len(ops)) for name in ("work_ns", "wait_ns")),
        start_ns=graph.time_ns[graph.start],
        slack_ns=graph.slack_ns()[graph.end],
    ).select(list(Node.__annotations__))
    on_path = nodes[by_op["id"]]
    off_path = nodes.filter(~pl.col("id").is_in(by_op["id"].implode()), pl.col("kind") != "wait")
    off_path = off_path.drop_nulls("step")
    if limit:
        on_path = on_path.top_k(min(limit, len(on_path)), by=["work_ns", "id"])
        off_path = off_path.top_k(min(limit, len(off_path)), by=["duration_ns", "id"])
    dataflow_ns = _dataflow_ns(trace)
    return {
        "steps": len(trace.steps),
        "length_ns": graph.length_ns,
        "work_ns": int(pieces["work_ns"].sum()),
        "wait_ns": int(pieces["wait_ns"].sum()),
        "dataflow_ns": dataflow_ns,
        "parts": parts(pieces["part"]),
        "modules": parts(
            pieces["gap_module"].fill_null(op_costs.module_names(ops).gather(pieces["id"]))
        ),
        "nodes": cast(list[Node], on_path.sort("start_ns", "id").to_dicts()),
        "off_path": cast(list[Node], off_path.sort(-pl.col("duration_ns"), "id").to_dicts()),
        "warnings": [
            *trace.warnings,
            *missing,
            *notes,
            *graph.warnings,
            *([NO_DATAFLOW] if dataflow_ns is None else []),
        ],
    }


def critical_pieces(graph: dependencies.Graph) -> pl.DataFrame:
    """The path's stretches in order: the op `id`, `work_ns` or `wait_ns`, and what `part` it is.

    A gap goes to the op that follows it, with the `gap_module` where it was spent if that is known.
    """
    moments = graph.critical()
    owner = graph.owner[moments]
    # The chain's first link can reach back into the time of the step before.
    lag_ns = np.diff(graph.time_ns[moments], prepend=graph.behind_ns)
    ids = np.where(owner >= 0, owner, graph.op[moments])
    kind, is_gap = pl.col("kind"), pl.col("is_gap")
    pieces = graph.ops.select("id", "step", "kind", "phase", "gap_module")[ids].with_columns(
        is_gap=owner < 0, lag_ns=lag_ns, is_handover=graph.is_handover[moments]
    )
    # The one delay on a stream that is no hand-over is that before a device's first work.
    is_queued = ~pl.col("is_handover") & (pl.col("lag_ns") > MIN_QUEUED_NS)
    is_earlier = pl.col("step").is_null()
    part = (
        pl.when(is_earlier | is_gap & is_device_work & is_queued)
        .then(pl.lit("queued behind earlier work"))
        .when(is_gap & is_device_work)
        .then(pl.lit("launch and stream delays"))
        .when(is_gap)
        .then(pl.lit("between ops"))
        .when(pl.col("phase") == "data")
        .then(pl.lit("loading data"))
        .when(kind.is_in(["collective", "transfer"]) | (pl.col("phase") == "communication"))
        .then(pl.lit("communication"))
        .when(kind == "sync")
        .then(pl.lit("syncs"))
        .when(is_device_work)
        .then(pl.lit("accelerator work"))
        .otherwise(pl.lit("host work"))
    )
    waits = is_gap | is_earlier | (kind == "sync") | (pl.col("phase") == "data").fill_null(False)
    return pieces.filter(kind != "wait").select(
        "id",
        "is_gap",
        pl.when(is_gap).then("gap_module"),
        part=part,
        work_ns=pl.col("lag_ns") * ~waits,
        wait_ns=pl.col("lag_ns") * waits,
    )


def _dataflow_ns(trace: Trace) -> int | None:
    """The longest chain of op durations in each step, summed."""
    ops, edges = trace.ops, trace.edges.drop_nulls("producer")
    if trace.edges["control"].all():
        return None
    in_flow = pl.col("id").is_in(pl.concat([edges["producer"], trace.edges["consumer"]]).implode())
    is_lone = pl.col("parent").is_null() & ~pl.col("id").is_in(ops["parent"].drop_nulls().implode())
    counted = ops.select(in_flow | is_lone & (pl.col("kind") == "op"))[:, 0]
    # An op that launches kernels takes as long as they do, if that is longer.
    launched = (
        ops.select(
            is_device_work.alias("on_device"),
            "duration_ns",
            by=intervals.nearest(ops["parent"], counted),
        )
        .filter("on_device", pl.col("by").is_not_null())
        .group_by("by")
        .agg(pl.col("duration_ns").sum())
    )
    device_ns = intervals.by_row(launched["by"], launched["duration_ns"], len(ops))
    cost = ops.select(pl.max_horizontal("duration_ns", device_ns) * counted)[:, 0]

    place = ops.select(pl.arg_sort_by("start_ns", "duration_ns", "id").arg_sort())[:, 0]
    edges = edges.select("producer", "consumer", order=place.gather(edges["consumer"])).sort(
        "order"
    )
    links = (
        edges["producer"].to_list(),
        edges["consumer"].to_list(),
        cost.gather(edges["consumer"]).to_list(),
    )
    finish = cost.to_list()
    # One pass is enough unless hosts' clocks disagree, and put a consumer before its producer.
    in_order = (place.gather(edges["producer"]) < edges["order"]).all()
    for _ in range(1 if in_order else 16):
        before = finish.copy()
        for producer, consumer, cost_ns in zip(*links, strict=True):
            if (time := finish[producer] + cost_ns) > finish[consumer]:
                finish[consumer] = time
        if finish == before:
            break
    chains = ops.select("step", finish_ns=pl.Series(finish)).drop_nulls().group_by("step").max()
    return int(chains["finish_ns"].sum())
