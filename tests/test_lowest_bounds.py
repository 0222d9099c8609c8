"""stepstats on the oldest Python and the oldest libraries that pyproject.toml allows."""

import json
import os
import sys

import pytest
from environments import OLDEST_PYTORCH, interpreter, succeed
from helpers import ROOT

tomllib = pytest.importorskip("tomllib")
pytestmark = pytest.mark.slow

# These import no runtime. The few tests in them that need one skip.
RUNTIME_FREE = """
    bad_input diff exports json_events limits messages notebook path properties query readers
    runmetadata snapshot stored_recordings xspace
    archives folders load query_files skipping tfrecord
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def lowest():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    python = project["requires-python"].split(",")[0].replace(">=", "python=")
    pins = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    return interpreter("lowest", [python, "pip"], [*pins, "pytest", "--editable", ROOT])


def test_the_tests_that_need_no_runtime_pass(lowest):
    files = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in RUNTIME_FREE]
    # With CI set, they would ask for the programs that only the full environment has.
    # They also get all of Polars' threads, on which an unordered result would show.
    unset = ("CI", "POLARS_MAX_THREADS")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not (slow or exhaustive)"]
    # These repeat the other tests' paths on many more files.
    options += ["-k", "not (real or mutations or cut_file)"]
    succeed(lowest, "-m", "pytest", *options, *files, cwd=ROOT, env=variables)


@pytest.mark.exhaustive
def test_a_job_is_recorded_as_with_the_newest_libraries(lowest, tmp_path):
    job = [OLDEST_PYTORCH.interpreter(), ROOT / "examples" / "train_transformer.py", "--layers=1"]

    def recorded_by(python, out):
        succeed(python, "-m", "stepstats", "record", "-o", out, "--", *job)
        # In the SQL of Polars 1.37 a sum of nulls is 0, and in that of Polars 2 it is null.
        totals = """SELECT module, phase, count(*) AS calls, count(flops) AS with_flops,
            coalesce(sum(flops), 0) AS total FROM ops
            WHERE kind = 'op' GROUP BY module, phase ORDER BY module, phase"""
        held = "SELECT category, sum(bytes) FROM allocations GROUP BY category ORDER BY category"
        query = [python, "-m", "stepstats", "query", "--json", out]
        return [json.loads(succeed(*query, sql))["rows"] for sql in (totals, held)]

    answers = recorded_by(lowest, tmp_path / "lowest")
    assert all(answers)
    assert answers == recorded_by(sys.executable, tmp_path / "newest")
