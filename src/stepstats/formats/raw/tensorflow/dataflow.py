"""A Trace from a step's graph and the kernels that ran: edges, shapes and inferred lifetimes."""

import json
from collections.abc import Callable

import polars as pl

from stepstats.capture.tensorflow.observed import FunctionStep
from stepstats.dialects.tensorflow import scopes
from stepstats.dialects.tensorflow.dtypes import NAMES
from stepstats.dialects.tensorflow.flops import with_flops
from stepstats.dialects.tensorflow.ops import ALIASES, SENDS, XLA_LAUNCH
from stepstats.formats.raw.tensorflow import kernels, placing
from stepstats.formats.raw.tensorflow.program import BOOKKEEPING, HELD, Node, Program, valid_name
from stepstats.trace import dtypes, intervals, lifetimes
from stepstats.trace.schema import Int, Text

allocator_name = pl.col("device").str.replace(":.*", "").str.to_lowercase()


class Dataflow:
    """The tables of a Trace. `row` is always a node's position in the program."""

    def __init__(
        self,
        program: Program,
        observed: FunctionStep,
        ran: pl.DataFrame | None,
        completed: Callable[[pl.DataFrame], pl.DataFrame],
    ) -> None:
        """`completed` adds to the ops what no graph has: XLA's instructions, and device work."""
        self._program = program
        self._outputs = _outputs(program)
        self._nodes = _nodes(program, self._outputs)
        self.ops = placing.with_modules(completed(_ops(self._nodes, observed, ran)))

    def tables(
        self, failed_op: int | None = None, finished: bool = True
    ) -> dict[str, pl.DataFrame]:
        """ops, tensors, edges and allocations. An op that failed made nothing."""
        ops = self.ops
        edges = self._edges()
        made = ops.select("row", "op", op_id="id", device="placement").join(self._outputs, on="row")
        made = made.filter(pl.col("op_id").ne_missing(failed_op)).sort("op_id", "slot")
        held = self._held()
        # Every value gets a number. An alias then takes that of the value that it first was.
        values = pl.concat([made, held], how="diagonal").with_columns(value=pl.int_range(pl.len()))
        edges = edges.join(
            values.select("value", "slot", source="row", producer="op_id"),
            on=["source", "producer", "slot"],
            how="left",
            nulls_equal=True,
            maintain_order="left",
        )
        first = edges.filter(pl.col("position") == 0).select(op_id="consumer", viewed="value")
        values = values.join(first, on="op_id", how="left", maintain_order="left")
        is_alias = values.select(pl.col("op").str.contains(ALIASES).fill_null(False)).to_series()
        origin = intervals.nearest(values["viewed"], ~is_alias)
        owns = ~is_alias & values["bytes"].is_not_null()
        number = intervals.new_rows(owns)
        values = values.with_columns(allocation=number.gather(origin))
        edges = edges.with_columns(allocation=values["allocation"].gather(edges["value"]))
        edges = edges.filter(pl.col("producer").is_not_null() | pl.col("allocation").is_not_null())
        tensors = values.drop_nulls("op_id")

        spans = lifetimes.infer(ops, tensors, edges.drop_nulls("producer"))
        awaited = self._awaited(values, finished)
        buffers = values.filter(owns).join(
            spans.select("allocation", "alloc_ns", "free_ns"),
            on="allocation",
            how="left",
            maintain_order="left",
        )
        is_new = pl.col("op_id").is_not_null()
        phases = ops["phase"]
        applied = edges.filter(
            phases.gather(edges["producer"]) == "backward",
            phases.gather(edges["consumer"]) == "optimizer",
        )
        is_gradient = is_new & pl.col("allocation").is_in(applied["allocation"].implode())
        allocations = buffers.with_columns(
            category=pl.when(is_gradient).then(pl.lit("gradient")).otherwise("category"),
            allocator=allocator_name,
            alloc_ns=pl.when(is_new).then("alloc_ns"),
            # An output that nothing reads goes as soon as its op ends.
            free_ns=pl.when(is_new & ~pl.col("allocation").is_in(awaited.implode())).then(
                pl.col("free_ns").fill_null(ops["end_ns"].gather(buffers["op_id"]))
            ),
        )
        allocations = lifetimes.with_categories(allocations, ops)
        return {"ops": ops, "tensors": tensors, "edges": edges, "allocations": allocations}

    def described(self, ops: pl.DataFrame) -> pl.DataFrame:
        """Give ops that are known only by name the type and line of their nodes."""
        known = self._nodes.select("node", "op", "line").unique("node")
        return ops.update(known, on="node")

    def _edges(self) -> pl.DataFrame:
        """For each input of each execution, the execution or the held value that it read."""
        runs = self.ops.drop_nulls("row").sort("start_ns")
        runs = runs.select(
            "id",
            "row",
            "start_ns",
            "end_ns",
            turn=pl.int_range(pl.len()).over("row"),
            turns=pl.len().over("row"),
        )
        ran = set(runs["row"])
        columns = dict.fromkeys(["row", "position", "source", "slot", "carried"], Int)
        links = [(row, *found) for row in ran for found in self._program.sources(row, ran)]
        made = runs.select(source="row", made_ns="end_ns", producer="id", made_turn="turn")
        counts = runs.select(source="row", made_turns="turns").unique()
        reads = (
            runs.join(pl.DataFrame(links, schema=columns, orient="row"), on="row")
            .join(counts, on="source", how="left")
            .with_columns(made_turn=pl.col("turn") - pl.col("carried"))
        )
        # Two nodes of one loop pair up turn by turn. Otherwise a node reads the latest value.
        in_step = pl.col("turns").eq_missing(pl.col("made_turns"))
        paired = reads.filter(in_step).join(made, on=["source", "made_turn"])
        latest = (
            reads.filter(~in_step)
            .sort("start_ns")
            .join_asof(
                made.drop("made_turn").sort("made_ns"),
                left_on="start_ns",
                right_on="made_ns",
                by="source",
                check_sortedness=False,
            )
        )
        is_control = pl.col("position").is_null()
        is_held = pl.col("made_turns").is_null() & ~is_control
        found = (
            pl.concat([paired, latest], how="diagonal")
            .filter(is_held | (pl.col("made_ns") <= pl.col("start_ns")))
            .sort("made_ns", "source", nulls_last=False)
        )
        data = found.filter(~is_control).unique(["id", "position"], keep="last")
        control = found.filter(is_control).unique(["id", "producer"])
        control = control.join(data, on=["id", "producer"], how="anti")
        return (
            pl.concat([data, control])
            .sort("id", "position", "producer", nulls_last=True)
            .select(
                "position",
                "source",
                "producer",
                consumer="id",
                slot=pl.when(~is_control).then("slot"),
                control=is_control,
            )
        )

    def _held(self) -> pl.DataFrame:
        """Variables, arguments and the graph's constants."""
        category = pl.col("category")
        is_variable = category.is_in(["parameter", BOOKKEEPING])
        return (
            self._nodes.drop_nulls("category")
            .join(self._outputs, on="row", maintain_order="left")
            .select(
                "row",
                "slot",
                "bytes",
                device="placement",
                label="node",
                module=pl.when(pl.col("op") == HELD).then("module"),
                category=pl.when(is_variable & (pl.col("phase") == "optimizer"))
                .then(pl.lit("optimizer state"))
                .otherwise(category.replace({"constant": "input", BOOKKEEPING: None})),
            )
        )

    def _awaited(self, values: pl.DataFrame, finished: bool) -> pl.Series:
        """The buffers that the step returned, or that an op which never ran was still to read."""
        program, ran = self._program, set(self.ops["row"].drop_nulls())
        ports = [port for port in program.results if port[0] in ran]
        waiting = {row for row, _ in program.results} - ran
        if not finished:
            waiting |= {row for row, node in enumerate(program.nodes) if node.inputs} - ran
        for row in waiting:
            if finished or not program.passes_on(row) or program.nodes[row].op == "_Retval":
                found = program.sources(row, ran)
                ports += [(node, slot) for at, node, slot, _ in found if at is not None]
        wanted = pl.DataFrame(ports, schema={"row": Int, "slot": Int}, orient="row")
        last = values.join(wanted, on=["row", "slot"], how="semi").sort("op_id")
        return last.unique(["row", "slot"], keep="last")["allocation"].drop_nulls()


def _outputs(program: Program) -> pl.DataFrame:
    rows = [
        (row, slot, NAMES.get(dtype), shape)
        for row, node in enumerate(program.nodes)
        for slot, (dtype, shape) in enumerate(node.outputs)
    ]
    schema = {"row": Int, "slot": Int, "dtype": Text, "shape": pl.List(Int)}
    outputs = pl.DataFrame(rows, schema=schema, orient="row")
    return outputs.with_columns(bytes=dtypes.size_bytes(pl.col("shape"), pl.col("dtype")))


def _nodes(program: Program, outputs: pl.DataFrame) -> pl.DataFrame:
    """All that a node's executions have in common."""
    names = ["node", "op", "kernel", "placement", "line", "category"]
    nodes = pl.DataFrame(
        [
            (n.name, n.op, n.kernel, n.placement, n.line, n.category, len(n.inputs), n.call)
            for n in program.nodes
        ],
        schema={**dict.fromkeys(names, Text), "arity": Int, "call": Int},
        orient="row",
    ).with_columns(row=pl.int_range(pl.len()))
    edges = pl.DataFrame(
        [(row, *port) for row, node in enumerate(program.nodes) for port in node.inputs],
        schema={"consumer": Int, "producer": Int, "slot": Int},
        orient="row",
    )
    nodes = nodes.with_columns(
        input_shapes=pl.lit(None, Text),
        input_dtypes=pl.Series([_input_dtypes(program, n) for n in program.nodes], dtype=Text),
        flops=pl.lit(None, Int),
        moved_bytes=pl.lit(None, Int),
    )
    nodes = with_flops(nodes, edges, outputs.rename({"row": "op_id"}), [program.equations])
    nodes = nodes.drop("arity").with_columns(
        scope=pl.Series(placing.node_scopes(program), dtype=Text)
    )
    return nodes.hstack(
        scopes.with_scopes(nodes.select("op", node="scope")).select("module", "phase")
    )


def _input_dtypes(program: Program, node: Node) -> str:
    made = (program.nodes[row].outputs[slot : slot + 1] for row, slot in node.inputs)
    return json.dumps([NAMES.get(output[0][0]) if output else None for output in made])


def _ops(nodes: pl.DataFrame, observed: FunctionStep, ran: pl.DataFrame | None) -> pl.DataFrame:
    if ran is None:
        ran = pl.DataFrame(schema=kernels.SCHEMA)
    calls = pl.DataFrame(
        [(i, d.start_ns, d.end_ns, d.is_function) for i, d in enumerate(observed.dispatches)],
        schema={"call": Int, "called_ns": Int, "returned_ns": Int, "is_function": pl.Boolean},
        orient="row",
    )
    call = calls["returned_ns"].search_sorted(ran["start_ns"]).cast(Int)
    is_top = pl.col("parent").is_null()
    in_function = pl.col("is_function") & (pl.col("start_ns") >= pl.col("called_ns"))
    ops = (
        ran.with_columns(call=call)
        .join(calls, on="call", how="left", maintain_order="left")
        .with_columns(in_function=in_function.fill_null(False))
        .with_columns(key=pl.when(is_top, in_function | ~pl.col("is_function")).then("kernel"))
        .join(
            nodes.drop("category").rename({"kernel": "key", "op": "graph_op"}),
            on=["call", "key"],
            how="left",
            maintain_order="left",
        )
    )
    is_node = pl.col("row").is_not_null()
    # A turn of the loop also has the ops between its calls, of which only the times are known.
    is_ours = is_node | (pl.col("is_sure") & (pl.col("in_function") | observed.is_turn))
    top = intervals.nearest(ops["parent"], ops["parent"].is_null())
    # While a function is optimised or compiled, its constants are worked out by kernels too.
    is_folding = (pl.col("op").is_in(SENDS) & ~is_node) | (
        (pl.col("graph_op").gather(top) == XLA_LAUNCH) & ~is_top & ~pl.col("is_xla")
    ).fill_null(False)
    ops = kernels.keep(ops, ops.select(is_ours.gather(top) & ~is_folding).to_series())

    # A kernel that is in no graph of ours takes its name and place from the op around it.
    outer = ops.select(pl.all().gather(intervals.nearest(ops["parent"], ops["row"].is_not_null())))
    names = {
        name: valid_name(name) for name in ops.filter(pl.col("row").is_null())["kernel"].unique()
    }
    inner_name = pl.concat_str(
        outer["node"], pl.col("kernel").replace(names), separator="/", ignore_nulls=True
    )
    is_eager = outer["row"].is_null() & ~ops["in_function"]
    return ops.drop("module", "phase").with_columns(
        node=pl.coalesce("node", inner_name),
        # An eager op that was not watched is named after its type, which says nothing of a phase.
        scope=pl.coalesce(
            "scope", pl.when(~is_eager | (pl.col("kernel") != pl.col("op"))).then(inner_name)
        ),
        op=pl.when(pl.col("graph_op") == XLA_LAUNCH).then("graph_op").otherwise("op"),
        placement=outer["placement"].fill_null("CPU:0"),
        line=outer["line"],
        device=pl.lit("CPU:0"),
        kind=pl.lit("op"),
        is_eager=is_eager,
    )
