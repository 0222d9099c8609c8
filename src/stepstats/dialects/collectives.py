"""Which ops are collectives, and the `collectives` table. Every reader asks here."""

import re

import polars as pl

from stepstats.trace import dtypes, intervals
from stepstats.trace.schema import Int, conform, is_on_accelerator

# The start of a C++ kernel's name, up to any point before its template's arguments.
_SCOPES = r"^(void )?(\(anonymous namespace\)::|\w+::)*"
_CALL_WORDS = "(all_?(reduce|gather|to_?all)|all2all|reduce_?scatter)"
# An accelerator's kernel is a collective if its name matches one of these. Add a line for another.
KERNELS = [
    r"(?i:^(void )?[nrm]s?ccl)",  # NCCL, RCCL and MSCCL
    r"^Collective",  # TensorFlow names a kernel after its op
    r"^(all-|collective-|reduce-scatter|ragged-all-to-all)",  # XLA's opcodes
    # The custom collectives of vLLM, SGLang, AITER, TensorRT-LLM, FlashInfer and PyTorch. An op or
    # a Triton fusion can have such a word in its name too, but does not look like a C++ function.
    rf"(?i:{_SCOPES}\w*{_CALL_WORDS}\w*(kernel|[<(])|^(void |_Z)[\w:]*{_CALL_WORDS})",
    rf"(?i:{_SCOPES}\w*(cross_device_reduce|(one|two)_?shot_?all_?reduce|userbuffers_|nvshmem))",
    # Tokens on their way to experts and back: DeepEP, MoRI, TensorRT-LLM and pplx-kernels.
    r"(deep_ep|dpsk::ep)::(\w+::)*(dispatch|combine|notify|cached_notify|barrier)",
    rf"{_SCOPES}((cached_)?notify_(dispatch|combine)|(dispatch|combine)Kernel\b)",
    r"^[^<(]*(Ep|moeA2A)(Dispatch|Combine)\w*Kernel",
]
# PyTorch's ops and ranges around a collective. They say which call a kernel serves.
_BACKEND_RANGES = "^(gloo|nccl):"
_CALLERS = f"{_BACKEND_RANGES}|^c10d::"
# The first that matches a name, in lower case and without punctuation, gives the call.
_CALLS = {
    "reduce_scatter": "reducescatter",
    "all_reduce": "allreduce|^collectivereduce|crossdevicereduce",
    "all_gather": "allgather|^collectivegather",
    "all_to_all": "all(to)?all|dispatch|combine",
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
# True of every op in the table `collectives`, and of few others.
may_carry = _kind.is_in(["collective", "transfer"]) | (pl.col("phase") == "communication")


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


def is_backend_range(op: pl.Expr) -> pl.Expr:
    return op.str.contains(_BACKEND_RANGES)


def is_caller(op: pl.Expr) -> pl.Expr:
    """Whether a PyTorch op or range starts a collective, or waits for one."""
    return op.str.contains(f"{_CALLERS}|^record_param_comms|^_?c10d_functional(_autograd)?::")


def is_half(op: pl.Expr) -> pl.Expr:
    """XLA starts an asynchronous collective in one op and awaits it in another. The data moves in
    between, so neither has the transfer's time."""
    return op.str.contains("-(start|done)$")


def is_second_half(op: pl.Expr) -> pl.Expr:
    return op.str.ends_with("-done")


def call_of(name: pl.Expr) -> pl.Expr:
    """Our word for the call that an op, a kernel or a profiler names. Null if it names none."""
    # A kernel's parameters, such as "ncclDevComm*", say nothing of the call.
    base = name.str.replace_all("(anonymous namespace)", "", literal=True).str.replace("[(<].*", "")
    letters = base.str.to_lowercase().str.replace_all("[^a-z]", "")
    # An empty text ends the search for a name that is known to say nothing.
    return pl.coalesce(
        pl.when(letters.str.contains(pattern)).then(pl.lit(call or ""))
        for call, pattern in _CALLS.items()
    ).replace("", None)


def candidates(ops: pl.DataFrame) -> pl.DataFrame:
    """The few ops that communicate, and all ops around them. This matches no name, so is quick."""
    ids = level = ops.select(may_carry).to_series().arg_true().cast(Int)
    if ids.is_empty():
        return ops.clear()
    while len(level := ops["parent"].gather(level).drop_nulls().unique()):
        ids = pl.concat([ids, level])
    return ops.select("id", "parent", "op", "kind", "placement", "device")[ids.unique().sort()]


def _carries_one() -> pl.Expr:
    # XLA and TensorFlow also run collectives as plain ops on a CPU.
    on_cpu = (_kind == "op") & ~is_on_accelerator(pl.coalesce("placement", "device"))
    return (
        (_kind == "collective")
        | (_kind == "transfer") & is_on_gloo_thread(_op)
        | on_cpu & is_kernel(_op) & ~is_caller(_op) & call_of(_op).is_not_null()
    )


def to_table(ops: pl.DataFrame, inputs: pl.DataFrame, stated: pl.DataFrame) -> pl.DataFrame:
    """`ops` is from `candidates`, and the `op_id` of `inputs` is a row number of it.

    `stated` has what the file says, in the table's columns, of a collective or an op around it.
    """
    stated = conform("collectives", stated).drop_nulls("op_id").unique("op_id", keep="first")
    parent = ops["parent"].replace_strict(ops["id"], pl.int_range(len(ops), eager=True))
    # The innermost op that states anything speaks for the collective.
    speaker = intervals.nearest(parent, ops["id"].is_in(stated["op_id"].implode()))
    facts = (
        ops["id"]
        .gather(speaker)
        .to_frame("op_id")
        .join(stated, on="op_id", how="left", maintain_order="left")
    )
    shown = _sizes_sent(ops, inputs).with_columns(
        ops.select(shown_call=pl.when(_op.str.contains(_CALLERS)).then(call_of(_op)))
    )
    inherited = [intervals.inherit(parent, column) for column in shown]
    # A file that states a kernel's group would also state an all-to-all.
    is_batch = pl.col("group").is_not_null() & _op.str.contains("SendRecv")
    batch = pl.when(is_batch).then(pl.lit("send_recv"))
    return (
        ops.hstack([*facts.drop("op_id"), *inherited])
        .filter(_carries_one())
        .with_columns(
            op_id="id",
            call=pl.coalesce("call", "shown_call", call_of(_op), batch),
            elements=pl.coalesce("elements", "shown_elements"),
            bytes=pl.coalesce("bytes", "shown_bytes"),
        )
    )


def _sizes_sent(ops: pl.DataFrame, inputs: pl.DataFrame) -> pl.DataFrame:
    """For each of `ops` whose inputs are the tensors that it sends, their elements and bytes."""
    op = pl.lit(ops["op"]).gather("op_id")
    # The second half of an asynchronous op takes the first half's result, and sends nothing.
    sends = (op.str.contains(_BACKEND_RANGES) | is_kernel(op)) & ~is_second_half(op)
    # TensorFlow's further inputs are the group's size and keys.
    is_data = ~is_tensorflow_op(op) | (pl.col("position") == 0)
    sizes = {
        "shown_elements": dtypes.element_count(pl.col("shape")),
        "shown_bytes": dtypes.size_bytes(pl.col("shape"), pl.col("dtype")),
    }
    total = pl.when(pl.col(*sizes).null_count() == 0).then(pl.col(*sizes).sum())
    sums = inputs.filter(sends, is_data).select("op_id", **sizes).group_by("op_id").agg(total)
    rows = pl.int_range(len(ops), eager=True).to_frame("op_id")
    return rows.join(sums, on="op_id", how="left", maintain_order="left").drop("op_id")
