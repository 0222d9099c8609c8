"""Memory that is not where the profiler or a plain census would look for it."""

import threading

import polars as pl
import pytest
import torch

import stepstats

pytestmark = pytest.mark.torch


class Quantised(torch.Tensor):
    """A weight that has no memory of its own, as quantisation libraries make them."""

    @staticmethod
    def __new__(cls, integers, scales):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=scales.dtype)

    def __init__(self, integers, scales):
        self.integers, self.scales = integers, scales

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function is torch.ops.aten.mm.default, "recording must run no op on it"
        x, weight = args
        return x @ (weight.integers * weight.scales)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        weight = Quantised(torch.ones(64, 48, dtype=torch.int8), torch.ones(48))
        self.register_buffer("weight", weight)

    def forward(self, x):
        return torch.mm(x, self.weight)


def test_a_wrapper_counts_by_the_tensors_in_it(tmp_path):
    layer = Layer()
    stepstats.Recorder(tmp_path).run(layer, torch.ones(2, 64))
    own = stepstats.load(tmp_path).allocations.filter(label="weight", module="Layer")
    assert sorted(own.select("category", "bytes").rows()) == [
        ("parameter", 48 * 4),
        ("parameter", 64 * 48),
    ]


def test_with_several_ranks_other_threads_are_counted(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("WORLD_SIZE", "1")
    sent_bytes, received_bytes, later_bytes = 3_000_000, 50_000, 70_000

    def on_another_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    def step():
        box = [torch.empty(sent_bytes, dtype=torch.uint8)]
        on_another_thread(box.clear)
        later = torch.empty(later_bytes, dtype=torch.uint8)
        on_another_thread(lambda: box.append(torch.empty(received_bytes, dtype=torch.uint8)))
        box.clear()
        return later

    stepstats.Recorder(tmp_path).run(step)
    made = stepstats.load(tmp_path).allocations.drop_nulls("alloc_ns").sort("alloc_order")
    assert made.select("bytes", pl.col("free_ns").is_not_null()).rows() == [
        (sent_bytes, True),
        (later_bytes, False),
        (received_bytes, True),
    ]
    assert made["free_order"][0] < made["alloc_order"][1]
    assert "C10" not in capfd.readouterr().err
