"""What capture adds to a run's last window when the job ends."""

import json

import polars as pl

from stepstats.capture import raw
from stepstats.capture.window import Step
from stepstats.formats.raw.sidecar import RawWindow
from stepstats.trace.schema import Int, Text


def run_peaks(window: RawWindow, step: Step) -> pl.DataFrame:
    """Rows of `counters` that were read when the job ended. They go with its last step."""
    ending = window.folder / raw.ENDING
    is_last = step is window.steps[-1] and ending.exists()
    rows = json.loads(ending.read_text()) if is_last else []
    columns = {"name": Text, "device": Text, "value": pl.Float64()}
    peaks = pl.DataFrame(rows, columns, orient="row").group_by("name", "device").max()
    return peaks.sort("name", "device").with_columns(time_ns=pl.lit(step.start_ns, Int))
