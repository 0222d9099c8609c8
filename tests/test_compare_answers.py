"""scripts/compare_answers.py reports what changed, and only that."""

import runpy

import pytest
from helpers import ROOT

differences = runpy.run_path(str(ROOT / "scripts" / "compare_answers.py"))["differences"]
OLD = {"rows": [{"ns": 0, "share": 0.3}]}


@pytest.mark.parametrize(
    ("new", "lines"),
    [
        ({"rows": [{"ns": 0, "share": 0.1 + 0.2, "added": 1}], "added": 2}, []),
        ({"rows": [{"ns": None, "share": 0.3}]}, ["top.rows[0].ns: 0 -> null"]),
        ({"rows": [{"ns": 0, "share": 0.31}]}, ["top.rows[0].share: 0.3 -> 0.31"]),
        ({"rows": [{"ns": 0}]}, ["top.rows[0].share is gone"]),
        ({"rows": []}, ['top.rows: [{"ns": 0, "share": 0.3}] -> []']),
    ],
)
def test_differences(new, lines):
    assert list(differences(OLD, new, "top")) == lines
