"""A fault inside a recorder is a warning: it never takes down the user's program."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from stepstats.errors import RecordingWarning, StepstatsError


def warn(message: str) -> None:
    try:
        warnings.warn(f"stepstats: {message}", RecordingWarning, stacklevel=2)
    except RecordingWarning:
        # A filter that makes warnings fatal must not end the user's training either.
        print(f"stepstats: {message}", file=sys.stderr)


@contextmanager
def faults_as_warnings(consequence: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except StepstatsError as error:
        warn(f"{consequence}: {error}")
    except BaseException as fault:  # A panic in a Rust library is not an Exception.
        warn(f"{consequence}: {type(fault).__name__}: {fault}")
