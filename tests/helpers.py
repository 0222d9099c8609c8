"""What many tests share: the command line, and the real traces."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner

from stepstats.cli.main import app
from stepstats.errors import RecordingWarning

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
SHARED = ROOT.parent / "shared" / "traces"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/traces is absent")


def needs(module):
    """Skips a test in the environment of the lowest versions, which has no runtime."""
    return pytest.mark.skipif(not find_spec(module), reason=f"needs {module}")


def require_program(name):
    """The program's path. Without it the test skips, except in CI, where that would hide a gap."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
    return path


def expected(folder=""):
    """The right answers for the real traces under `folder`, by path."""
    if not SHARED.is_dir():
        return {}
    entries = json.loads((SHARED / "expected.json").read_text())
    return {name: entry for name, entry in entries.items() if name.startswith(folder)}


@contextmanager
def no_recording_warning():
    """A recorder survives an "error" filter on purpose, so the warnings are collected instead."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert not [str(w.message) for w in caught if w.category is RecordingWarning]


def stepstats_process(*arguments, **options):
    """Run the command in a process of its own."""
    command = [sys.executable, "-m", "stepstats", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def output(*arguments):
    """What a command prints to standard output. It runs in this process, and must succeed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def answer(*arguments):
    return json.loads(output(*arguments, "--json"))


def allocator_counter(folder):
    """allocator_calls.c, compiled for LD_PRELOAD."""
    library = folder / "allocator_calls.so"
    flags = ["-x", "c", "-O2", "-shared", "-fPIC"]
    source = ROOT / "tests" / "allocator_calls.c"
    subprocess.run([require_program("g++"), *flags, source, "-o", library], check=True)
    return library


def without_rewrites(summary):
    """Its findings, less those about arithmetic, which on a real CPU come and go with its speed."""
    return [one for one in summary["findings"] if one["kind"] not in ("fusion", "attention")]
