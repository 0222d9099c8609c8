"""Every private PyTorch call that the recorder makes, behind one version check."""

import ctypes
import gc
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import polars as pl
import torch
from torch._C._profiler import (
    _ExperimentalConfig,
    _ExtraFields_Allocation,
    _ExtraFields_TorchOp,
    _TensorMetadata,
)
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from stepstats.errors import StepstatsError
from stepstats.formats import pytorch_flops, pytorch_memory, pytorch_ops

OLDEST_VERSION = "2.13"
F = TypeVar("F", bound=Callable[..., Any])

MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
RANGE_ENTRY = torch.autograd.profiler.record_function.__enter__.__code__
PROFILER_START = torch.autograd.profiler.profile._prepare_trace.__code__
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__

_LOG_ERRORS_ONLY = 2
_INPUT_COLUMNS = {
    "external_id": pl.Int64(),
    "device": pl.String(),
    "address": pl.Int64(),
    "shape": pl.List(pl.Int64),
    "dtype": pl.String(),
    "writes": pl.Boolean(),
}


@dataclass
class Events:
    """`external_id` is an op's number in all three tables."""

    # pytorch_ops.EVENT_COLUMNS
    ops: pl.DataFrame
    # _INPUT_COLUMNS
    inputs: pl.DataFrame
    # pytorch_memory.EVENT_COLUMNS
    memory: pl.DataFrame
    # The op and time of the last allocation that failed.
    shortage: tuple[int | None, int] | None


class Profiler:
    def __init__(self, with_kernels: bool, others: list[torch.autograd.profiler.profile]) -> None:
        if torch.__version__ < OLDEST_VERSION:
            raise StepstatsError(
                f"recording needs PyTorch {OLDEST_VERSION} or later, not {torch.__version__}"
            )
        # One on a schedule is prepared a step before it is enabled.
        prepared = any(other.entered and other.kineto_results is None for other in others)
        if prepared or torch.autograd.profiler._is_profiler_enabled:
            raise StepstatsError("another PyTorch profiler is running, and only one can")
        # Kineto would print two lines for every step.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self._profile = torch.autograd.profiler.profile(
            use_kineto=True,
            use_device="cuda" if with_kernels and torch.cuda.is_available() else None,
            record_shapes=True,
            profile_memory=True,
            # Not profile_all_threads: it reports no allocations, and can crash when it stops.
            experimental_config=_ExperimentalConfig(capture_overload_names=True),
        )

    def start(self) -> None:
        # PyTorch would warn that frees of older tensors go unseen. The census sees them.
        self._log_level = _log_level().value
        _log_level().value = max(self._log_level, _LOG_ERRORS_ONLY)
        self._profile.__enter__()

    def stop(self) -> None:
        _log_level().value = self._log_level
        if self._profile.kineto_results is None:
            self._profile.__exit__(None, None, None)

    def stop_in_forked_child(self) -> None:
        """A data loader's worker would otherwise collect events for as long as it lives."""
        if self._profile.use_device:
            torch._C._autograd._enable_record_function(
                False
            )  # CUDA cannot be touched after a fork.
        else:
            self.stop()

    def events(self) -> Events:
        # Both loops are over C++ objects, which offer no columns.
        results: Any = self._profile.kineto_results
        inputs, memory, shapes, shortage = _walk(results.experimental_event_tree())
        rows = []
        for event in results.events():
            name, category, number = event.name(), event.activity_type(), event.correlation_id()
            counted = name in pytorch_flops.FORMULAS
            is_op = category in ("cpu_op", "user_annotation")
            on_host = event.device_type() == torch._C._autograd.DeviceType.CPU
            rows.append(
                (
                    name,
                    category,
                    "CPU:0" if on_host else f"GPU:{event.device_index()}",
                    f"{'thread' if on_host else 'stream'} {event.device_resource_id()}",
                    event.start_ns(),
                    event.duration_ns(),
                    None if is_op else number,
                    number if is_op else event.linked_correlation_id(),
                    event.sequence_nr(),
                    event.start_thread_id(),
                    event.fwd_thread_id(),
                    shapes.get(number) if is_op else None,
                    json.dumps(event.dtypes()) if counted else None,
                    json.dumps(list(map(str, event.concrete_inputs()))) if counted else None,
                )
            )
        ops = (
            pl.DataFrame(rows, schema=pytorch_ops.EVENT_COLUMNS, orient="row")
            .with_columns(kind=pytorch_ops.kind(pl.col("kind"), pl.col("op")))
            .filter(pl.col("kind").is_not_null(), pl.col("duration_ns") >= 0)
        )
        return Events(ops, inputs, memory, shortage)


def device_name(device: torch.device) -> str:
    kind = "GPU" if device.type == "cuda" else device.type.upper()
    return f"{kind}:{device.index or 0}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The memory behind a tensor. None for sparse, fake, meta and wrapper tensors."""
    with torch._C.DisableTorchFunction(), suppress(RuntimeError, NotImplementedError):
        if not isinstance(tensor, torch._subclasses.FakeTensor):
            storage = tensor.untyped_storage()
            return storage if storage.data_ptr() else None
    return None


def close_range(annotation: torch.autograd.profiler.record_function) -> None:
    """End a range early. One that outlived its profile would write into freed memory."""
    if annotation.record is not None:
        torch.ops.profiler._record_function_exit._RecordFunction(annotation.record)


def loaders_with_workers() -> list[Any]:
    """Each DataLoader iterator that has worker processes. This walks through every object."""
    found = gc.get_referrers(_MultiProcessingDataLoaderIter)
    return [each for each in found if type(each) is _MultiProcessingDataLoaderIter]


def worker_ids(loader: Any) -> list[int]:
    return [worker.pid for worker in getattr(loader, "_workers", ())]


def never_compiled(function: F) -> F:
    """Keep torch.compile out of a hook, and of all that it calls, without importing it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def enters_compiled_code(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


@cache
def _log_level() -> ctypes.c_int:
    for library in Path(torch.__file__).with_name("lib").glob("libc10.*"):
        with suppress(OSError, ValueError):
            return ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
    return ctypes.c_int()


@cache
def _written_arguments(op: str, overload: str) -> frozenset[int]:
    try:
        arguments = torch._C._get_schema(op, overload).arguments
    except RuntimeError:  # Not a dispatcher op.
        return frozenset()
    return frozenset(
        position
        for position, argument in enumerate(arguments)
        if argument.alias_info and argument.alias_info.is_write
    )


def _walk(roots: list[Any]) -> tuple[pl.DataFrame, pl.DataFrame, dict[int, str], Any]:
    inputs, memory, shapes, shortage = [], [], {}, None
    device_of, dtype_of = cache(device_name), cache(dtype_name)
    stack = [(event, None) for event in reversed(roots)]
    while stack:
        event, number = stack.pop()
        fields = event.extra_fields
        if isinstance(fields, _ExtraFields_Allocation):
            where = (number, event.start_time_ns, device_of(fields.device), fields.ptr)
            memory.append(
                (*where, fields.alloc_size, fields.total_allocated, fields.total_reserved)
            )
        elif isinstance(fields, _ExtraFields_TorchOp):
            number = event.correlation_id
            written = _written_arguments(event.name, event.overload_name)
            dims: list[Any] = []
            for position, value in enumerate(fields.inputs):
                is_one = isinstance(value, _TensorMetadata)
                tensors: Any = [value] if is_one else value if isinstance(value, list) else []
                sizes = [tensor.sizes for tensor in tensors]
                dims.append(sizes[0] if is_one else sizes)
                for tensor, shape in zip(tensors, sizes, strict=True):
                    if address := tensor.storage_data_ptr:
                        where = (number, device_of(tensor.device), address, shape)
                        inputs.append((*where, dtype_of(tensor.dtype), position in written))
            if dims:
                shapes[number] = str(dims)
        elif event.name == "[OutOfMemory]":
            shortage = (number, event.start_time_ns)
        stack.extend((child, number) for child in reversed(event.children))
    return (
        pl.DataFrame(inputs, schema=_INPUT_COLUMNS, orient="row"),
        pl.DataFrame(memory, schema=pytorch_memory.EVENT_COLUMNS, orient="row"),
        shapes,
        shortage,
    )
