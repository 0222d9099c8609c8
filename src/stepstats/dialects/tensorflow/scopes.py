"""Modules and phases from graph node names, such as 'gradients/conv1/Conv2D_grad/Mul'."""

from collections.abc import Iterable

import polars as pl

from stepstats.capture import keras_slots
from stepstats.dialects import collectives
from stepstats.trace import distinct

_OPTIMIZERS = (
    r"(?i:(schedule_free_)?adam(_?w|ax)?|nadam|sgd|momentum|rm_?s_?prop|ada(grad|delta|factor)|ftrl|lion|lamb"
    r"|muon|gradient_?descent|(loss_scale_)?optimizer)(_\d+)?"
)
_BACKWARD = r"(gradients|gradient_tape)(_\d+)?"
# Names that we give a node: in the optimizer's phase and no module, and in the module "metrics".
UPDATE, METRIC = "optimizer", "metrics/op"
# Scopes that the runtime adds around the user's own. The nodes of a loop's or a branch's body
# repeat the scope of the loop, after a prefix such as "while/body/_1/".
_WRAPPERS = (
    r"^(?:.*/(?:body|cond|then|else|branch\d+)/_\d+/)?"
    r"(?:(?:ConstantFolding|ArithmeticOptimizer|Func"
    r"|(?:(?:while|cond)(?:_\d+)?/)*(?:Stateful)?PartitionedCall(?:_\d+)?)/)*"
)


def _without_prefixes(node: pl.Expr) -> pl.Expr:
    name = node.str.replace(_WRAPPERS, "").str.replace(f"^(.*?/)??{_BACKWARD}/", "")
    # The gradient of a loop's body has a second such scope, and then the forward name again.
    name = name.str.replace(f"^(.*/)?{_BACKWARD}/(?<next>[^/]+/)", "${next}")
    return name.str.replace(r"^replica_\d+/", "")


def _scope(name: pl.Expr) -> pl.Expr:
    """The start of a name that is its module, or for a gradient that of its forward node."""
    scope = (
        name.str.replace(r"_grad(_\d+)?/.*$", "")
        .str.replace(f"/{_BACKWARD}/.*$", "/")
        .str.replace(f"^((?:.*/)?{_OPTIMIZERS})/.*$", "$1/")
        .str.replace(r"/(shape|axis|perm|dim|reduction_indices|[xy])$", "")
        .str.replace(r"/(Read|Assign(Add|Sub)?)VariableOp(_\d+)?$|(/(replicate|ctrl))?/_\d+$", "")
    )
    # A copy between devices is named after its edge, which is no scope.
    return pl.when(~name.str.contains(r"^edge_\d+_")).then(scope.str.extract(r"^(.+)/[^/]*$"))


def phase(node: pl.Expr, op: pl.Expr) -> pl.Expr:
    return (
        pl.when(collectives.is_tensorflow_op(op))
        .then(pl.lit("communication"))
        .when(node.str.contains(f"(^|/){_BACKWARD}/"))
        .then(pl.lit("backward"))
        .when(node.str.contains(f"(^|/){_OPTIMIZERS}(/|$)"))
        .then(pl.lit("optimizer"))
        .when(op.str.contains(r"^(Resource)?(Sparse)?Apply"))
        .then(pl.lit("optimizer"))
        .when(op.str.contains(r"^(IteratorGetNext|Iterator::|QueueDequeue)"))
        .then(pl.lit("data"))
        .when(op.str.starts_with("RecvTensor"))
        .then(pl.lit("communication"))
        .when(node.str.contains(r"^(_SOURCE|_SINK|_arg_|_retval_|(?i:memcpy|memset))"))
        .then(pl.lit("other"))
        .otherwise(pl.lit("forward"))
    )


def handles_input(op: pl.Expr) -> pl.Expr:
    """For an op outside any graph: whether it starts a dataset, or takes or unwraps a batch."""
    return op.str.contains(r"Iterator|Dataset(V\d)?$|^Optional")


def optimizer_slots(weights: Iterable[str], others: Iterable[str]) -> set[str]:
    """Those of `others` that are named after a weight, as "adam/dense_kernel_momentum" is."""
    flat_names = set(map(keras_slots.flat_name, weights))
    return {name for name in others if keras_slots.owner(name.rpartition("/")[2], flat_names)}


def with_scopes(ops: pl.DataFrame) -> pl.DataFrame:
    """Add `module` and `phase`. A module is null at the top level."""
    firsts, places = distinct.numbered(ops.select("node", "op"))
    if len(firsts) == len(ops):
        return _with_scopes(ops)
    found = _with_scopes(ops.select("node", "op")[firsts]).select("module", "phase")
    return ops.with_columns(found[places])


def _with_scopes(ops: pl.DataFrame) -> pl.DataFrame:
    # Names differ mostly in their digits, which the rules do not look at. So the rules run once
    # per pattern, and say which stretch of each name is its module.
    node, op = pl.col("node"), pl.col("op")
    digits = dict.fromkeys("123456789", "0")
    patterns = pl.concat(
        part.select(pattern=node.str.replace_many(digits).hash() ^ op.hash(1))
        for part in (ops.select("node", "op").iter_slices(50_000) if len(ops) else [ops])
    )
    examples = patterns.with_row_index("row").unique("pattern")
    rest = _without_prefixes(node)
    rules = ops.select("node", "op")[examples["row"]].select(
        examples["pattern"],
        offset=node.str.len_chars() - rest.str.len_chars(),
        length=_scope(rest).str.len_chars(),
        phase=phase(node, op),
        taped=node.str.contains(r"(^|/)gradient_tape(_\d+)?/"),
    )
    found = patterns.join(rules, on="pattern", how="left", maintain_order="left")
    module = pl.when(found["length"].is_not_null()).then(
        node.str.slice(found["offset"], found["length"])
    )
    ops = ops.with_columns(module=module, phase=found["phase"])
    if rules["taped"].any():
        ops = ops.with_columns(module=_without_gradient_scope(ops, found["taped"]))
    return ops


def _without_gradient_scope(scopes: pl.DataFrame, taped: pl.Series) -> pl.Expr:
    """A tape puts some gradients under their forward op's own name, which is no module."""
    name = pl.col("module")
    forward = scopes.filter(phase="forward")["module"]
    known = level = forward.drop_nulls().unique()
    while len(level := level.str.extract(r"^(.+)/").drop_nulls().unique()):
        known = pl.concat([known, level])
    outer = name.str.extract(r"^(.+)/")
    is_extra = (
        pl.lit(taped)
        & ~name.is_in(known.implode())
        & outer.is_in(known.implode()).fill_null(forward.has_nulls())
    )
    return pl.when(is_extra).then(outer).otherwise(name)
