"""Which weight an optimizer's variable belongs to."""

import pytest

from stepstats.capture import keras_slots

WEIGHTS = ["net/dense/kernel", "net/dense/kernel_scale"]


@pytest.mark.parametrize(
    ("slot", "owner"),
    [
        ("net_dense_kernel_momentum", "net_dense_kernel"),
        ("net_dense_kernel_velocity_hat", "net_dense_kernel"),
        ("net_dense_kernel_scale_momentum", "net_dense_kernel_scale"),
        ("net_dense_kernel", None),
        ("learning_rate", None),
    ],
)
def test_a_slot_belongs_to_the_longest_weight_that_it_is_named_after(slot, owner):
    assert keras_slots.owner(slot, set(map(keras_slots.flat_name, WEIGHTS))) == owner
