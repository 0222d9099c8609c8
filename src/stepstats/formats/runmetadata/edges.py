"""The dataflow between TensorFlow's executions, from their labels."""

from collections.abc import Iterable

import polars as pl

from stepstats.dialects.tensorflow import ops as meanings
from stepstats.formats.runmetadata import executions, labels
from stepstats.messages import GraphDef
from stepstats.trace.schema import conform, end_ns


class Edges:
    """Each input, joined to the execution that made it. A summary needs those of only a few ops."""

    def __init__(self, ops: pl.DataFrame, graphs: Iterable[GraphDef]) -> None:
        """`ops` is from `executions.to_ops`."""
        self._ops = ops.select("id", "step", "node", "kind", "start_ns", "duration_ns", "inputs")
        self._senders, self._controls = _unlabelled(graphs)

    def into(self, is_consumer: pl.Series | None = None) -> pl.DataFrame:
        """The rows of `edges` that lead to some ops, or by default to all."""
        ops = self._ops
        consumers = ops.select("id", "step", "node", "inputs")
        if is_consumer is not None:
            consumers = consumers.filter(is_consumer)
        if consumers.is_empty():
            return conform("edges")
        uses = labels.inputs(consumers.select("step", "inputs", consumer="id"))
        if len(self._controls):
            constants = consumers.filter(pl.col("inputs").fill_null("") == "")
            unlisted = constants.select(
                "step", consumer="id", owner=labels.key(pl.col("node"))
            ).join(self._controls, on="owner", maintain_order="left_right")
            uses = pl.concat([uses, unlisted.select(uses.columns)])
            uses = uses.sort("step", maintain_order=True)
        if len(self._senders):
            uses = uses.join(
                self._senders, left_on="key", right_on="owner", how="left", maintain_order="left"
            ).with_columns(
                key=pl.coalesce("key_right", "key"),
                slot=pl.when(~pl.col("control")).then(pl.coalesce("slot_right", "slot")),
            )
        key = executions.in_step(labels.key(pl.col("node")))
        runs = ops.select("id", "kind", key=key, time_ns=end_ns).filter(kind="op")
        keys = uses.select(executions.in_step(pl.col("key"))).to_series()
        producer = executions.latest(runs, keys, ops["start_ns"].gather(uses["consumer"]))
        edges = uses.select("slot", "control", "consumer", producer=producer)
        return conform("edges", edges.filter(pl.col("producer") != pl.col("consumer")))


def _unlabelled(graphs: Iterable[GraphDef]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """What only graphs tell: the tensor at the other end of each Recv, since neither end has a
    record, and the control inputs of each constant, which its label leaves out.

    Each is a table of inputs, with the key of the Recv or the constant as `owner`.
    """
    sent, received, controls = {}, {}, set[tuple[str, str]]()
    for node in (node for graph in graphs for node in graph.node):
        if node.op in meanings.SENDS and node.input:
            sent[node.attr["tensor_name"].s] = node.input[0]
        elif node.op in meanings.RECEIVES:
            received[node.name] = node.attr["tensor_name"].s
        elif node.op == "Const":
            controls.update((node.name, name) for name in node.input)

    def table(pairs: list[tuple[str, str]]) -> pl.DataFrame:
        rows = pl.DataFrame(pairs, {"owner": pl.String, "input": pl.String}, orient="row")
        return labels.parsed(rows.with_columns(owner=labels.key(pl.col("owner"))))

    senders = [(name, sent[tensor]) for name, tensor in received.items() if tensor in sent]
    return table(senders), table(sorted(controls))
