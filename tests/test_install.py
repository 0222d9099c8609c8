"""The package as a user gets it, away from the checkout and from every framework."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import FIXTURES, ROOT
from packaging.requirements import Requirement


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The programs of a new, empty environment."""
    folder = tmp_path_factory.mktemp("bare")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
@pytest.mark.exhaustive
def test_it_installs_then_reads_and_records_from_its_own_environment(origin, bare, tmp_path):
    if origin == "wheel":
        run(bare / "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
        assert "stepstats/capture/startup/sitecustomize.py" in zipfile.ZipFile(package).namelist()
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs git, and a clone")
    run(bare / "pip", "uninstall", "-y", "stepstats")
    run(bare / "pip", "install", "-c", ROOT / "constraints.txt", package)

    installed = {row["name"] for row in json.loads(run(bare / "pip", "list", "--format=json"))}
    assert not installed & {"torch", "tensorflow", "tensorflow_cpu", "jax", "onnxruntime"}
    recording = shutil.copytree(FIXTURES / "recording-v1", tmp_path / "run")
    summary = json.loads(run(bare / "stepstats", "summary", recording, "--json", cwd=tmp_path))
    assert summary["steps"] == 2

    # As under pipx or `uv tool`: the job's Python has PyTorch, and ours has not.
    job = [sys.executable, ROOT / "examples" / "train_transformer.py", "--layers=1", "--width=32"]
    run(bare / "stepstats", "record", "-o", "new", "--", *job, cwd=tmp_path)
    assert (
        json.loads(run(bare / "stepstats", "summary", "new", "--json", cwd=tmp_path))["steps"] == 5
    )


def test_no_extra_asks_for_a_version_of_a_runtime():
    tomllib = pytest.importorskip("tomllib")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for runtime in ("torch", "tensorflow", "onnx", "jax"):
        assert not any(Requirement(text).specifier for text in extras[runtime])


def test_help_imports_no_table_library():
    command = [sys.executable, "-X", "importtime", "-m", "stepstats", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "click" in imports
    assert not any(library in imports for library in ("polars", "pyarrow", "numpy"))
