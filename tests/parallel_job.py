"""One rank of a job on gloo that trains in several ways, each recorded by itself.

Usage: parallel_job.py FOLDER CASE...  It needs RANK, and allocator_calls.c in LD_PRELOAD. For each
case it writes what it counted itself to FOLDER/CASE-RANK.json.
"""

import contextlib
import ctypes
import gc
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, parallel
from torch.nn.parallel import DistributedDataParallel

from stepstats import Recorder

WIDTH, BATCH = 256, 2
SKIP = 2
LATE_RANK, DELAY_S = 1, 0.5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Average(torch.autograd.Function):
    """A blocking collective inside an op, as libraries for tensor parallelism have them."""

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x / 2)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Net(nn.Sequential):
    pass


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (2,))
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for part in [*model, model]:
        fully_shard(part, mesh=mesh, mp_policy=precision)
    return model


def compressed(model):
    model = DistributedDataParallel(model, bucket_cap_mb=1)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def split(model):
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    for block in model:
        parallel.parallelize_module(block, dist.init_device_mesh("cpu", (2,)), plan)
    model[0].register_forward_pre_hook(lambda _, inputs: Average.apply(*inputs))
    return model


CASES = {
    "ddp": DistributedDataParallel,
    "views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    # It also accumulates under no_sync, and shards the optimizer's state.
    "compressed": compressed,
    "fsdp": sharded,
    "split": split,
    "fsdp1": lambda model: FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Block])
    ),
}
LATE_IN = ("ddp", "fsdp", "split")


def local_bytes(tensors):
    local = [one._local_tensor if isinstance(one, DTensor) else one for one in tensors]
    return sum(one.nbytes for one in local)


def train(case, folder, rank):
    take_peak_bytes = ctypes.PyDLL(None).take_peak_bytes
    take_peak_bytes.restype = ctypes.c_size_t
    model = CASES[case](Net(Block(), Block(), Block()))
    if case == "compressed":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    else:
        optimizer = torch.optim.Adam(model.parameters())

    def step(is_late=False):
        dist.barrier()
        take_peak_bytes()
        if is_late:
            time.sleep(DELAY_S)
        optimizer.zero_grad()
        for syncs in [False, True] if case == "compressed" else [True]:
            with contextlib.nullcontext() if syncs else model.no_sync():
                model(torch.ones(BATCH, WIDTH)).float().square().mean().backward()
        optimizer.step()
        return take_peak_bytes()

    for _ in range(SKIP):
        step()
    peak_bytes = Recorder(folder / case).run(step, case in LATE_IN and rank == LATE_RANK)
    states = getattr(optimizer, "optim", optimizer).state.values()
    counted = {
        "peak": peak_bytes,
        "parameter": local_bytes(model.parameters()),
        "gradient": local_bytes(one.grad for one in model.parameters()),
        "optimizer state": local_bytes(value for state in states for value in state.values()),
    }
    (folder / f"{case}-{rank}.json").write_text(json.dumps(counted))


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=2)
    for case in sys.argv[2:]:
        train(case, folder, rank)
        gc.collect()
    dist.barrier()
    dist.destroy_process_group()
