"""Other Python environments for the slow tests. Each is made once, and kept."""

import fcntl
import hashlib
import shutil
import subprocess
from typing import NamedTuple

from helpers import ROOT, require_program

CACHE = ROOT / ".environments_cache"


class PyTorch(NamedTuple):
    version: str
    python: str
    build: str = "cpu_generic"

    def __str__(self):
        return f"pytorch{self.version}-python{self.python}"

    def interpreter(self):
        packages = [f"python={self.python}", f"pytorch={self.version}={self.build}*", "numpy"]
        return interpreter(str(self), packages)


# Each release that conda-forge has, with the oldest on the oldest and newest Python that it allows.
PYTORCH_RANGE = [
    PyTorch("2.4.1", "3.10"),
    PyTorch("2.4.1", "3.13"),
    PyTorch("2.5.1", "3.11"),
    PyTorch("2.6.0", "3.12"),
    PyTorch("2.7.1", "3.13"),
    PyTorch("2.8.0", "3.10"),
    PyTorch("2.9.1", "3.12"),
    PyTorch("2.10.0", "3.14"),
    PyTorch("2.12.1", "3.11", "cpu_mkl"),
    PyTorch("2.13.0", "3.12"),
    PyTorch("2.14.1", "3.13", "cpu_mkl"),
]
OLDEST_PYTORCH = PYTORCH_RANGE[0]


def succeed(*command, **options):
    """What the command prints. If it fails, so does the test, with all of its output."""
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def interpreter(name, conda_packages, pip_packages=()):
    """The `python` of an environment with these packages, from conda-forge and from pip."""
    micromamba = require_program("micromamba")
    recipe = hashlib.sha256(repr((conda_packages, list(pip_packages))).encode()).hexdigest()[:8]
    folder = CACHE / f"{name}-{recipe}"
    python, finished = folder / "bin" / "python", folder / "finished"
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            shutil.rmtree(folder, ignore_errors=True)
            channel = ["--override-channels", "--channel", "conda-forge"]
            succeed(micromamba, "create", "--yes", "--prefix", folder, *channel, *conda_packages)
            if pip_packages:
                succeed(python, "-m", "pip", "install", *pip_packages)
            finished.touch()
    return python
