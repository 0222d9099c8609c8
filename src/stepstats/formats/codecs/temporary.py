"""A temporary folder that goes even when a scheduler or a closed terminal ends the process."""

import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="stepstats-")

        def end(number: int, frame: object) -> None:
            shutil.rmtree(folder, ignore_errors=True)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

        # Only the main thread can handle signals. A program's own handlers stay as they are.
        for number in _ENDINGS if threading.current_thread() is threading.main_thread() else []:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, end)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield Path(folder)
