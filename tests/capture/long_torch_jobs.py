"""PyTorch jobs that go on after their first window. See tests/long_jobs.py."""

import copy
import gc
import io
import os
import resource
import signal
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import torch
import torch._dynamo
from long_jobs import main, with_options
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
MIB = 2**20


class Trainer:
    def __init__(self, device="cpu"):
        self.device = device
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)

    def loss(self, batch=None):
        batch = torch.ones(4, 8).to(self.device) if batch is None else batch
        return self.model(batch).square().mean()

    def step(self, batch=None):
        self.optimizer.zero_grad()
        (loss := self.loss(batch)).backward()
        self.optimizer.step()
        return loss

    def run(self, count):
        return [self.step().item() for _ in range(count)][-1]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 30:
            time.sleep(0.3)
        return torch.ones(8)


def loading():
    """Step 20 collects garbage, step 25 sleeps, and step 30 waits for its batch."""
    trainer, collections = Trainer(), []
    gc.disable()
    loader = torch.utils.data.DataLoader(Samples(), num_workers=1, prefetch_factor=1)
    for number, batch in enumerate(loader):
        if number == 20:
            start_ns = time.perf_counter_ns()
            gc.collect()
            collections.append(time.perf_counter_ns() - start_ns)
        if number == 25:
            time.sleep(0.2)
        trainer.step(batch)
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {"gc_ns": collections[0], "rss_bytes": resident_pages * resource.getpagesize()}


def validating():
    trainer = Trainer()
    for _ in range(4):
        for _ in range(10):
            trainer.optimizer.zero_grad()
            trainer.loss().backward()
            nn.utils.clip_grad_norm_(trainer.model.parameters(), 1)
            trainer.optimizer.step()
        trainer.model.eval()
        with torch.no_grad():
            for _ in range(5):
                trainer.loss()
                time.sleep(0.03)
        trainer.model.train()
    return trainer.run(2)


@with_options(every=30)
def scaling_and_wrapping():
    """Three hooks fire for each update, and the scaler skips every seventh."""

    class Wrapped(torch.optim.SGD):
        def step(self):
            super().step()

    trainer, scaler = Trainer(), torch.amp.GradScaler("cpu")
    del trainer.optimizer
    optimizer = Wrapped(trainer.model.parameters(), 0.01)
    for number in range(45):
        optimizer.zero_grad()
        scaler.scale(trainer.loss() * (1 if number % 7 else float("inf"))).backward()
        scaler.step(optimizer)
        scaler.update()


@with_options(every=30)
def two_optimizers():
    critic, maker = Trainer(), Trainer()
    for _ in range(45):
        for _ in range(3):
            critic.step()
        maker.step()


@with_options(every=20, max_windows=2)
def every_twenty():
    trainer, counts = Trainer(), []
    for number in range(90):
        trainer.step(torch.ones(number + 1, 8))
        counts.append(sys.gettrace() is not None)
    return counts


def asking():
    trainer = Trainer()
    trainer.run(20)
    Path("out/record-now").touch()
    while Path("out/record-now").exists():
        time.sleep(0.02)
        trainer.step()
    trainer.run(10)


@with_options(slower_factor=8)
def slowing():
    trainer = Trainer()
    for number in range(200):
        time.sleep(0.03 if number >= 150 else 0)
        trainer.step()


@with_options(grown_bytes=20 * MIB, max_windows=1)
def leaking_tensors():
    trainer, kept = Trainer(), []
    for number in range(130):
        trainer.step()
        if number >= 50:
            kept.append(torch.ones(MIB // 4))
            line = sys._getframe().f_lineno - 1
    return line


def leaking_arrays():
    trainer, kept = Trainer(), []
    for _ in range(80):
        trainer.step()
        kept.append(np.ones(MIB // 8))


def killed_while_hanging():
    Trainer().run(50)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    time.sleep(100)


def failing_late():
    trainer = Trainer()
    trainer.run(30)
    loss = trainer.step()
    loss.backward()


def changing_its_ways():
    """Each change comes once the loop has settled, and 130 iterations run in all."""
    model, batch = nn.Linear(1, 1), torch.ones(1)
    first, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    for _ in range(40):
        model(batch).backward()
        first.step()
    for _ in range(10):
        scaler.scale(model(batch)).backward()
        scaler.step(first)
        scaler.update()
    for _ in range(10):
        model(batch).backward()
        first.step()
    hook = model.bias.register_post_accumulate_grad_hook(lambda _: first.step())
    for _ in range(10):
        model(batch).backward()
    hook.remove()
    for _ in range(20):
        model(batch).backward()
        first.step()
    second = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(40):
        model(batch).backward()
        first.step()
        second.step()


def filling_the_disk():
    trainer = Trainer()
    trainer.run(20)
    (log,) = Path("out").glob("history-*")
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 1000,) * 2)
    return trainer.run(200)


def closing_every_descriptor():
    trainer = Trainer()
    trainer.run(20)
    os.closerange(3, 1000)
    files = [Path(f"own-{number}").open("w") for number in range(20)]  # noqa: SIM115
    trainer.run(20)
    return [os.fstat(file.fileno()).st_size for file in files]


@with_options(history=False)
def without_history():
    """The optimizer's hook stays until an evaluation has been recorded."""
    trainer = Trainer()
    trainer.run(20)
    trainer.model.eval()
    with torch.no_grad():
        trainer.loss()
    trainer.model.train()
    trainer.run(10)
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    return len(gc.callbacks) + len(hooks)


def interrupted_in_collections():
    """A handler's exception is lost if it is raised inside a callback of the collector."""

    def interrupt(*_):
        raise TimeoutError

    Trainer().run(10)
    # So is one in the callback of a weak reference to garbage, with or without stepstats.
    while gc.collect():
        pass
    signal.signal(signal.SIGALRM, interrupt)
    caught = 0
    for _ in range(3):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            gc.collect()
            time.sleep(0.1)
        except TimeoutError:
            caught += 1
    return caught


class Served(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 2)))

    def forward(self, x):
        return self.layers(x)


@with_options(every=20)
def serving():
    import cloudpickle

    model, after, graphs = Served(), nn.Sequential(nn.Sequential(nn.Linear(2, 2))), []
    with torch.no_grad():
        for number in range(30):
            batch = torch.ones(number + 1, 8)
            after(model(batch))
            last = weakref.ref(batch)
            del batch
            assert last() is None
    saved = io.BytesIO()
    torch.save(model, saved)
    Path("model.pickle").write_bytes(cloudpickle.dumps(model))

    def count(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph

    compiled = torch.compile(lambda x: after(model(x)), backend=count, fullgraph=True)
    results = [compiled(torch.ones(1, 8)).tolist() for _ in range(3)]
    traced = str(torch.fx.symbolic_trace(model).graph)
    same = copy.deepcopy(model).layers[0].weight.tolist()
    return [len(saved.getvalue()), sorted(vars(model)), graphs, results, traced, same]


def generating():
    class Speaker(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 4)

        def forward(self, tokens):
            return self.embed(tokens)

    model = Speaker().eval()
    with torch.no_grad():
        for _ in range(4):
            model(torch.ones(1, 7, dtype=torch.int64))
            for _ in range(6):
                model(torch.ones(1, 1, dtype=torch.int64))


@with_options(every=40)
def compiling():
    """Step 25 has a new shape."""
    trainer, graphs = Trainer(), []

    def count(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph

    step = torch.compile(trainer.step, backend=count, dynamic=False)
    for number in range(50):
        loss = step(torch.ones(4 if number < 25 else 5, 8))
    return [graphs, loss.item()]


def on_a_device():
    import simulated_device

    trainer, kept, seen = Trainer("sim"), [], []
    device = torch.get_device_module("sim")

    def look(*_):
        counts = device.memory_allocated(), device.memory_reserved(), device.max_memory_allocated()
        seen.append([*counts, simulated_device.synchronise_count()])

    trainer.optimizer.register_step_post_hook(look)
    for number in range(40):
        kept.append(torch.empty(1024, device="sim"))
        if number == 20:
            torch.empty(MIB, device="sim")
        if number == 30:
            device.reset_peak_memory_stats()
        trainer.step()
    return seen


def two_ranks():
    """The ranks keep in step through pipes. One of them finds the file that asks for a window."""
    pipes = os.pipe(), os.pipe()
    for rank in (0, 1):
        if os.fork() == 0:
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            trainer = Trainer()
            for number in range(2000):
                trainer.step()
                time.sleep(0.01)
                if (rank, number) == (1, 20):
                    Path("out/record-now").touch()
                is_done = len(list(Path("out").glob("raw-*"))) == 4
                os.write(pipes[rank][1], bytes([is_done]))
                if os.read(pipes[1 - rank][0], 1)[0] or is_done:
                    break
            os._exit(0)
    return [os.wait()[1] for _ in range(2)]


main("torch", globals())
