"""The annotations that serving engines put around each batch that they run."""

import polars as pl

# execute_context_2(512)_generation_8(8) counts the requests in prefill and in decode. In its
# detailed form, the batch's tokens come first and the brackets hold more.
_VLLM = r"^execute_(?:\d+_)?context_(\d+)(?:\([^)]*\))?_generation_(\d+)"
# Earlier versions count new requests, and those that they have seen before.
_OLD_VLLM = r"^execute_new_(\d+)_cached_(\d+)"
# [Executor] _forward_step 65: 1 ctx reqs, 0 gen reqs
_TENSORRT_LLM = r"^\[Executor\] _forward_step\b.*?(\d+) ctx reqs.*?(\d+) gen reqs"
# step[DECODE bs=4]. A draft model's passes have other modes, and are part of the step around them.
_SGLANG_KINDS = {
    "EXTEND": "prefill",
    "PREFILL": "prefill",
    "SPLIT_PREFILL": "prefill",
    "DECODE": "decode",
    "TARGET_VERIFY": "decode",
    "VERIFY": "decode",
    "MIXED": "mixed",
    "IDLE": None,
}
_SGLANG = rf"^step\[({'|'.join(_SGLANG_KINDS)})[ \]]"

# What `steps.boundary` says of each.
BOUNDARIES = {
    _VLLM: "vLLM's annotation of each batch",
    _OLD_VLLM: "vLLM's annotation of each batch, which counts a prompt's later chunks as decode",
    _TENSORRT_LLM: "TensorRT-LLM's annotation of each batch",
    _SGLANG: "SGLang's annotation of each batch",
}


def boundary(name: pl.Expr) -> pl.Expr:
    """Null unless the name is that of a batch."""
    return pl.coalesce(
        pl.when(name.str.contains(pattern)).then(pl.lit(words))
        for pattern, words in BOUNDARIES.items()
    )


def step_kind(name: pl.Expr) -> pl.Expr:
    """Null for a batch with no requests."""
    prefills, decodes = (
        pl.coalesce(name.str.extract(pattern, at) for pattern in (_VLLM, _OLD_VLLM, _TENSORRT_LLM))
        .str.contains("[1-9]")
        .fill_null(False)
        for at in (1, 2)
    )
    return (
        pl.when(prefills & decodes)
        .then(pl.lit("mixed"))
        .when(prefills)
        .then(pl.lit("prefill"))
        .when(decodes)
        .then(pl.lit("decode"))
        .otherwise(name.str.extract(_SGLANG).replace(_SGLANG_KINDS))
    )
