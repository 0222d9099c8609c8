"""Long names in the terminal's tables."""

import random

import pytest
from rich.cells import cell_len

from stepstats.views.kernels import told_apart
from stepstats.views.names import shortened_apart
from stepstats.views.text import Screen

ADAPTERS = [
    f"base_model.model.transformer.h.{layer}.{place}.lora_{half}.default"
    for layer in (3, 11)
    for place in ("attn.c_attn", "attn.c_proj", "mlp.c_proj")
    for half in "AB"
]


@pytest.mark.parametrize("width", [30, 36, 48])
def test_adapters_keep_their_layer_and_their_end(width):
    for name, label in zip(ADAPTERS, shortened_apart(ADAPTERS, width), strict=True):
        parts = name.split(".")
        assert label.endswith(".".join(parts[-3:]))
        assert parts[4] in label.replace("…", ".").split(".")


@pytest.mark.parametrize(
    ("names", "width", "labels"),
    [
        (["transformer.wte.weight.exp_avg"], 23, ["…wte.weight.exp_avg"]),
        (["transformers/models/gpt2/modeling_gpt2.py:123"], 24, ["…modeling_gpt2.py:123"]),
        (["autograd::engine::evaluate_function: MmBackward0"], 16, ["…MmBackward0"]),
        (["│ └ some.deeply.nested.module"], 20, ["│ └ …nested.module"]),
        (
            ["encoder.stack.attention.query", "decoder.stack.attention.query"],
            23,
            ["encoder…attention.query", "decoder…attention.query"],
        ),
        (
            [f"sm90_xmma_gemm_{dtype}_tn_tile64_stage3_kernel" for dtype in ("f16", "f32")],
            22,
            ["sm90_xmma_…f16_…kernel", "sm90_xmma_…f32_…kernel"],
        ),
    ],
)
def test_names_are_cut_between_their_parts(names, width, labels):
    assert shortened_apart(names, width) == labels


def test_labels_fit_and_differ_whenever_the_names_do():
    rng = random.Random(0)
    words = ["a", "b", "0", "1", "layer", "宽字", "x" * 30, "x" * 15 + "y" + "x" * 14, "│ ", ""]
    for _ in range(300):
        glue, width = rng.choice([".", "/", "_", "::", ""]), rng.randint(8, 40)
        names = [glue.join(rng.choices(words, k=rng.randint(1, 7))) for _ in range(9)]
        labels = shortened_apart(names, width)
        assert max(map(cell_len, labels)) <= width
        assert len(set(labels)) == len(set(names)) == len(set(zip(names, labels, strict=True)))
        assert all(n == label for n, label in zip(names, labels, strict=True) if len(n) < width / 2)


def test_a_table_gives_most_room_to_the_column_that_names_its_rows():
    screen = Screen(80)
    rows = [[f"{name}.weight", "optimizer state", "modeling_gpt2.py:1234"] for name in ADAPTERS]
    screen.table(["<Holder", "<Category", "<Line"], rows)
    lines = [line.plain for line in screen.lines[1:]]
    assert len(set(lines)) == len(rows)
    assert all(len(line) <= 80 and line.endswith("gpt2.py:1234") for line in lines)
    assert "3.attn.c_attn.lora_A.default.weight  " in lines[0]


def test_only_different_kernels_are_numbered():
    one, other = "void fill<float>(float*)", "void fill<int>(int*)"
    assert told_apart([one, other, one]) == ["fill #1", "fill #2", "fill #1"]
