"""The steps of a script that has no optimizer: the iterations of its loop around a model."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from .. import frames
from ..identity import MODULE_CALL
from ..job import Job
from ..patches import Patches
from ..tracebacks import unseen
from . import calls, devices, generation, hooks, internals
from .aftermath import ALARM
from .calls import Iteration, ModelCall, Relation
from .meter import TorchMeter
from .model_hooks import ModelHooks
from .window import TorchWindow

# After the window, how many more steps may pass before we stop waiting for a prefill.
_MAX_STEPS_TO_A_PREFILL = 10_000

_Named = Mapping[str, Any]


class Inference:
    def __init__(self, job: Job, meter: TorchMeter) -> None:
        self.on_first_call: Callable[[], None] | None = None
        self._job, self._meter = job, meter
        self._models = ModelHooks(self._enter, self._leave, self._fail)
        self._run = unseen(self._call_in_step)
        self._is_stopped = self._is_light = self._saw_model = self._awaits_switch = False
        self._iteration: Iteration | None = None
        # The call that is running, unless it has no say in where steps begin.
        self._call: ModelCall | None = None
        # By the id of a module that takes tokens, its last call.
        self._last_calls: dict[int, ModelCall] = {}
        self._caches = generation.Caches()
        self._decodes = self._has_prefill = self._has_stand_in = False
        # Each call after the window that only looks like a prefill costs the job a window.
        self._tries_left = 2
        self._patches, self._switches = Patches(), Patches()
        self._watch()
        job.on_finish(self._on_finish)
        job.import_contexts["torch._dynamo"] = self._out_of_sight

    def stop(self) -> None:
        self._is_stopped = True
        self._patches.undo()
        self._switches.undo()
        self._models.stop()

    def _on_finish(self) -> None:
        job = self._job
        if job.unit != MODULE_CALL or not (job.stays or self._wants_prefill):
            self.stop()
        elif job.stays and not self._is_stopped:
            # Hooking every module would cost too much from here on.
            self._is_light = True
            self._patches.undo()
            self._switches.undo()
            self._models.start()

    @property
    def _wants_prefill(self) -> bool:
        if self._has_prefill or not self._decodes or self._tries_left <= 0:
            return False
        return self._job.steps.seen < self._job.plan.skip + _MAX_STEPS_TO_A_PREFILL

    @contextmanager
    def _out_of_sight(self) -> Iterator[None]:
        """Put Module.__call__ back for a while: torch.compile notes it on import."""
        watching = bool(self._patches)
        self._patches.undo()
        try:
            yield
        finally:
            if watching and not (self._is_stopped or self._is_light):
                self._watch()

    def _watch(self) -> None:
        original, inference, run = torch.nn.Module.__call__, self, self._run

        # PyTorch's own profiler reads the module from this function's `self`.
        # torch.compile(model) keeps it for good, and would compile it as a function of its own.
        @internals.not_compiled_itself
        @functools.wraps(original)
        def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not inference._is_wanted(self):
                return original(self, *args, **kwargs)
            # Inner modules, and torch.compile, see PyTorch as it is.
            with inference._out_of_sight():
                return run(original, self, args, kwargs)

        self._patches.replace(torch.nn.Module, "__call__", call)

    @internals.never_compiled
    def _is_wanted(self, module: torch.nn.Module) -> bool:
        return (
            bool(self._patches)
            and self._can_begin_step()
            and not isinstance(module, internals.LOSS)
            and not any(internals.enters_compiled_code(one.f_code) for one in frames.stack())
        )

    def _can_begin_step(self) -> bool:
        return hooks.is_the_script(self._job) and devices.can_switch_profiler()

    def _enter(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: _Named, caller: FrameType | None
    ) -> bool:
        """For the hooks that stay. Whether the call is one that `_leave` is to hear of."""
        if not self._can_begin_step():
            return False
        self._call = None
        self._job.guarded(frames.untraced, self._before, module, args, kwargs, caller)
        return self._call is not None

    def _leave(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: _Named, result: Any
    ) -> None:
        if self._call:
            self._job.guarded(frames.untraced, self._after, module, args, kwargs, result)

    def _fail(self, error: BaseException) -> None:
        if self._call:
            self._job.steps.abandon(error)

    def _call_in_step(
        self,
        original: Callable[..., Any],
        module: torch.nn.Module,
        args: Sequence[Any],
        kwargs: _Named,
    ) -> Any:
        self._call = None
        try:
            self._job.guarded(frames.untraced, self._before, module, args, kwargs, frames.caller())
            result = original(module, *args, **kwargs)
        except BaseException as error:
            self._fail(error)
            raise
        self._leave(module, args, kwargs, result)
        return result

    def _before(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: _Named, caller: FrameType | None
    ) -> None:
        job = self._job
        if first := self.on_first_call:
            self.on_first_call = None
            first()
            if job.stays:
                self._meter.watch_backward()
            hooks.on_gradient_switch(job, self._switches, self._on_gradient_switch)
        is_known = self._models.has(module)
        is_model = is_known or calls.is_model(module)
        if self._saw_model and not is_model:
            return
        call = ModelCall(module, caller)
        is_repeat = self._iteration is not None and self._iteration.is_repeated_by(call)
        if self._is_light and not (is_repeat or calls.is_outermost_at(call.place)):
            return
        if job.unit != MODULE_CALL and not job.claim(MODULE_CALL):
            return
        if not is_known:
            self._saw_model |= is_model
            self._models.add(module, is_model)
        call.look_at(args, kwargs)
        if alarm := job.steps.cache.get(ALARM):
            alarm.note_model_call([*args, *kwargs.values()])
        kind = None
        if call.tokens:
            kind = generation.kind_of(call, self._last_calls.get(call.module_id), kwargs)
            call.decodes, self._last_calls[call.module_id] = kind == "decode", call
        self._call, self._awaits_switch = call, False
        if job.is_light and not self._wants_prefill:
            step = job.steps.running
            if (
                is_repeat
                and step
                and step.kind == (kind or (None if call.has_gradients else "eval"))
            ):
                # The usual case, in which placing it would come to the same.
                following = job.steps.pass_on()
                following.kind, following.boundary = step.kind, step.boundary
            else:
                self._place(call, kind)
            return
        # What the last call left was noted then, unless it was not yet known to be a cache.
        self._look_at_cache(call.decodes and not self._decodes, module, args, kwargs)
        window = self._job.steps.watching()
        self._place(call, kind)
        is_new = self._job.steps.watching() is not window
        self._look_at_cache(call.decodes and is_new, module, args, kwargs)

    def _after(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: _Named, result: Any
    ) -> None:
        assert self._call is not None
        if self._decodes and self._call.tokens and self._job.steps.has_window:
            named = dict.items(result) if issubclass(type(result), dict) else ()
            values = result if issubclass(type(result), tuple | list) else ()
            self._look_at_cache(True, module, [*args, *values], {**kwargs, **dict(named)})
        self._awaits_switch = not self._call.has_gradients
        self._job.reach()

    def _place(self, call: ModelCall, kind: str | None) -> None:
        """Put `call` in the step that is running, or in a new one."""
        job, step = self._job, self._job.steps.running
        relation = self._iteration.take(call) if self._iteration and step else Relation.ELSEWHERE
        if step and self._iteration and call.decodes:
            earlier = [one for one in self._iteration.calls if one.module_id == call.module_id]
            if any(one is not call for one in earlier):
                relation = Relation.NEXT
                step.kind = "decode" if step.kind == "decode" else "prefill"
                step.boundary = generation.BOUNDARY
            self._decodes = True
        elif step and step.kind == "decode" and call.tokens:
            relation = Relation.ELSEWHERE
        if relation is Relation.NEXT and job.is_light and not self._wants_prefill:
            self._iteration = Iteration(call)
            job.steps.pass_on().kind = None if call.has_gradients else "eval"
        elif relation is not Relation.WITHIN:
            self._end(relation)
            if relation is Relation.ELSEWHERE:
                job.leave_out_gap()
            self._begin(call)
        if step := job.steps.running:
            step.reached_ns = None
            if kind:
                step.kind, step.boundary = kind, generation.BOUNDARY
            elif call.has_gradients and step.kind == "eval":
                step.kind = None

    def _end(self, relation: Relation) -> None:
        job, step = self._job, self._job.steps.running
        if step is None:
            return
        if step.kind == "prefill" and step.is_on_trial:
            step.kept = self._has_stand_in = True
        elif step.kind == "prefill":
            self._has_prefill |= step.kept
        elif step.is_extra:
            step.kept, self._tries_left = False, self._tries_left - 1
        job.end(None if relation is Relation.NEXT else step.reached_ns)
        if step.is_extra or (step.is_on_trial and step.kept):
            job.flush()
        if job.steps.finished and not (job.stays or self._wants_prefill):
            self.stop()

    def _begin(self, call: ModelCall) -> None:
        job = self._job
        if self._is_stopped:
            return
        self._iteration = Iteration(call)
        may_prefill = not call.decodes and not (call.has_gradients and call.is_training)
        is_early = job.steps.seen < min(job.plan.skip, 2)
        job.begin(
            TorchWindow,
            kind=None if call.has_gradients else "eval",
            boundary=calls.BOUNDARY,
            is_extra=may_prefill and job.steps.finished and self._wants_prefill,
            is_on_trial=may_prefill and is_early and bool(call.tokens) and not self._has_stand_in,
        )

    def _on_gradient_switch(self, is_on: bool) -> None:
        """What follows the model's last call, up to the end of its no_grad, is part of the step."""
        if is_on and self._awaits_switch and self._job.on_script_thread():
            self._awaits_switch = False
            self._job.reach()

    def _look_at_cache(
        self, has_one: bool, model: torch.nn.Module, values: Sequence[Any], named: _Named
    ) -> None:
        if has_one and isinstance(window := self._job.steps.watching(), TorchWindow):
            window.look_at_cache(self._caches.in_call(model, values, named))
