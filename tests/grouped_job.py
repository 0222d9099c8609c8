"""Four ranks on gloo, forked from one process so that PyTorch is imported once.

Usage: grouped_job.py FOLDER. PyTorch's own profiler saves each case to FOLDER/CASE.
"""

import multiprocessing
import sys
import time
from pathlib import Path

import torch
import torch._inductor.config  # The profiler imports this, which would take seconds on each rank.
import torch.distributed as dist
from torch import profiler

STEPS, MICROBATCHES = 5, 2
# Rank 1 holds up rank 0. Ranks 2 and 3 are level, and neither waits, which is what a straggler
# looks like if all four are taken for one group.
WORK_S = [0.1, 0.8, 0.5, 0.5]
# Ranks 0 and 1 are a pipeline's stages, with this much work for each microbatch in each direction.
STAGE_S = [0.04, 0.2]


def in_groups(rank, pair):
    time.sleep(WORK_S[rank])
    dist.all_reduce(torch.ones(64, 64) @ torch.ones(64, 64), group=pair)


def pipeline(rank, pair):
    values = torch.ones(64, 64)
    for first in (0, 1):
        for _ in range(MICROBATCHES):
            if rank != first:
                dist.recv(values, first, group=pair)
            time.sleep(STAGE_S[rank])
            values = values.tanh()
            if rank == first:
                dist.send(values, 1 - first, group=pair)


def profiled(step, folder, rank, pair):
    folder.mkdir(exist_ok=True)
    with profiler.profile(
        schedule=profiler.schedule(wait=0, warmup=1, active=STEPS, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(folder / f"{rank}.json")),
        record_shapes=True,
    ) as running:
        for _ in range(STEPS + 1):
            step(rank, pair)
            running.step()


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=4)
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    for step in [in_groups, pipeline] if rank < 2 else [in_groups]:
        profiled(step, folder / step.__name__, rank, pair)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork").Process
    ranks = [
        fork(target=run_rank, args=(rank, Path(sys.argv[1])), daemon=True) for rank in range(4)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(240)
    sys.exit(any(process.exitcode != 0 for process in ranks))
