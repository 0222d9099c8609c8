"""What the types of TensorFlow's ops mean."""

import re

import polars as pl

from stepstats.dialects import collectives

# A function that was not inlined is recorded along with the ops of its body.
CALL = r"^((Stateful)?PartitionedCall|(Stateless)?(While|If|Case)|SymbolicGradient|__inference_.*)$"
# Ops whose output is the buffer of their first input.
ALIASES = (
    r"^(Reshape|Squeeze|ExpandDims|Bitcast|ReadVariableOp|(Ref)?Identity|StopGradient"
    r"|PreventGradient|EnsureShape|CheckNumerics)$"
)
# These nodes only hand an input on, or read its shape. The profiler has no event for most.
PASSES_ON = re.compile(
    r"_Arg|_Retval|(Ref)?(Identity|Switch|Merge|Enter|Exit|NextIteration)|_SwitchN|IdentityN"
    r"|LoopCond|NoOp|ControlTrigger|Reshape|Squeeze|ExpandDims|StopGradient|PreventGradient"
    r"|EnsureShape|Bitcast|Cast|ShapeN?|Size|Rank"
)
READ_ONLY_SHAPES = ("Shape", "ShapeN", "Size", "Rank")
# The name of a node that adds up a value's gradients. The graph's optimiser may change its type.
SUM_OF_GRADIENTS = re.compile(r"(.*[/_])?AddN(_\d+)?")
# The two ends of an edge between devices, and a tensor's arrival from another task.
SENDS, RECEIVES, TRANSFER = ("_Send", "_HostSend"), ("_Recv", "_HostRecv"), "RecvTensor"
# It runs a whole function that XLA compiled.
XLA_LAUNCH = "XlaLaunch"


def output_category(op: pl.Expr) -> pl.Expr:
    """The category of an op's buffers, where its type alone tells."""
    return (
        pl.when(op.str.starts_with("Variable"))
        .then(pl.lit("parameter"))
        .when(op.is_in(["_Arg", "Placeholder"]))
        .then(pl.lit("input"))
    )


def stream_kind() -> pl.Expr:
    """The kind of a record on an accelerator's stream, from its `node` and `op`."""
    name = pl.col("node") + " " + pl.col("op")
    return (
        pl.when(name.str.contains(r"(?i)\bmemcpy"))
        .then(pl.lit("copy"))
        .when(name.str.contains(r"(?i)\bmemset"))
        .then(pl.lit("memset"))
        .when(collectives.is_kernel(pl.col("op")))
        .then(pl.lit("collective"))
        .otherwise(pl.lit("kernel"))
    )
