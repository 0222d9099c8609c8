"""Writing a file whole or not at all."""

import os
from pathlib import Path

from stepstats.errors import StepstatsError


def write_atomically(path: Path, content: bytes) -> None:
    """A process killed at any point leaves `path` as it was, or complete."""
    if path.is_dir():
        raise StepstatsError(f"{path}: is a folder, and a file is to be written")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Readers pass over hidden files, so one left by a kill between these calls does no harm.
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        _write_unnamed(partial, content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_unnamed(path: Path, content: bytes) -> None:
    """Where the system can, the file gets its name only once it is full."""
    try:
        with os.fdopen(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb") as file:
            file.write(content)
            file.flush()
            # With a folder descriptor Python calls linkat, which can follow this link.
            os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except (AttributeError, OSError):
        path.write_bytes(content)
