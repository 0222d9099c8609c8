"""Watching a jitted function: times from JAX's profiler, all else from the compiled program."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from ..faults import reraise_the_jobs
from ..window import Call, Context, Step, Window
from . import internals
from .observed import PROFILE_FILE, Failure, JaxStep, LiveArray
from .program import Program


class JaxWindow(Window):
    """Kept steps share one profile. Warm-up has none."""

    BUILDER = "jax"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._profiler: Any = None
        self._profile: bytes | None = None
        # By step number.
        self._programs: dict[int, Program] = {}
        self._failures: dict[int, Failure] = {}
        # The call that ran out of memory and its result, only until `fail` has looked at them.
        self._failed: tuple[Call, Any] | None = None

    def begin(self, step: Step, call: Call | None) -> None:
        if not step.kept or call is None:
            return
        # The call then neither traces nor compiles again.
        self._programs[step.number] = self._program(call)
        if self._profiler is None:
            jax.block_until_ready((call.args, call.kwargs))
            self._profiler = internals.start_profiler()

    def run(self, call: Call) -> Any:
        result = None
        try:
            result = call()
            # JAX returns before the work is done, and only waiting shows that memory ran out.
            jax.block_until_ready(result)
            return result
        except Exception as error:
            if self.plan.report_tensor_allocations_upon_oom and self.is_out_of_memory(error):
                self._failed = call, result
            raise

    def fail(self, step: Step, error: BaseException) -> None:
        call, result = self._failed or (None, None)
        # Python's own MemoryError comes from tracing or compiling, which would fail again.
        if call and step.number not in self._programs and not isinstance(error, MemoryError):
            try:
                self._programs[step.number] = self._program(call)
            except (RuntimeError, MemoryError) as again:
                reraise_the_jobs(again)
        if call and (program := self._programs.get(step.number)):
            device, of_the_call = next(iter(program.devices)), (call.args, call.kwargs, result)
            self._failures[step.number] = Failure(device, _other_arrays(device, of_the_call))
        else:
            device = internals.device_name(jax.local_devices()[0])
            self._failures[step.number] = Failure(device, _other_arrays(device, ()))
        self._failed = None

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError) or (
            isinstance(error, RuntimeError | ValueError)
            and any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory"))
        )

    def is_on_host(self) -> bool:
        return not self.devices()

    def close(self) -> None:
        profiler, self._profiler, self._failed = self._profiler, None, None
        if profiler is not None:
            self._profile = profiler.stop()

    def write(self, folder: Path, steps: list[Step]) -> dict[str, Any]:
        if self._profile is not None:
            (folder / PROFILE_FILE).write_bytes(self._profile)
        of_steps = {step.number: self._programs.get(step.number) for step in steps}
        programs = list(dict.fromkeys(filter(None, of_steps.values())))
        facts = [program.write(folder, at, self.plan) for at, program in enumerate(programs)]
        self.warnings = [warning for program in programs for warning in program.warnings]
        described = {
            number: JaxStep(
                programs.index(program) if program else None, self._failures.get(number)
            )
            for number, program in of_steps.items()
        }
        return {"steps": described, "programs": facts}

    def devices(self) -> list[dict[str, Any]]:
        used = {name: d for each in self._programs.values() for name, d in each.devices.items()}
        return [
            {"device": name, "name": device.device_kind}
            for name, device in used.items()
            if device.platform != "cpu"
        ]

    def _program(self, call: Call) -> Program:
        """The same object as for the step before, if that ran the same executable."""
        program = Program(call)
        latest: Program | None = self.context.cache.get("jax program")
        if latest is None or not latest.is_same_as(program):
            latest = self.context.cache["jax program"] = program
        return latest


def _other_arrays(device: str, of_the_call: Any) -> list[LiveArray]:
    def by_address(values: Any) -> dict[int, LiveArray]:
        found = {}
        for array in values:
            # It may not be an array, or be one with no memory: donated, or the failed result.
            with suppress(AttributeError, RuntimeError):
                for shard in array.addressable_shards:
                    if internals.device_name(shard.device) == device:
                        data = shard.data
                        described = LiveArray(str(data.dtype), list(data.shape), data.nbytes)
                        found[data.unsafe_buffer_pointer()] = described
        return found

    passed = by_address(jax.tree_util.tree_leaves(of_the_call))
    live = by_address(jax.live_arrays(device.split(":")[0].lower()))
    return [array for address, array in live.items() if address not in passed]
