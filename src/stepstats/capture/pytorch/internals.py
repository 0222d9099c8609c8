"""Every private part of PyTorch that capture uses. One that is absent costs only its feature."""

import ctypes
import functools
import itertools
import operator
import os
import re
import sys
import threading
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar, cast

import torch

from ..faults import CaptureError, ignoring
from ..patches import Patches
from . import plain_export

OLDEST_VERSION = (2, 4)
ANOTHER_PROFILER = "another PyTorch profiler is running, and only one can"

F = TypeVar("F", bound=Callable[..., Any])


def _find(path: str) -> Any:
    """`torch.<path>`, or None. It never triggers one of PyTorch's lazy imports."""
    top, *rest = path.split(".")
    return functools.reduce(
        lambda owner, name: getattr(owner, name, None), rest, vars(torch).get(top)
    )


MODULE_CALL: CodeType | None = _find("nn.Module._wrapped_call_impl.__code__")
FUNCTION_APPLY = torch.autograd.Function.apply.__code__
RANGE_ENTRY = torch.autograd.profiler.record_function.__enter__.__code__
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
# It switches gradients off around the update of each of PyTorch's own optimizers.
_switching = getattr(sys.modules["torch.optim.optimizer"], "_use_grad_for_differentiable", None)
OPTIMIZERS_SWITCH: CodeType | None = _switching and _switching(print).__code__
# The function in `torch.autograd` through which every backward pass goes.
RUN_BACKWARD = "_engine_run_backward" if _find("autograd._engine_run_backward") else None
LOSS: type = _find("nn.modules.loss._Loss")
FAKE_TENSOR: type = _find("_subclasses.FakeTensor")
LOADER: type | None = _find("utils.data.dataloader._BaseDataLoaderIter")
LOADER_WITH_WORKERS: type = _find("utils.data.dataloader._MultiProcessingDataLoaderIter")

plain_tensors = torch._C.DisableTorchFunction
is_jit_tracing = torch._C._is_tracing

_autograd: Any = torch.autograd
_profiling: Any = torch.autograd.profiler
_dynamo = _find("_C._dynamo.eval_frame")
_running_backward_pass: Callable[[], int] = torch._C._current_graph_task_id
# Printable ASCII without a quote or a backslash.
_PLAIN_NAME = re.compile(r"[ !#-\[\]-~]*")
_EXTERNAL_ID = operator.attrgetter("correlation_id")
_LOG_ERRORS_ONLY = 2
_KINETO_SILENT = "6"
_CURRENT_STATE = "_ZN3c1020ThreadLocalDebugInfo7currentEv"
_SET_STATE = "_ZN3c1020ThreadLocalDebugInfo22_forceCurrentDebugInfoESt10shared_ptrIS0_E"


class _SharedPointer(ctypes.Structure):
    # Padded, so that every ABI returns it in memory, as it does a real std::shared_ptr.
    _fields_ = (("words", ctypes.c_void_p * 4),)


# In a forked child: the state of the profiler that its parent was running.
_inherited: list[_SharedPointer] = []


def check_version() -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_VERSION:
        oldest = ".".join(map(str, OLDEST_VERSION))
        raise CaptureError(f"recording needs PyTorch {oldest} or later, not {torch.__version__}")


def refuse_other_profilers(known: Iterable[Any] = ()) -> None:
    # One on a schedule is prepared a step before it is enabled.
    prepared = any(getattr(other, "entered", False) and not other.kineto_results for other in known)
    if prepared or _profiling._is_profiler_enabled or _autograd._profiler_enabled():
        raise CaptureError(ANOTHER_PROFILER)


class Profiler:
    """The profiler without `torch.profiler`, which imports Inductor and, in old versions, makes a
    Python object of every event when it stops."""

    def __init__(self) -> None:
        self._patches = Patches()
        self._results: list[Any] = []
        self._exports: list[None] = []
        self._profile: Any = None
        # By external id, names that the export spoils. `tensor_inputs` finds them on its way.
        self.odd_names: dict[int, str] = {}

    def start(self, accelerator: str | None, make_way: Callable[[], None]) -> None:
        """`make_way` is called just before the job starts a profiler of its own."""
        while _inherited:
            _library()[_SET_STATE](ctypes.byref(_inherited.pop()))
            _profiling._disable_profiler()
        # PyTorch would warn that frees of older tensors go unseen. The census sees them.
        level = _log_level()
        self._patches.on_undo(functools.partial(setattr, level, "value", level.value))
        level.value = max(level.value, _LOG_ERRORS_ONLY)
        # Kineto would print lines of its own. It reads this once, and the job never sees it.
        if is_unset := "KINETO_LOG_LEVEL" not in os.environ:
            os.putenv("KINETO_LOG_LEVEL", _KINETO_SILENT)
        try:
            self._profile = _profiling.profile(
                use_kineto=True,
                use_device=accelerator if _reports_kernels(accelerator) else None,
                record_shapes=True,
                profile_memory=True,
            )
            if accelerator == "cuda":
                _spare_cuda_graphs()
            self._profile.__enter__()
        finally:
            if is_unset:
                os.unsetenv("KINETO_LOG_LEVEL")
        for name in ("_prepare_profiler", "_enable_profiler"):
            self._patches.replace(_profiling, name, _after(make_way, getattr(_profiling, name)))

    def stop(self) -> None:
        if self._profile is not None:
            if _autograd._profiler_enabled():
                _call_into(self._results, _profiling._disable_profiler)
            _profiling._run_on_profiler_stop()
            self._release()
        self._patches.undo()

    def forget(self) -> None:
        """In a forked child. Stopping would process every event so far, and touch the GPU's
        driver. Going on would collect events for as long as a loader's worker lives."""
        self._patches.undo()
        if self._profile is None:
            return
        self._release()
        _profiling._run_on_profiler_stop()
        if not _autograd._profiler_enabled():  # Another thread forked.
            return
        try:
            current, set_state = _library()[_CURRENT_STATE], _library()[_SET_STATE]
        except AttributeError:
            _autograd._enable_record_function(False)
            return
        current.restype = _SharedPointer
        _inherited.append(current())
        set_state(ctypes.byref(_SharedPointer()))

    def export(self, path: Path) -> None:
        if not self._results:
            raise CaptureError("the profiler was stopped by the job")
        if not _autograd.kineto_available():
            plain_export.write(path, self._results[0], threading.get_native_id())
        elif not self._exports:
            _call_into(self._exports, self._results[0].save, str(path))
        # Kineto does not report a write that failed.
        with ignoring(FileNotFoundError), path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 4096))
            if b'"traceName"' in (tail := file.read()) and tail.rstrip().endswith(b"}"):
                return
        raise CaptureError("PyTorch could not write its trace in full; the disk may be full")

    def tensor_inputs(self, from_ns: int | None, kinds: dict[Any, int]) -> "array[int] | None":
        """Four numbers for each tensor that an op was given, which the export lacks: the op's
        external id, the address of the tensor's storage, whether the op writes to it, and the
        place in `kinds` of its device, dtype and shape. None if this PyTorch cannot say."""
        op_type = _find("_C._profiler._ExtraFields_TorchOp")
        tensor_type = _find("_C._profiler._TensorMetadata")
        tree = getattr(self._results[0], "experimental_event_tree", None)
        if not (op_type and tensor_type and tree):
            return None
        rows = array("q")
        add, kind_of = rows.fromlist, kinds.setdefault
        # Only ops have an id, which is the quickest thing to ask an event for.
        pending = list(filter(_EXTERNAL_ID, tree()))
        if from_ns is not None:
            pending = [event for event in pending if event.end_time_ns >= from_ns]
        # A loop, since these are C++ objects that offer no columns.
        while pending:
            event = pending.pop()
            if type(fields := event.extra_fields) is not op_type:
                continue
            name, number, inputs = event.name, event.correlation_id, fields.inputs
            written = _written_arguments(name, len(inputs))
            rows_before = len(rows)
            for position, value in enumerate(inputs):
                for tensor in value if type(value) is list else (value,):
                    if type(tensor) is tensor_type and (address := tensor.storage_data_ptr):
                        kind = kind_of((tensor.device, tensor.dtype, *tensor.sizes), len(kinds))
                        add([number, address, position in written, kind])
            # What runs inside one of PyTorch's own ops touches only that op's arguments. If none
            # has memory, as with DTensors, the ops inside it take the tensors that they wrap.
            if not name.startswith("aten::") or len(rows) == rows_before:
                pending += filter(_EXTERNAL_ID, event.children)
                if not _PLAIN_NAME.fullmatch(name):
                    self.odd_names[number] = name
        return rows

    def _release(self) -> None:
        # Otherwise a later census would take it for a profiler that is about to start.
        self._profile.entered = False
        self._profile = None


def _call_into(results: list[Any], function: Callable[..., Any], *arguments: Any) -> None:
    """For a long call that works only once. A signal that arrives during it has its handler run as
    soon as it returns, and if that raised, an assignment in Python would lose the result."""
    results.extend(itertools.starmap(function, [arguments]))


def _after(make_way: Callable[[], None], start: Callable[..., Any]) -> Callable[..., Any]:
    def start_theirs(*args: Any, **kwargs: Any) -> Any:
        if _autograd._profiler_enabled():  # Ours belongs to one thread.
            make_way()
        return start(*args, **kwargs)

    return start_theirs


def close_range(annotation: Any) -> None:
    """End a range early. One that outlived its profile would write into freed memory."""
    if getattr(annotation, "record", None) is not None:
        torch.ops.profiler._record_function_exit._RecordFunction(annotation.record)


def is_in_backward() -> bool:
    return _running_backward_pass() != -1


def custom_accelerator() -> str:
    return str(torch._C._get_privateuse1_backend_name())


def never_compiled(function: F) -> F:
    """Keep torch.compile out of a hook, and of all that it calls, without importing it."""
    if hasattr(_dynamo, "set_code_exec_strategy"):
        _skip(function.__code__, _dynamo._FrameAction.SKIP)
        return function
    if not hasattr(_dynamo, "skip_code"):
        return function
    switch = _dynamo.set_eval_frame

    def uncompiled(*args: Any) -> Any:
        compiler = switch(None)
        try:
            return function(*args)
        finally:
            switch(compiler)

    _dynamo.skip_code(uncompiled.__code__)
    return cast(F, uncompiled)


def not_compiled_itself(function: F) -> F:
    """For a wrapper: torch.compile passes over it, but not over what it calls."""
    if hasattr(_dynamo, "set_code_exec_strategy"):
        _skip(function.__code__, _dynamo._FrameAction.DEFAULT)
    elif hasattr(_dynamo, "skip_code"):
        _dynamo.skip_code(function.__code__)
    return function


def enters_compiled_code(code: CodeType) -> bool:
    # In old versions it shares its name with the wrapper that turns compiling off.
    is_wrapper = code.co_name == "compile_wrapper" or "cleanups" in code.co_varnames
    return is_wrapper and code.co_filename.endswith("eval_frame.py")


def is_compiler(code: CodeType) -> bool:
    return code.co_filename.endswith(("convert_frame.py", "compile_fx.py"))


# What every module has, and the layers that keep running statistics.
MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
NORMALISATION = getattr(torch.nn.modules.batchnorm, "_NormBase", ())


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return any(vars(module).get(name) for name in ("_forward_hooks", "_forward_pre_hooks"))


def count_of_writes(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def module_parts(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its children, and its own parameters and buffers. It may be only half built."""
    state = vars(module)
    # A Keras layer on the torch backend tells PyTorch of no children, and of all weights below it.
    if "_non_trainable_variables" in state and "_layers" in state:
        own = [*state["_trainable_variables"], *state["_non_trainable_variables"]]
        wrapped = state.get("_modules", {}).get("module")
        children = {layer.name: layer for layer in state["_layers"] if hasattr(layer, "name")}
        weights = {one.name: one._value for one in own if one._value is not None}
        return ({"module": wrapped}, {}) if wrapped else (children, weights)

    def present(*tables: str) -> dict[str, Any]:
        items = (item for table in tables for item in state.get(table, {}).items())
        return {name: value for name, value in items if value is not None}

    return present("_modules"), present("_parameters", "_buffers")


def _skip(code: CodeType, inside: Any) -> None:
    strategy = _dynamo._FrameExecStrategy(_dynamo._FrameAction.SKIP, inside)
    _dynamo.set_code_exec_strategy(code, strategy)


def _reports_kernels(accelerator: str | None) -> bool:
    """Without this, PyTorch would warn, or time each op with events that slow the job."""
    name = "PrivateUse1" if accelerator == custom_accelerator() else str(accelerator).upper()
    supported = {activity.name for activity in torch.profiler.supported_activities()}
    return bool({name, str(accelerator).upper()} & supported)  # Newer versions rename it too.


def _spare_cuda_graphs() -> None:
    """CUDA graphs can crash once CUPTI has been torn down, so `torch.profiler` keeps it up where
    Inductor uses them. Graphs have other makers too, so we always do, unless the job has chosen."""
    if "TEARDOWN_CUPTI" not in os.environ:
        os.putenv("TEARDOWN_CUPTI", "0")
    config = sys.modules.get("torch._inductor.config")
    if config and config.triton.cudagraphs and "DISABLE_CUPTI_LAZY_REINIT" not in os.environ:
        os.putenv("DISABLE_CUPTI_LAZY_REINIT", "1")


@functools.cache
def _library() -> ctypes.PyDLL:
    return ctypes.PyDLL(str(torch._C.__file__))


@functools.cache
def _log_level() -> ctypes.c_int:
    with ignoring(OSError, ValueError):
        return ctypes.c_int.in_dll(_library(), "FLAGS_caffe2_log_level")
    return ctypes.c_int()


@functools.cache
def _written_arguments(op: str, count: int) -> frozenset[int]:
    """The positions that are written in each overload of this length that has a tensor there."""
    written, only_read = set(), set()
    # Looking up a range's name would register it as a symbol for good.
    for schema in torch._C._jit_get_schemas_for_operator(op) if _is_op_name(op) else ():
        for position, argument in enumerate(
            schema.arguments if len(schema.arguments) == count else ()
        ):
            if argument.alias_info and argument.alias_info.is_write:
                written.add(position)
            elif "Tensor" in str(argument.type):
                only_read.add(position)
    return frozenset(written - only_read)


def _is_op_name(name: str) -> bool:
    parts = name.split("::")
    return len(parts) == 2 and all(part.isidentifier() for part in parts)
