"""The class of each piece of an accelerator's work, from its name."""

import polars as pl

from stepstats.trace import distinct
from stepstats.trace.schema import Text, is_device_work

# The first pattern that a name in lower case matches gives its class. Some formats name a kernel
# after its op, so TensorFlow's op types and XLA's opcodes are here too.
_RULES = [
    # Triton and XLA name a fusion after all its ops. Its prefix says what sort of loop it is.
    ("elementwise", r"^triton_(poi|for)_|^loop[_ ].*fusion"),
    ("normalisation", r"^triton_(red|per|spl)_.*(softmax|norm)"),
    ("reduction", r"^triton_(red|per|spl)_|^input_reduce"),
    # PyTorch's generic loops have the op's name among their template's arguments.
    ("copy", r"elementwise_kernel.*(copy_kernel|index_kernel|scatter_gather)"),
    ("elementwise", r"elementwise_(kernel|grid)|multi_tensor_apply"),
    ("reduction", r"native::reduce_kernel"),
    # This looks like a collective that `collectives.KERNELS` lacks, so it is no reduction or copy.
    ("other", r"^[^<(]*(cross_device|all_?(reduce|gather|to_?all)|reduce_?scatter)"),
    # Writing keys and values to a cache, though the name can have "flash" in it.
    ("copy", r"_and_cache|kv_?cache"),
    # FlashAttention, cuDNN, xFormers, FlashInfer, and ROCm's CK and AOTriton.
    ("attention", r"flash(_fwd|_bwd|attn)|fmha|attention|attn|sdpa|with(paged|ragged)kv"),
    ("attention", r"^bwd_(kernel_d|preprocess)|(^|[^a-z])(mla|mha)_|flash::|mergestates"),
    # Changes of layout, which cuDNN and MIOpen make around a convolution.
    ("copy", r"nchwtonhwc|nhwctonchw|(^|[^a-z])transpose|swapdimension|subtensoropwithcast"),
    ("normalisation", r"(batch|layer|group|instance|rms)_?norm|softmax|(^|[^a-z])bn_(fw|bw)"),
    ("normalisation", r"gammabetabackward|rowwisemoments|^lrn"),
    # cuDNN, CUTLASS, MIOpen and CK. Many are matrix products inside, so these come first.
    ("convolution", r"conv([^e]|$)|fprop|(^|[^a-z])[dw]grad|winograd|[sh]\d*cudnn"),
    ("convolution", r"implicit_?gemm|^igemm_(fwd|bwd|wrw)|bwd_weight"),
    ("convolution", r"im\d(d2)?col|col2im|fft2d_|offsetskernel"),
    # cuBLAS, CUTLASS, Triton, and ROCm's Tensile (Cijk) and CK.
    ("matrix product", r"gem[mv]|nvjet|cublaslt|splitkreduce|cijk_|matmul|einsum|marlin|fused_moe"),
    ("matrix product", r"^triton_.*[_db]mm(_|$)|^dot([^a-z]|$)|dot_kernel|wvsplitk|^bmm_|fmoe"),
    ("reduction", r"reduc|(max|avg|average)_?pool|nll_?loss|classnll|cross_?entropy|top_?k"),
    ("reduction", r"sort|devicescan|cumsum|arg(max|min)|biasaddgrad"),
    ("reduction", r"(^|_)(sum|mean|max|min|prod)(_|$)"),
    # An embedding table's lookup adds up each bag's rows.
    ("reduction", r"(split|dense)_embedding|embedding_?bag|embedding_backward|indexing_backward"),
    ("copy", r"copy|memcpy|memset|concat|gather|scatter|index_?(select|func)|permute|slice"),
    ("copy", r"^(pad|tile|pack|unpack|reshape|broadcast|data formatting)"),
    ("elementwise", r"elementwise|pointwise|eigenmetakernel|dropout|rotary|_and_mul|quant|rope"),
    ("elementwise", r"[rg]elu|silu|glu|sigmoid|tanh|scal_kernel|scalepacked|optensor|tensoropwith"),
    ("elementwise", r"^(add|sub|mul|(real)?div|neg|exp|log|r?sqrt|square|pow|cast|convert)"),
    ("elementwise", r"^(select|biasadd$|fill|assign|(resource)?apply)|_gpu_dt_|philox"),
]
_OF_KINDS = {"collective": "communication", "copy": "copy", "memset": "copy"}


def _of_name(name: pl.Expr) -> pl.Expr:
    # FBGEMM is a library of embedding tables, whatever its name suggests.
    name = name.str.to_lowercase().str.replace_all("fbgemm", "", literal=True)
    found = (pl.when(name.str.contains(pattern)).then(pl.lit(cls)) for cls, pattern in _RULES)
    return pl.coalesce(*found, pl.lit("other"))


def of_ops(ops: pl.DataFrame) -> pl.Series:
    """Each op's `kernel_class`. It is null for all but an accelerator's work."""
    if not ops.select(is_device_work.any()).item():
        return pl.Series(dtype=Text).clear(len(ops))
    by_kind = pl.col("kind").replace_strict(_OF_KINDS, default=None, return_dtype=Text)
    found = pl.when(is_device_work).then(pl.coalesce(by_kind, _of_name(pl.col("op"))))
    return distinct.each(ops, found=found)["found"]
