"""Keras names an optimizer's variable after its weight: dense/kernel has dense_kernel_momentum."""

from collections.abc import Container


def flat_name(weight_path: str) -> str:
    return weight_path.replace("/", "_")


def owner(slot_name: str, flat_names: Container[str]) -> str | None:
    """The longest of `flat_names` that the slot is named after."""
    name = slot_name
    while name := name.rpartition("_")[0]:
        if name in flat_names:
            return name
    return None
