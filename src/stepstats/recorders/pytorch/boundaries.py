"""Finding the steps of a PyTorch script that knows nothing of us."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stepstats.recorders.faults import warn
from stepstats.recorders.hooks import Patches, Steps
from stepstats.recorders.pytorch import internals

_ADVICE = """To record PyTorch code that has no optimizer or module, mark its step:

    import stepstats

    recorder = stepstats.Recorder("runs/base", skip=2, steps=5)
    with recorder.step():
        ..."""


class Boundaries:
    """A step runs from the end of one optimizer step to the end of the next.

    Until an optimizer exists, a step is one outermost module call.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._training = self._saw_gradients = False
        self._calls = Patches()
        self._patches = Patches()
        self._patches.on_undo(self._calls.undo)
        self._watch_module_calls()
        self._watch_for_optimizers()
        steps.on_finish(self._unhook)
        steps.advice["pytorch"] = _ADVICE

    @contextmanager
    def out_of_sight(self) -> Iterator[None]:
        """Put Module.__call__ back for a while: torch.compile notes it on import."""
        watching = bool(self._calls)
        self._calls.undo()
        try:
            yield
        finally:
            if watching and not self._training and not self._steps.finished:
                self._watch_module_calls()

    def _unhook(self) -> None:
        # Module calls may have been only a check before training, which is what was wanted.
        (self._patches if self._training else self._calls).undo()

    def _watch_module_calls(self) -> None:
        original, boundaries = torch.nn.Module.__call__, self

        # PyTorch's own profiler reads the module from this function's `self`.
        @functools.wraps(original)
        def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not boundaries._begins_step(self):
                return original(self, *args, **kwargs)
            boundaries._check_for_training(self)
            # Inner modules, and torch.compile, see PyTorch as it is.
            with boundaries.out_of_sight():
                return boundaries._steps.run(original.__get__(self), args, kwargs)

        self._calls.replace(torch.nn.Module, "__call__", call)

    def _check_for_training(self, module: torch.nn.Module) -> None:
        if not self._saw_gradients and any(p.grad is not None for p in module.parameters()):
            self._saw_gradients = True
            warn(
                "the script trains without a torch.optim optimizer, so its steps hold only the "
                "forward pass; put `with recorder.step():` around a whole step instead"
            )

    def _begins_step(self, module: torch.nn.Module) -> bool:
        is_loss = isinstance(module, torch.nn.modules.loss._Loss)
        return bool(self._calls) and self._steps.on_script_thread() and not is_loss

    def _watch_for_optimizers(self) -> None:
        original = torch.optim.Optimizer.__init__

        @functools.wraps(original)
        def init(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not self._training and self._steps.on_script_thread():
                self._start_training()

        self._patches.replace(torch.optim.Optimizer, "__init__", init)

    def _start_training(self) -> None:
        self._training = True
        self._calls.undo()
        hook = register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        self._patches.on_undo(hook.remove)
        self._steps.restart("optimizer step")

    def _after_step(self, *_: Any) -> None:
        """End the step once the optimizer has returned, and any compiled code around it.

        The profiler cannot stop in here, with their ranges open.
        """
        if not self._steps.on_script_thread():
            return
        last = None
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_code is internals.OPTIMIZER_STEP or internals.enters_compiled_code(frame):
                last = frame
            frame = frame.f_back
        previous = sys.getprofile()
        if getattr(previous, "ends_step", False):
            return

        @internals.never_compiled
        def on_event(frame: FrameType, event: str, _: Any) -> None:
            if event == "return" and frame is last:
                sys.setprofile(previous if callable(previous) else None)
                self._steps.next()

        on_event.ends_step = True  # type: ignore[attr-defined]
        sys.setprofile(on_event)
