"""A small language model whose training wastes time and memory. docs/tutorial.md mends it."""

import argparse
import inspect
import re
import zlib

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

VOCABULARY, LENGTH, WIDTH = 256, 128, 16


def tokenise(text):
    return [zlib.crc32(word.encode()) % VOCABULARY for word in re.findall(r"\w+|\S", text)]


class Passages(Dataset):
    def __init__(self, text):
        self.text = text

    def __len__(self):
        return 168

    def __getitem__(self, start):
        tokens = tokenise(self.text)
        return torch.tensor(tokens[start : start + LENGTH + 1])


def make_block():
    return nn.Sequential(nn.Linear(WIDTH, 1024), nn.GELU(), nn.Linear(1024, WIDTH))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(make_block() for _ in range(6))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


torch.manual_seed(0)
# Any long text will do, and this one comes with Python.
loader = DataLoader(Passages(inspect.getsource(argparse)), batch_size=24, shuffle=True)
model = Model()
optimizer = torch.optim.AdamW(model.parameters())
outputs = []
for batch in loader:
    optimizer.zero_grad()
    logits = model(batch[:, :-1])
    loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    outputs.append(logits.detach())
print(f"final loss {loss.item():.4f}, largest logit {max(out.max() for out in outputs):.4f}")
