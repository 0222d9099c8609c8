"""The files under a folder, through symbolic links, with each file once."""

import os
import re
from collections import deque
from pathlib import Path


def natural(path: Path) -> str:
    """A sort key that puts step-9 before step-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def files_under(folder: Path, warnings: list[str]) -> list[Path]:
    """Visible files, and links that lead nowhere, in natural order.

    Links are followed last, so a file that has a path without any goes by that path.
    """
    files: list[Path] = []
    seen: set[Path] = set()
    # Each is a path as it is shown, and the same with its links resolved.
    pending = deque([(folder, folder.resolve())])
    top = folder.resolve()
    while pending:
        path, real = pending.popleft()
        if real in seen:
            continue
        seen.add(real)
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where access is denied)
            files.append(path)
            continue
        try:
            with os.scandir(path) as listing:
                entries = [entry for entry in listing if not entry.name.startswith(".")]
        except OSError as error:
            warnings.append(f"left out {path}: {error.strerror}")
            continue
        for entry in sorted(entries, key=lambda entry: entry.name):
            if not entry.is_symlink():
                pending.appendleft((path / entry.name, real / entry.name))
                continue
            target = Path(os.path.realpath(entry))
            # A link to a folder further up is a loop, and would bring in all that lies beside us.
            if not (real.is_relative_to(target) or top.is_relative_to(target)):
                pending.append((path / entry.name, target))
    return sorted(files, key=natural)
