"""Compiles the device once for each version of its source and of PyTorch."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(torch.__file__).parent
FLAGS = [
    *("-std=c++20", "-shared", "-fPIC", "-DUSE_KINETO", "-DFMT_HEADER_ONLY"),
    *("-isystem", f"{TORCH}/include", "-isystem", f"{TORCH}/include/kineto"),
    *(f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"),
]


def compiled_library():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepstats-tests"
    cache.mkdir(parents=True, exist_ok=True)
    sources = [path.read_text() for path in [SOURCE, *sorted(SOURCE.parent.glob("*.h"))]]
    recipe = repr((sources, FLAGS, torch.__version__)).encode()
    library = cache / f"sim-{hashlib.sha256(recipe).hexdigest()[:16]}.so"
    # Whoever comes second waits here. The rename keeps an interrupted build from being used.
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unfinished = library.with_suffix(".part")
            subprocess.run(["g++", SOURCE, *FLAGS, "-o", unfinished], check=True)
            unfinished.rename(library)
    return library
