"""PyTorch FLOPs against PyTorch's own counter."""

import polars as pl
import pytest
import torch
import torch_models
from helpers import answer, output
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import stepstats

pytestmark = pytest.mark.torch


def counted(tmp_path, step):
    """Our FLOPs and PyTorch's, by op."""
    with FlopCounterMode(display=False) as counter:
        step()
    theirs = {
        str(op).replace(".", "::"): n
        for op, n in counter.get_flop_counts().get("Global", {}).items()
    }
    stepstats.Recorder(tmp_path).run(step)
    rows = answer("top", tmp_path)["rows"]
    return {row["name"]: row["flops"] for row in rows if row["flops"] is not None}, theirs


def training(model, *shape):
    x = torch.randn(*shape)
    return lambda: model(x).sum().backward()


def test_a_transformer(tmp_path):
    ours, theirs = counted(tmp_path, training(torch_models.Encoder(), 8, 24, 64))
    assert ours == theirs
    assert "FLOP/s" in output("top", tmp_path)
    top = answer("top", tmp_path, "--by", "phase")
    assert 0 < top["flops_coverage"] < 1
    assert top["total"]["flops"] == sum(theirs.values())


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (
            nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 4, 5, stride=2)),
            (4, 3, 32, 32),
        ),
        (nn.Sequential(nn.Conv1d(3, 8, 3, dilation=2), nn.ConvTranspose1d(8, 4, 4, 2)), (4, 3, 32)),
        (
            nn.Sequential(nn.Conv3d(2, 4, (1, 2, 3)), nn.Flatten(), nn.Linear(320, 7)),
            (2, 2, 4, 5, 7),
        ),
    ],
)
def test_conv_nets(tmp_path, model, shape):
    ours, theirs = counted(tmp_path, training(model, *shape))
    assert ours == theirs


def test_each_gradient_of_a_grouped_convolution_costs_as_much_as_it_does(tmp_path):
    layer, x = nn.Conv2d(8, 12, 3, groups=4), torch.randn(2, 8, 10, 10, requires_grad=True)
    ours, _ = counted(tmp_path, lambda: layer(x).sum().backward())
    forward = 2 * (2 * 12 * 8 * 8) * (8 // 4 * 3 * 3)
    assert ours == {"aten::convolution": forward, "aten::convolution_backward": 2 * forward}


def test_fused_attention_and_lstm_match_their_plain_forms(tmp_path):
    q, k, v = (torch.randn(2, 4, n, 16, requires_grad=True) for n in (10, 24, 24))
    lstm, x = nn.LSTM(6, 12), torch.randn(5, 3, 6)

    def step():
        nn.functional.scaled_dot_product_attention(q, k, v).sum().backward()
        lstm(x)

    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
        _, plain = counted(tmp_path / "plain", step)
    fused, _ = counted(tmp_path / "fused", step)
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in fused
    scores_again = 2 * 2 * 4 * 10 * 24 * 16
    assert sum(fused.values()) == sum(plain.values()) + scores_again


def test_bytes_moved_and_ops_with_no_formula(tmp_path):
    a, b = torch.ones(3, 4, dtype=torch.float64), torch.ones(4, 5, dtype=torch.float64)
    stepstats.Recorder(tmp_path).run(lambda: (a @ b).exp())
    ops = stepstats.load(tmp_path).ops
    costs = ops.filter(pl.col("op").is_in(["aten::mm", "aten::exp"]))["flops", "moved_bytes"]
    assert costs.rows() == [(2 * 3 * 4 * 5, 8 * (12 + 20 + 15)), (None, None)]
