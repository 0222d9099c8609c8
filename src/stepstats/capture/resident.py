"""The process's resident memory, as Linux counts it."""

import re
from pathlib import Path
from typing import NamedTuple

from .faults import reraise_the_jobs


class Resident(NamedTuple):
    now_bytes: int
    peak_bytes: int


def read() -> Resident | None:
    """None on other systems."""
    try:
        status = Path("/proc/self/status").read_bytes()
    except OSError as error:
        reraise_the_jobs(error)
        return None
    found = dict(re.findall(rb"Vm(RSS|HWM):\s*(\d+) kB", status))
    return Resident(int(found[b"RSS"]) << 10, int(found[b"HWM"]) << 10) if len(found) == 2 else None
