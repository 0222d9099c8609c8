"""Kineto files of made-up jobs, in which every time follows from how the job is built."""

import json

NCCL = "ncclDevKernel_{}(ncclDevKernelArgsStorage<4096ul>)"


class Process:
    """One rank. Times are microseconds on the job's clock, which its own is `clock_us` ahead of."""

    def __init__(self, rank=0, world_size=1, clock_us=0, pid=7):
        self.rank, self.now_us, self.events = rank, 0, []
        self._world_size, self._clock_us, self._pid = world_size, clock_us, pid
        self._launches = 0

    def host(self, name, start_us, duration_us, cat="cpu_op", tid=1, **args):
        self._add(name, cat, self._pid, tid, start_us, duration_us, args)

    def launch(self, start_us, name="cudaLaunchKernel"):
        self._launches += 1
        self.host(name, start_us, 1, "cuda_runtime", correlation=self._launches)

    def on_device(self, name, start_us, duration_us, stream=7, **args):
        """A kernel of the last launch."""
        args |= {"correlation": self._launches, "device": 0}
        self._add(name, "kernel", 0, stream, start_us, duration_us, args)

    def kernel(self, name, duration_us, op="aten::mm", stream=7, **args):
        """It starts now, and the rank goes on when it ends."""
        self.host(op, self.now_us, 2)
        self.launch(self.now_us)
        self.on_device(name, self.now_us, duration_us, stream, **args)
        self.now_us += duration_us

    def mark_step(self, number, start_us):
        self.host(f"ProfilerStep#{number}", start_us, self.now_us - start_us, "user_annotation")

    def _add(self, name, cat, pid, tid, start_us, duration_us, args):
        ts = 1_700_000_000_000_000 + self._clock_us + start_us
        self.events.append(
            {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid}
            | {"ts": ts, "dur": duration_us, "args": args}
        )

    def save(self, path):
        info = {"rank": self.rank, "world_size": self._world_size}
        path.write_text(json.dumps({"distributedInfo": info, "traceEvents": self.events}))
        return path


def processes(random, count, *, one_clock=False):
    return [
        Process(rank, count, 0 if one_clock else random.randrange(10**8), random.randrange(2, 9999))
        for rank in range(count)
    ]


def save(random, job, folder):
    """The files' names say nothing of their ranks."""
    for number, process in enumerate(random.sample(job, len(job))):
        process.save(folder / f"worker{number}.json")
    return folder


def stated(call, name, ranks, **more):
    group = {"Process Group Name": name, "Process Group Ranks": str(sorted(ranks))}
    return {"Collective name": call, "In msg nelems": 4096, "dtype": "Float", **group, **more}


def all_reduce(members, transfer_us, name=None, stream=20, **more):
    """All leave `transfer_us` after the last has come. With no `name`, no group is stated."""
    end_us = max(process.now_us for process in members) + transfer_us
    facts = stated("allreduce", name, [one.rank for one in members], **more) if name else {}
    for process in members:
        duration_us = end_us - process.now_us
        process.kernel(NCCL.format("AllReduce"), duration_us, "record_param_comms", stream, **facts)


def pass_on(source, target, transfer_us, ranks, *, batched=False):
    end_us = max(source.now_us, target.now_us) + transfer_us
    for process, call, peer in (
        (source, "send", {"Dst Rank": target.rank}),
        (target, "recv", {"Src Rank": source.rank}),
    ):
        facts = stated("coalesced", "9", ranks) if batched else stated(call, "9", ranks, **peer)
        duration_us = end_us - process.now_us
        process.kernel(NCCL.format("SendRecv"), duration_us, "record_param_comms", 30, **facts)
