"""One step's forward pass: its ops, nested in their modules' calls, and what flows between."""

from collections import Counter
from typing import TypedDict, cast

import numpy as np
import polars as pl

from stepstats.analysis import top
from stepstats.analysis.measures import op_costs
from stepstats.dialects.gpu.short_names import short_kernel_name
from stepstats.dialects.ops import short_name
from stepstats.trace import intervals
from stepstats.trace.model import Trace
from stepstats.trace.schema import end_ns
from stepstats.views.report.graph_tree import Box, Dataflow, prefixes

MAX_BOXES = 2000


class FlowBox(TypedDict):
    """A `call` of a module, an `own` op of one, a `part` of a long list, or an `input`.

    `parent` is a position in `boxes`, or -1. `op` and `line` are those of the costliest op,
    apart from any that only fetch another's constants.
    The trace knows only the module of a backward op. So where a module has several boxes, each
    gets a share of its `backward_ns` by forward time, which `is_inferred`.
    """

    kind: str
    parent: int
    module: str | None
    op: str | None
    label: str | None
    line: str | None
    ops: int
    forward_ns: int
    backward_ns: int | None
    is_inferred: bool
    start_ns: int | None
    end_ns: int | None


class FlowLink(TypedDict):
    """Between innermost boxes. Links with the same `tensor` carry one value to several readers."""

    source: int
    target: int
    tensor: int
    bytes: int | None
    shape: list[int] | None


class Flow(TypedDict):
    """A box comes after its parent, and after the boxes that it reads."""

    boxes: list[FlowBox]
    links: list[FlowLink]


def of(trace: Trace, costs: pl.DataFrame, origin_ns: int, thinned: list[str]) -> Flow | None:
    edges = _edges(trace)
    if edges.is_empty():
        return None
    ops = _flowing(trace, costs, edges, origin_ns)
    flow = Dataflow(
        dict(ops.select("id", pl.col("module").fill_null("")).iter_rows()),
        edges["producer", "consumer"].unique().sort(pl.all()).rows(),
    )
    root, is_whole = flow.tree(MAX_BOXES)
    if not is_whole:
        thinned.append(f"the graph has only the outermost {MAX_BOXES:,} boxes of a step")
    nested = _flattened(root, -1, [])

    # The model's inputs come first, each in a box of its own.
    inputs = edges.filter(pl.col("producer") < 0)["producer"].unique().sort(descending=True)
    boxes = [_input() for _ in inputs] + _boxes(trace, costs, ops, nested, len(inputs))
    box_of = {producer: index for index, producer in enumerate(inputs)}
    for index, (box, _) in enumerate(nested, len(inputs)):
        if not box.children:
            box_of.update(dict.fromkeys(box.ops, index))
    links = (
        edges.select(
            "bytes",
            "shape",
            source=pl.col("producer").replace_strict(box_of),
            target=pl.col("consumer").replace_strict(box_of),
            tensor=pl.struct("producer", "slot").rank("dense"),
        )
        .filter(pl.col("source") < pl.col("target"))
        .unique(["target", "tensor"])
        .sort("target", "tensor")
    )
    return {"boxes": boxes, "links": cast(list[FlowLink], links.to_dicts())}


def _edges(trace: Trace) -> pl.DataFrame:
    """What the forward pass reads, with `bytes` and `shape`. An input's `producer` is negative."""
    ops = trace.ops
    edges = trace.edges.filter(~pl.col("control"))
    edges = edges.filter(pl.col("producer").ne_missing(pl.col("consumer")))
    forward = ops["phase"].eq_missing("forward")
    if not (forward.gather(edges["producer"]) & forward.gather(edges["consumer"])).any():
        forward = ops["id"].is_not_null()
    edges = edges.filter(forward.gather(edges["consumer"]))
    # A view reads a tensor and writes none, so it would be a dead end beside the real flow.
    writers = pl.concat([trace.tensors["op_id"], trace.edges["producer"].drop_nulls()]).implode()
    if not trace.tensors.is_empty():
        edges = edges.filter(pl.col("consumer").is_in(writers))

    outputs = trace.tensors.select("slot", "bytes", "shape", producer="op_id")
    made = edges.drop_nulls("producer").join(
        outputs.unique(["producer", "slot"]), on=["producer", "slot"], how="left"
    )
    if made.is_empty():
        return made
    # Without these, a skip connection that starts at the model's input would be missing.
    buffers = trace.allocations.filter(category="input").select("bytes", allocation="id")
    given = edges.filter(pl.col("producer").is_null()).join(buffers, on="allocation")
    given = given.with_columns(producer=-1 - pl.col("allocation"))
    is_outside = ~forward.gather(made["producer"])
    is_input = ops["phase"].is_in(["data", "other"]).gather(made["producer"])
    made = made.with_columns(
        producer=pl.when(is_outside)
        .then(-1 - len(trace.allocations) - pl.col("producer"))
        .otherwise("producer")
    ).filter(~is_outside | is_input)
    return pl.concat([made, given], how="diagonal")


def _flowing(
    trace: Trace, costs: pl.DataFrame, edges: pl.DataFrame, origin_ns: int
) -> pl.DataFrame:
    """The ops that `edges` join, in order of time, with the cost of all that they hold."""
    ops = trace.ops
    flows = ops["id"].is_in(pl.concat([edges["producer"], edges["consumer"]]).implode())
    work = costs.group_by(id=intervals.nearest(ops["parent"], flows)).agg(
        forward_ns=op_costs.work_ns(trace).sum()
    )
    backward = costs.group_by(module=ops["module"]).agg(pl.col("backward_ns").sum())
    weight = pl.col("forward_ns") + 1
    return (
        ops.select("id", "op", "module", "line", "start_ns", end_ns)
        .join(work, on="id")
        .join(backward, on="module", how="left")
        .with_columns(
            pl.col("start_ns", "end_ns") - origin_ns,
            pl.col("backward_ns") * (weight / weight.sum().over("module")),
            module_ops=pl.len().over("module"),
        )
        .sort("start_ns", "id")
    )


def _flattened(box: Box, parent: int, found: list[tuple[Box, int]]) -> list[tuple[Box, int]]:
    """All boxes inside `box`, each with its parent's position."""
    for child in box.children:
        found.append((child, parent))
        _flattened(child, len(found) - 1, found)
    return found


def _boxes(
    trace: Trace, costs: pl.DataFrame, ops: pl.DataFrame, nested: list[tuple[Box, int]], first: int
) -> list[FlowBox]:
    """`first` is the position that the first of `nested` will have."""
    members = pl.DataFrame(
        {
            "box": np.repeat(np.arange(len(nested)), [len(box.ops) for box, _ in nested]),
            "id": np.concatenate([box.ops for box, _ in nested]).astype(np.int64),
        }
    )
    constants = [op for box, _ in nested if box.kind == "own" for op in box.ops[:-1]]
    main = pl.when(pl.col("id").is_in(constants)).then(-1).otherwise("forward_ns").arg_max()
    is_shared = pl.len().over("box", "module") < pl.col("module_ops")
    backward_ns = pl.col("backward_ns")
    sums = (
        members.join(ops, on="id", maintain_order="left")
        .with_columns(is_inferred=is_shared & (backward_ns > 0))
        .group_by("box", maintain_order=True)
        .agg(
            pl.col("op", "line").get(main),
            pl.col("start_ns").min(),
            pl.col("end_ns").max(),
            pl.col("forward_ns").sum(),
            pl.when(backward_ns.count() > 0).then(backward_ns.sum().round().cast(pl.Int64)),
            pl.col("is_inferred").any(),
            ops=pl.len(),
        )
        .drop("box")
    )
    # A module's only call also has the ops that pass nothing on, as it has in the other views.
    totals = _module_times(trace, costs, [box.module for box, _ in nested])
    sizes: Counter[str] = Counter()
    for module, count in ops.drop_nulls("module").group_by("module").len().iter_rows():
        for outer in prefixes(module):
            sizes[outer] += count
    boxes = []
    for (box, parent), row in zip(nested, sums.to_dicts(), strict=True):
        if box.kind == "call" and len(box.ops) == sizes[box.module]:
            row |= totals.get(box.module, {})
        row |= {
            "kind": box.kind,
            "parent": parent if parent < 0 else first + parent,
            "module": box.module or None,
            "label": row["op"] and short_name(short_kernel_name(row["op"])),
        }
        boxes.append(cast(FlowBox, row))
    return boxes


def _module_times(
    trace: Trace, costs: pl.DataFrame, modules: list[str]
) -> dict[str, dict[str, int]]:
    rows = top.grouped(trace, costs, "module")
    rows = rows.filter(pl.col("forward_ns") > 0, pl.col("name").is_in(modules))
    return {
        name: {"forward_ns": forward_ns, "backward_ns": backward_ns}
        for name, forward_ns, backward_ns in rows["name", "forward_ns", "backward_ns"].iter_rows()
    }


def _input() -> FlowBox:
    nothing = dict.fromkeys(("module", "op", "label", "line", "start_ns", "end_ns"))
    free = {"ops": 0, "forward_ns": 0, "backward_ns": None, "is_inferred": False}
    return cast(FlowBox, {"kind": "input", "parent": -1, **nothing, **free})
