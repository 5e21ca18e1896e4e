"""Models that `torch.save` and `load_state_dict` handle well, and that are more than dense parameters."""

import torch
from torch import nn
from torch.ao import quantization


class Model(nn.Module):
    """`width` is that of its head."""

    def __init__(self, width=4):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, width)

    def forward(self, batch):
        return self.head(self.body(batch))


def qat(width=4):
    model = nn.Sequential(quantization.QuantStub(), Model(width), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model.train())


def holding(**tensors):
    def make(width=4):
        model = Model(width)
        for name, tensor in tensors.items():
            value = tensor()
            (model.register_parameter if isinstance(value, nn.Parameter) else model.register_buffer)(name, value)
        return model

    return make


def lazy(width=4):
    model = Model()
    model.body, model.head = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()), nn.LazyLinear(width)
    model.never_run = nn.LazyLinear(2)
    return model


def int8_body(width=4):
    schemes = {"0": quantization.default_dynamic_qconfig, "1": quantization.per_channel_dynamic_qconfig}
    model = Model(width)
    model.body = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), schemes)
    return model


class Remembering(Model):
    """One buffer grows, one begins as None, one is registered late, and one is dropped."""

    def __init__(self, width=4, rows=1):
        super().__init__(width)
        self.register_buffer("queue", torch.zeros(rows, 4))
        self.register_buffer("first", None)
        self.register_buffer("warm_up", torch.ones(2))

    def forward(self, batch):
        self.queue, self.warm_up = torch.cat([self.queue, batch]), None
        if self.first is None:
            self.first = batch.clone()
            self.register_buffer("late", torch.randint(9, (4,)))
        return super().forward(batch + self.queue.mean(0) + self.first + self.late)


def random_graph():
    return torch.rand(4, 4).tril(int(torch.initial_seed()) % 2)


MODELS = {
    "qat": qat,
    "lazy": lazy,
    "int8": int8_body,
    "growing buffers": Remembering,
    "sparse": holding(graph=lambda: random_graph().to_sparse()),
    "compressed sparse": holding(graph=lambda: random_graph().to_sparse_csr()),
    "empty bias": holding(bias=lambda: nn.Parameter(torch.empty(0))),
    "float8": holding(frozen=lambda: nn.Parameter(torch.rand(4).to(torch.float8_e4m3fn), requires_grad=False)),
    "complex": holding(rotations=lambda: torch.randn(4, dtype=torch.complex64)),
}
