"""Which ops are collectives, and the `collectives` table. Every reader asks here."""

import re
from collections.abc import Callable
from functools import partial

import polars as pl

from stepstats.trace import dtypes, intervals
from stepstats.trace.schema import Int, Text, conform

# An accelerator's kernel is a collective if its name matches one of these. Add a line for another.
KERNELS = [
    r"(?i:^(void )?[nrm]s?ccl)",  # NCCL, RCCL and MSCCL
    r"^Collective",  # TensorFlow names a kernel after its op
    r"^(all-|collective-|reduce-scatter|ragged-all-to-all)",  # XLA's opcodes
]
# PyTorch's ops and ranges around a collective. They say which call a kernel serves.
_CALLERS = r"^(gloo:|nccl:|c10d::)"
# The first that matches a name, in lower case and without punctuation, gives the call.
_CALLS = {
    "reduce_scatter": "reducescatter",
    "all_reduce": "allreduce|^collectivereduce",
    "all_gather": "allgather|^collectivegather",
    "all_to_all": "alltoall",
    "broadcast": "broadcast|bcast",
    "barrier": "barrier",
    "permute": "collectivepermute",
    # One kernel serves sends, receives and all-to-alls, so its name tells none of them.
    None: "sendrecv",
    "send": "send",
    "recv": "recv",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
_op, _kind = pl.col("op"), pl.col("kind")


def is_kernel(name: pl.Expr) -> pl.Expr:
    return name.str.contains("|".join(KERNELS))


def is_kernel_name(name: str) -> bool:
    return any(re.search(pattern, name) for pattern in KERNELS)


def is_tensorflow_op(op: pl.Expr) -> pl.Expr:
    """TensorFlow's own collectives, which also run on a CPU."""
    return op.str.contains("^(Collective|Nccl)")


def is_on_gloo_thread(op: pl.Expr) -> pl.Expr:
    """gloo has no kernels: a thread of its own does the work, in a range of this name."""
    return op.str.starts_with("gloo:")


def is_caller(op: pl.Expr) -> pl.Expr:
    """Whether a PyTorch op or range starts a collective, or waits for one."""
    return op.str.contains(f"{_CALLERS}|^record_param_comms")


def call_of(name: pl.Expr) -> pl.Expr:
    """Our word for the call that an op, a kernel or a profiler names. Null if it names none."""
    # A kernel's parameters, such as "ncclDevComm*", say nothing of the call.
    letters = name.str.replace(r"[(<].*", "").str.to_lowercase().str.replace_all("[^a-z]", "")
    found = pl.lit(None, Text)
    for call, pattern in reversed(_CALLS.items()):
        found = pl.when(letters.str.contains(pattern)).then(pl.lit(call, Text)).otherwise(found)
    return found


def table_builder(
    ops: pl.DataFrame, stated: pl.DataFrame, input_dtypes: pl.Series | None = None
) -> Callable[[], pl.DataFrame]:
    """A function that builds `collectives`. It keeps only the few ops that it needs.

    `stated` has what the file says, in the table's columns. A row may be of an op around the
    collective. `input_dtypes` has a JSON list for each op, to go with its `input_shapes`.
    """
    on_host = (_kind == "op") & is_kernel(_op)
    carries = (_kind == "collective") | (_kind == "transfer") & is_on_gloo_thread(_op) | on_host
    candidates = _kind.is_in(["collective", "transfer"]) | (pl.col("phase") == "communication")
    carriers = ops.lazy().filter(candidates).filter(carries).select("id").collect()["id"]
    if carriers.is_empty():
        return partial(conform, "collectives")
    ids = level = carriers
    while len(level := ops["parent"].gather(level).drop_nulls().unique()):
        ids = pl.concat([ids, level])
    ids = ids.unique().sort()
    kept = ops.select("id", "parent", "op", "input_shapes")[ids].with_columns(
        carries=ids.is_in(carriers.implode()),
        input_dtypes=pl.lit(None, Text) if input_dtypes is None else input_dtypes.gather(ids),
    )
    return partial(_table, kept, stated)


def _table(ops: pl.DataFrame, stated: pl.DataFrame) -> pl.DataFrame:
    """`ops` are the collectives and all that encloses them."""
    parent = ops["parent"].replace_strict(ops["id"], pl.int_range(len(ops), eager=True))
    facts = ops.select(op_id="id").join(
        conform("collectives", stated).unique("op_id", keep="first"),
        on="op_id",
        how="left",
        maintain_order="left",
    )
    # The innermost op that states anything speaks for the collective.
    speaker = intervals.nearest(parent, ops["id"].is_in(stated["op_id"].implode()))
    facts = facts.select(pl.exclude("op_id").gather(speaker))

    # A backend's range has the tensor that is sent as its one input.
    one_shape = pl.col("input_shapes").str.extract(r"^\[(\[[\d, ]+\])\]$")
    shape = pl.when(_op.str.contains("^(gloo|nccl):")).then(one_shape).str.extract_all(r"\d+")
    shape = shape.cast(pl.List(Int), strict=False)
    named = ops.select(
        called=pl.when(_op.str.contains(_CALLERS)).then(call_of(_op)),
        shown_elements=dtypes.element_count(shape),
        shown_bytes=dtypes.size_bytes(shape, pl.col("input_dtypes").str.extract(r'^\["(\w+)"\]$')),
    )
    named = pl.DataFrame(intervals.inherit(parent, column) for column in named)
    return (
        pl.concat([ops, facts, named], how="horizontal")
        .with_columns(
            op_id="id",
            call=pl.coalesce("call", "called", call_of(_op)),
            elements=pl.coalesce("elements", "shown_elements"),
            bytes=pl.coalesce("bytes", "shown_bytes"),
        )
        .filter("carries")
    )
