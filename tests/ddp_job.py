"""One rank of a real DDP job on gloo. Usage: ddp_job.py RENDEZVOUS LATE_RANK"""

import os
import sys
import time

import torch
import torch.distributed as dist

STEP_S = 0.1
DELAY_S = 0.3


class Stall(torch.nn.Module):
    def forward(self, x):
        # The same on every rank, so that a busy machine changes only a small part of the step.
        time.sleep(STEP_S + DELAY_S * (dist.get_rank() == int(sys.argv[2])))
        return x.tanh()


if __name__ == "__main__":
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=size)
    layers = torch.nn.Sequential(torch.nn.Linear(64, 256), Stall(), torch.nn.Linear(256, 64))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(7):
        model(torch.randn(32, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    dist.destroy_process_group()
