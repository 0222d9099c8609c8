"""Writing a row for each step of the run. `log_format` says what a row holds.

This runs in every step for days, so it is written for speed. A step that is brief, and like the one
before it, gets a short row that has only its times. Every other step gets a full one.
"""

import time
from pathlib import Path
from threading import get_ident, main_thread
from typing import Any

from . import identity, log_format, probe, resident, shortage
from .faults import ignoring
from .gauges import CollectorClock, Host
from .log_file import LogFile
from .log_format import Note
from .meter import Counters, Device, InputClock, Meter, Tensors
from .window import Step

# Steps that are shorter than this are brief.
_BRIEF_NS = 1_000_000
# They get a full row once in that time while resident memory moves, and otherwise once in this
# time, or in so many steps.
_STEADY_INTERVAL_NS, _STEADY_INTERVAL_STEPS = 20_000_000, 64
# A thread that was off its core for less than this is not worth asking the system about.
_LEAST_QUEUED_NS = 30_000
# The columns that cost more to read are read when each full row's share of the cost is this small,
# or that of the time that has passed. But they are not read more often than the last says.
_SAMPLE_NS_PER_ROW = 5_000
_TIME_PER_SAMPLE_TIME = 5_000
_SAMPLE_INTERVAL_NS = 20_000_000
# The machine's speed can change within a second, so the probe and the process's CPU time, which
# are cheap, have their own turns.
_STEPS_PER_PROBE, _PROBE_INTERVAL_NS = 8, 20_000_000
_NO_COUNTERS, _NOT_SAMPLED = ",,", ",,,"

# A step's number; its start and end, by the clock and in its thread's CPU time; its wait for input;
# when a backward pass last began; and its wait for a core. A NamedTuple takes too long to make.
_Times = tuple[int, int, int, int | None, int | None, int | None, int, int | None]


class Log:
    """The file is made for the first row. A fault is raised, and is the caller's to deal with."""

    def __init__(self, folder: Path, run: dict[str, Any], meter: Meter, inputs: InputClock) -> None:
        self.path = folder / log_format.FILE_NAME.format(process=run["process"])
        self._run, self._meter, self._inputs = run, meter, inputs
        self._started_ns: int = run["started_ns"]
        self._file: LogFile[_Times] | None = None
        self._place = identity.ALONE
        self._host, self._collector = Host(), CollectorClock()
        self._script_thread = main_thread().ident
        self._device: Device | None = None
        # What the latest row has, or carries on from those before it.
        self.rss_bytes: int | None = None
        self.counters: Counters = (None, None, None)
        # Its duration, less the wait for a core.
        self.own_ns = 0
        self.kind = ""
        self._full_due_ns = self._full_due_step = self._collected = 0
        self._sample_due_ns = self._sample_overdue_ns = self._rows_to_sample = 0
        self._probe_due_ns = self._probe_due_step = 0
        self._queued_ns = self._host.queued_ns()
        # Where the next row begins, and the CPU time of its thread then, if that is known.
        self._from_ns = time.time_ns()
        self._from_cpu_ns: int | None = time.thread_time_ns()
        inputs.waited_ns = inputs.waited_ns and 0
        # The time, the CPU time and the wait for input, when the step last reached a possible end.
        self._reached: tuple[int, int, int] = (0, 0, 0)

    def begin_at(self, at_ns: int, cpu_ns: int | None) -> None:
        """For a step that does not begin where the last one ended. `cpu_ns` is its thread's."""
        self._from_ns, self._from_cpu_ns = at_ns, cpu_ns

    def reach(self, at_ns: int) -> None:
        """The step may later turn out to have ended now."""
        self._reached = at_ns, time.thread_time_ns(), self._inputs.waited_ns or 0
        self._meter.reach(at_ns)

    def add_short(self, step: Step) -> bool:
        """For a step that holds no work of ours. False if it needs a full row."""
        from_ns, end_ns, inputs = self._from_ns, step.end_ns or 0, self._inputs
        if not (
            from_ns <= end_ns < self._full_due_ns
            and end_ns - from_ns < _BRIEF_NS
            and step.number < self._full_due_step
            and not step.ended_earlier
            and self._meter.kind_of(step) == self.kind
            and self._collector.ends[0] == self._collected
            and (self._device is None or self._device.counters() == self.counters)
            and self._file
        ):
            return False
        cpu_ns, waited_ns = time.thread_time_ns(), inputs.waited_ns
        backward_ns = self._meter.backward_ns
        self._file.write_soon(
            (step.number, from_ns, end_ns, self._from_cpu_ns, cpu_ns, waited_ns, backward_ns, None)
        )
        self._from_ns, self._from_cpu_ns, inputs.waited_ns = end_ns, cpu_ns, waited_ns and 0
        self.own_ns = end_ns - from_ns
        return True

    def add(self, step: Step, is_disturbed: bool, tensors: Tensors | None) -> None:
        end_ns, from_cpu_ns = step.end_ns or 0, self._from_cpu_ns
        from_ns, waited_ns = min(self._from_ns, end_ns), self._inputs.waited_ns
        cpu_ns, carried_ns = None, 0
        if not step.ended_earlier:
            cpu_ns = time.thread_time_ns()
        elif self._reached[0] == end_ns:
            cpu_ns = self._reached[1]
            carried_ns = max((waited_ns or 0) - self._reached[2], 0)
        self._from_ns, self._from_cpu_ns = end_ns, cpu_ns
        if waited_ns is not None:
            self._inputs.waited_ns, waited_ns = carried_ns, waited_ns - carried_ns
        queued_ns = None
        if from_cpu_ns is not None and cpu_ns is not None:
            queued_ns = self._wait_for_core_ns(end_ns - from_ns, cpu_ns - from_cpu_ns)
        self.own_ns = end_ns - from_ns - (queued_ns or 0)
        backward_ns, file = self._meter.backward_ns, self._file or self._create()
        times = step.number, from_ns, end_ns, from_cpu_ns, cpu_ns, waited_ns, backward_ns, queued_ns
        kind = "compile" if self._meter.has_compiled(step) else self._meter.kind_of(step)
        row = f"{self._time_fields(times)},{self._other_fields(step, kind, is_disturbed, tensors)}"
        file.write(f"{row.rstrip(',')}\n".encode())
        self.kind = kind

    def note(self, note: Note) -> None:
        if self._file:
            self._file.write(log_format.note_line(note))

    def note_place(self, place: identity.Place) -> None:
        if place != self._place:
            self._place = place
            self.note({"note": "rank", "rank": place.rank, "world_size": place.world_size})

    def stop(self, cause: str) -> None:
        """Say that the job went on. On a full disk, the note takes the place of the last rows."""
        if self._file:
            line = log_format.note_line({"note": "stopped", "cause": cause[:100]})
            with ignoring(OSError):
                self._file.write()
            with ignoring(OSError):
                log_format.append_note(self.path, line)
        self.close()

    def close(self) -> None:
        self._host.close()
        self._collector.close()
        file, self._file = self._file, None
        if file:
            file.close()

    def _create(self) -> LogFile[_Times]:
        run, host = self._run, self._host
        file = self._file = LogFile(self.path, self._short_rows)
        start: log_format.Start = {
            "note": "start",
            "stepstats_log": log_format.VERSION,
            "process": run["process"],
            "launch": run["launch"],
            "launched_ns": run["launched_ns"],
            "started_ns": run["started_ns"],
            "script": run["script"],
            "runtime": self._meter.RUNTIME,
            "unit": run["unit"],
            "rank": self._place.rank,
            "world_size": self._place.world_size,
            "machine_bytes": host.machine_bytes,
            "cgroup_bytes": host.cgroup_bytes,
            "address_space_bytes": shortage.address_limit_bytes(),
        }
        names = f"{','.join(log_format.COLUMNS)}\n".encode()
        file.write(log_format.note_line(start) + names)
        return file

    def _wait_for_core_ns(self, duration_ns: int, cpu_ns: int) -> int | None:
        """None where the system was not asked."""
        away_ns, before_ns = duration_ns - cpu_ns, self._queued_ns
        if before_ns is None or get_ident() != self._script_thread:
            return None
        if away_ns < _LEAST_QUEUED_NS and duration_ns >= _BRIEF_NS:
            return None
        self._queued_ns = self._host.queued_ns() or before_ns
        # The kernel's figure is for all the short rows before a brief step too.
        if duration_ns < _BRIEF_NS:
            return None
        # It also lacks the time for which a hypervisor took the core away.
        return min(self._queued_ns - before_ns, away_ns) if self._host.has_slept() else away_ns

    def _short_rows(self, steps: list[_Times]) -> bytes:
        return "".join([f"{self._time_fields(times).rstrip(',')}\n" for times in steps]).encode()

    def _time_fields(self, times: _Times) -> str:
        number, from_ns, end_ns, from_cpu_ns, cpu_ns, waited_ns, backward_ns, queued_ns = times
        duration_ns, on_core = end_ns - from_ns, ","
        if from_cpu_ns is not None and cpu_ns is not None:
            cpu_ns -= from_cpu_ns
            queued = "" if queued_ns is None else queued_ns // 1000
            on_core = f"{cpu_ns // 1000},{0 if duration_ns - cpu_ns < _LEAST_QUEUED_NS else queued}"
        waited = "" if waited_ns is None else min(waited_ns, duration_ns) // 1000
        forward = (backward_ns - from_ns) // 1000 if from_ns < backward_ns < end_ns else ""
        end_ms = (end_ns - self._started_ns) // 1_000_000
        return f"{number},{end_ms},{duration_ns},{waited},{on_core},{forward}"

    def _other_fields(
        self, step: Step, kind: str, is_disturbed: bool, tensors: Tensors | None
    ) -> str:
        end_ns = step.end_ns or 0
        self._rows_to_sample -= 1
        sampled, probe_ns, cpu_ms = _NOT_SAMPLED, None, None
        is_due = self._rows_to_sample <= 0 or end_ns >= self._sample_overdue_ns
        # Between two kept steps, the pause would become a part of the recording.
        may_pause = not step.kept or not self._sample_due_ns
        if tensors or (is_due and end_ns >= self._sample_due_ns and may_pause):
            sampled = self._sample(step)
        if step.number >= self._probe_due_step and end_ns >= self._probe_due_ns and not step.kept:
            self._probe_due_step = step.number + _STEPS_PER_PROBE
            probe_ns, self._probe_due_ns = probe.short_time_ns(), end_ns + _PROBE_INTERVAL_NS
            cpu_ms = time.process_time_ns() // 1_000_000
        rss: int | str = ""
        if (rss_bytes := self._host.rss_bytes()) != self.rss_bytes and rss_bytes:
            rss = self.rss_bytes = rss_bytes
        self._full_due_ns = end_ns + (_BRIEF_NS if rss else _STEADY_INTERVAL_NS)
        self._full_due_step = step.number + _STEADY_INTERVAL_STEPS
        self._collected, gc_ns = self._collector.ends[0], self._collector.since_last_ns()
        return (
            f"{probe_ns or ''},{gc_ns // 1000 or ''},{'1' if is_disturbed else ''},"
            f"{'' if kind == self.kind else kind},{rss},"
            f"{self._changed_counters(self._device) if self._device else _NO_COUNTERS},{sampled},"
            f"{cpu_ms or ''},{_fields(*tensors) if tensors else ''}"
        )

    def _changed_counters(self, device: Device) -> str:
        before, now = self.counters, device.counters()
        if now == before:
            return _NO_COUNTERS
        self.counters = now
        return _fields(*[None if new == old else new for old, new in zip(before, now, strict=True)])

    def _sample(self, step: Step) -> str:
        is_first = not self._sample_due_ns
        start_ns, host, process = time.thread_time_ns(), self._host, resident.read()
        self._choose_device(step)
        fields = _fields(
            process and process.peak_bytes,
            host.workers_rss_bytes(),
            host.heap_bytes(),
            host.room_bytes(),
        )
        # The first time says little of later ones, and the job may start a device just after it.
        cost_ns, now_ns = 0 if is_first else time.thread_time_ns() - start_ns, time.time_ns()
        self._rows_to_sample = cost_ns // _SAMPLE_NS_PER_ROW
        self._sample_due_ns = now_ns + _SAMPLE_INTERVAL_NS
        self._sample_overdue_ns = now_ns + cost_ns * _TIME_PER_SAMPLE_TIME
        return fields

    def _choose_device(self, step: Step) -> None:
        def fullness(device: Device) -> float:
            allocated, reserved, _ = device.counters()
            return (reserved or allocated or 0) / (device.memory_bytes or 1)

        devices = self._meter.devices()
        if not devices:
            return
        device = devices[0] if len(devices) == 1 else max(devices, key=fullness)
        if self._device is None or self._device.name != device.name:
            self._device, self.counters = device, (None, None, None)
            self.note(
                {
                    "note": "device",
                    "step": step.number,
                    "device": device.name,
                    "memory_bytes": device.memory_bytes,
                }
            )


def _fields(*values: int | None) -> str:
    return ",".join(["" if value is None else str(value) for value in values])
