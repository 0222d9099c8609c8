"""Running a command as if we were not in between: it gets each signal once, we end as it did."""

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

from stepstats.errors import StepstatsError

if sys.platform != "win32":
    import resource

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_RELAYED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
# It does nothing but die of any signal, and end when its input closes.
_WITNESS = ["sh", "-c", "ulimit -c 0; exec cat"]
_WITNESS_SECONDS = 0.2
_TICK_SECONDS = 10


class Ending(NamedTuple):
    # Negative for a signal, as `subprocess` has it.
    status: int
    # Whether a signal went to every process of the job, and not to the command alone.
    all_were_signalled: bool


def run(command: list[str], environment: Mapping[str, str], tick: Callable[[], None]) -> Ending:
    """`tick` is called every few seconds while the command runs."""
    signals: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    with ExitStack() as undo:
        for number in _RELAYED:
            # One that is ignored, as under nohup, stays so for the command.
            if signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, lambda number, _: signals.put(number))
                undo.callback(signal.signal, number, previous)
        witness = _Witness()
        undo.callback(witness.stop)
        try:
            process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise StepstatsError(f"{command[0]}: {error.strerror}") from error

        def wait() -> None:
            process.wait()
            signals.put(None)

        threading.Thread(target=wait, daemon=True).start()
        all_were_signalled = False
        while True:
            try:
                received = signals.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                tick()
                continue
            if received is None:
                return Ending(process.returncode, all_were_signalled or witness.has_died())
            if witness.got_it_too():
                all_were_signalled = True
            else:
                process.send_signal(received)


def end_like(status: int) -> NoReturn:
    if status < 0:
        sys.stdout.flush()
        # The command has left its own core file, if there was to be one.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


class _Witness:
    """Ctrl-C and a scheduler signal every process of a job, and `kill` only ours. Passing on the
    first kind would deliver it twice. An idle child tells them apart: it dies of the first."""

    def __init__(self) -> None:
        self._start()

    def has_died(self) -> bool:
        return self._child is not None and self._child.poll() is not None

    def got_it_too(self) -> bool:
        if self._child is None:
            return os.name != "posix"  # A console signals all that is attached to it.
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_WITNESS_SECONDS)
            self.stop()
            self._start()
            return True
        return False

    def stop(self) -> None:
        if self._child:
            self._child.communicate()

    def _start(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        with suppress(OSError):
            self._child = subprocess.Popen(_WITNESS, stdin=subprocess.PIPE)
