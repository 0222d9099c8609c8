import os

import pytest

# Workers share the cores, and threads that compete for them make timings erratic.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def pytest_addoption(parser):
    parser.addoption(
        "--all-versions",
        action="store_true",
        help="record in every environment that tests/environments.py lists, not only the oldest",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
