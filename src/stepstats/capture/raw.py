"""Writing a window as raw files: a folder with the runtime's own files and one sidecar."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import identity
from .faults import is_the_jobs
from .window import ReadPeaks, Step, Window

# Raw files are private to a version of stepstats. Raise this whenever their content changes.
VERSION = 2
VERSION_KEY = "stepstats_raw"
SIDECAR = "sidecar.json"
ENDING = "ending.json"
FOLDER_PREFIX = "raw-"


def write(
    parent: Path, window: Window, steps: list[Step], run: dict[str, Any], place: identity.Place
) -> Path:
    """Return the sidecar's path. The folder gets a visible name only when it is complete."""
    folder = parent / f"{FOLDER_PREFIX}{run['process']}-{steps[0].number:06d}"
    if folder.exists():
        return folder / SIDECAR
    partial = folder.with_name(f".{folder.name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    try:
        observed = window.write(partial, steps)
        header = {
            VERSION_KEY: VERSION,
            "builder": window.BUILDER,
            "rank": place.rank,
            "run": run
            | {
                "world_size": place.world_size,
                "versions": identity.versions(),
                "devices": window.devices(),
            },
            "plan": asdict(window.plan),
            "working_folder": os.path.realpath("."),
            "warnings": window.warnings,
            "steps": [asdict(step) for step in steps],
            "watched": [asdict(step) for step in window.steps],
        }
        # A line each, so that the small first can be read without the large second.
        with (partial / SIDECAR).open("w") as file:
            for part in (header, observed):
                print(json.dumps(part, separators=(",", ":")), file=file)
    except BaseException as error:
        # After an interruption, the next try uses the files that are already there.
        if not is_the_jobs(error):
            shutil.rmtree(partial, ignore_errors=True)
        raise
    partial.rename(folder)
    return folder / SIDECAR


def write_ending(folder: Path, read_peaks: ReadPeaks) -> None:
    """Add to the last window what is known only when the job ends."""
    partial = folder / f".{ENDING}"
    partial.write_text(json.dumps(read_peaks()))
    partial.replace(folder / ENDING)
