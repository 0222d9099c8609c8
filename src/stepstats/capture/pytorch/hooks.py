"""What the finders of steps share: wrapping PyTorch's functions, and knowing whose call it is."""

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .. import frames
from ..job import Job
from ..patches import Patches
from . import internals


def is_the_script(job: Job) -> bool:
    return job.on_script_thread() and torch.utils.data.get_worker_info() is None


def after(job: Job, patches: Patches, owner: Any, name: str, action: Callable[..., object]) -> None:
    """After each call of a function, call `action` with its positional arguments."""
    original = getattr(owner, name)

    @internals.never_compiled
    def act(*args: Any) -> None:
        if patches:
            job.guarded(frames.untraced, action, *args)

    @internals.not_compiled_itself
    @functools.wraps(original)
    def call_and_act(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            act(*args)
        return result

    patches.replace(owner, name, call_and_act)


def is_wrapper(frame: FrameType) -> bool:
    """Whether it is that of a function that `after` wrapped."""
    return frame.f_code.co_name == "call_and_act" and frame.f_code.co_filename == __file__


def on_gradient_switch(job: Job, patches: Patches, action: Callable[[bool], object]) -> None:
    """Call `action` with whether gradients are on, at both ends of no_grad and inference_mode."""
    # no_grad goes through the first. Wrapping its own methods would change what TorchScript sees.
    for owner, name in (
        (torch.set_grad_enabled, "__init__"),
        (torch.inference_mode, "__enter__"),
        (torch.inference_mode, "__exit__"),
    ):
        after(job, patches, owner, name, lambda *_: action(torch.is_grad_enabled()))
