"""Modules and phases of node names that TensorFlow and Keras really give."""

import polars as pl

from stepstats.dialects.tensorflow import scopes

LOOP = "net/lstm/while"
LOOP_GRADIENT = f"gradient_tape/{LOOP}/{LOOP}_grad/body/_109/gradient_tape/{LOOP}/gradients"
SEVERAL_STEPS = "while/body/_1/while/cond/then/_127/while/cond/StatefulPartitionedCall"
# A node, its type, its module and its phase.
NODES = [
    (f"{LOOP}/body/_1/{LOOP}/cell/MatMul", "MatMul", f"{LOOP}/cell", "forward"),
    (f"{LOOP_GRADIENT}/{LOOP}/cell/MatMul_grad/MatMul", "MatMul", f"{LOOP}/cell", "backward"),
    (f"{LOOP_GRADIENT}/AddN_4", "AddN", LOOP, "backward"),
    (f"{SEVERAL_STEPS}/net/head/MatMul", "MatMul", "net/head", "forward"),
    (f"{SEVERAL_STEPS}/adam/AssignSubVariableOp", "AssignSubVariableOp", "adam", "optimizer"),
    ("replica_1/net/head/MatMul", "MatMul", "net/head", "forward"),
    ("gradient_tape/replica_1/net/head/MatMul/MatMul_1", "MatMul", "net/head", "backward"),
    ("adam_w/mul_3", "Mul", "adam_w", "optimizer"),
    ("rm_sprop/Square", "Square", "rm_sprop", "optimizer"),
    ("adam/CollectiveReduceV2", "CollectiveReduceV2", "adam", "communication"),
    ("gradients/AddN", "AddN", None, "backward"),
]


def test_loops_replicas_and_optimizers():
    ops = pl.DataFrame([row[:2] for row in NODES], ["node", "op"], orient="row")
    assert scopes.with_scopes(ops).rows() == NODES


def test_a_slot_is_named_after_its_weight():
    others = ["mine/net_head_kernel_first_moment", "net/norm/moving_mean"]
    assert scopes.optimizer_slots(["net/head/kernel", "net/norm/gamma"], others) == {others[0]}
