"""A fault of ours is a warning. An exception of the job's own always reaches the job."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

Warn = Callable[[str], None]

OUR_FOLDER = str(Path(__file__).parent)
# A job that interrupts the same work this often wants it to stop.
_TRIES = 3


class CaptureError(Exception):
    """Something cannot be recorded, for a reason that the message gives in the user's terms."""


def attempt(work: Callable[[], object], consequence: str, warn: Warn) -> bool:
    """Do `work`, and say whether it finished. If it fails, warn of the `consequence`.

    A signal handler can raise in the middle of any Python code. The work is then done again, so
    it must be safe to repeat, and the handler's exception is raised afterwards.
    """
    interruption: BaseException | None = None
    finished = False
    for _ in range(_TRIES):
        try:
            work()
            finished = True
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            if is_the_jobs(error):
                interruption = interruption or error
                continue
            warn(f"{consequence}: {cause_of(error)}")
        break
    if interruption is None:
        return finished
    try:
        raise interruption
    finally:
        interruption = None  # A cycle through this frame would keep the job's tensors alive.


def is_the_jobs(error: BaseException) -> bool:
    """Whether a signal handler raised `error` while our code happened to be running."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return True
    entry = error.__traceback__
    while entry and entry.tb_next:
        if _handles_signal(entry.tb_next.tb_frame, entry.tb_frame):
            return True
        entry = entry.tb_next
    return False


def reraise_the_jobs(error: BaseException) -> None:
    """For an `except` clause that is about to ignore `error`."""
    if is_the_jobs(error):
        raise error


@contextmanager
def ignoring(*kinds: type[BaseException]) -> Iterator[None]:
    """As `contextlib.suppress`, but not for what a signal handler of the job's raises."""
    try:
        yield
    except kinds as error:
        reraise_the_jobs(error)


def _handles_signal(frame: FrameType, caller: FrameType) -> bool:
    """Python calls a handler with a signal's number and the frame that it interrupted."""
    if frame.f_code.co_filename.startswith(OUR_FOLDER):
        return False
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]
    if any(value is caller for value in values):
        return any(type(value) is int and 0 < value < signal.NSIG for value in values)
    # A handler may have overwritten its arguments.
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)


def cause_of(error: BaseException) -> str:
    # Capture cannot import StepstatsError, whose messages are fit to show as well.
    if {"CaptureError", "StepstatsError"} & {kind.__name__ for kind in type(error).__mro__}:
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__}: {error}"
