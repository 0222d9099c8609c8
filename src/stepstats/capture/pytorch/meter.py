"""What the log reads from PyTorch."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from .. import objects
from ..job import Job
from ..meter import Device, Meter, Tensors
from ..patches import Patches
from ..window import Step
from . import census, compiler, devices, hooks, internals


class TorchMeter(Meter):
    RUNTIME = "pytorch"

    def __init__(self, job: Job) -> None:
        self._job, self._patches = job, Patches()
        self._latest_compile: object = None
        # When the step last reached a possible end, and the latest compile then.
        self._reached: tuple[int, object] = (0, None)
        self._described: dict[tuple[str, int], Device] = {}
        # Whether the steps are those of an optimizer.
        self.is_training = False
        self.after_backward: Callable[[], None] | None = None

    def watch_loaders(self) -> None:
        # The first starts the workers.
        for owner, name in (
            (torch.utils.data.DataLoader, "__iter__"),
            (internals.LOADER, "__next__"),
        ):
            if owner:
                timed = self._job.inputs.timing(getattr(owner, name))
                Patches().replace(owner, name, internals.not_compiled_itself(timed))

    def watch_backward(self) -> None:
        if self._patches or not internals.RUN_BACKWARD:
            return
        job, original = self._job, getattr(torch.autograd, internals.RUN_BACKWARD)
        is_traced = torch.compiler.is_dynamo_compiling

        @internals.not_compiled_itself
        @functools.wraps(original)
        def call_and_act(*args: Any, **kwargs: Any) -> Any:
            if is_traced():
                return original(*args, **kwargs)
            start_ns = time.time_ns()
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                hooks.on_error(job, error)
                raise
            finally:
                # Of one pass inside another, the outer one ends last.
                self.backward_ns = start_ns
            if self.after_backward:
                self.after_backward()
            return result

        self._patches.replace(torch.autograd, internals.RUN_BACKWARD, call_and_act)

    def stop_watching_backward(self) -> None:
        self._patches.undo()

    def begin(self) -> None:
        self._latest_compile = compiler.latest_compile()

    def reach(self, at_ns: int) -> None:
        self._reached = at_ns, compiler.latest_compile()

    def kind_of(self, step: Step) -> str:
        trains = self.is_training or self.backward_ns > step.start_ns
        return step.kind or ("train" if trains else "other")

    def has_compiled(self, step: Step) -> bool:
        before, (reached_ns, latest) = self._latest_compile, self._reached
        self._latest_compile = latest if reached_ns == step.end_ns else compiler.latest_compile()
        return self._latest_compile is not before and self._latest_compile is not None

    def devices(self) -> list[Device]:
        if (accelerator := devices.in_use()) is None:
            return []
        for index in accelerator.indices:
            if (accelerator.name, index) not in self._described:
                facts, usage = (
                    accelerator.describe(index),
                    functools.partial(accelerator.usage, index),
                )
                device = Device(facts["device"], facts["memory_bytes"], usage)
                self._described[accelerator.name, index] = device
        return [self._described[accelerator.name, index] for index in accelerator.indices]

    def count_tensors(self) -> Tensors:
        sizes: dict[int, int] = {}
        with objects.collector_paused(), internals.plain_tensors():
            tensors = objects.instances(torch.Tensor)
            leaves = [each for each in tensors if each.requires_grad and census.is_leaf(each)]
            with_graphs = sum(each.requires_grad for each in tensors) - len(leaves)
            # A gradient has no Python object until someone asks for it.
            tensors += [gradient for leaf in leaves if (gradient := leaf.grad) is not None]
            for tensor in tensors:
                if tensor.is_cpu and (storage := census.storage_of(tensor)) is not None:
                    sizes[storage.data_ptr()] = storage.nbytes()
        return Tensors(sum(sizes.values()), with_graphs)
