"""A small language model with odd sizes, for the cases that need no model library."""

import torch
from torch import nn
from torch.nn import functional as F


class Linear(nn.Linear):
    """Computes in fp32 whatever its weights are, since old torch has no fp16 kernels for CPU."""

    def forward(self, x):
        return F.linear(x, self.weight.float(), None if self.bias is None else self.bias.float())


class LayerNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, self.weight.float(), self.bias.float())


class Embedding(nn.Embedding):
    def forward(self, ids):
        return F.embedding(ids, self.weight.float())


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.up, self.down = LayerNorm(width), Linear(width, hidden), Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class TinyNet(nn.Module):
    def __init__(self, vocab=29, width=11, hidden=17, depth=2, tied=False, frozen=False):
        super().__init__()
        self.vocab = vocab
        self.embed = Embedding(vocab, width)
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(depth))
        self.gate = Linear(width, 1)  # its bias has fewer elements than there are ranks
        self.head = Linear(width, vocab, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        if frozen:
            self.blocks[0].up.requires_grad_(False)
        self.register_buffer("scale", torch.rand(width) + 0.5)
        self.register_buffer("calls", torch.tensor(2**24 + 1))  # not representable in fp32
        self.register_buffer("keep", torch.arange(width) % 5 != 0)
        self.register_buffer("scratch", torch.ones(3), persistent=False)

    def forward(self, ids):
        self.calls += 1
        x = self.embed(ids) * self.scale.float() * self.keep
        for block in self.blocks:
            x = block(x)
        logits = self.head(x * torch.sigmoid(self.gate(x)))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


def parameter_groups(model, count):
    """One group, or the usual two: matrices with weight decay and the rest without."""
    params = [p for p in model.parameters() if p.requires_grad]
    if count == 1:
        return [{"params": params}]
    is_matrix = [len(getattr(p, "ds_shape", p.shape)) > 1 for p in params]
    return [
        {"params": [p for p, m in zip(params, is_matrix, strict=False) if m], "weight_decay": 0.1},
        {"params": [p for p, m in zip(params, is_matrix, strict=False) if not m], "weight_decay": 0.0},
    ]
