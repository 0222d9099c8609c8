"""Which of Inductor's ops each of the model's ops can turn into, forward or backward."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names(
    "view reshape _unsafe_view permute t transpose expand squeeze unsqueeze select slice split "
    "split_with_sizes unbind alias detach as_strided getitem"
)
# These change how a value is stored, but not what it is.
CARRIERS = VIEWS | _names("clone convert_element_type _to_copy")
# Any op can come with these: gradients are summed, and mutations written back.
_ANYWHERE = CARRIERS | _names("add sum copy_ copy full constant")
_PRODUCTS = _names("mm addmm bmm baddbmm")
_CONVOLUTIONS = _names("convolution convolution_backward")
_PADDING = _names("cat constant_pad_nd")
_NORMALISING = _names("var_mean mean rsqrt sqrt reciprocal sub mul div pow neg")
_RELU = _names("relu le where scalar_tensor")
_DROPOUT = _names("inductor_seeds inductor_lookup_seed inductor_random gt mul div native_dropout")
_LOOKUP = _names(
    "embedding eq ge lt bitwise_and where index_put _unsafe_masked_index_put_accumulate"
)

# The ops of PyTorch's own layers. Those share a line of source when they are in a Sequential, so
# only this tells them apart. Any other op may turn into anything.
_MADE_OF = {
    "linear": _PRODUCTS | _PADDING,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _CONVOLUTIONS | _PADDING),
    **dict.fromkeys(("layer_norm", "batch_norm", "group_norm", "rms_norm"), _NORMALISING),
    **dict.fromkeys(("relu", "relu_"), _RELU),
    "embedding": _LOOKUP,
    "gelu": _names("mul erf exp tanh sub pow"),
    "silu": _names("mul sigmoid sub neg exp div reciprocal"),
    "tanh": _names("tanh mul sub"),
    "sigmoid": _names("sigmoid mul sub"),
    "dropout": _DROPOUT,
    **dict.fromkeys(("add", "iadd"), _names("mul")),
    **dict.fromkeys(
        ("view", "reshape", "flatten", "transpose", "permute", "contiguous"), _names("")
    ),
    **dict.fromkeys(("alias", "output"), _names("")),
}
# An op that no entry above has may come from a pass that rewrote several, so it rules nothing out.
_KNOWN = frozenset().union(*_MADE_OF.values())

# Neither the result of one of these nor its gradient is ever just what it was given.
ALWAYS_COMPUTE = _names(
    "linear addmm matmul bmm conv1d conv2d conv3d embedding layer_norm batch_norm group_norm "
    "rms_norm scaled_dot_product_attention"
)


def can_come_from(op: str, models_op: str) -> bool:
    if models_op in ("placeholder", "number"):
        return False
    return op in _ANYWHERE or op not in _KNOWN or op in _MADE_OF.get(models_op, (op,))
