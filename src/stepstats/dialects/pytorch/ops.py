"""What the names and categories of PyTorch's profiler events mean."""

import polars as pl

from stepstats.dialects import collectives

_KINDS_BY_CATEGORY = {
    "cpu_op": "op",
    "operator": "op",
    "user_annotation": "range",
    "runtime": "launch",
    "driver": "launch",
    "kernel": "kernel",
    "mtia_ccp_events": "kernel",
    "gpu_memcpy": "copy",
    "memcpy": "copy",
    "gpu_memset": "memset",
    "memset": "memset",
    "cuda_sync": "wait",
}
# Spans that repeat other work, or describe the profiler itself.
IGNORED_CATEGORIES = [
    "trace",
    "gpu_user_annotation",
    "python_function",
    "overhead",
    "cuda_profiler_range",
]
_BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
# Our own name for a wait that is inferred from a pause. PyTorch has no event for it.
WAIT = "(inferred wait for a collective)"
# The ranges in which FSDP gathers parameters and scatters gradients.
_SHARDING = (
    r"^(FSDP::(\w*gather|\w*p(re|ost)_|\w*prefetch)|FullyShardedDataParallel\.(_|rate_limiter))"
)
_REDUCER = r"^torch(::distributed::|\.distributed\.ddp\.)reducer::"
_DISPATCHED = r"^\w+::[\w.]+$"
_COMPILED = r"^(CompiledFunction(Backward)?$|## Call CompiledFxGraph)"
_op = pl.col("op")

is_step_marker = _op.str.starts_with("ProfilerStep#")
# An op that only reserves memory. The op around it is what the memory is for.
only_reserves = _op.str.contains(r"^aten::(new_)?(empty|zeros|resize)(_like|_strided|_as_|_)?$")
# In-place by its schema, but it changes only how a tensor is viewed.
only_reshapes = _op.str.contains(
    r"^aten::(as_strided|t|transpose|squeeze|unsqueeze|detach|requires_grad|resize)_$"
)
# A torch.compile region's number, and the cache key of a graph that Inductor compiled.
compiled_region = _op.str.extract(r"^Torch-Compiled Region: (\d+/\d+)")
compiled_graph = _op.str.extract(r"^## Call CompiledFxGraph (\w+)")
# The name that an op has in a graph.
graph_name = _op.str.replace(_BACKWARD_PREFIX, "evaluate_").str.replace("^aten::", "")
# An op that can be a node of the dataflow graph: a dispatcher op, or a compiled region.
is_node = _op.str.contains(f"{_DISPATCHED}|{_COMPILED}") & ~_op.str.starts_with("FSDP::")
# An op or range that starts a collective, prepares one or waits for one.
communicates = collectives.is_caller(_op) | _op.str.contains(_SHARDING) | (_op == WAIT)
# A call's only flag is `async_op`. Where none was recorded, it is taken to block.
blocks_until_done = _op.str.starts_with("c10d::") & ~pl.col("input_values").str.contains(
    '"True"'
).fill_null(False)
# The ops in this one write a gradient into one of DDP's buckets.
fills_bucket = _op.str.contains(f"{_REDUCER}(mul_out|copy_)$")
# What an op's name says about its part in a step.
TRAITS = {
    "is_node": is_node,
    "wraps_backward": _op.str.starts_with(_BACKWARD_PREFIX),
    "named_backward": _op.str.contains(r"^\w+Backward\d*$|^torch::autograd::"),
    "stores_gradient": _op.str.ends_with("AccumulateGrad"),
    "moves_gradient": _op.str.contains(_REDUCER),
    "communicates": communicates,
    # Such a range can stay open around other work, until its collective is done.
    "spans_collective": collectives.is_backend_range(_op),
    "loads_data": _op.str.starts_with("enumerate(DataLoader)"),
    "optimizes": _op.str.starts_with("Optimizer."),
}


def kind(category: pl.Expr, name: pl.Expr) -> pl.Expr:
    """The kind of a Kineto event, from its category in lower case.

    Null for events that are not work, such as memory counters."""
    # Each vendor has its own: cuda_runtime, xpu_runtime, mtia_runtime.
    plain = category.str.replace(r"^\w+_(runtime|driver)$", "$1").replace_strict(
        _KINDS_BY_CATEGORY, default=None
    )
    on_mtia = category == "mtia_ccp_events"
    return (
        pl.when(on_mtia & name.str.starts_with("dma_request"))
        .then(pl.lit("copy"))
        .when(on_mtia & name.str.contains("^event_|^(stream|event)?_?wait"))
        .then(pl.lit("wait"))
        .when((plain == "launch") & name.str.contains("Synchronize"))
        .then(pl.lit("sync"))
        .when((plain == "kernel") & collectives.is_kernel(name))
        .then(pl.lit("collective"))
        .when(plain.is_in(["op", "range"]) & collectives.is_on_gloo_thread(name))
        .then(pl.lit("transfer"))
        .when((plain == "op") & name.str.contains(r"^(Optimizer\.|enumerate\(DataLoader\))"))
        .then(pl.lit("range"))
        .otherwise(plain)
    )
