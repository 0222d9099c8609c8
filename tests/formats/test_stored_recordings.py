"""What users recorded with any release still opens, whole."""

import polars as pl
import pytest
from helpers import FIXTURES
from polars.testing import assert_frame_equal

import stepstats
from stepstats.formats.runmetadata.details import FORMAT_VERSION
from stepstats.trace.model import tables_of


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_opens(version):
    """The right values come from the model in fixtures/make_recording.py."""
    trace = stepstats.load(FIXTURES / f"recording-v{version}")
    assert trace.steps["step"].to_list() == [1, 2]
    step = trace.select(step=2)
    products = step.ops.filter(op="aten::addmm").select("module", "phase", "line").rows()
    assert products == [(module, "forward", "make_recording.py:19") for module in ("0", "2")]
    parameters = step.allocations.filter(category="parameter")
    assert dict(parameters["label", "bytes"].rows()) == {
        "0.weight": 16 * 32 * 4,
        "0.bias": 32 * 4,
        "2.weight": 32 * 4 * 4,
        "2.bias": 4 * 4,
    }
    assert step.tensors["shape"][0].to_list() == [8, 32]
    (relu,) = step.ops.filter(op="aten::relu")["id"]
    (source,) = step.edges.filter(pl.col("consumer") == relu)["producer"]
    assert step.ops["node"][source] == "0/linear"


def test_the_first_chrome_export_opens():
    """It was made from the first recording, before the tables had all of today's columns."""
    exported, recorded = (
        stepstats.load(FIXTURES / name) for name in ("chrome-v1.json.gz", "recording-v1")
    )
    for name, rows in tables_of(recorded).items():
        assert_frame_equal(getattr(exported, name), rows)
