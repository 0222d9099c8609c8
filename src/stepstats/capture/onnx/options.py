"""Working with SessionOptions, which may be the user's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnxruntime

FATAL_ONLY = 4


@contextmanager
def changed(options: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(options, name) for name in values}
    try:
        for name, value in values.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)


def entry(options: Any, key: str) -> str | None:
    try:
        value: str = options.get_session_config_entry(key)
    except RuntimeError:
        return None
    return value


def add_entry(options: Any, key: str, value: str) -> None:
    """An entry cannot be taken back, so `options` must be ours. Replacing one would be logged."""
    if entry(options, key) is None:
        options.add_session_config_entry(key, value)


def save_weights_apart(options: Any) -> None:
    """That takes less memory than one file, which could not hold more than 2 GiB either."""
    add_entry(options, "session.optimized_model_external_initializers_file_name", "weights")


def has_providers(options: Any) -> bool:
    return hasattr(options, "has_providers") and bool(options.has_providers())


def is_sequential(options: Any) -> bool:
    """Whether every op runs on the thread that calls `run`."""
    return bool(options.execution_mode == onnxruntime.ExecutionMode.ORT_SEQUENTIAL)


def runs_in_saved_order(options: Any) -> bool:
    return is_sequential(options) and options.execution_order == onnxruntime.ExecutionOrder.DEFAULT
