"""What the finders of steps share: wrapping PyTorch's functions, and knowing whose call it is."""

import functools
import sys
from collections.abc import Callable
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .. import frames
from ..faults import OUR_FOLDER
from ..job import Job
from ..patches import Patches
from ..tracebacks import skip_our_frames
from . import internals


def is_the_script(job: Job) -> bool:
    return get_ident() == job.script_thread and get_worker_info() is None


def after(
    job: Job,
    patches: Patches,
    owner: Any,
    name: str,
    action: Callable[..., object],
    unless_called_by: CodeType | None = None,
) -> None:
    """After each call of a function, call `action` with its positional arguments."""
    original, act = getattr(owner, name), acting(job, patches, action)
    is_traced = torch.compiler.is_dynamo_compiling

    @internals.not_compiled_itself
    @functools.wraps(original)
    def call_and_act(*args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            on_error(job, error)
            raise
        if unless_called_by is None or sys._getframe(1).f_code is not unless_called_by:
            act(*args)
        return result

    patches.replace(owner, name, call_and_act)


def acting(job: Job, patches: Patches, action: Callable[..., object]) -> Callable[..., None]:
    """`action`, made fit to be called by a wrapper, for as long as `patches` last."""

    @internals.never_compiled
    def act(*args: Any) -> None:
        if patches and not torch.compiler.is_compiling():
            job.guarded(frames.untraced, action, *args)

    return act


@internals.never_compiled
def on_error(job: Job, error: BaseException) -> None:
    """For an error of the job's that is passing through a wrapper of ours."""
    if isinstance(error, RuntimeError | MemoryError) and job.steps.is_idle and is_the_script(job):
        job.guarded(job.steps.note_error, error)
    skip_our_frames(error)


def is_wrapper(frame: FrameType) -> bool:
    """Whether it is that of a wrapper that acts once PyTorch's function has returned."""
    return frame.f_code.co_name == "call_and_act" and frame.f_code.co_filename.startswith(
        OUR_FOLDER
    )


def on_gradient_switch(job: Job, patches: Patches, action: Callable[[bool], object]) -> None:
    """Call `action` with whether gradients are on, at both ends of no_grad and inference_mode.

    It is not called for the switch that PyTorch's optimizers make around each update.
    """

    def report(*_: Any) -> None:
        action(torch.is_grad_enabled())

    # no_grad goes through the first. Wrapping its own methods would change what TorchScript sees.
    for owner, name in (
        (torch.set_grad_enabled, "__init__"),
        (torch.inference_mode, "__enter__"),
        (torch.inference_mode, "__exit__"),
    ):
        after(job, patches, owner, name, report, internals.OPTIMIZERS_SWITCH)
