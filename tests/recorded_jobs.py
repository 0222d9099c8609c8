"""Scripts that know nothing of stepstats, run plainly and under `stepstats record`."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from helpers import ROOT, stepstats_process

import stepstats

# For the simulated device, and for ranks that talk over loopback only.
ENVIRONMENT = {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}

MODEL = """\
import os, signal, sys, time, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
def train(optimizer, batch=None):
    optimizer.zero_grad()
    loss = model(torch.ones(4, 16) if batch is None else batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item().hex()
"""
TRAINING = MODEL + "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)\n"
# It prints whether each batch was freed in its turn. The script defines `use`.
BATCHES_DIE = """
import weakref
def batches():
    while True:
        batch = torch.ones(4, 16)
        yield batch
        del batch
def main():
    source, earlier = batches(), None
    for _ in range(10):
        batch = next(source)
        print(earlier is None or earlier() is None)
        earlier = weakref.ref(batch)
        use(batch)
import gc
gc.disable()
main()
"""


class Job:
    def __init__(self, folder, *sources, python=sys.executable):
        self.folder, self.out = folder, folder / "run"
        self.command = [str(python), "job.py"]
        (folder / "job.py").write_text("".join(map(textwrap.dedent, sources)))

    def plain(self, **options):
        return subprocess.run(
            self.command, capture_output=True, text=True, check=False, **self._options(options)
        )

    def recorded(self, *flags, **options):
        arguments = ["record", "-o", "run", *flags, "--", *self.command]
        return stepstats_process(*arguments, **self._options(options))

    def unharmed(self, *flags, **options):
        """Record it, and check that it prints the same and exits the same as it does alone."""
        plain, recorded = self.plain(**options), self.recorded(*flags, **options)
        assert plain.stdout, plain.stderr
        own_output = recorded.stdout.partition("Step time")[0]
        assert (recorded.returncode, own_output) == (plain.returncode, plain.stdout), (
            recorded.stderr
        )
        return recorded

    @contextmanager
    def started(self, *flags):
        """The launcher's process, in a process group of its own that ends with the block."""
        command = [sys.executable, "-m", "stepstats", "record", "-o", "run", *flags, "--"]
        options = {"cwd": self.folder, "env": os.environ | ENVIRONMENT, "text": True}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            [*command, *self.command], start_new_session=True, **options, **pipes
        ) as launcher:
            try:
                yield launcher
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(launcher.pid, signal.SIGKILL)

    def trace(self):
        return stepstats.load(self.out)

    def steps(self):
        return self.trace().steps["step"].to_list()

    def _options(self, options):
        environment = os.environ | ENVIRONMENT | options.get("env", {})
        return {"cwd": self.folder, "timeout": 300, **options, "env": environment}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_running(pid):
    """A process that has ended, but that nobody has waited for, is not."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False
