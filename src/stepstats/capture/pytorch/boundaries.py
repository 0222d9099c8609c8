"""Finding the steps of a PyTorch script that knows nothing of us."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import frames
from ..faults import attempt
from ..identity import MODULE_CALL
from ..job import Job
from ..patches import Patches
from ..tracebacks import unseen
from ..window import Call
from . import devices, internals
from .tracer import trace_nothing
from .window import TorchWindow

_OPTIMIZER_STEP = "optimizer step"
_ADVICE = """\
To record PyTorch code that has no optimizer or module, install stepstats beside it, and mark its
step:

    import stepstats

    recorder = stepstats.Recorder("runs/base", skip=2, steps=5)
    with recorder.step():
        ..."""


def hook(job: Job) -> None:
    internals.check_version()
    job.advice["pytorch"] = _ADVICE
    calls = _ModuleCalls(job)
    _Updates(job, calls)


def _is_the_script(job: Job) -> bool:
    return job.on_script_thread() and torch.utils.data.get_worker_info() is None


class _ModuleCalls:
    """Until an optimizer exists, a step is one outermost module call."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._run = unseen(job.run)
        self._stopped = self._saw_gradients = False
        self._patches = Patches()
        self._watch()
        job.on_finish(self.stop)
        job.import_contexts["torch._dynamo"] = self._out_of_sight

    def stop(self) -> None:
        self._stopped = True
        self._patches.undo()

    @contextmanager
    def _out_of_sight(self) -> Iterator[None]:
        """Put Module.__call__ back for a while: torch.compile notes it on import."""
        watching = bool(self._patches)
        self._patches.undo()
        try:
            yield
        finally:
            if watching and not self._stopped:
                self._watch()

    def _watch(self) -> None:
        original, calls, run = torch.nn.Module.__call__, self, self._run

        # PyTorch's own profiler reads the module from this function's `self`.
        @functools.wraps(original)
        def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not calls._begins_step(self):
                return original(self, *args, **kwargs)
            # Inner modules, and torch.compile, see PyTorch as it is.
            with calls._out_of_sight():
                step = Call(original.__get__(self), args, kwargs)
                return run(MODULE_CALL, TorchWindow, step)

        self._patches.replace(torch.nn.Module, "__call__", call)

    def _begins_step(self, module: torch.nn.Module) -> bool:
        begins = (
            bool(self._patches)
            and _is_the_script(self._job)
            and not isinstance(module, internals.LOSS)
            and devices.can_switch_profiler()
        )
        if begins and not self._saw_gradients:
            self._check_for_training(module)
        return begins

    def _check_for_training(self, module: torch.nn.Module) -> None:
        def check() -> None:
            self._saw_gradients = True  # A check that fails is not tried again.
            if torch.is_grad_enabled() and _has_gradients(module):
                self._job.warn(
                    "the script trains without a torch.optim optimizer, so its steps hold only the "
                    "forward pass; put `with recorder.step():` around a whole step instead"
                )
            else:
                self._saw_gradients = False

        attempt(check, "gradients were not looked for", self._job.warn)


class _Updates:
    """A step runs from the end of one optimizer step to the end of the next."""

    def __init__(self, job: Job, calls: _ModuleCalls) -> None:
        self._job, self._calls = job, calls
        self._training = self._updated_in_backward = False
        # When the optimizer last finished, until the step that it ends has ended.
        self._updated_ns: int | None = None
        self._patches = Patches()
        # An optimizer that was sent to another process is not made there, but unpickled.
        for name in ("__init__", "__setstate__"):
            self._after(torch.optim.Optimizer, name, self._on_new_optimizer)
        job.on_finish(self._unhook)

    def _unhook(self) -> None:
        # Module calls may have been only a check before training, which is what was wanted.
        if self._training:
            self._patches.undo()

    def _after(self, owner: Any, name: str, action: Callable[[], object]) -> None:
        original = getattr(owner, name)
        act: Any = internals.never_compiled(lambda: self._patches and action())

        @internals.not_compiled_itself
        @functools.wraps(original)
        def call_and_act(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                act()
            return result

        self._patches.replace(owner, name, call_and_act)

    def _on_new_optimizer(self) -> None:
        if self._training or not _is_the_script(self._job):
            return
        self._training = True
        self._calls.stop()
        if attempt(self._watch_updates, "optimizer steps are not recorded", self._job.warn):
            self._job.restart(_OPTIMIZER_STEP, TorchWindow)

    def _watch_updates(self) -> None:
        hook = register_optimizer_step_post_hook(torch.compiler.disable(self._on_update))
        self._patches.on_undo(hook.remove)
        if internals.RUN_BACKWARD:
            self._after(torch.autograd, internals.RUN_BACKWARD, self._on_backward)
        # It skips the optimizer when gradients overflow, which would merge two iterations.
        self._after(torch.amp.GradScaler, "step", self._end_step_soon)

    def _on_update(self, *_: Any) -> None:
        if internals.is_in_backward():
            self._updated_in_backward = True
        else:
            self._end_step_soon()

    def _on_backward(self) -> None:
        # A reentrant checkpoint runs one backward pass inside another.
        if self._updated_in_backward and not internals.is_in_backward():
            self._updated_in_backward = False
            self._end_step_soon()

    def _end_step_soon(self) -> None:
        """End the step once the optimizer has returned, and any scaler or compiled code around it.

        The profiler cannot stop in here, with their ranges open.
        """
        if not _is_the_script(self._job) or not devices.can_switch_profiler():
            return
        outermost = [frame for frame in frames.stack() if _encloses_update(frame)][-1:]
        if not outermost or getattr(outermost[0].f_trace, "ends_step", False):
            return
        frame, tracer = outermost[0], sys.gettrace()
        # Python drops a trace function when a signal handler raises, so an end can be missed.
        missed_ns, self._updated_ns = self._updated_ns, time.time_ns()
        # Only under a trace function written in Python does a frame's own one get called.
        lends_tracer = not isinstance(tracer, FunctionType | MethodType)

        def on_event(frame: FrameType, event: str, _: Any) -> None:
            if event == "return":
                self._updated_ns = None
                if lends_tracer:
                    sys.settrace(tracer)
                self._end_step(missed_ns)

        ending: Any = internals.never_compiled(frames.writing_nothing_back(on_event))
        ending.ends_step = True
        frame.f_trace, frame.f_trace_lines = ending, False
        if lends_tracer:
            sys.settrace(trace_nothing)

    def _end_step(self, missed_ns: int | None) -> None:
        if self._job.unit is None:  # A forked child trains with its parent's optimizer.
            self._job.restart(_OPTIMIZER_STEP, TorchWindow)
            return
        if missed_ns:
            self._job.next(TorchWindow, missed_ns)
        self._job.next(TorchWindow)


def _has_gradients(module: torch.nn.Module) -> bool:
    pending, seen = [module], {id(module)}
    while pending:
        children, tensors = internals.module_parts(pending.pop())
        if any(tensor.is_leaf and tensor.grad is not None for tensor in tensors.values()):
            return True
        pending += [child for child in children.values() if id(child) not in seen]
        seen.update(map(id, children.values()))
    return False


def _encloses_update(frame: FrameType) -> bool:
    code = frame.f_code
    is_wrapper = code.co_name == "call_and_act" and code.co_filename == __file__
    return is_wrapper or code is internals.OPTIMIZER_STEP or internals.enters_compiled_code(code)
