"""`summary --rank 0` on a folder of 64 ranks, against that rank's files alone.

There is no 64-rank job here. The same real steps are saved under each rank's number. The figures
are CPU seconds, the least of three runs, so that a busy machine moves them little.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

import stepstats
from stepstats.formats import output
from stepstats.trace.joining import with_key

RANKS = 64
STEPS = 5


def profile(path):
    import torch

    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.profiler.profile(
        record_shapes=True,
        profile_memory=True,
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=STEPS, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
    ) as profiler:
        for _ in range(STEPS + 2):
            model(torch.randn(4, 32, 64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()


def write_kineto_files(real, folder):
    """Where a job in a process group has it, the rank goes before the events."""
    rest = real.read_bytes().lstrip()[1:]
    for rank in range(RANKS):
        head = b'{"distributedInfo": {"rank": %d, "world_size": %d},' % (rank, RANKS)
        (folder / f"rank-{rank:04d}.json").write_bytes(head + rest)


def write_recording(real, folder):
    whole = stepstats.load(real)
    for step in whole.steps["step"]:
        one = whole.select(step=step)
        for rank in range(RANKS):
            path = folder / output.step_file_name(step, rank)
            stepstats.convert(with_key(one, rank=pl.lit(rank)), path, to="pb")


def summary(*arguments):
    """CPU seconds, and the answer."""
    command = [sys.executable, "-m", "stepstats", "summary", "--json", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        answer = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, answer


def main(scratch):
    profile(real := scratch / "real.json")
    for name, write in (("Kineto files", write_kineto_files), ("recording", write_recording)):
        job, alone = scratch / name, scratch / f"{name} of rank 0"
        job.mkdir()
        alone.mkdir()
        write(real, job)
        for file in job.glob("*rank-0000.*"):
            shutil.copy(file, alone)
        pairs = [(summary(job, "--rank=0"), summary(alone)) for _ in range(3)]
        assert all(chosen[1] == single[1] for chosen, single in pairs)
        chosen_s, alone_s = (min(cpu_s for cpu_s, _ in runs) for runs in zip(*pairs, strict=True))
        size_bytes = sum(file.stat().st_size for file in alone.iterdir())
        print(
            f"{name}, {size_bytes / 1e6:.1f} MB a rank: {chosen_s:.2f} s of {RANKS} ranks and "
            f"{alone_s:.2f} s alone, {chosen_s / alone_s:.2f}x (target: 1.5x)"
        )


with tempfile.TemporaryDirectory() as temporary:
    main(Path(temporary))
