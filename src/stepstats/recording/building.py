"""A window's raw files as step files, and the report of a step that ran out of memory."""

from pathlib import Path

from stepstats.analysis.failure import failures
from stepstats.formats import runs
from stepstats.formats.raw import read as raw
from stepstats.formats.raw.sidecar import Built, RawWindow
from stepstats.recording.folder import Folder
from stepstats.views.failure import report


def failure_report(built: Built) -> str | None:
    if built.trace is None or built.trace.failures.is_empty():
        return None
    (failure,) = failures(built.trace)
    return "\n".join([*report(failure), *built.trace.warnings])


def where_to_see_more(path: Path) -> str:
    return f"The step is saved. See more with: stepstats memory {path}"


def save(window: RawWindow, built: Built, folder: Folder | None) -> tuple[bytes, Path | None]:
    """The step as a binary RunMetadata, and its file if there is a folder."""
    payload = raw.to_payload(window, built)
    part = runs.part_of(window)
    return payload, folder.save(payload, built.step.number, part) if folder else None
